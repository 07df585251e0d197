"""How version 2 of result files read a record's settings, since its `origin` is their digest."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

from jspec.cli.files.record_settings import NAMES, TEMPLATE, PromptRecord, checked
from jspec.text.spellings import SYNONYMS


def settings_of(records: Sequence[PromptRecord]) -> list[dict[str, Any]]:
    """It knew fewer spellings, and left out each value that it couldn't use."""
    read = [PromptRecord(one.prompt, _settings_in(one.stored or one)) for one in records]
    return [record.settings for record in checked(read)]


def _settings_in(record: PromptRecord) -> dict[str, Any]:
    fields = {title.strip().casefold(): value for title, value in record.fields.items()}
    settings = {}
    for name in (name for name in NAMES if fields.get(name) not in (None, "")):
        value = fields[name]
        is_text = name == "regex" or (name == "stop" and not str(value).startswith('["'))
        if isinstance(value, str) and not is_text:
            with contextlib.suppress(ValueError, RecursionError):
                value = json.loads(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if name == "logit_bias" and isinstance(value, dict):
            value = {int(key) if str(key).isdecimal() else key: x for key, x in value.items()}
        settings[SYNONYMS.get(name, name)] = value
    if isinstance(options := settings.get(TEMPLATE, {}), dict) and "tools" in settings:
        settings[TEMPLATE] = options | {"tools": settings["tools"]}
    settings.pop("tools", None)
    return settings
