"""The settings that a record of a prompt file gives for its own prompt."""

import contextlib
import dataclasses
import json
import warnings
from collections.abc import Mapping
from typing import Any

from jspec._types import Json
from jspec.cli.shared import check_settings
from jspec.text.prompts import Prompt

_SPELLINGS = {
    "max_tokens": "max_new_tokens",
    "max_completion_tokens": "max_new_tokens",
    "min_tokens": "min_new_tokens",
}
NAMES = (
    *_SPELLINGS,
    *("max_new_tokens", "seed", "stop", "regex", "json_schema", "logit_bias"),
    *("temperature", "top_k", "top_p", "min_p", "min_new_tokens"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("tools", "chat_template_kwargs"),
)
_TEXT = ("regex", "stop")


@dataclasses.dataclass(frozen=True)
class PromptRecord:
    prompt: Prompt
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)  # for `LLM.generate`
    where: str = ""
    fields: dict[str, Json] = dataclasses.field(default_factory=dict)  # all but the prompt


def settings_in(fields: Mapping[str, Json]) -> dict[str, Any]:
    """In jspec's spelling, and not yet checked. Tables hold numbers and JSON as text."""
    settings = {}
    for name in (name for name in NAMES if fields.get(name) not in (None, "")):
        value = fields[name]
        if isinstance(value, str) and (name not in _TEXT or (name, value[:2]) == ("stop", '["')):
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, float) and value.is_integer():  # as in a column with gaps
            value = int(value)
        if name == "logit_bias" and isinstance(value, dict):
            value = {int(key) if key.isdecimal() else key: bias for key, bias in value.items()}
        settings[_SPELLINGS.get(name, name)] = value
    if (
        isinstance(options := settings.get("chat_template_kwargs", {}), dict)
        and "tools" in settings
    ):
        settings["chat_template_kwargs"] = options | {"tools": settings["tools"]}
    settings.pop("tools", None)
    return settings


def usable(records: list[PromptRecord]) -> list[PromptRecord]:
    """Data sets use names such as `seed` for other things too, so a bad value only warns."""
    faults: dict[tuple[str, str], str | None] = {}
    checked, warned = [], set()
    for record in records:
        kept = {}
        for name, value in record.settings.items():
            if (key := (name, repr(value))) not in faults:
                faults[key] = _fault(name, value)
            if faults[key] is None:
                kept[name] = value
            elif name not in warned:
                warned.add(name)
                warnings.warn(
                    f"{record.where}: {faults[key]}. Such values are ignored", stacklevel=1
                )
        checked.append(dataclasses.replace(record, settings=kept))
    return checked


def _fault(name: str, value: Json) -> str | None:
    if isinstance(value, list) and name != "stop":
        return f"{name} must be one value"
    try:
        check_settings({"max_new_tokens": 1, "temperature": 1.0, name: value})
    except (TypeError, ValueError) as error:
        return str(error)
    return None
