"""`jspec generate`."""

import argparse
import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Generator
from typing import Any

import numpy as np

from jspec._internal._types import Json
from jspec.cli.completions import completions
from jspec.cli.files import record_settings, version_2
from jspec.cli.files.job import Job, ResultId, fingerprint
from jspec.cli.files.output_file import OutputFile, as_line
from jspec.cli.files.prompt_file import read_records, read_text
from jspec.cli.files.record_settings import PromptRecord
from jspec.cli.files.result_fields import carried_fields, completion_fields
from jspec.cli.files.seeds import UNDRAWN, continued_seeds, fresh_seed
from jspec.cli.parser import USUAL_NEW_TOKENS
from jspec.cli.shared import (
    as_chat,
    call_settings,
    check_settings,
    in_file,
    load_llm,
    may_sample,
    quantize_draft,
)
from jspec.cli.summary import Summary
from jspec.cli.terminal import colored, printable, wants_color
from jspec.llm import LLM
from jspec.text.results import GRAMMAR, TARGET, Completion, GenerationError
from jspec.text.tokenizer import detokenizer_after

_COLORS = {
    TARGET: None,
    "DraftModel": 32,
    "TranslatedDraftModel": 32,
    "SelfDraft": 32,
    "DraftHead": 33,
    "Ngram": 36,
    "Recycle": 35,
    GRAMMAR: 34,
}


def run(args: argparse.Namespace) -> int:
    stated = call_settings(args)
    check_settings(stated | {"n": args.n})
    _check_flags(args)
    records = _records(args)
    settings = {"max_new_tokens": USUAL_NEW_TOKENS} | stated
    seed = settings.pop("seed", None)
    prompts = [record.stored_prompt for record in records]
    job = Job(prompts, _identity(args, settings), seed, args.n, args.shard or (0, 1))
    with OutputFile(args.output, job) if args.output else contextlib.nullcontext() as output:
        records = _with_settings_in_force(records, stated, args, output)
        if output and output.done:
            _note(f"{len(output.done)} of {len(job)} results are already in {args.output}")
        return _generate(args, settings, records, job, output)


def _with_settings_in_force(
    records: list[PromptRecord],
    stated: dict[str, Any],
    args: argparse.Namespace,
    output: OutputFile | None,
) -> list[PromptRecord]:
    """A job that has begun goes on as it began, and version 1 read no record's settings."""
    is_version_1 = output and output.has_version_1 and not args.prefer_record_settings
    if args.ignore_record_settings or is_version_1:
        return [dataclasses.replace(record, settings={}) for record in records]
    records = record_settings.checked(records)
    if output and output.has_origins:  # which are compared with these settings
        records = record_settings.without_plain_data(records)
    else:
        record_settings.refuse_plain_data(records)
        if not args.prefer_record_settings:
            record_settings.refuse_clashes(records, stated)
            record_settings.refuse_weather(records)
    if used := sorted({name for record in records for name in record.settings}):
        _note(
            f"records have their own {', '.join(used)}; --ignore-record-settings leaves those out"
        )
    return records


def _check_flags(args: argparse.Namespace) -> None:
    if args.show_drafts and (args.json or args.output):
        raise ValueError('--show-drafts is for text; JSON has the same facts under "sources"')
    if args.top_logprobs and not (args.json or args.output):
        raise ValueError("--top-logprobs shows only in JSON: give --json or --output too")
    if args.shard and args.prompts is None:
        raise ValueError("--shard splits a file: give --prompts too")
    k_adapts = args.k is not None if args.scheduler is None else args.scheduler != 0
    if args.shard and args.alignment < 1 and k_adapts:
        raise ValueError(
            "with --alignment, a k that adapts makes a prompt's tokens depend on its batch, so "
            "shards would differ from the whole job: give --scheduler 0"
        )


def _identity(args: argparse.Namespace, settings: dict[str, Any]) -> dict[str, Json]:
    """What a fingerprint covers, beside the prompt and the seed."""
    identity = settings | {
        "model": args.model,
        "dtype": args.dtype,
        "chat": not args.no_chat_template,
    }
    if args.adapter:
        identity["adapter"] = args.adapter
    if args.quantize:
        identity["quantize"] = args.quantize
    if args.compute_dtype:
        identity["compute_dtype"] = args.compute_dtype
    if args.alignment < 1:  # drafts then affect the output
        rounding = [args.quantize_draft] if quantize_draft(args) else []
        identity["drafts"] = [args.draft, args.k, args.scheduler, args.plain, *rounding]
    return identity


