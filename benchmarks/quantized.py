"""What quantising costs: in perplexity, and in the time and memory of a copy for drafts.

python -m benchmarks.quantized perplexity PROMPTS [--llama-cpp]
python -m benchmarks.quantized copy
"""

import argparse
import math
import time
from pathlib import Path

import jax
import numpy as np

import jspec
from benchmarks import common
from jspec._internal import _memory
from jspec.cli.files.prompt_file import read_prompts
from jspec.quantized import KINDS
from jspec.text.tokenizer import load_tokenizer

TEXT_TOKENS = 512


def perplexity(args: argparse.Namespace) -> None:
    """Of the first tokens of each prompt that is long enough, as plain text."""
    tokenizer = load_tokenizer(args.model)
    encoded = [tokenizer.encode(text) for text in read_prompts(args.prompts)]
    texts = [ids[:TEXT_TOKENS] for ids in encoded if len(ids) >= TEXT_TOKENS]
    count = len(texts) * (TEXT_TOKENS - 1)

    def ours(kind: str | None) -> tuple[float, int]:
        with jspec.LLM(args.model, quantize=kind, drafter=None) as llm:
            scores = llm.score([ids[:1] for ids in texts], [ids[1:] for ids in texts])
            return sum(score.total for score in scores), _memory.size_of(llm._target)

    def theirs() -> tuple[float, int]:
        from benchmarks import llama_cpp_peer as peer

        path = peer.in_q4_0(args.model, args.gguf)
        model, total = peer.Model(path), 0.0
        for ids in texts:
            logprobs = jax.nn.log_softmax(model.score(ids, len(ids)))
            total += float(logprobs[np.arange(len(ids) - 1), np.array(ids[1:])].sum())
        return total, path.stat().st_size

    results = {kind or "as published": ours(kind) for kind in (None, *KINDS)}
    if args.llama_cpp:
        results["llama.cpp, Q4_0"] = theirs()
    exact = math.exp(-results["as published"][0] / count)
    rows = [
        [name, f"{size / 1e6:.0f}", f"{value:.3f}", f"{value / exact - 1:+.1%}"]
        for name, (total, size) in results.items()
        for value in [math.exp(-total / count)]
    ]
    print(f"{count} tokens of {len(texts)} texts\n")
    common.print_table(["weights", "MB", "perplexity", "change"], rows)


def copy(args: argparse.Namespace) -> None:
    """`set_params` with and without a copy to remake, taking turns."""
    model = jspec.models.load(args.model)
    tokenizer, rows = load_tokenizer(args.model), []
    llms = {
        name: jspec.LLM(model, tokenizer=tokenizer, drafter=drafter)
        for name, drafter in {"plain": None, "self": "self"}.items()
    }
    for update in range(3):
        for name, llm in llms.items():
            # Values that bfloat16 holds, so that the target stays narrow.
            params = jax.block_until_ready(jax.tree.map(lambda leaf: -leaf, model))
            began = time.perf_counter()
            llm.set_params(params)
            models = llm._client.models()
            held = models.target, models.speculation and models.speculation.drafter
            jax.block_until_ready(held)
            size = sum({id(leaf): leaf.nbytes for leaf in jax.tree.leaves(held)}.values())
            rows.append([update, name, f"{time.perf_counter() - began:.1f}", f"{size / 1e6:.0f}"])
    common.print_table(["update", "drafter", "seconds", "MB of weights"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["perplexity", "copy"])
    parser.add_argument("prompts", nargs="?")
    parser.add_argument("--model", default=common.smol("1.7B"))
    parser.add_argument("--llama-cpp", action="store_true")
    parser.add_argument("--gguf", type=Path, default=Path("build/gguf"), help="for llama.cpp")
    arguments = parser.parse_args()
    print(common.machine(), end="\n\n")
    {"perplexity": perplexity, "copy": copy}[arguments.part](arguments)
