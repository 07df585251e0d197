"""The paged KV cache: its memory, and steps over a shared prompt.

python -m benchmarks.pages [memory] [steps] [--llama-cpp]

Run `memory` in a process of its own, since it reads the process's memory.
"""

import argparse
import dataclasses
import threading
import time
from pathlib import Path

import numpy as np

import jspec
from benchmarks import common
from benchmarks.common import smol
from benchmarks.many_prompts import PeakMemory

STEPS = 24


def memory(_) -> None:
    """32 rows with a budget of 30,000, and answers of ten tokens."""
    model = jspec.models.load(smol("135M"))
    model.config = dataclasses.replace(model.config, max_length=2**15)
    llm = jspec.LLM(model, tokenizer=smol("135M"), batch_size=32, prefix_bytes=0, drafter=None)
    prompts = np.random.default_rng(0).integers(100, 9000, (32, 20)).tolist()
    end = llm.tokenizer.eos_token_id
    settings = {"min_new_tokens": 9, "logit_bias": {end: 100.0}, "progress": False}
    llm.generate(prompts, 30_000, **settings)  # which compiles

    held, done = [0], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            held.append(llm.stats().kv_cache_used_bytes)

    (watcher := threading.Thread(target=watch)).start()
    with PeakMemory() as process:
        answers = llm.complete(prompts, 30_000, **settings)
    done.set(), watcher.join()
    assert {len(answer) for answer in answers} == {10}
    a_token = sum(leaf.nbytes for pair in model.init_cache(1, 1) for leaf in pair)
    sizes = 32 * 30 * a_token, max(held), process.peak - process.before, 32 * 30_020 * a_token
    common.print_table(
        ["the text, MB", "pages held, MB", "the process grew by, MB", "the budget would be, MB"],
        [[f"{size / 1e6:,.0f}" for size in sizes]],
    )


def steps(args) -> None:
    """A plain, greedy step of samples of one prompt. The sides take turns; medians of five."""
    llm, rng = jspec.LLM(smol("135M"), drafter=None, batch_size=16), np.random.default_rng(0)
    llm.warmup()

    def ours(prompt: list[int], rows: int) -> float:
        stats = llm.generate(prompt, STEPS, n=rows, eos_ids=[])[0].stats
        return stats.decode_seconds / stats.steps

    sides = {"jspec": ours} | (llama_cpp_sides() if args.llama_cpp else {})
    shapes = [(1, 100), (1, 1000), (16, 100), (16, 1000)]
    prompts = {length: rng.integers(100, 9000, length).tolist() for _, length in shapes}
    rounds = [
        [[step(prompts[length], rows) for step in sides.values()] for rows, length in shapes]
        for _ in range(5)
    ]
    medians = 1e3 * np.median(rounds, axis=0)
    common.print_table(
        ["rows after tokens", *(f"{name}, ms" for name in sides)],
        [
            [f"{r} after {n:,}", *(f"{ms:.1f}" for ms in row)]
            for (r, n), row in zip(shapes, medians, strict=True)
        ],
    )


def llama_cpp_sides() -> dict:
    """In float16, with the prompt shared, with flash attention and without."""
    from benchmarks import llama_cpp_peer

    path = llama_cpp_peer.convert(smol("135M"), "F16", Path("build/gguf"))

    def side(flash: bool):
        model = llama_cpp_peer.Model(path, sequences=16, flash_attention=flash)

        def step(prompt: list[int], rows: int) -> float:
            model.share(prompt[:-1], rows)
            began, tokens = time.perf_counter(), [prompt[-1]] * rows
            for position in range(len(prompt) - 1, len(prompt) - 1 + STEPS):
                tokens = model.step(tokens, position).argmax(1).tolist()
            return (time.perf_counter() - began) / STEPS

        return step

    return {"llama.cpp": side(False), "llama.cpp with flash attention": side(True)}


if __name__ == "__main__":
    parts = {part.__name__: part for part in (memory, steps)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--llama-cpp", action="store_true", help="needs llama-cpp-python and gguf")
    args = parser.parse_args()
    print(common.machine(), end="\n\n")
    for name in args.parts:
        parts[name](args)
