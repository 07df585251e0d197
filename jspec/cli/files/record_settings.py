"""The settings that a record of a prompt file gives for its own prompt."""

import ast
import contextlib
import dataclasses
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jspec._internal._types import Json
from jspec.cli.shared import check_settings
from jspec.sampling import SAMPLING_SETTINGS, Sampling
from jspec.text.prompts import Prompt
from jspec.text.spellings import SYNONYMS

_FRACTIONS = [name for name, usual in vars(Sampling()).items() if usual.dtype.kind == "f"]
NAMES = (
    *SYNONYMS,
    *SAMPLING_SETTINGS,
    *("max_new_tokens", "seed", "stop", "regex", "json_schema", "logit_bias"),
    *("tools", "chat_template_kwargs"),
)
_CONSTRAINTS = ("regex", "json_schema")
TEMPLATE = "chat_template_kwargs"
_HOTTEST = 2  # the highest temperature that OpenAI's protocol takes
_ADVICE = (
    "If that field is only data, give --ignore-record-settings; "
    "if it is meant, --prefer-record-settings"
)
_GAPS = ("", "na", "n/a", "nan", "none", "null")  # as R, pandas and people write an empty cell
_MAY_BE_THOUSANDS = re.compile(r"[1-9]\d{0,2}\.\d{3}")  # 2.000 is two thousand in much of Europe


@dataclasses.dataclass(frozen=True)
class PromptRecord:
    """A prompt, with what its file says about it.

    Attributes:
        settings: its own, for `LLM.generate`.
        where: the file, and the line or the record.
        fields: all but the prompt.
        faults: by name, why a value that was taken out of `settings` can't be one.
        stored: the record with the nulls that Parquet filled in. Digests are taken of that, since
            stored results were.
    """

    prompt: Prompt
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    where: str = ""
    fields: dict[str, Json] = dataclasses.field(default_factory=dict)
    faults: dict[str, str] = dataclasses.field(default_factory=dict)
    stored: "PromptRecord | None" = None

    @property
    def stored_prompt(self) -> Prompt:
        return (self.stored or self).prompt

    @property
    def stored_settings(self) -> dict[str, Any]:
        return {name: (self.stored or self).settings[name] for name in self.settings}


def setting_name(title: str) -> str:
    """A sheet's column may be headed `Max tokens` or `Top-p`."""
    return re.sub("[ -]", "_", title.strip().casefold())


def settings_in(fields: Iterable[tuple[str, Json]]) -> dict[str, Any]:
    """In jspec's spelling, and not yet checked."""
    settings: dict[str, Any] = {}
    for title, given in fields:
        written = setting_name(title)
        if written not in NAMES or (value := _value(written, given)) is None:
            continue
        name = SYNONYMS.get(written, written)
        if settings.setdefault(name, value) != value:
            settings[name] = [settings[name], value]  # which fails, as it is not one value
    if isinstance(options := settings.get(TEMPLATE, {}), dict) and "tools" in settings:
        settings[TEMPLATE] = options | {"tools": settings["tools"]}
    settings.pop("tools", None)
    return settings


def _value(name: str, given: Json) -> Json:
    """None for a gap. Tables hold numbers, lists and objects as text."""
    value = given
    if isinstance(given, str):
        if name == "regex" or (name == "stop" and not given.startswith(('["', "['", "[]"))):
            return given or None
        if given.strip().casefold() in _GAPS:
            return None
        if name not in _FRACTIONS and _MAY_BE_THOUSANDS.fullmatch(given.strip()):
            return given  # which is then refused as no integer
        value = _parsed(given.replace(",", ".") if name in _FRACTIONS else given)
    if isinstance(value, float):  # as a column with gaps has them
        return None if math.isnan(value) else int(value) if value.is_integer() else value
    if name == "logit_bias" and isinstance(value, dict):
        return {int(key) if str(key).isdecimal() else key: bias for key, bias in value.items()}
    return value


def _parsed(text: str) -> Json:
    def as_pandas_writes(text: str) -> Json:
        return json.loads(json.dumps(ast.literal_eval(text)))

    is_nested = text.lstrip().startswith(("[", "{"))
    for parse in (json.loads, as_pandas_writes) if is_nested else (int, float):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(text)
    return text


def checked(records: Sequence[PromptRecord]) -> list[PromptRecord]:
    """Moves each value that can't be a setting from `settings` to `faults`."""
    known: dict[tuple[str, str], str | None] = {}

    def fault(name: str, value: Json) -> str | None:
        if (key := (name, repr(value))) not in known:
            is_several = isinstance(value, list) and name != "stop"
            several = f"{name} must be one value, got {value!r:.60}"
            known[key] = several if is_several else fault_in({name: value})
        return known[key]

    def sorted_out(record: PromptRecord) -> PromptRecord:
        faults = {name: why for name, x in record.settings.items() if (why := fault(name, x))}
        sound = {name: value for name, value in record.settings.items() if name not in faults}
        return dataclasses.replace(record, settings=sound, faults=faults)

    return list(map(sorted_out, records))


def fault_in(settings: Mapping[str, Any], vocab_size: int | None = None) -> str | None:
    try:
        check_settings({"temperature": 1.0, **settings}, vocab_size)
    except (TypeError, ValueError) as error:
        return str(error)
    return None


def _plain_data(records: Sequence[PromptRecord]) -> set[str]:
    """The names that every record uses for something else, as some data sets do `seed`."""
    return set.intersection(*(set(record.faults) for record in records)).difference(_CONSTRAINTS)


def without_plain_data(records: Sequence[PromptRecord]) -> list[PromptRecord]:
    names = _plain_data(records)
    return [
        dataclasses.replace(one, faults={k: why for k, why in one.faults.items() if k not in names})
        for one in records
    ]


def refuse_plain_data(records: Sequence[PromptRecord]) -> None:
    """Every record would fail for the same field."""
    if names := _plain_data(records):
        raise ValueError(
            f"{records[0].where}: {records[0].faults[min(names)]}. No record's {min(names)} can "
            "be a setting: rename that field, or give --ignore-record-settings"
        )


def refuse_clashes(records: Sequence[PromptRecord], flags: Mapping[str, Any]) -> None:
    """A field that contradicts a stated flag may be meant, or be data: a day's `temperature`."""
    for record in records:
        for name, own in record.settings.items():
            if flags.get(name) not in (None, []) and _differ(name, own, flags[name]):
                raise ValueError(
                    f"{record.where}: its {name} of {own!r:.60} clashes with "
                    f"--{name.replace('_', '-')} {flags[name]!r:.60}. {_ADVICE}"
                )


def refuse_weather(records: Sequence[PromptRecord]) -> None:
    """At such a temperature a model writes noise, so the field is most likely data."""
    for record in records:
        if (temperature := record.settings.get("temperature", 0)) > _HOTTEST:
            raise ValueError(
                f"{record.where}: its temperature of {temperature} is above {_HOTTEST}. {_ADVICE}"
            )


def _differ(name: str, own: Any, flag: Any) -> bool:
    if name == TEMPLATE:
        return any(own[key] != flag[key] for key in own.keys() & flag.keys())
    if name == "stop":
        return set(stop_list(own)) != set(flag)
    return own != flag


def stop_list(stop: str | list[str] | None) -> list[str]:
    return [stop] if isinstance(stop, str) else stop or []


def merged(flags: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A record's own settings come before the flags."""
    settings = {**flags, **own}
    if TEMPLATE in own:
        settings[TEMPLATE] = flags.get(TEMPLATE, {}) | own[TEMPLATE]
    return settings
