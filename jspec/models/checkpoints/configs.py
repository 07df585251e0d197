"""From a checkpoint's config files to its architecture and the decoder's `Config`."""

import copy
import dataclasses
import hashlib
import json

from jspec._internal._transformers import import_transformers, parse_config
from jspec._internal._types import Json, JsonObject
from jspec.models.checkpoints import companions, rope_scaling
from jspec.models.checkpoints.architectures import ARCHITECTURES, MULTIMODAL, NESTED
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.formats import QUANTIZATION_KEYS, format_of
from jspec.models.checkpoints.generation import bans_in
from jspec.models.checkpoints.source import Source
from jspec.models.config import Config

FORMAT_VERSION = 1  # of what `save` writes
GENERATION = "generation_config.json"
MERGED_ADAPTER = "jspec_merged_adapter"  # in config.json, if the weights include one
# How a file was written, and what `save` writes anew.
_INCIDENTAL = {
    *("_from_model_config", "_name_or_path", "architectures", "auto_map", "dtype", "eos_token_id"),
    *("jspec_format_version", "output_attentions", "output_hidden_states", "tie_word_embeddings"),
    *("torch_dtype", "transformers.js_config", "transformers_version", "use_cache", "vocab_size"),
    MERGED_ADAPTER,
}


def read_config(source: Source) -> tuple[Architecture, Config]:
    stored = source.read_json("config.json")
    if stored is None:
        companions.refuse_adapter(source)
        raise source.why_missing("config.json", f"model not found: {source} has no config.json")
    if companions.is_draft_head(stored):
        raise companions.draft_head_error(source)
    format_of(source, stored)  # so that it is refused before the weights are downloaded
    if (version := stored.get("jspec_format_version", 1)) not in range(FORMAT_VERSION + 1):
        raise CheckpointError(f"{source} has format version {version}, which needs a newer jspec")
    text = rope_scaling.with_stated_base(_text_settings(stored))
    text = {name: value for name, value in text.items() if name not in QUANTIZATION_KEYS}
    architecture, config, parsed = configure(source, text)
    generation = source.read_json(GENERATION)
    source.refuse_if_hidden(GENERATION)
    eos_ids = _eos_ids(source, generation, stored.get("eos_token_id", parsed.eos_token_id))
    return architecture, dataclasses.replace(
        config,
        eos_ids=eos_ids,
        has_adapter=bool(stored.get(MERGED_ADAPTER)),
        is_nested=stored.get("model_type") in NESTED,
        bans=bans_in(stored if generation is None else generation, eos_ids, source),
        stored_digest=_digest(parsed.to_dict(), generation),
        stored_settings=json.dumps(text),
        stored_generation="" if generation is None else json.dumps(generation),
    )


def _digest(settings: dict[str, Json], generation: JsonObject | None) -> str:
    own = {name: x for name, x in (generation or {}).items() if x != settings.get(name)}
    meanings = [
        {name: x for name, x in one.items() if name not in _INCIDENTAL and x is not None}
        for one in (settings, own)
    ]
    return hashlib.sha256(json.dumps(meanings, sort_keys=True, default=str).encode()).hexdigest()


def configure(source: Source, text: JsonObject) -> tuple[Architecture, Config, HfConfig]:
    """What the settings of a text model mean."""
    kind = text.get("model_type")
    if not kind:
        raise CheckpointError(f"config.json of {source} has no model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise CheckpointError(
            f"{source} has the unsupported architecture {kind!r}. Supported: "
            f"{', '.join(ARCHITECTURES)}. Others can come in through jspec.models.from_function"
        )

    from jspec.models.layers.basic import ACTIVATIONS

    if kind not in import_transformers().CONFIG_MAPPING:
        raise CheckpointError(f"{source} is a {kind}, which needs a newer transformers")
    try:
        _refuse_changes_by_layer(text, ARCHITECTURES[kind])
        settings = ARCHITECTURES[kind].respelled(copy.deepcopy(text))
        parsed = parse_config(settings)
        config = ARCHITECTURES[kind].configure(parsed)
    except Exception as error:  # its validation raises many unrelated types
        reason = " ".join(str(error).split())
        raise CheckpointError(f"config.json of {source} can't be used: {reason}") from error
    if config.activation not in ACTIVATIONS:
        raise CheckpointError(f"{source} has the unsupported activation {config.activation!r}")
    return ARCHITECTURES[kind], config, parsed


def _text_settings(stored: JsonObject) -> JsonObject:
    """Those of a multimodal checkpoint's text model, or else all of them."""
    kind = str(stored.get("model_type"))
    if kind not in MULTIMODAL:
        return stored
    text = MULTIMODAL[kind] | (stored.get("text_config") or {})
    if text["model_type"] == kind:
        text["model_type"] = MULTIMODAL[kind]["model_type"]
    if stored.get("tie_word_embeddings"):
        text["tie_word_embeddings"] = True
    return text


def _refuse_changes_by_layer(settings: dict[str, Json], architecture: Architecture) -> None:
    changed = {name for one in (settings.get("per_layer_config") or {}).values() for name in one}
    if unknown := changed - set(architecture.per_layer):
        raise CheckpointError(f"{min(unknown)} in per_layer_config is not supported")


def _eos_ids(source: Source, generation: JsonObject | None, in_config: Json) -> tuple[int, ...]:
    """As in transformers, generation_config.json has the last word where it exists."""
    eos = in_config if generation is None else generation.get("eos_token_id")
    ids = [] if eos is None else eos if isinstance(eos, list | tuple) else [eos]
    if not all(isinstance(one, int) for one in ids):
        raise CheckpointError(f"eos_token_id of {source} must be token ids, got {eos!r}")
    return tuple(ids)
