"""`jspec generate`."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Generator, Iterator
from typing import Any

import numpy as np

from jspec.cli.output_file import OutputFile, fingerprint
from jspec.cli.prompt_file import read_records, read_text
from jspec.cli.record_settings import Record, usable
from jspec.cli.shared import as_chat, call_settings, in_file, load_llm, quantize_draft
from jspec.cli.terminal import colored, printable
from jspec.engine.speculation import GRAMMAR
from jspec.llm import LLM
from jspec.models.checkpoints.digest import digest
from jspec.text.results import Completion
from jspec.text.tokenizer import detokenizer_after
from jspec.text.transcript import TARGET

_COLORS = {TARGET: None, "DraftModel": 32, "DraftHead": 33, "Ngram": 36, "Recycle": 35, GRAMMAR: 34}


def run(args: argparse.Namespace) -> int:
    settings = call_settings(args)
    records = _records(args)
    records = (
        [Record(one.prompt) for one in records] if args.ignore_record_settings else usable(records)
    )
    if used := sorted({name for record in records for name in record.settings}):
        _note(
            f"records have their own {', '.join(used)}; --ignore-record-settings leaves those out"
        )
    if args.show_drafts and (args.json or args.output):
        raise ValueError('--show-drafts is for text; JSON has the same facts under "sources"')
    if args.top_logprobs and not (args.json or args.output):
        raise ValueError("--top-logprobs shows only in JSON: give --json or --output too")
    identity = settings | {
        "model": args.model,
        "dtype": args.dtype,
        "chat": not args.no_chat_template,
    }
    if args.adapter:
        identity["adapter"] = args.adapter
    if args.compute_dtype:
        identity["compute_dtype"] = args.compute_dtype
    if args.alignment < 1:  # drafts then shape the output
        rounding = [args.quantize_draft] if quantize_draft(args) else []
        identity["drafts"] = [args.draft, args.k, args.scheduler, args.plain, *rounding]
    fingerprints = [fingerprint(record.prompt, identity) for record in records]
    if not args.output:
        return _generate(args, settings, records, fingerprints, None)
    with contextlib.closing(OutputFile(args.output, fingerprints)) as output:
        if output.done:
            _note(f"{len(output.done)} of {len(records)} results are already in {args.output}")
        return _generate(args, settings, records, fingerprints, output)


def _generate(
    args: argparse.Namespace,
    settings: dict[str, Any],
    records: list[Record],
    fingerprints: list[str],
    output: OutputFile | None,
) -> int:
    llm = load_llm(args, tune=not args.show_drafts)  # the tuner might draft nothing
    inputs = as_chat([record.prompt for record in records], llm.tokenizer, args)
    if output:
        files = digest(*llm._sources(with_draft=args.alignment < 1))
        origins = [fingerprint(files, record.settings) for record in records]
        output.require_origins(origins)
    if args.show_drafts:
        _note(" ".join(colored(name, code) for name, code in _COLORS.items()))
    if not (args.prompts or args.json or args.output or args.show_drafts):
        return _stream(llm.stream(inputs[0], **settings))

    failures = output.failures if output else 0
    for index, result in _completed(
        llm, inputs, records, settings, output.done if output else set()
    ):
        if result.error and not args.prompts:
            raise ValueError(result.error)
        if result.error:
            failures += 1
            _note(f"jspec: prompt {index} failed: {printable(result.error)}")
        record = {"index": index, "prompt": records[index].prompt, **_fields(result)}
        record |= {"origin": origins[index]} if output else {}
        line = json.dumps(record | {"fingerprint": fingerprints[index]}, default=str)
        if output:
            output.append(line)
        elif args.json:
            print(line, flush=True)
        elif not result.error:
            text = (
                _by_source(llm, result, settings.get("skip_special_tokens", True))
                if args.show_drafts
                else printable(result.text)
            )
            print(f"[{index}] {text}" if args.prompts else text, flush=True)
    return 1 if failures else 0


def _completed(
    llm: LLM, inputs: list[Any], records: list[Record], shared: dict[str, Any], done: set[int]
) -> Iterator[tuple[int, Completion]]:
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
    yield from llm.as_completed(inputs, skip=done | seeded, **settings)
    if seeded:
        settings["seed"] = [one["seed"] for one in own]
        yield from llm.as_completed(inputs, skip=set(range(len(own))) - (seeded - done), **settings)


def _merged(shared: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    merged, name = shared | own, "chat_template_kwargs"
    if isinstance(own.get(name), dict):
        merged[name] = shared.get(name, {}) | own[name]
    return merged


def _fields(result: Completion) -> dict[str, Any]:
    fields = dataclasses.asdict(result)
    fields["stats"]["tokens_per_step"] = result.stats.tokens_per_step
    del fields["prompt_token_ids"]  # the record has the prompt itself
    del fields["weight_versions"]  # the command never changes them
    if not result.top_logprobs:
        del fields["top_logprobs"]
    return fields


def _records(args: argparse.Namespace) -> list[Record]:
    if args.prompts is not None and args.prompt is not None:
        raise ValueError("give a PROMPT or --prompts, not both")
    if records := in_file(read_records, args):
        return records
    if args.prompt is None and sys.stdin.isatty():
        raise ValueError("give a PROMPT, --prompts FILE, or text on standard input")
    prompt = read_text("-").removesuffix("\n") if args.prompt is None else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty: give a PROMPT or --prompts FILE")
    return [Record(prompt)]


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
