"""What `generate` and `bench` both make of their arguments."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from jspec.sampling import Sampling
from jspec.text.jobs import Call


def call_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `LLM.generate`, checked now rather than after the model has loaded."""
    sampling = [field.name for field in dataclasses.fields(Sampling)]
    names = ["max_new_tokens", "seed", "alignment", "stop", *sampling]
    settings = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    Call(1, **settings)
    return settings


def as_chat(prompts: Sequence[Any], tokenizer: Any, args: argparse.Namespace) -> list[Any]:
    """Makes text the user's message, for a model that has a chat template."""
    wrap = tokenizer.chat_template and not args.no_chat_template
    return [
        [{"role": "user", "content": prompt}]
        if wrap and isinstance(prompt, str) and prompt
        else prompt
        for prompt in prompts
    ]
