"""Training beside the sampler: a gradient's memory and time, adapters' cost, and gaps in logprobs.

python -m benchmarks.training PART... [--model NAME] [--tokens N] [--rounds 3]

memory     a gradient's temporaries, by XLA's own count, at N and 2N tokens (4,096)
step       a LoRA gradient's time at N tokens (1,024), against transformers with PEFT
serving    16 requests of N tokens (64) under 4 adapters, against the base alone
swap       `set_adapter` against merging and `set_params`, for the 360M
agreement  the trainer's logprobs against PEFT's, and against the sampler's in each type
"""

import argparse
import dataclasses
import statistics
import tempfile
import time
from collections.abc import Callable
from unittest import mock

import jax
import numpy as np

import jspec
from benchmarks import common
from jspec import models
from jspec._internal import _device
from jspec.models.checkpoints.configs import read_config
from jspec.models.checkpoints.source import Source
from jspec.models.decoder import Decoder

RANK = 16
TOPICS = ["the sea", "bread", "a bicycle", "winter"]


def trained(model, seed: int = 0) -> models.Adapter:
    """Random, with all of float32's bits, and small enough that the model still writes English."""
    rng = np.random.default_rng(seed)
    shapes = jax.eval_shape(lambda: models.create_adapter(jax.random.key(0), model, RANK))
    return jax.device_put(
        jax.tree.map(lambda x: 0.01 * rng.standard_normal(x.shape, np.float32), shapes)
    )


def with_peft(name: str, adapter: models.Adapter):
    import peft
    import torch
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with tempfile.TemporaryDirectory() as folder:
        models.save_adapter(adapter, folder)
        return peft.PeftModel.from_pretrained(base, folder, is_trainable=True)


