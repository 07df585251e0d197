"""What `generate` and `bench` both make of their arguments."""

import argparse
import dataclasses
from collections.abc import Sequence
from typing import Any

from jspec.cli.prompt_file import read_prompts
from jspec.sampling import Sampling
from jspec.text.call import Call
from jspec.text.tokenizer import Tokenizer


def call_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `LLM.generate`, checked now rather than after the model has loaded."""
    sampling = [field.name for field in dataclasses.fields(Sampling)]
    names = ["max_new_tokens", "seed", "alignment", "stop", "chat_template_kwargs", *sampling]
    names += ["logit_bias", "regex", "json_schema", "logprobs", "top_logprobs"]
    settings = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    Call(1, **settings)
    return settings


def quantize_draft(args: argparse.Namespace) -> Any:
    return False if args.quantize_draft == "off" else args.quantize_draft


def prompts_in_file(args: argparse.Namespace) -> list[Any] | None:
    if args.prompts is not None:
        return read_prompts(args.prompts, args.field)
    if args.field is not None:
        raise ValueError("--field names a key or column of a file: give --prompts too")
    return None


def as_chat(prompts: Sequence[Any], tokenizer: Tokenizer, args: argparse.Namespace) -> list[Any]:
    """Makes text the user's message, for a model that has a chat template."""
    template = getattr(tokenizer, "chat_template", None) or (args.chat_template_kwargs or {}).get(
        "chat_template"
    )
    wrap = template and not args.no_chat_template
    return [
        [{"role": "user", "content": prompt}]
        if wrap and isinstance(prompt, str) and prompt
        else prompt
        for prompt in prompts
    ]
