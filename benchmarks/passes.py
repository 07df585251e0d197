"""What one program for every size saves: compiling, padding, and the wait for a first answer.

python -m benchmarks.passes PROMPTS [programs] [rows] [first_answer]
"""

import argparse
import statistics

import jspec
from benchmarks import common
from benchmarks.common import smol
from benchmarks.worker import Worker
from jspec.text.tokenizer import load_tokenizer

STEPS = 24


def programs(prompts: list[list[int]]) -> None:
    """Six calls of different sizes and a score, at default settings."""
    llm = jspec.LLM(smol("135M"), compile_cache=False)
    for count, budget in (1, 32), (3, 200), (8, 16), (2, 64), (12, 8), (5, 100):
        llm.generate(prompts[:count], budget, progress=False)
    llm.score(prompts[0], prompts[1][:20])
    stats = llm.stats()
    common.print_table(
        ["programs", "waited for, s"], [[stats.compilations, f"{stats.compile_seconds:.1f}"]]
    )


def rows(prompts: list[list[int]]) -> None:
    """A plain step of the 135M. The sizes take turns; medians of five."""
    llm = jspec.LLM(smol("135M"), drafter=None, batch_size=32)

    def step_ms(count: int) -> float:
        results = llm.generate(prompts[0], STEPS, n=count, temperature=1.0, eos_ids=[])
        return 1e3 * results[-1].stats.decode_seconds / STEPS

    llm.warmup()
    rounds = [(step_ms(17), step_ms(32)) for _ in range(5)]
    few, all_ = map(statistics.median, zip(*rounds, strict=True))
    common.print_table(
        ["17 rows, ms", "32 rows, ms", "ratio"],
        [[f"{few:.1f}", f"{all_:.1f}", f"{few / all_:.2f}"]],
    )


def first_answer(prompts: list[list[int]]) -> None:
    """96 tokens from the 360M with nothing compiled, each in a new process. Medians of three."""

    def seconds(prompt: list[int], **settings) -> float:
        with Worker(smol("360M"), **settings) as worker:
            return worker.generate([prompt], 96, min_new_tokens=96)["answered_after"]

    modes = {
        "plain": {"drafter": None},
        "with the 135M": {"draft_model_uri": smol("135M")},
        "by default, as in the demo": {},
    }
    rounds = [
        {name: seconds(prompt, **settings) for name, settings in modes.items()}
        for prompt in common.short(prompts)[:3]
    ]
    rows = [
        [
            name,
            f"{statistics.median(one[name] for one in rounds):.1f}",
            f"{statistics.median(one[name] / one['plain'] for one in rounds):.2f}",
        ]
        for name in modes
    ]
    common.print_table(["mode", "seconds", "of plain decoding's time"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (programs, rows, first_answer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    print(common.machine(), end="\n\n")
    prompts = common.prompt_ids(load_tokenizer(smol("135M")), args.prompts)
    for part in args.parts:
        parts[part](prompts)


if __name__ == "__main__":
    main()
