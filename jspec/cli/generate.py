"""`jspec generate`."""

import argparse
import contextlib
import dataclasses
import functools
import sys
import warnings
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from jspec._types import Json
from jspec.cli.job import Job, ResultId
from jspec.cli.output_file import OutputFile, as_line, fingerprint
from jspec.cli.prompt_file import read_records, read_text
from jspec.cli.record_settings import PromptRecord, usable
from jspec.cli.result_fields import carried_fields, completion_fields
from jspec.cli.shared import (
    as_chat,
    call_settings,
    check_settings,
    in_file,
    load_llm,
    quantize_draft,
)
from jspec.cli.summary import Summary
from jspec.cli.terminal import colored, printable
from jspec.engine.speculation import GRAMMAR
from jspec.llm import LLM
from jspec.models.checkpoints.digest import digest
from jspec.text.prompts import Prompt
from jspec.text.results import Completion
from jspec.text.tokenizer import detokenizer_after
from jspec.text.transcript import TARGET

_COLORS = {
    TARGET: None,
    "DraftModel": 32,
    "SelfDraft": 32,
    "DraftHead": 33,
    "Ngram": 36,
    "Recycle": 35,
    GRAMMAR: 34,
}


def run(args: argparse.Namespace) -> int:
    settings = call_settings(args)
    check_settings(settings | {"n": args.n})
    _check_flags(args)
    records = _records(args)
    if args.ignore_record_settings:
        records = [dataclasses.replace(record, settings={}) for record in records]
    records = usable(records)
    if used := sorted({name for record in records for name in record.settings}):
        _note(
            f"records have their own {', '.join(used)}; --ignore-record-settings leaves those out"
        )
    if (args.n or 1) > 1 and not (
        args.temperature or args.generation_config or "temperature" in used
    ):
        warnings.warn("greedy samples are all the same: give --n a --temperature", stacklevel=1)
    identity = _identity(args, settings)
    fingerprints = [fingerprint(record.prompt, identity) for record in records]
    job = Job(fingerprints, args.n, args.shard or (0, 1))
    if not args.output:
        return _generate(args, settings, records, job, None)
    with contextlib.closing(OutputFile(args.output, job)) as output:
        if output.done:
            _note(f"{len(output.done)} of {len(job)} results are already in {args.output}")
        return _generate(args, settings, records, job, output)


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
    """What a fingerprint covers, beside the prompt."""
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
    llm = load_llm(args, tune=not args.show_drafts)  # the tuner might draft nothing
    inputs = as_chat([record.prompt for record in records], llm.tokenizer, args)
    if output:
        files = digest(*llm._sources(with_draft=args.alignment < 1))
        origins = [fingerprint(files, record.settings) for record in records]
        output.require_origins(origins)
    if args.show_drafts:
        _note(" ".join(colored(name, code) for name, code in _COLORS.items()))
    if not (args.prompts or args.n or args.json or args.output or args.show_drafts):
        return _stream(llm.stream(inputs[0], **settings))

    summary, done = Summary(), output.done if output else set()
    for (index, sample), result in _missing(llm, inputs, records, settings, job, done):
        if result.error and not args.prompts:
            raise ValueError(result.error)
        label = _label(index if args.prompts else None, sample)
        if result.error:
            _note(f"jspec: prompt {label} failed: {printable(result.error)}")
        if output:
            output.append(_line(job, (index, sample), records[index], result, origins[index]))
        elif args.json:
            print(_line(job, (index, sample), records[index], result, None), flush=True)
        elif not result.error:
            text = (
                _by_source(llm, result, settings.get("skip_special_tokens", True))
                if args.show_drafts
                else printable(result.text)
            )
            print(f"[{label}] {text}" if label else text, flush=True)
        summary.add(result)
    if args.prompts or args.n:
        _note(summary.line(llm.stats().compile_seconds))
    return 1 if summary.failures or (output and output.failures) else 0


def _missing(
    llm: LLM,
    inputs: list[Prompt],
    records: list[PromptRecord],
    settings: dict[str, Any],
    job: Job,
    done: set[ResultId],
) -> Iterator[tuple[ResultId, Completion]]:
    """The job's results that aren't `done`, as they finish."""
    # Other shards' prompts are skipped rather than removed, since noise follows the index.
    skip = set(range(len(records))) - job.unfinished(done)
    for index, results in _completed(llm, inputs, records, settings | {"n": job.n or 1}, skip):
        for sample, result in zip(job.samples, results, strict=True):
            if (index, sample) not in done:
                yield (index, sample), result


def _completed(
    llm: LLM,
    inputs: list[Prompt],
    records: list[PromptRecord],
    shared: dict[str, Any],
    skip: set[int],
) -> Iterator[tuple[int, Any]]:
    """A record's own settings come before the flags."""
    own = [_merged(shared, record.settings) for record in records]
    varying = {name for record in records for name in record.settings} - {"seed"}
    settings: dict[str, Any] = shared | {name: [one.get(name) for one in own] for name in varying}
    if varying and not shared.get("generation_config"):
        settings.setdefault("temperature", 0)  # so that one record's filter doesn't stop the job
    if "stop" in varying:
        settings["stop"] = [
            [stop] if isinstance(stop, str) else stop or [] for stop in settings["stop"]
        ]
    # A call's one seed is folded with each index, and a prompt's own seed isn't.
    seeded = {index for index, record in enumerate(records) if "seed" in record.settings}
    yield from llm.as_completed(inputs, skip=skip | seeded, **settings)
    if seeded:
        settings["seed"] = [one["seed"] for one in own]
        yield from llm.as_completed(inputs, skip=set(range(len(own))) - (seeded - skip), **settings)


def _merged(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged, name = shared | own, "chat_template_kwargs"
    if isinstance(own.get(name), dict):
        merged[name] = shared.get(name, {}) | own[name]
    return merged


def _label(*numbers: int | None) -> str:
    return ".".join(str(number) for number in numbers if number is not None)


def _line(
    job: Job, which: ResultId, record: PromptRecord, result: Completion, origin: str | None
) -> str:
    index, sample = which
    fields = {
        **_given(index=index, sample=sample, shard=job.shard_name),
        **carried_fields(record.fields),
        "prompt": record.prompt,
        **completion_fields(result),
        **_given(origin=origin),
    }
    return as_line(fields, job.fingerprints[index])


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
    print(flush=True)
    if result.error:
        raise ValueError(result.error)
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