def median_seconds(ways: dict[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    """They take turns, after a round that isn't counted."""
    seconds: dict[str, list[float]] = {name: [] for name in ways}
    for _ in range(rounds + 1):
        for name, way in ways.items():
            began = time.perf_counter()
            jax.block_until_ready(way())
            seconds[name].append(time.perf_counter() - began)
    return {name: statistics.median(own[1:]) for name, own in seconds.items()}


@jax.jit
@jax.grad
def lora_gradient(adapter, model, tokens):
    return -models.with_adapter(model, adapter).logprobs(tokens).mean()


@jax.jit
@jax.grad
def full_gradient(model, tokens):
    return -model.logprobs(tokens).mean()


def memory(name: str, tokens: int = 4096, rounds: int = 0) -> None:
    model = Decoder.blank(read_config(Source(name))[1])
    rows = []
    for length in tokens, 2 * tokens:
        compiled = full_gradient.lower(model, np.zeros((1, length), np.int32)).compile()
        rows.append([length, f"{compiled.memory_analysis().temp_size_in_bytes / 1e9:.2f}"])
    common.print_table(["tokens", "GB of temporaries"], rows)


def step(name: str, tokens: int = 1024, rounds: int = 3) -> None:
    import torch

    model = models.load(name)
    adapter, ids = trained(model), np.random.default_rng(0).integers(0, 256, (1, tokens))
    reference = with_peft(name, adapter).train()

    def in_pytorch(rematerialises: bool) -> None:
        if rematerialises:
            reference.gradient_checkpointing_enable({"use_reentrant": False})
        else:
            reference.gradient_checkpointing_disable()
        reference(torch.tensor(ids), labels=torch.tensor(ids), use_cache=False).loss.backward()

    ways = {
        "jspec": lambda: lora_gradient(adapter, model, ids),
        "PEFT": lambda: in_pytorch(False),
        "PEFT, with gradient checkpointing": lambda: in_pytorch(True),
    }
    rows = [[way, f"{seconds:.2f}"] for way, seconds in median_seconds(ways, rounds).items()]
    common.print_table([f"a LoRA gradient of {tokens} tokens", "seconds"], rows)


def serving(name: str, tokens: int = 64, rounds: int = 3) -> None:
    settings = {"drafter": None, "batch_size": 16, "prefix_bytes": 0}
    base, adapted = jspec.LLM(name, **settings), jspec.LLM(name, **settings)
    for number in range(4):
        adapted.set_adapter(str(number), trained(adapted._target, number))
    prompts = [f"{number}. A story about {topic}:" for number in range(4) for topic in TOPICS]

    def job(llm: jspec.LLM, names: list[str] | None) -> Callable[[], object]:
        return lambda: llm.complete(prompts, tokens, eos_ids=[], adapter=names, progress=False)

    ways = {"base alone": job(base, None), "4 adapters": job(adapted, list("0123") * 4)}
    seconds = median_seconds(ways, rounds)
    rows = [
        [way, round(16 * tokens / own), f"{seconds['base alone'] / own:.2f}"]
        for way, own in seconds.items()
    ]
    common.print_table(["16 requests", "tokens/s", "against the base"], rows)


def swap(name: str, tokens: int = 0, rounds: int = 3) -> None:
    model, llm = models.load(name), jspec.LLM(name, drafter=None)
    adapter = trained(model)
    merged = jax.jit(lambda *both: models.dequantize(models.with_adapter(*both)))
    ways = {
        "`set_adapter`": lambda: llm.set_adapter("policy", adapter),
        "merging, and `set_params`": lambda: llm.set_params(merged(model, adapter)),
    }
    rows = [[way, f"{seconds:.3f}"] for way, seconds in median_seconds(ways, rounds).items()]
    common.print_table(["a new adapter", "seconds"], rows)


def agreement(name: str, tokens: int = 96, rounds: int = 0) -> None:
    import torch

    prompts = [f"A story about {topic}:" for topic in TOPICS]
    accelerator = dataclasses.replace(_device.ACCELERATOR, weights_left=True, wide_cache=True)
    cases = [
        ("float32, on the CPU kernels", "float32", _device.CPU),
        ("bfloat16, with an accelerator's settings", "bfloat16", accelerator),
        ("float16, with an accelerator's settings", "float16", accelerator),
    ]
    rows = []
    for label, dtype, plan in cases:
        jax.clear_caches()
        with mock.patch.object(_device, "plan", lambda plan=plan: plan):
            model = models.load(name, dtype)
            adapter, small = trained(model), {"pass_tokens": 4, "kv_cache_bytes": 2**26}
            with jspec.LLM(model, tokenizer=name, drafter=None, batch_size=4, **small) as llm:
                llm.set_adapter("policy", adapter, default=True)
                samples = llm.generate(prompts, tokens, temperature=1.0, seed=0, eos_ids=[])
            texts = [one.prompt_token_ids + one.token_ids for one in samples]
            width = max(map(len, texts))
            ids = np.array([[-1] * (width - len(text)) + text for text in texts])
            logprobs = jax.jit(
                lambda *both, ids=ids: models.with_adapter(*both).logprobs(ids, ids >= 0)
            )
            ours = np.asarray(logprobs(model, adapter))[:, -tokens:]
        others = {f"the sampler's in {label}": [one.logprobs for one in samples]}
        if dtype == "float32":
            reference, others["PEFT's in float32"] = with_peft(name, adapter).eval(), []
            for text in map(torch.tensor, texts):
                theirs = (
                    reference(text[None]).logits[0, :-1].log_softmax(-1).gather(1, text[1:, None])
                )
                others["PEFT's in float32"].append(theirs[-tokens:, 0].tolist())
        for against, theirs in others.items():
            gaps = abs(ours - theirs)
            rows.append([against, f"{gaps.mean():.1e}", f"{gaps.max():.1e}"])
    common.print_table(["the trainer's logprobs against", "mean gap", "largest"], rows)


PARTS = {part.__name__: part for part in (memory, step, serving, swap, agreement)}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("parts", nargs="+", choices=PARTS)
    parser.add_argument("--model")
    parser.add_argument("--tokens", type=int)
    parser.add_argument("--rounds", type=int)
    args = parser.parse_args()
    print(common.machine(), end="\n\n")
    sizes = {name: size for name in ("tokens", "rounds") if (size := getattr(args, name))}
    for part in args.parts:
        PARTS[part](args.model or common.smol("360M" if part == "swap" else "135M"), **sizes)


if __name__ == "__main__":
    main()
