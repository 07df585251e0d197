"""Writes tests/heads/oracles: tiny random heads, and the logits that their own packages give.

Run it by hand, from the repository's root. The packages' pins clash, so they go in a folder:

    make .venv/.dev
    pip=".venv/bin/pip install --target build/oracles"
    $pip --no-deps speculators==0.9.0 dflash==0.1.0 specforge==0.2.0
    $pip loguru pydantic
    PYTHONPATH=build/oracles .venv/bin/python -m tests.heads.make_oracles

Each head's folder has `expected.safetensors`:

- `tokens` [T]: the text x, the same for all.
- `roots` [R]: positions n. The target has read 0..n-1 and chosen x[n].
- `logits` [R, K, Vd]: for x[n+1+k], given x[n+1..n+k] as the drafts so far.
- `chances` [R, K]: DSpark's confidence in that draft, where the head has one.

SafeAILab's EAGLE, AngelSlim, DeepSpec and JetSpec have no package. Their folders have the keys and
tensor names of their files, and the logits of another package that does the same arithmetic.
"""

import functools
import json
import os
import shutil
import zlib
from pathlib import Path
from unittest import mock

import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.heads import references

FOLDER = Path(__file__).parent / "oracles"
VOCAB, HIDDEN, LAYERS, LENGTH, MASK = 48, 16, 8, 24, 47
FULL, SLIDING = "full_attention", "sliding_attention"
# speculators trains with a window that stays at the root. It equals the usual one only if wide.
WIDE = 64

_order = torch.randperm(MASK, generator=torch.Generator().manual_seed(0))
DRAFT_VOCAB = _order[:28].sort().values
TOKENS = _order[::2]  # inside the draft vocabulary, and later outside it

SIZES = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 12,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 1,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-3,
    "max_position_embeddings": 128,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
# Neither the head size nor RoPE can be had from the target, or from the other sizes.
LAYER = SIZES | {"head_dim": 6, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}


def randomize(model):
    """Values that bfloat16 holds exactly, so the files can be half the size."""
    for name, weight in model.named_parameters():
        values = torch.randn(weight.shape)
        if "norm" in name:
            values = 1 + 0.3 * values
        elif name.endswith(("bias", "base_kernel")):
            values = 0.6 * values
        elif not any(table in name for table in ("embed_tokens", "markov_w1", "codebook")):
            values = values / weight.shape[-1] ** 0.5
        weight.copy_(values.bfloat16())
    if getattr(model, "d2t", None) is not None:
        model.d2t.copy_(DRAFT_VOCAB - torch.arange(len(DRAFT_VOCAB)))
        model.t2d.copy_(torch.isin(torch.arange(VOCAB), DRAFT_VOCAB))
    return model.eval()


