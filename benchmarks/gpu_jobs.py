"""Times whole jobs of an `LLM` on a GPU, with and without drafts, and checks that their bits agree.

    python -m benchmarks.gpu_jobs [llama | mixture | tiny] [--quantize int4] [--output FILE]

The weights are random, so it needs no network, and no drafter can guess their text. The default
drafters therefore show what drafts cost where they fail. What they gain is shown by a stand-in for
a good drafter: an `Ngram` that has seen the answers, with a quarter of their tokens changed.
"""

import argparse
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

import jspec
from benchmarks import common, gpu_checks, shapes
from jspec.drafters import Ngram

MODELS = {
    "llama": (32, shapes.LLAMA_3_8B),
    "mixture": (48, shapes.QWEN3_30B_A3B),
    "tiny": (1, gpu_checks.SMALLEST),
}
KV_CACHE_BYTES = 12 * 2**30
WRONG_SHARE = 0.25


class Job(NamedTuple):
    name: str
    prompts: list[list[int]]
    budgets: list[int]

    def run(self, llm: jspec.LLM) -> tuple[list[jspec.Completion], float]:
        """Its results and its seconds, prefill included."""
        began = time.perf_counter()
        settings = {"temperature": 1.0, "seed": 0, "eos_ids": [], "progress": False}
        return llm.generate(self.prompts, self.budgets, **settings), time.perf_counter() - began


def jobs(vocab_size: int, scale: int) -> Iterator[Job]:
    """Lengths and counts are in multiples of `scale`, which is 32 at full size."""
    rng = np.random.default_rng(0)

    def prompts(count: int, length: int, samples: int = 1) -> list[list[int]]:
        return rng.integers(0, vocab_size, (count, length)).repeat(samples, axis=0).tolist()

    yield Job("one stream", prompts(1, 4 * scale), [8 * scale])
    yield Job(f"{scale} streams", prompts(scale, scale), [8 * scale] * scale)
    lengths = (2 * scale * 16 ** rng.random(8 * scale)).astype(int).tolist()
    yield Job(f"{8 * scale} rollouts", prompts(scale, 8 * scale, samples=8), lengths)


def stand_in(answers: list[list[int]], vocab_size: int) -> Ngram:
    rng, tokens = np.random.default_rng(0), np.concatenate(answers)
    is_wrong = rng.random(len(tokens)) < WRONG_SHARE
    return Ngram(7, width=1, corpus=[np.where(is_wrong, (tokens + 1) % vocab_size, tokens)])


def measure(model: jspec.models.Model, scale: int, **settings: object) -> Iterator[dict]:
    every_job = list(jobs(model.vocab_size, scale))
    settings |= {"batch_size": 8 * scale, "prefix_bytes": 0, "kv_cache_bytes": KV_CACHE_BYTES}
    plain: dict[str, list[jspec.Completion]] = {}

    def timed(way: str, drafter: object) -> Iterator[dict]:
        with jspec.LLM(model, tokenizer=gpu_checks.Ids(), drafter=drafter, **settings) as llm:
            llm.warmup(temperature=1.0)
            for job in every_job:
                results, seconds = job.run(llm)
                tokens, steps = sum(job.budgets), sum(one.stats.steps for one in results)
                pairs = zip(results, plain.setdefault(job.name, results), strict=True)
                yield {
                    "job": job.name,
                    "drafts": way,
                    "tokens a second": round(tokens / seconds, 1),
                    "tokens a step": round(tokens / steps, 2),
                    "answers that differ": sum(_bits(a) != _bits(b) for a, b in pairs),
                }

    yield from timed("none", None)
    yield from timed("default", "auto")
    answers = [result.token_ids for results in plain.values() for result in results]
    yield from timed("stand-in", stand_in(answers, model.vocab_size))


def _bits(result: jspec.Completion) -> tuple[list[int], list[float]]:
    return result.token_ids, result.logprobs


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", choices=MODELS, default="llama")
    parser.add_argument("--quantize", choices=("int4", "int8", "fp8"))
    parser.add_argument("--pass-tokens", type=int)
    parser.add_argument("--output", type=Path, default=Path("build/gpu_jobs.jsonl"))
    args = parser.parse_args(argv)

    model = shapes.random_llama(*MODELS[args.model])
    model = jspec.models.quantize(model, args.quantize) if args.quantize else model
    case = {"model": args.model, "quantize": args.quantize, "pass_tokens": args.pass_tokens}
    differing = 0
    for record in measure(model, 2 if args.model == "tiny" else 32, pass_tokens=args.pass_tokens):
        print(", ".join(f"{name}: {value}" for name, value in record.items()), flush=True)
        common.append_record(args.output, case | record | {"machine": common.machine()})
        differing += record["answers that differ"]
    return 1 if differing else 0


if __name__ == "__main__":
    raise SystemExit(main())