def _generate(
    args: argparse.Namespace,
    settings: dict[str, Any],
    records: list[PromptRecord],
    job: Job,
    output: OutputFile | None,
) -> int:
    if not job.indices:
        _note(f"shard {job.shard_name} is empty: the last prompt's index is {len(records) - 1}")
        return 0
    is_sampled = may_sample(settings) or any(may_sample(record.settings) for record in records)
    if (job.n or 1) > 1 and not is_sampled:
        warnings.warn("greedy samples are all the same: give --n a --temperature", stacklevel=1)
    llm = load_llm(args, tune=not args.show_drafts)  # the tuner might draft nothing
    inputs = as_chat([record.prompt for record in records], llm.tokenizer, args)
    if output:
        files = llm.files_digest(with_draft=args.alignment < 1)
        origins = [fingerprint(files, record.stored_settings) for record in records]
        readings = [origins]
        if output.has_origins and not args.ignore_record_settings:
            readings.append([fingerprint(files, one) for one in version_2.settings_of(records)])
        output.require_origins(*readings)
    seeds = _seeds(job, records, output, is_sampled)
    if args.show_drafts:
        _note(" ".join(colored(name, code) for name, code in _COLORS.items()))
    if args.draft_trees and not (args.plain or args.alignment < 1):
        llm.warmup()  # or the first steps would be plain, while the drafter compiles
    shows_drafts = args.show_drafts or args.draft_trees
    if not (args.prompts or args.n or args.json or args.output or shows_drafts):
        return _stream(llm.stream(inputs[0], seed=seeds[0], **settings))

    summary, done = Summary(), output.done if output else set()
    missing = (
        (index, sample, result)
        for index, results in completions(llm, inputs, records, settings, seeds, job.n or 1)
        for sample, result in zip(job.samples, results, strict=True)
        if (index, sample) not in done
    )
    for index, sample, result in missing:
        if result.error and not args.prompts:
            raise ValueError(result.error)
        label = _label(index if args.prompts else None, sample)
        if result.error:
            _note(f"jspec: prompt {label} failed: {printable(result.error)}")
        line = functools.partial(_line, job, (index, sample), records[index], result, seeds[index])
        if output:
            output.append(line(origins[index]))
        elif args.json:
            print(line(None), flush=True)
        elif not result.error:
            text = (
                _by_source(llm, result, settings.get("skip_special_tokens", True))
                if args.show_drafts
                else printable(result.text)
            )
            print(f"[{label}] {text}" if label else text, flush=True)
            if result.draft_trees:
                print(f"\n{result.draft_trees.to_text(wants_color())}\n", flush=True)
        summary.add(result)
    if args.prompts or args.n:
        _note(summary.line(llm.stats().compile_seconds))
    return 1 if summary.failures or (output and output.failures) else 0


def _seeds(
    job: Job, records: list[PromptRecord], output: OutputFile | None, is_sampled: bool
) -> dict[int, int]:
    """For each prompt that lacks a result, the seed that its fingerprint covers."""
    unfinished = job.unfinished(output.done if output else set())
    if job.seed is not None:
        return dict.fromkeys(unfinished, job.seed)
    seeds = dict.fromkeys(unfinished, UNDRAWN)
    seedless = {index for index, record in enumerate(records) if "seed" not in record.settings}
    wanting = seedless.intersection(unfinished)
    stored = output.seeds if output else {}
    if earlier := {index: seed for index, seed in stored.items() if index in seedless}:
        return seeds | continued_seeds(wanting, earlier)
    if is_sampled and wanting:
        seeds |= dict.fromkeys(wanting, drawn := fresh_seed())
        _note(f"drew the seed {drawn}")
    return seeds


def _label(*numbers: int | None) -> str:
    return ".".join(str(number) for number in numbers if number is not None)


def _line(
    job: Job,
    which: ResultId,
    record: PromptRecord,
    result: Completion,
    seed: int,
    origin: str | None,
) -> str:
    index, sample = which
    fields = {
        **_given(index=index, sample=sample, shard=job.shard_name),
        **carried_fields(record.fields),
        "prompt": record.prompt,
        **completion_fields(result),
        "seed": record.settings.get("seed", seed),  # a failure needs it too, for its fingerprint
        **_given(origin=origin),
    }
    return as_line(fields, job.fingerprint(index, seed))


def _given(**fields: Json) -> dict[str, Json]:
    return {name: value for name, value in fields.items() if value is not None}


def _records(args: argparse.Namespace) -> list[PromptRecord]:
    if args.prompts is not None and args.prompt is not None:
        raise ValueError("give a PROMPT or --prompts, not both")
    read = functools.partial(read_records, all_columns=bool(args.json or args.output))
    if records := in_file(read, args):
        return records
    if args.prompt is None and sys.stdin.isatty():
        raise ValueError("give a PROMPT, --prompts FILE, or text on standard input")
    prompt = read_text("-").removesuffix("\n") if args.prompt is None else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty: give a PROMPT or --prompts FILE")
    return [PromptRecord(prompt)]


def _stream(pieces: Generator[str, None, Completion]) -> int:
    try:
        while True:
            print(printable(next(pieces)), end="", flush=True)
    except StopIteration as end:
        result = end.value
    except GenerationError as error:
        print(flush=True)
        raise ValueError(str(error)) from None
    print(flush=True)
    if sys.stderr.isatty():
        stats = result.stats
        _note(
            f"{stats.tokens} tokens, {stats.tokens_per_second:.1f} a second, "
            f"{stats.tokens_per_step:.2f} a step; the first after {stats.time_to_first_token:.2f} s"
        )
    return 0


def _by_source(llm: LLM, result: Completion, skips_special: bool) -> str:
    """A character that spans tokens takes the colour of its last."""
    ids = np.array(result.prompt_token_ids)
    detokenizer, pieces, shown = detokenizer_after(llm.tokenizer, ids, skips_special), [], 0
    for count, (token, source) in enumerate(zip(result.token_ids, result.sources, strict=True), 1):
        detokenizer.add(token)
        end = detokenizer.ready if count < len(result.sources) else len(result.text)
        if piece := result.text[shown:end]:
            pieces.append(colored(piece, _COLORS[source]))
            shown = end
    return "".join(pieces)


def _note(text: str) -> None:
    print(text, file=sys.stderr)
