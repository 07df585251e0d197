"""llama.cpp as a peer. Needs `pip install llama-cpp-python gguf`."""

import json
import os
from pathlib import Path

import gguf
import llama_cpp
import numpy as np

from benchmarks.engines import NEW_TOKENS, Run, Stopwatch
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.tensors import Tensors

CONTEXT = 1024


def convert(name: str, dtype: str, folder: Path) -> Path:
    """Writes a Llama or Granite mixture as GGUF, in a type such as "F16", with no vocabulary."""
    path = folder / f"{name.rpartition('/')[2]}-{dtype}.gguf"
    if path.exists():
        return path
    source = Source(name)
    config, tensors = json.loads(source.find("config.json").read_text()), Tensors(source)
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    folder.mkdir(parents=True, exist_ok=True)
    family = config["model_type"]
    writer = gguf.GGUFWriter(path.with_suffix(".part"), family, use_temp_file=True)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_head_count(heads["q_proj"])
    writer.add_head_count_kv(heads["k_proj"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    if family == "granitemoe":
        writer.add_expert_count(config["num_local_experts"])
        writer.add_expert_used_count(config["num_experts_per_tok"])
        writer.add_attention_scale(config["attention_multiplier"])
        writer.add_embedding_scale(config["embedding_multiplier"])
        writer.add_residual_scale(config["residual_multiplier"])
        writer.add_logit_scale(config["logits_scaling"])
    architecture = {"llama": gguf.MODEL_ARCH.LLAMA, "granitemoe": gguf.MODEL_ARCH.GRANITE_MOE}
    names = gguf.get_tensor_name_map(architecture[family], config["num_hidden_layers"])
    for stored, shape in tensors.shapes.items():
        values = tensors.read(stored).astype("float32")
        if count := heads.get(stored.split(".")[-2]):  # llama.cpp rotates adjacent pairs
            values = values.reshape(count, 2, -1, shape[1]).swapaxes(1, 2).reshape(shape)
        is_wide = len(shape) == 1 or "router" in stored
        kind = gguf.GGMLQuantizationType["F32" if is_wide else dtype]
        if "input_linear" in stored:
            own = (f"blk.{stored.split('.')[1]}.ffn_{part}_exps.weight" for part in ("gate", "up"))
            parts = dict(zip(own, np.split(values, 2, axis=1), strict=True))
        else:
            parts = {names.get_name(f"model.{stored}", try_suffixes=[".weight"]): values}
        for own_name, part in parts.items():
            writer.add_tensor(own_name, gguf.quantize(part, kind), raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path.with_suffix(".part").rename(path)


def in_q4_0(name: str, folder: Path) -> Path:
    """As `llama-quantize` makes it, which keeps more bits in the output layer."""
    source = convert(name, "F16", folder)
    path = source.with_name(source.name.replace("F16", "Q4_0"))
    if not path.exists():
        params = llama_cpp.llama_model_quantize_default_params()
        params.ftype = llama_cpp.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama_cpp.llama_model_quantize(bytes(source), bytes(path), params):
            raise RuntimeError("llama_model_quantize failed")
    return path


class Model:
    """The C API, so that no time goes to the Python wrapper's sampling or logit copies."""

    def __init__(self, path: Path, sequences: int = 1, flash_attention: bool | None = None):
        llama_cpp.llama_backend_init()
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        params = llama_cpp.llama_context_default_params()
        params.n_ctx = params.n_batch = CONTEXT
        if sequences > 1:  # in one cache, where they can share a prompt
            params.n_seq_max, params.kv_unified, params.n_ctx = sequences, True, 2 * CONTEXT
        if flash_attention is not None:
            params.flash_attn_type = int(flash_attention)
        params.n_threads = params.n_threads_batch = os.cpu_count()
        self.context = llama_cpp.llama_init_from_model(model, params)
        self.vocab_size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self.batch, self.cached = llama_cpp.llama_batch_init(CONTEXT, 0, 1), []
        self.score([1], 1)  # pages the weights in

    def score(self, text: list[int], last: int) -> np.ndarray:
        """The logits after the `last` tokens of `text`, reusing the cache for any shared start."""
        kept = min(len(self.cached), len(text) - last)
        while self.cached[:kept] != text[:kept]:
            kept -= 1
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(self.context), 0, kept, -1)
        batch = self.batch
        batch.n_tokens = len(text) - kept
        for lane, position in enumerate(range(kept, len(text))):
            batch.token[lane], batch.pos[lane] = text[position], position
            batch.n_seq_id[lane], batch.seq_id[lane][0] = 1, 0
            batch.logits[lane] = position >= len(text) - last
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        self.cached = list(text)
        logits = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (last, self.vocab_size))

    def share(self, prompt: list[int], sequences: int) -> None:
        """Starts that many sequences from one reading of `prompt`."""
        memory = llama_cpp.llama_get_memory(self.context)
        llama_cpp.llama_memory_seq_keep(memory, 0)
        self.score(prompt, 1)
        for sequence in range(1, sequences):
            llama_cpp.llama_memory_seq_cp(memory, 0, sequence, -1, -1)

    def step(self, tokens: list[int], position: int) -> np.ndarray:
        """The logits after one more token of each sequence."""
        batch = self.batch
        batch.n_tokens = len(tokens)
        for lane, token in enumerate(tokens):
            batch.token[lane], batch.pos[lane], batch.logits[lane] = token, position, True
            batch.n_seq_id[lane], batch.seq_id[lane][0] = 1, lane
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        logits = llama_cpp.llama_get_logits(self.context)
        return np.ctypeslib.as_array(logits, (len(tokens), self.vocab_size))


def mode(target: Model, eos_ids, draft: Model | None = None, k: int = 0, confidence: float = 0.0):
    """Greedy decoding with a chain of up to `k` drafts, cut short after an unsure one.

    A mode that follows another on the same prompt reuses its prefill, so only decoding compares.
    """

    def run(prompt) -> Run:
        stopwatch, text, end = Stopwatch(), list(prompt), len(prompt) + NEW_TOKENS
        while len(text) < end and not (stopwatch.emissions and text[-1] in eos_ids):
            drafts = []
            while len(drafts) < min(k, end - len(text) - 1):
                (logits,) = draft.score(text + drafts, 1)
                drafts.append(int(logits.argmax()))
                if 1 / np.exp(logits - logits.max()).sum() < confidence:
                    break
            new = []
            picks = target.score(text + drafts, len(drafts) + 1).argmax(1).tolist()
            for pick, guess in zip(picks, [*drafts, None], strict=True):
                new.append(pick)
                if pick != guess or pick in eos_ids:
                    break
            text += new
            stopwatch.emit(new)
        return stopwatch.run()

    return run
