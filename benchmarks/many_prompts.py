"""Whole jobs of many prompts, and memory.

    python -m benchmarks.many_prompts PROMPTS [throughput] [scaling] [long_prompt] [loading]

Run `scaling` and `loading` each in a process of its own, since they read the process's memory.
"""

import argparse
import threading
import time
from pathlib import Path

import jax
import numpy as np

import jspec
from benchmarks import common, engines
from benchmarks.common import smol
from jspec._internal import _memory
from jspec.text.tokenizer import load_tokenizer

ROWS = 8


def job(path, count, shortest, longest):
    """Short prompts only, so that padding isn't what slows the peer."""
    prompts = common.short(common.prompt_ids(load_tokenizer(smol("135M")), path))
    budgets = np.random.default_rng(0).permutation(
        np.linspace(shortest, longest, count).astype(int)
    )
    return (prompts * count)[:count], budgets.tolist()


class PeakMemory:
    """Samples the process's anonymous memory, on Linux."""

    def __enter__(self):
        self.before = self.peak = self.now()
        self.done = threading.Event()
        self.thread = threading.Thread(target=self.watch)
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.done.set()
        self.thread.join()

    def watch(self):
        while not self.done.wait(0.005):
            self.peak = max(self.peak, self.now())

    @staticmethod
    def now():
        return 1024 * int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0])


def timed(llm, prompts, budgets):
    """The outputs, and the seconds without compiling."""
    began = time.perf_counter() - llm.stats().compile_seconds
    outputs = llm.complete(prompts, budgets)
    return outputs, time.perf_counter() - llm.stats().compile_seconds - began


def throughput(path):
    import torch

    prompts, budgets = job(path, 64, 16, 128)
    llm = jspec.LLM(smol("360M"), batch_size=ROWS, dtype="float32")
    ours, our_seconds = timed(llm, prompts, budgets)

    # The peer at its best: sorted by budget, so that the rows of a batch end close together.
    model, theirs = engines.transformers_model(smol("360M")), {}
    model.generate(torch.tensor([[1]]), max_new_tokens=1)
    began = time.perf_counter()
    for batch in np.argsort(budgets, kind="stable").reshape(-1, ROWS):
        rows = {"input_ids": [prompts[index] for index in batch]}
        inputs = llm.tokenizer.pad(rows, padding_side="left", return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=budgets[batch[-1]], do_sample=False)
        theirs |= dict(zip(batch, output[:, inputs.input_ids.shape[1] :].tolist(), strict=True))
    their_seconds = time.perf_counter() - began

    same = sum(ids == theirs[index][: len(ids)] for index, ids in enumerate(ours))
    figures = [f"{our_seconds:.1f}", f"{their_seconds:.1f}", f"{their_seconds / our_seconds:.2f}x"]
    common.print_table(
        ["tokens", "jspec s", "transformers s", "faster", "same tokens"],
        [[sum(map(len, ours)), *figures, f"{same} of {len(ours)}"]],
    )


def scaling(path):
    llm = jspec.LLM(smol("135M"), batch_size=ROWS, dtype="float32", tune=False, history_bytes=0)
    prompts, budgets = job(path, 16, 8, 24)
    llm.complete(prompts, 2)
    rows = []
    for times in (1, 10):
        with PeakMemory() as memory:
            _, seconds = timed(llm, prompts * times, budgets * times)
        rows.append([16 * times, f"{seconds:.1f}", f"{memory.peak / 1e6:.0f}"])
    common.print_table(["prompts", "seconds", "peak MB"], rows)


def long_prompt(_):
    model, rows = jspec.models.load(smol("360M"), "float32"), []

    def generate(model, prompt):
        return jspec.generate(jax.random.key(0), model, prompt, max_new_tokens=8).tokens

    for length in (1000, 2000, 4000):
        program = jax.jit(generate).lower(model, np.ones((1, length), np.int32)).compile()
        cache = _memory.size_of(jax.eval_shape(lambda length=length: model.init_cache(1, length)))
        temporary = program.memory_analysis().temp_size_in_bytes
        sizes = (
            temporary,
            cache,
            4 * length * model.vocab_size,
            4 * model.config.heads * length**2,
        )
        rows.append([length, *(f"{size / 1e6:.0f}" for size in sizes)])
    header = [
        "L",
        "MB beyond the weights",
        "of it, the cache",
        "[L, V] logits would be",
        "[L, L] scores would be",
    ]
    common.print_table(header, rows)


def loading(_):
    rows, models = [], [jspec.models.load(smol("135M"))]  # pays for the imports
    for name in ("openai-community/gpt2", smol("135M"), smol("360M")):
        with PeakMemory() as memory:
            models.append(jspec.models.load(name))
        size = _memory.size_of(models[-1])
        rows.append([name, f"{size / 1e6:.0f}", f"{(memory.peak - memory.before) / size:.2f}x"])
    common.print_table(["model", "weights MB", "peak while loading"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (throughput, scaling, long_prompt, loading)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("parts", nargs="+", choices=list(parts))
    args = parser.parse_args()
    print(common.machine(), end="\n\n")
    for name in args.parts:
        parts[name](args.prompts)
