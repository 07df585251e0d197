"""`jspec generate`."""

import argparse
import contextlib
import dataclasses
import json
import sys
from collections.abc import Generator
from typing import Any

from jspec.cli.output_file import OutputFile, fingerprint
from jspec.cli.prompt_file import read_text
from jspec.cli.shared import as_chat, call_settings, prompts_in_file, quantize_draft
from jspec.cli.terminal import colored, printable
from jspec.llm import LLM
from jspec.text.prompts import encode
from jspec.text.results import Completion
from jspec.text.tokenizer import detokenizer_after
from jspec.text.transcript import GRAMMAR, TARGET

_COLORS = {TARGET: None, "DraftModel": 32, "DraftHead": 33, "Ngram": 36, "Recycle": 35, GRAMMAR: 34}


def run(args: argparse.Namespace) -> int:
    settings, prompts = call_settings(args), _prompts(args)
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
    fingerprints = [fingerprint(prompt, identity) for prompt in prompts]
    if not args.output:
        return _generate(args, settings, prompts, fingerprints, None)
    with contextlib.closing(OutputFile(args.output, fingerprints)) as output:
        if output.done:
            _note(f"{len(output.done)} of {len(prompts)} results are already in {args.output}")
        return _generate(args, settings, prompts, fingerprints, output)


def _generate(
    args: argparse.Namespace,
    settings: dict[str, Any],
    prompts: list[Any],
    fingerprints: list[str],
    output: OutputFile | None,
) -> int:
    llm = LLM(
        args.model,
        adapter=args.adapter,
        draft_model_uri=args.draft,
        k=args.k,
        scheduler=args.scheduler,
        drafter=None if args.plain else "auto",
        quantize_draft=quantize_draft(args),
        dtype=args.dtype,
        compute_dtype=args.compute_dtype,
        tune=not (args.no_tune or args.show_drafts),  # the tuner might draft nothing
        batch_size=args.batch_size,
    )
    inputs = as_chat(prompts, llm.tokenizer, args)
    if args.show_drafts:
        _note(" ".join(colored(name, code) for name, code in _COLORS.items()))
    if not (args.prompts or args.json or args.output or args.show_drafts):
        return _stream(llm.stream(inputs[0], **settings))

    failures = output.failures if output else 0
    for index, result in llm.as_completed(inputs, skip=output.done if output else (), **settings):
        if result.error and not args.prompts:
            raise ValueError(result.error)
        if result.error:
            failures += 1
            _note(f"jspec: prompt {index} failed: {printable(result.error)}")
        record = {"index": index, "prompt": prompts[index], **_fields(result)}
        line = json.dumps(record | {"fingerprint": fingerprints[index]})
        if output:
            output.append(line)
        elif args.json:
            print(line, flush=True)
        elif not result.error:
            text = (
                _by_source(llm, inputs[index], settings.get("chat_template_kwargs"), result)
                if args.show_drafts
                else printable(result.text)
            )
            print(f"[{index}] {text}" if args.prompts else text, flush=True)
    return 1 if failures else 0


def _fields(result: Completion) -> dict[str, Any]:
    fields = dataclasses.asdict(result)
    fields["stats"]["tokens_per_step"] = result.stats.tokens_per_step
    del fields["prompt_token_ids"]  # the record has the prompt itself
    if not result.top_logprobs:
        del fields["top_logprobs"]
    return fields


def _prompts(args: argparse.Namespace) -> list[Any]:
    if args.prompts is not None and args.prompt is not None:
        raise ValueError("give a PROMPT or --prompts, not both")
    if prompts := prompts_in_file(args):
        return prompts
    if args.prompt is None and sys.stdin.isatty():
        raise ValueError("give a PROMPT, --prompts FILE, or text on standard input")
    prompt = read_text("-").removesuffix("\n") if args.prompt is None else args.prompt
    if not prompt:
        raise ValueError("the prompt is empty: give a PROMPT or --prompts FILE")
    return [prompt]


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


def _by_source(
    llm: LLM, prompt: Any, template_kwargs: dict[str, Any] | None, result: Completion
) -> str:
    """A character that spans tokens takes the colour of its last."""
    ids = encode(llm.tokenizer, prompt, llm._engine.target, template_kwargs).ids
    detokenizer, pieces, shown = detokenizer_after(llm.tokenizer, ids), [], 0
    for count, (token, source) in enumerate(zip(result.token_ids, result.sources, strict=True), 1):
        detokenizer.add(token)
        end = detokenizer.ready if count < len(result.sources) else len(result.text)
        if piece := result.text[shown:end]:
            pieces.append(colored(piece, _COLORS[source]))
            shown = end
    return "".join(pieces)


def _note(text: str) -> None:
    print(text, file=sys.stderr)