@functools.cache
def target():
    sizes = {"num_hidden_layers": LAYERS, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = transformers.LlamaConfig(**SIZES | sizes | {"eos_token_id": None})
    return randomize(transformers.LlamaForCausalLM(config))


def streams():
    """Entry b is the stream that enters layer b."""
    return target()(TOKENS[None], output_hidden_states=True).hidden_states


def joined(boundaries):
    return torch.cat([streams()[boundary] for boundary in boundaries], -1)


def roots(depth):
    return torch.arange(1, LENGTH - depth)


def previous_tokens(depth):
    return TOKENS[roots(depth)[:, None] + torch.arange(depth)]


def block_at(root, size):
    return torch.tensor([[TOKENS[root]] + [MASK] * (size - 1)])


def save(model, folder, without=(), config=None, renamed=None):
    """Saves by the model's own class. `config` replaces what it wrote, for another family."""
    model.bfloat16().save_pretrained(folder)
    for path in folder.iterdir():
        if path.name not in ("config.json", "model.safetensors"):
            path.unlink()
    if without or renamed:
        tensors = load_file(folder / "model.safetensors")
        tensors = {(renamed or {}).get(k, k): v for k, v in tensors.items() if k not in without}
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
    if config:
        (folder / "config.json").write_text(json.dumps(config, indent=2) + "\n")


def as_deepspec(model, folder, architecture, **keys):
    """DeepSpec saves the target's Qwen3 config with its own keys added."""
    keys |= {"architectures": [architecture], "num_target_layers": LAYERS, "dtype": "bfloat16"}
    config = transformers.Qwen3Config(**LAYER | {"max_window_layers": LAYERS} | keys)
    save(model, folder, config=config.to_diff_dict())


# EAGLE-3 with a `midlayer`, by specforge.

FLAT = SIZES | {
    "model_type": "llama",
    "draft_vocab_size": len(DRAFT_VOCAB),
    "initializer_range": 0.02,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "use_cache": True,
}
DEFAULT_TAPS = (2, LAYERS // 2, LAYERS - 3)


def midlayer(config, boundaries, own_embedding=False, depth=3):
    from specforge.modeling.draft import LlamaForCausalLMEagle3

    model = randomize(LlamaForCausalLMEagle3(transformers.LlamaConfig(**config)).float())
    if not own_embedding:
        model.embed_tokens.weight.copy_(target().model.embed_tokens.weight)
    rows = LENGTH - 1 - depth
    state, cache, logits = model.project_hidden_states(joined(boundaries)[:, :rows]), [[], []], []
    causal = torch.full((1, 1, rows, rows), -torch.inf).triu(1)
    for step in range(depth):
        embedded = model.embed_input_ids(TOKENS[None, 1 + step :][:, :rows])
        state = model.backbone(embedded, state, cache, causal, torch.arange(rows)[None])
        logits.append(model.compute_logits(state)[0])
    return model, {"logits": torch.stack(logits, 1)}


def specforge_eagle3(folder):
    ids = {"eagle_aux_hidden_state_layer_ids": [0, 2, 5], "use_aux_hidden_state": True}
    model, expected = midlayer(FLAT | LAYER | {"eagle_config": ids}, (1, 3, 6))
    save(model, folder, without=["embed_tokens.weight"])
    return expected


def safeailab_eagle3(folder):
    """No head size, no RoPE base, and a nominal length that the text outgrows."""
    config = FLAT | {"architectures": ["LlamaForCausalLM"], "pad_token_id": 0}
    config |= {"max_position_embeddings": 16, "transformers_version": "4.28.1"}
    model, expected = midlayer(config, DEFAULT_TAPS, own_embedding=True)
    save(model, folder, config=config)
    return expected


def angelslim_eagle3(folder):
    """Its config names a window and a tied head, and nothing uses them."""
    config = FLAT | {
        "architectures": ["Eagle3LlamaForCausalLM"],
        "attention_bias": False,
        "attention_dropout": 0.0,
        "head_dim": 6,
        "max_window_layers": LAYERS,
        "rope_scaling": None,
        "rope_theta": 200,
        "sliding_window": 4,
        "target_model_type": "qwen2.5",
        "transformers_version": "4.51.0",
        "use_mrope": False,
        "use_sliding_window": False,
    }
    model, expected = midlayer(config, DEFAULT_TAPS)
    save(model, folder, ["embed_tokens.weight"], config | {"tie_word_embeddings": True})
    return expected


# By speculators.


def speculator(kind, layer, drafts, **keys):
    speculators = references.import_speculators()
    proposal = {"proposal_type": "greedy", "speculative_tokens": drafts}
    config = speculators.SpeculatorModelConfig.from_dict(
        {
            "speculators_model_type": kind,
            "transformer_layer_config": LAYER | {"model_type": "qwen3"} | layer,
            "draft_vocab_size": len(DRAFT_VOCAB),
            "speculators_config": {
                "algorithm": kind,
                "proposal_methods": [proposal],
                "default_proposal_method": "greedy",
                "verifier": {"name_or_path": "target", "architectures": ["LlamaForCausalLM"]},
            },
        }
        | keys
    )
    config.transformer_layer_config._attn_implementation = "eager"
    model = randomize(
        speculators.SpeculatorModel.registered_model_class_from_config(config)(config)
    )
    model.load_verifier_weights()
    return model


def layers(*kinds, window=None):
    sliding = {"sliding_window": window, "use_sliding_window": True} if window else {}
    return {"num_hidden_layers": len(kinds), "layer_types": list(kinds)} | sliding


def speculators_eagle(layer, boundaries=None, depth=3, **keys):
    model = speculator("eagle3", layer, depth, eagle_aux_hidden_state_layer_ids=boundaries, **keys)
    features = joined(boundaries or DEFAULT_TAPS)
    return model, references.eagle_chains(model, TOKENS, features, depth)


def speculators_eagle3(folder):
    rope = {"rope_type": "llama3", "rope_theta": 50.0, "original_max_position_embeddings": 32}
    rope |= {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    layer = {"model_type": "llama", "rope_parameters": rope}
    model, expected = speculators_eagle(layer, norm_before_residual=True, norm_before_fc=True)
    save(model, folder)
    return expected


def speculators_eagle31(folder):
    keys = {"fc_norm": True, "norm_output": True, "draft_vocab_size": VOCAB}
    model, expected = speculators_eagle(layers(FULL, FULL), [1, 3, 4, 7], **keys)
    save(model, folder)
    return expected


def speculators_eagle3_window(folder):
    """One draft only: for later ones, its training pass doesn't move the window along."""
    layer = {"model_type": "llama", "attention_bias": True} | layers(SLIDING, window=5)
    model, expected = speculators_eagle(layer, [1, 4, 6], depth=1, norm_before_residual=True)
    save(model, folder)
    return expected


def deepspec_eagle3(folder):
    model, expected = speculators_eagle({}, [1, 2, 4, 5, 7], draft_vocab_size=VOCAB)
    keys = {"target_layer_ids": [0, 1, 3, 4, 6], "target_model_name_or_path": "target"}
    keys |= {"ttt_length": 7, "step_loss_decay": 0.8, "draft_num_hidden_layers": 1}
    as_deepspec(model, folder, "Qwen3Eagle3Model", **keys)
    return expected


def speculators_block(kind, layer, shifted, without=(), **keys):
    def write(folder):
        taps, size = [1, 4, 6], 3 if shifted else 4
        options = {"block_size": size, "mask_token_id": MASK, "sample_from_anchor": shifted}
        model = speculator(kind, layer, 3, aux_hidden_state_layer_ids=taps, **options, **keys)
        if without:
            model.lm_head.weight.fill_(torch.nan)  # how it marks a tensor that the file lacks
            model.load_verifier_weights()
        expected = references.block_chains(model, TOKENS, joined(taps))
        save(model, folder, without)
        return expected

    return write


def speculators_dspark(markov, shifted, **keys):
    return speculators_block("dspark", {}, shifted, markov_rank=5, markov_head_type=markov, **keys)


# By dflash.


def flat_block(layer, **keys):
    defaults = {"num_target_layers": LAYERS, "max_window_layers": layer["num_hidden_layers"]}
    return transformers.Qwen3Config(**LAYER | layer | defaults | keys)


def block_states(model, features, depth, embedding, scale=1.0):
    """[R, block size, H], from a pass for each root."""
    return torch.cat(
        [
            model(
                position_ids=torch.arange(root + model.block_size)[None],
                noise_embedding=embedding(block_at(root, model.block_size)) * scale,
                target_hidden=features[:, :root],
            )
            for root in roots(depth).tolist()
        ]
    )


def zlab(name, config):
    from dflash import model as dflash

    model = randomize(getattr(dflash, name)(config))
    features = dflash.extract_context_feature(streams(), model.target_layer_ids)
    scale = config.dflash_config.get("input_embedding_scale", 1.0)
    states = block_states(model, features, model.block_size - 1, target().model.embed_tokens, scale)
    return model, states[:, 1:], model.compute_logits(states[:, 1:], target().lm_head)


def zlab_dflash(folder):
    options = {"mask_token_id": MASK, "target_layer_ids": [0, 3, 6], "output_multiplier": 1.7}
    options |= {"final_logit_softcapping": 3, "input_embedding_scale": 0.6}
    config = flat_block(layers(SLIDING, FULL, window=5), block_size=4, dflash_config=options)
    config.auto_map = {"AutoModel": "dflash.DFlashDraftModel"}
    model, _, logits = zlab("DFlashDraftModel", config)
    save(model, folder)
    return {"logits": logits}


def jetspec(folder):
    """dflash calls the same mask `is_causal`. With no layer ids, they are spaced evenly."""
    options = {"mask_token_id": MASK, "causal_head": True}
    config = flat_block(layers(FULL, FULL), block_size=4, dflash_config=options, is_causal=True)
    config.auto_map = {"AutoModel": "dflash.DFlashDraftModel"}
    model, _, logits = zlab("DFlashDraftModel", config)
    del model.config.is_causal
    save(model, folder)
    return {"logits": logits}


def zlab_dflash2(folder):
    from dflash import model as dflash

    options = {"block_size": 5, "mask_token_id": MASK, "target_layer_ids": [1, 5]}
    options |= {"conv_kernel_size": 2, "conv_group_size": 4, "output_multiplier": 1.3}
    options |= {"selector_rank": 5, "selector_top_k": 16}
    # The window is narrower than the block, so it cuts both ways.
    config = flat_block(layers(SLIDING, FULL, window=3), dflash_config=options, is_causal=False)
    model, states, base = zlab("DFlash2DraftModel", config)
    logits = torch.full_like(base, -torch.inf)
    for slot, previous in enumerate(previous_tokens(4).T):
        one = slice(slot, slot + 1)
        with mock.patch.object(dflash, "_sampling_probs", wraps=dflash._sampling_probs) as softmax:
            _, tokens, _ = model.candidate_selector.select(
                states[:, one], base[:, one], previous, 1
            )
        logits[:, one].scatter_(-1, tokens, softmax.call_args.args[0])
    # Published files have these two without the suffix.
    books = [f"candidate_selector.{side}_codebook" for side in ("predecessor", "successor")]
    save(model, folder, renamed={f"{book}.weight": book for book in books})
    return {"logits": logits}


# DSpark, by specforge.


def dspark(layer, ids, own_tables=False, **options):
    from specforge.modeling.draft import DSparkDraftModel, extract_context_feature

    options |= {"mask_token_id": MASK, "target_layer_ids": ids}
    config = flat_block(layer, block_size=3, dflash_config=options)
    config.auto_map = {"AutoModel": "dspark.DSparkDraftModel"}
    model = DSparkDraftModel(config)
    if own_tables:
        model.embed_tokens = torch.nn.Embedding(VOCAB, HIDDEN)
        model.lm_head = torch.nn.Linear(HIDDEN, VOCAB, bias=False)
    randomize(model)
    embedding = model.embed_tokens if own_tables else target().model.embed_tokens
    # Every slot drafts, as in its trainer and in DeepSpec.
    states = block_states(model, extract_context_feature(streams(), ids), 3, embedding)
    base, previous = (model if own_tables else target()).lm_head(states), previous_tokens(3)
    logits = model.apply_logits_head(base, prev_token_ids=previous, hidden_states=states)
    confidence = model.predict_confidence(states, prev_token_ids=previous)
    chances = {} if confidence is None else {"chances": confidence.sigmoid()}
    return model, {"logits": logits} | chances


MARKOV = {"markov_rank": 5, "markov_head_type": "vanilla", "enable_confidence_head": True}


def specforge_dspark(folder):
    options = MARKOV | {"markov_head_type": "gated", "confidence_head_alpha": 1.0}
    model, expected = dspark(layers(FULL), [1, 3, 5], **options)
    save(model, folder)
    return expected


def deepspec_block(ids, **options):
    def write(folder):
        model, expected = dspark(layers(FULL), ids, own_tables=True, **options)
        keys = {"block_size": 3, "mask_token_id": MASK, "target_layer_ids": ids, "num_anchors": 512}
        as_deepspec(model, folder, "Qwen3DSparkModel", **keys, **options)
        return expected

    return write


# By transformers.


def muse(folder):
    keys = {"block_size": 4, "mask_token_id": MASK, "target_layer_ids": [1, 3, 6]}
    keys |= {"sliding_window": 5, "pad_token_id": 0}
    config = transformers.MuseGlimmerAssistantConfig(**LAYER | keys)
    model = randomize(transformers.MuseGlimmerAssistantModel(config))
    features, logits = joined([2, 4, 7]), []
    for root in roots(3).tolist():
        cache = transformers.cache_utils.DFlashCache(config=config)
        cache.set_previous_accepted_tokens(root)
        block = target().model.embed_tokens(block_at(root, 4))
        states = model(block, features[:, :root], cache=cache).last_hidden_state
        logits.append(target().lm_head(states[0, 1:]))
    save(model, folder)
    return {"logits": torch.stack(logits)}


CASES = {
    "specforge_eagle3": specforge_eagle3,
    "safeailab_eagle3": safeailab_eagle3,
    "angelslim_eagle3": angelslim_eagle3,
    "speculators_eagle3": speculators_eagle3,
    "speculators_eagle31": speculators_eagle31,
    "speculators_eagle3_window": speculators_eagle3_window,
    "deepspec_eagle3": deepspec_eagle3,
    "zlab_dflash": zlab_dflash,
    "zlab_dflash2": zlab_dflash2,
    "jetspec": jetspec,
    "speculators_dflash": speculators_block("dflash", layers(SLIDING, FULL, window=WIDE), False),
    "speculators_dflash2": speculators_block(
        "dflash2",
        layers(SLIDING, window=WIDE),
        shifted=False,
        draft_vocab_size=VOCAB,
        conv_kernel_size=3,
        conv_group_size=8,
        selector_rank=5,
        selector_top_k=12,
    ),
    "speculators_dspark_vanilla": speculators_dspark("vanilla", True, without=["lm_head.weight"]),
    "speculators_dspark_gated_in_place": speculators_dspark("gated", False),
    "speculators_dspark_rnn": speculators_dspark("rnn", True, confidence_head_with_markov=False),
    "speculators_dspark_rnn_in_place": speculators_dspark("rnn", False),
    "specforge_dspark": specforge_dspark,
    "deepspec_dspark": deepspec_block([-1, 2, 5], **MARKOV, confidence_head_with_markov=True),
    "deepspec_dflash": deepspec_block([1, 4], markov_rank=0, enable_confidence_head=False),
    "muse": muse,
}


@torch.no_grad()
def main():
    torch.compiler.set_stance("force_eager")
    torch.set_num_threads(1)  # or the last bits would depend on the machine's cores
    shutil.rmtree(FOLDER, ignore_errors=True)
    FOLDER.mkdir()
    os.chdir(FOLDER)  # the heads name their target by a relative path
    torch.manual_seed(0)
    target().save_pretrained("target")
    Path("target/generation_config.json").unlink()
    for name, write in CASES.items():
        torch.manual_seed(zlib.crc32(name.encode()))
        expected = write(Path(name))
        count, depth, _ = expected["logits"].shape
        assert count == len(roots(depth)) and not expected["logits"].isnan().any(), name
        expected |= {"tokens": TOKENS.int(), "roots": roots(depth).int()}
        save_file({k: v.contiguous() for k, v in expected.items()}, f"{name}/expected.safetensors")


if __name__ == "__main__":
    main()
