"""An engine that is always open.

python -m benchmarks.open_engine PROMPTS [threads] [varying] [churn]
"""

import argparse
import collections
import concurrent.futures
import time

import jax
import numpy as np

import jspec
from benchmarks import common, shapes
from benchmarks.common import smol
from benchmarks.many_prompts import PeakMemory
from jspec.text.tokenizer import load_tokenizer


def prompt_ids(path: str) -> list[list[int]]:
    return common.prompt_ids(load_tokenizer(smol("135M")), path)


def threads(path: str) -> None:
    """Eight threads of one prompt each, against one call with the eight. They take turns."""
    prompts = sorted(prompt_ids(path), key=len)[:8]
    llm, settings = jspec.LLM(smol("135M"), prefix_bytes=0), {"max_new_tokens": 64}
    llm.warmup()

    def in_threads() -> list:
        with concurrent.futures.ThreadPoolExecutor(8) as pool:
            return list(pool.map(lambda ids: llm.complete(ids, **settings), prompts))

    def timed(job) -> tuple[float, list]:
        llm.close()  # so that the drafters forget the answers
        began, outputs = time.perf_counter(), job()
        return time.perf_counter() - began, outputs

    pairs = [
        (timed(in_threads), timed(lambda: llm.complete(prompts, progress=False, **settings)))
        for _ in range(5)
    ]
    assert all(apart[1] == together[1] for apart, together in pairs)
    seconds = np.array([[apart[0], together[0]] for apart, together in pairs])
    ratios = ", ".join(f"{ratio:.2f}" for ratio in seconds[:, 0] / seconds[:, 1])
    common.print_table(
        ["eight threads, s", "one call, s", "ratio, each time"],
        [[*(f"{median:.2f}" for median in np.median(seconds, 0)), ratios]],
    )


def varying(path: str) -> None:
    """Twenty calls of 1 to 16 prompts, of up to 400 tokens each, with budgets up to 48."""
    text, rng = [token for ids in prompt_ids(path) for token in ids], np.random.default_rng(0)
    llm, compiled = jspec.LLM(smol("135M"), batch_size=16, compile_cache=False), []
    began = time.perf_counter()
    llm.warmup()
    warmed, programs = time.perf_counter(), llm.stats().compilations
    jax.monitoring.register_event_duration_secs_listener(
        lambda name, *_, **__: compiled.append(name)
    )
    for _ in range(20):
        lengths = np.geomspace(4, 400, 9).astype(int)[rng.integers(9, size=rng.integers(1, 17))]
        prompts = [text[rng.integers(len(text) - 400) :][:length] for length in lengths]
        llm.generate(prompts, rng.integers(1, 49, len(prompts)), temperature=1.0, progress=False)
    later = sum("backend_compile" in name for name in compiled)
    common.print_table(
        ["warmup, s", "its programs", "the calls, s", "their compilations"],
        [[f"{warmed - began:.0f}", programs, f"{time.perf_counter() - warmed:.0f}", later]],
    )


def churn(_) -> None:
    """10,000 requests to a tiny random model, 64 at a time. Every third is cancelled."""
    model, rng = shapes.tiny_llama(), np.random.default_rng(0)
    llm = jspec.LLM(model, tokenizer=smol("135M"), batch_size=32)
    llm.warmup()
    rows, unfinished = [], collections.deque()
    for part in range(1, 6):
        began = time.perf_counter()
        for number in range(2000):
            prompt = rng.integers(100, 4096, rng.integers(1, 100))
            unfinished.append(llm.submit(prompt, rng.integers(1, 64), temperature=1.0))
            if number % 3 == 0:
                going = [one for one in unfinished if not one.done()] or unfinished
                going[rng.integers(len(going))].cancel()
            if len(unfinished) > 64:
                unfinished.popleft().result()
        seconds, memory = time.perf_counter() - began, PeakMemory.now() / 1e6
        rows.append([2000 * part, llm.stats().cancelled, f"{seconds:.1f}", f"{memory:.0f}"])
    common.print_table(["requests so far", "cancelled", "seconds for these", "MB"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (threads, varying, churn)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    print(common.machine(), end="\n\n")
    for name in args.parts:
        parts[name](args.prompts)
