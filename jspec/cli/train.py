"""`jspec train`."""

import argparse
import math
import shlex
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

from jspec import _checks, models
from jspec.cli.output_file import fingerprint
from jspec.cli.prompt_file import read_prompts
from jspec.cli.shared import as_chat
from jspec.cli.terminal import printable
from jspec.heads.trainer import LONGEST_TEXT
from jspec.models.checkpoints.source import Source
from jspec.text.chat import checked_template_kwargs
from jspec.text.prompts import encode
from jspec.text.tokenizer import load_tokenizer
from jspec.training.folder import WorkFolder, read_record
from jspec.training.run import Prompts, Recipe, Run


def run(args: argparse.Namespace) -> int:
    began, output = time.monotonic(), Path(args.output).expanduser()
    if not 0 < args.minutes < math.inf:
        raise ValueError(f"--minutes must be above 0, got {args.minutes}")
    _checks.count("--max-new-tokens", args.max_new_tokens, 2)
    _checks.count("--batch-size", args.batch_size)
    _checks.count("--seed", args.seed, 0)
    checked_template_kwargs(args.chat_template_kwargs)
    prompts = read_prompts(args.prompts, args.field)
    identity = {
        "model": args.model,
        "kind": args.kind,
        "seed": args.seed,
        "set of prompts": fingerprint(prompts, {}),
        "chat template": [args.no_chat_template, args.chat_template_kwargs],
    }
    if spent := read_record(output, identity).seconds:
        _say(f"going on from {spent / 60:.1f} minutes of earlier work in {output}")

    source = Source(args.model)
    target = models.load(source, args.dtype, compute_dtype=args.compute_dtype)
    tokenizer = load_tokenizer(source)
    ends = [*target.eos_ids, *filter(None, [tokenizer.chat_template and tokenizer.eos_token_id])]
    recipe = Recipe(
        args.kind, 60 * args.minutes, args.max_new_tokens, ends, args.batch_size, args.seed
    )
    encoded = _encoded(as_chat(prompts, tokenizer, args), tokenizer, target, args)
    split = Prompts.split(encoded, args.seed)
    work = WorkFolder(output, identity, began)
    training = Run(target, split, recipe, work, _say)
    training.write_answers()
    training.train(output)
    work.remove()

    model, folder = args.model, str(output)
    print(
        printable(
            f"The head is in {folder}. To use it:\n\n"
            f"    jspec generate {shlex.quote(model)} --draft {shlex.quote(folder)} PROMPT\n"
            f"    llm = jspec.LLM({model!r}, draft_model_uri={folder!r})"
        )
    )
    return 0


def _encoded(
    prompts: list[Any], tokenizer: Any, target: Any, args: argparse.Namespace
) -> list[np.ndarray]:
    """Those that leave room for an answer."""
    encoded, faults = [], []
    for index, prompt in enumerate(prompts):
        try:
            ids = encode(tokenizer, prompt, target, args.chat_template_kwargs).ids
            if len(ids) >= min(target.max_length, LONGEST_TEXT):
                raise ValueError(f"its {len(ids)} tokens leave no room for an answer to learn")
            encoded.append(ids)
        except (TypeError, ValueError) as error:
            faults.append(f"prompt {index}: {error}")
    if faults:
        _say(f"left out {len(faults)} of {len(prompts)} prompts, such as {faults[0]}")
    return encoded


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
