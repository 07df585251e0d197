"""Argument handling that several commands share."""

import argparse
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

from jspec.llm import LLM
from jspec.llm.call import Call
from jspec.sampling import SAMPLING_SETTINGS
from jspec.text.prompts import Prompt
from jspec.text.tokenizer import Tokenizer

T = TypeVar("T")


def load_llm(
    args: argparse.Namespace,
    tune: bool = True,
    generation_config: bool = False,
    seed: int | None = None,
    **settings: Any,
) -> LLM:
    drafts: dict[str, Any] = draft_settings(args) | ({"drafter": None} if args.plain else {})
    return LLM(
        args.model,
        adapter=args.adapter,
        quantize=args.quantize,
        k=args.k,
        scheduler=args.scheduler,
        **drafts,
        dtype=args.dtype,
        compute_dtype=args.compute_dtype,
        tune=tune and not args.no_tune,
        batch_size=args.batch_size,
        generation_config=generation_config,
        kv_cache_bytes=args.kv_cache_bytes,
        seed=seed,
        **settings,
    )


def call_settings(args: argparse.Namespace) -> dict[str, Any]:
    """The keywords for `LLM.generate`, checked now rather than after the model has loaded."""
    names = ["max_new_tokens", "seed", "alignment", "stop", "chat_template_kwargs"]
    names += [*SAMPLING_SETTINGS, "logit_bias", "regex", "json_schema", "logprobs", "top_logprobs"]
    names += ["skip_special_tokens", "generation_config", "draft_trees"]
    settings = {name: value for name in names if (value := getattr(args, name, None)) is not None}
    check_settings(settings)
    return settings


def check_settings(settings: Mapping[str, Any], vocab_size: int | None = None) -> None:
    rest = dict(settings)
    # The model's own file may give the temperature that a filter needs.
    defaults = {"temperature": 1.0} if rest.pop("generation_config", False) else None
    call = Call(1, rest.pop("max_new_tokens", 1), defaults, **rest)
    if vocab_size is not None:
        call.require_fit(vocab_size)


def may_sample(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("temperature") or settings.get("generation_config"))


def draft_settings(args: argparse.Namespace) -> dict[str, Any]:
    """`--draft self` means self-drafting, unless a folder has that name."""
    is_self = args.draft == "self" and not (os.path.isdir("self") or getattr(args, "plain", False))
    draft = {"drafter": "self"} if is_self else {"draft_model_uri": args.draft}
    return draft | {"quantize_draft": quantize_draft(args)}


def quantize_draft(args: argparse.Namespace) -> Any:
    return False if args.quantize_draft == "off" else args.quantize_draft


def in_file(read: Callable[[str, str | None], list[T]], args: argparse.Namespace) -> list[T] | None:
    if args.prompts is not None:
        return read(args.prompts, args.field)
    if args.field is not None:
        raise ValueError("--field names a key or column of a file: give --prompts too")
    return None


def as_chat(
    prompts: Sequence[Prompt], tokenizer: Tokenizer, args: argparse.Namespace
) -> list[Prompt]:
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
