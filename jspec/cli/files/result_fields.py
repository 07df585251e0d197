"""What a result holds: its completion, and the other fields of its prompt's record."""

import base64
import dataclasses
import datetime
import json
from collections.abc import Mapping

from jspec._internal._types import Json, JsonObject
from jspec.text.results import Completion

# The record has the prompt itself, and the command changes no weights and trains nothing.
_LEFT_OUT = ("prompt_token_ids", "weight_versions", "routed_experts", "kept_tokens")
# Those that only some results have are reserved too, so a field's name doesn't depend on flags.
_RESERVED = {
    *("index", "sample", "shard", "prompt", "origin", "fingerprint"),
    *(field.name for field in dataclasses.fields(Completion) if field.name not in _LEFT_OUT),
}
_NOT_FINITE = {"NaN": None, "Infinity": "Infinity", "-Infinity": "-Infinity"}


def completion_fields(result: Completion) -> JsonObject:
    fields = dataclasses.asdict(result)
    fields["stats"]["tokens_per_step"] = result.stats.tokens_per_step
    if not result.top_logprobs:
        del fields["top_logprobs"]
    if (trees := fields.pop("draft_trees")) is not None:
        fields["draft_trees"] = list(map(dataclasses.asdict, trees))
    return {name: value for name, value in fields.items() if name not in _LEFT_OUT}


def carried_fields(fields: Mapping[str, Json]) -> JsonObject:
    """A record's fields as strict JSON, renamed where they clash with a result's."""
    renamed = {_free_name(name, fields): value for name, value in fields.items()}
    return json.loads(json.dumps(renamed, default=_as_text), parse_constant=_NOT_FINITE.get)


def _free_name(name: str, fields: Mapping[str, Json]) -> str:
    if name in _RESERVED:
        while name in _RESERVED or name in fields:
            name = f"record_{name}"
    return name


def _as_text(value: Json) -> str:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)
