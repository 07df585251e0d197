"""From the arguments of `jspec train` to a finished head."""

import argparse
import contextlib
import json
import math
import shlex
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from jspec import models
from jspec._internal import _checks, _device, _files
from jspec._internal._types import JsonObject
from jspec.cli.files.job import fingerprint
from jspec.cli.files.prompt_file import read_prompts
from jspec.cli.files.seeds import fresh_seed
from jspec.cli.shared import as_chat
from jspec.cli.terminal import printable
from jspec.cli.train.timed_training import PromptSplit, Recipe, TimedTraining
from jspec.cli.train.work_folder import WorkFolder, read_record
from jspec.heads.training.trainer import longest_text
from jspec.models.checkpoints.companions import tokenizer_source
from jspec.models.checkpoints.digest import digest
from jspec.models.checkpoints.source import Source
from jspec.models.protocol import Model
from jspec.text.chat import checked_template_kwargs
from jspec.text.prompts import Prompt, encode
from jspec.text.tokenizer import Tokenizer, load_tokenizer, turn_ends

_MOST_PROMPTS_A_MINUTE = 3000  # more than can be answered, and a second's tokenizing


def run(args: argparse.Namespace) -> int:
    began, output = time.monotonic(), Path(args.output).expanduser()
    if not 0 < args.minutes < math.inf:
        raise ValueError(f"--minutes must be above 0, got {args.minutes}")
    _checks.count("--max-new-tokens", args.max_new_tokens, 2)
    _checks.count("--batch-size", args.batch_size)
    if args.seed is not None:
        _checks.count("--seed", args.seed, 0, 2**32 - 1)
    checked_template_kwargs(args.chat_template_kwargs)
    prompts = read_prompts(args.prompts, args.field)
    with _alone_in(output):
        _train(args, prompts, output, began)
    print(printable(_advice(args, output)))
    return 0


def _train(args: argparse.Namespace, prompts: list[Prompt], output: Path, began: float) -> None:
    identity: JsonObject = {
        "model": args.model,
        "adapter": args.adapter,
        "kind": args.kind,
        "type of device": "CPU" if _device.is_cpu() else "accelerator",  # it sizes the head
        "set of prompts": fingerprint(prompts, {}),
        "chat template": [args.no_chat_template, args.chat_template_kwargs],
    }
    if args.seed is not None:
        identity["seed"] = args.seed
    earlier = read_record(output, identity)
    if earlier.seconds:
        _say(f"going on from {earlier.seconds / 60:.1f} minutes of earlier work in {output}")
    if (seed := earlier.identity.get("seed")) is None:
        seed = fresh_seed()
        _say(f"drew the seed {seed}")
    identity["seed"] = seed

    source, adapter = Source(args.model), Source(args.adapter) if args.adapter else None
    target = models.load(source, args.dtype, compute_dtype=args.compute_dtype, adapter=adapter)
    tokenizer = load_tokenizer(tokenizer_source(source, adapter))
    identity["checkpoint under the model's name"] = digest(source, *filter(None, [adapter]))
    ends = [*target.eos_ids, *turn_ends(tokenizer, target.eos_ids, bool(tokenizer.chat_template))]
    recipe = Recipe(args.kind, 60 * args.minutes, args.max_new_tokens, ends, args.batch_size, seed)
    # A file may be sorted by topic, and the time may allow only its start.
    order = np.random.default_rng(seed).permutation(len(prompts))
    chosen = order[: _MOST_PROMPTS_A_MINUTE * math.ceil(args.minutes)]
    split = PromptSplit.split(_encoded({n: prompts[n] for n in chosen}, tokenizer, target, args))
    work = WorkFolder(output, identity, began)
    training = TimedTraining(target, split, recipe, work, _say)
    training.write_answers()
    training.train(output)
    work.remove()


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / ".lock"
    with path.open("w") as file:
        _files.lock(file.fileno(), folder)
        try:
            yield
        finally:
            with contextlib.suppress(OSError):  # Windows can't remove an open file
                path.unlink()


def _advice(args: argparse.Namespace, folder: Path) -> str:
    words = ["jspec", "generate", args.model, "--draft", str(folder)]
    words += ["--adapter", args.adapter] if args.adapter else []
    adapter = f", adapter={args.adapter!r}" if args.adapter else ""
    words += ["--no-chat-template"] * args.no_chat_template
    if args.chat_template_kwargs:
        words += ["--chat-template-kwargs", json.dumps(args.chat_template_kwargs)]
    return (
        f"The head is in {folder}. To use it:\n\n"
        f"    {shlex.join(words)} PROMPT\n"
        f"    llm = jspec.LLM({args.model!r}{adapter}, draft_model_uri={str(folder)!r})"
    )


def _encoded(
    prompts: dict[int, Prompt], tokenizer: Tokenizer, target: Model, args: argparse.Namespace
) -> list[np.ndarray]:
    """The token ids of the prompts that leave room for an answer."""
    encoded, faults = [], []
    for index, prompt in zip(
        prompts, as_chat(list(prompts.values()), tokenizer, args), strict=True
    ):
        try:
            ids = encode(tokenizer, prompt, target, args.chat_template_kwargs).ids
            if len(ids) >= longest_text(target):
                raise ValueError(f"its {len(ids)} tokens leave no room for an answer to learn")
            encoded.append(ids)
        except (TypeError, ValueError) as error:
            faults.append(f"prompt {index}: {error}")
    if faults:
        _say(f"left out {len(faults)} of {len(prompts)} prompts, such as {faults[0]}")
    return encoded


def _say(text: str) -> None:
    print(printable(text), file=sys.stderr, flush=True)
