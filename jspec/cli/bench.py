"""`jspec bench`."""

import argparse
import time
from typing import Any

from jspec.cli.shared import as_chat, call_settings, prompts_in_file, quantize_draft
from jspec.cli.terminal import printable
from jspec.drafters.combined import Combined, members
from jspec.llm import LLM
from jspec.text.prompts import encode

_PROMPTS = [
    "Write a Python function that merges two sorted lists, with a docstring.",
    "Explain in a few sentences why the sky is blue.",
    "Correct the spelling, and change nothing else: The committee will recieve the report on "
    "Monday, discuss its findings with the authors, and publish a seperate summary for the press.",
]


def run(args: argparse.Namespace) -> int:
    settings = call_settings(args)
    prompts = prompts_in_file(args) or _PROMPTS
    shared = {"batch_size": args.batch_size}
    types = {"dtype": args.dtype, "compute_dtype": args.compute_dtype}
    draft = {"draft_model_uri": args.draft, "quantize_draft": quantize_draft(args)}
    default = LLM(args.model, adapter=args.adapter, **draft, **types, **shared)
    tokenizer, model = default.tokenizer, default._engine.target  # as it is, with no wide copy
    prompts = as_chat(prompts, tokenizer, args)
    for prompt in prompts:  # a bad one would spoil the comparison, so it is refused now
        encode(tokenizer, prompt, model, settings.get("chat_template_kwargs"))

    assert default.speculative_sampling is not None
    each = members(default.speculative_sampling.drafter)
    drafters: dict[str, Any] = {"plain": None} | {type(one).__name__: one for one in each}
    if args.draft:
        drafters["Ngram + Recycle"] = Combined(*each[:2])
    llms = {
        name: LLM(
            model,
            tokenizer=tokenizer,
            drafter=drafter,
            quantize_draft=quantize_draft(args) if name == "DraftModel" else None,
            **shared,
        )
        for name, drafter in drafters.items()
    }
    llms["all (the default)"] = default

    print(f"{'drafter':<20}{'tokens/s':>10}{'speed-up':>10}{'tokens/step':>13}{'same tokens':>13}")
    plain = None
    for name, llm in llms.items():
        began = time.perf_counter()
        results = llm.generate(prompts, **settings)
        seconds = time.perf_counter() - began
        stats = [result.stats for result in results]
        seconds -= llm._engine.compiler.waited + sum(one.prefill_seconds for one in stats)
        tokens, steps = sum(one.tokens for one in stats), sum(one.steps for one in stats)
        if not tokens:
            raise ValueError(results[0].error or "--max-new-tokens must be at least 1")
        plain = plain or (tokens / seconds, results)
        same = sum(a.token_ids == b.token_ids for a, b in zip(results, plain[1], strict=True))
        print(
            f"{name:<20}{tokens / seconds:>10.1f}{tokens / seconds / plain[0]:>9.2f}x"
            f"{tokens / steps:>13.2f}{f'{same} of {len(prompts)}':>13}",
            flush=True,
        )
    print("\nDecoding only, without prefill and compiling. The last prompt gave:\n")
    print(printable(results[-1].text))
    return 0
