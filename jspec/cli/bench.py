"""`jspec bench`."""

import argparse
import statistics
from typing import Any, NamedTuple

from jspec._internal import _checks
from jspec.cli import bench_tables
from jspec.cli.files.prompt_file import read_prompts
from jspec.cli.files.seeds import fresh_seed
from jspec.cli.shared import (
    as_chat,
    call_settings,
    draft_settings,
    in_file,
    may_sample,
    quantize_draft,
)
from jspec.cli.terminal import printable
from jspec.drafters.combined import Combined, members
from jspec.drafters.protocol import Drafter
from jspec.engine.step_timer import StepTimer
from jspec.llm import LLM
from jspec.text.prompts import ModelLimits, Prompt, encode
from jspec.text.results import Completion

_DEFAULT = "all (the default)"
_PROMPTS = [
    "Write a Python function that merges two sorted lists, with a docstring.",
    "Explain in a few sentences why the sky is blue.",
    "Correct the spelling, and change nothing else: The committee will recieve the report on "
    "Monday, discuss its findings with the authors, and publish a seperate summary for the press.",
]


def run(args: argparse.Namespace) -> int:
    settings, repeats = call_settings(args), _checks.count("--repeats", args.repeats)
    settings.setdefault("seed", fresh_seed())  # one for all runs, or their tokens would differ
    prompts = in_file(read_prompts, args) or _PROMPTS
    shared = {"batch_size": args.batch_size}
    types = {"dtype": args.dtype, "compute_dtype": args.compute_dtype}
    draft = draft_settings(args)
    default = LLM(
        args.model, adapter=args.adapter, quantize=args.quantize, **draft, **types, **shared
    )
    tokenizer, info = default.tokenizer, default.info
    limits = ModelLimits(info.vocab_size, info.max_length, info.eos_ids)
    prompts = as_chat(prompts, tokenizer, args)
    for prompt in prompts:  # a bad prompt would spoil the comparison, so check first
        encode(tokenizer, prompt, limits, settings.get("chat_template_kwargs"))

    assert default.speculative_sampling is not None
    each = members(default.speculative_sampling.drafter)
    drafters: dict[str, Drafter | None] = {"plain": None} | {
        type(one).__name__: one for one in each
    }
    if args.draft:
        drafters["Ngram + Recycle"] = Combined(*each[:2])
    llms = {
        name: default.sibling(
            drafter=drafter,
            quantize_draft=quantize_draft(args) if name.endswith("DraftModel") else None,
            **shared,
        )
        for name, drafter in drafters.items()
    }
    llms[_DEFAULT] = default

    for llm in llms.values():
        llm.warmup()
    # A first run is slow, and the machine's speed drifts, so they warm up and then take turns.
    # Only that run's promises count, since later the drafters have seen these answers.
    first = {
        name: _timed(llm, prompts, settings | {"draft_trees": name == _DEFAULT})
        for name, llm in llms.items()
    }
    rounds = [
        {name: _timed(llm, prompts, settings) for name, llm in llms.items()} for _ in range(repeats)
    ]
    split = {name: _timed(llm, prompts, settings, waits=True).timer for name, llm in llms.items()}
    runs = {name: [one[name] for one in rounds] for name in llms}
    print(
        f"{'drafter':<20}{'tokens/s':>10}{'speed-up':>10}{'its range':>14}{'tokens/step':>13}"
        f"{'drafts':>8}{'accepted':>10}{'same tokens':>13}"
    )
    for name in llms:
        print(_row(name, runs[name], runs["plain"]))
    seed = f" Sampled with the seed {settings['seed']}." if may_sample(settings) else ""
    print(
        f"\nDecoding only, without prefill and compiling: medians of {repeats}. With no drafts, a "
        f"speed-up is only noise.{seed}\n"
    )
    timers = {name: [run.timer for run in own] for name, own in runs.items()}
    print(bench_tables.step_times(split, timers), end="\n\n")
    trees = (tree for result in first[_DEFAULT].results for tree in result.draft_trees or ())
    print(bench_tables.calibration(trees))
    print(f"\nThe last prompt gave:\n\n{printable(runs['plain'][-1].results[-1].text)}")
    return 0


class _Measurement(NamedTuple):
    results: list[Completion]
    tokens_per_second: float
    timer: StepTimer


def _timed(
    llm: LLM, prompts: list[Prompt], settings: dict[str, Any], waits: bool = False
) -> _Measurement:
    with llm.timed_steps(waits) as timer:
        began = timer.clock()
        results = llm.generate(prompts, **settings, progress=False, on_error="return")
        seconds = timer.clock() - began
    if errors := [result.error for result in results if result.error]:
        raise ValueError(errors[0])
    seconds -= sum(result.stats.prefill_seconds for result in results)
    if not (tokens := sum(result.stats.tokens for result in results)):
        raise ValueError("--max-new-tokens must be at least 1")
    return _Measurement(results, tokens / seconds, timer)


def _row(name: str, runs: list[_Measurement], plain: list[_Measurement]) -> str:
    ratios = [a.tokens_per_second / b.tokens_per_second for a, b in zip(runs, plain, strict=True)]
    tokens, steps, drafted, accepted = (
        sum(getattr(result.stats, count) for run in runs for result in run.results) / len(runs)
        for count in ("tokens", "steps", "drafted", "accepted")
    )
    pairs = list(zip(runs[-1].results, plain[-1].results, strict=True))
    same = sum(ours.token_ids == theirs.token_ids for ours, theirs in pairs)
    speed = statistics.median(run.tokens_per_second for run in runs)
    return (
        f"{name:<20}{speed:>10.1f}{statistics.median(ratios):>9.2f}x"
        f"{f'{min(ratios):.2f} to {max(ratios):.2f}':>14}{tokens / steps:>13.2f}"
        f"{drafted:>8.0f}{accepted:>10.0f}{f'{same} of {len(pairs)}':>13}"
    )
