"""`load`. Flax and transformers are imported only when it is called."""

import copy
import dataclasses
import json
import os
from typing import TYPE_CHECKING, Any

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jspec import _mesh
from jspec._transformers import import_transformers
from jspec.models.checkpoints import companions, rope_scaling
from jspec.models.checkpoints.adapter_config import AdapterConfig
from jspec.models.checkpoints.architectures import ARCHITECTURES, MULTIMODAL
from jspec.models.checkpoints.architectures.base import Architecture
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source, as_source
from jspec.models.checkpoints.tensors import WEIGHT_FILES, Tensors
from jspec.models.config import Config

if TYPE_CHECKING:
    from jspec.models.decoder import Decoder

FORMAT_VERSION = 1  # of what `save` writes
_DTYPES = ("float32", "bfloat16", "float16")
GENERATION = "generation_config.json"


def load(
    uri_or_folder: str | os.PathLike[str] | Source,
    dtype: DTypeLike | None = None,
    *,
    compute_dtype: DTypeLike | None = None,
    adapter: str | os.PathLike[str] | Source | None = None,
    revision: str | None = None,
    mesh: Mesh | None = None,
) -> "Decoder":
    """Loads a safetensors checkpoint as a Flax NNX module that follows `Model`.

    Calling the result on tokens [B, L] gives logits [B, L, V], differentiably. Nothing is ever
    unpickled, and a checkpoint's own code never runs.

    Args:
        uri_or_folder: a hub name, `name@revision`, or a folder.
        dtype: float32, bfloat16 or float16. By default float32 on a CPU, and the checkpoint's own
            type on an accelerator.
        compute_dtype: the type of activations; by default the weights'. "float32"
            over 16-bit weights gives the float32 model's tokens, with half the memory for weights.
        adapter: a PEFT LoRA or DoRA adapter, named as a model is. It is merged into the weights.
        revision: a branch, tag or commit on the hub.
        mesh: with an axis "model", over which heads and feed-forward layers are split where it
            divides them, an axis "data" for the batch, or both.

    Raises:
        CheckpointError: naming what is missing, damaged or unsupported.
    """
    dtype, compute_dtype = type_name("dtype", dtype), type_name("compute_dtype", compute_dtype)
    if mesh is not None and not {_mesh.DATA, _mesh.MODEL} & set(mesh.axis_names):
        raise ValueError(f'mesh must have an axis "data" or "model", got {mesh.axis_names}')
    source = as_source(uri_or_folder, revision)
    architecture, config = _read_config(source)
    if adapter is not None:
        adapter = as_source(adapter)
        AdapterConfig(adapter)  # so that it is refused before the model's weights are downloaded

    from jspec.models.checkpoints.filling import fill

    name = str(source.folder.resolve()) if source.folder else source.name
    config = dataclasses.replace(config, compute_dtype=compute_dtype, name=name)
    return fill(config, architecture, Tensors(source), adapter, dtype, mesh)


def type_name(argument: str, dtype: Any) -> str | None:
    name = None if dtype is None else str(getattr(dtype, "__name__", dtype))
    if name not in (None, *_DTYPES):
        raise ValueError(f"{argument} must be one of {', '.join(_DTYPES)}; got {dtype!r}")
    return name


def _read_config(source: Source) -> tuple[Architecture, Config]:
    stored = source.read_json("config.json")
    if stored is None:
        companions.refuse_adapter(source)
        missing = CheckpointError(f"model not found: {source} has no config.json")
        raise source.outage_hiding("config.json") or missing
    if companions.is_draft_head(stored):
        raise companions.draft_head_error(source)
    if stored.get("quantization_config"):
        raise CheckpointError(f"{source} is quantised: use a checkpoint with float weights")
    if (version := stored.get("jspec_format_version", 1)) not in range(FORMAT_VERSION + 1):
        raise CheckpointError(f"{source} has format version {version}, which needs a newer jspec")
    text = rope_scaling.with_stated_base(_text_settings(stored))
    kind = text.get("model_type")
    if not kind:
        raise CheckpointError(f"config.json of {source} has no model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise CheckpointError(
            f"{source} has the unsupported architecture {kind!r}. Supported: "
            f"{', '.join(ARCHITECTURES)}. Others can come in through jspec.models.from_function"
        )

    from jspec.models.layers import ACTIVATIONS

    transformers = import_transformers()
    if kind not in transformers.CONFIG_MAPPING:
        raise CheckpointError(f"{source} is a {kind}, which needs a newer transformers")
    try:  # transformers fills in the defaults and translates older spellings
        _refuse_changes_by_layer(text, ARCHITECTURES[kind])
        parsed = transformers.AutoConfig.for_model(**copy.deepcopy(text))
        config = ARCHITECTURES[kind].configure(parsed)
    except Exception as error:  # its validation raises many unrelated types
        reason = " ".join(str(error).split())
        raise CheckpointError(f"config.json of {source} can't be used: {reason}") from error
    if config.activation not in ACTIVATIONS:
        raise CheckpointError(f"{source} has the unsupported activation {config.activation!r}")
    generation = source.read_json(GENERATION)
    return ARCHITECTURES[kind], dataclasses.replace(
        config,
        eos_ids=_eos_ids(source, generation, stored.get("eos_token_id", parsed.eos_token_id)),
        stored_settings=json.dumps(text),
        stored_generation="" if generation is None else json.dumps(generation),
    )


def _text_settings(stored: dict[str, Any]) -> dict[str, Any]:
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


def _refuse_changes_by_layer(settings: dict[str, Any], architecture: Architecture) -> None:
    changed = {name for one in (settings.get("per_layer_config") or {}).values() for name in one}
    if unknown := changed - set(architecture.per_layer):
        raise CheckpointError(f"{min(unknown)} in per_layer_config is not supported")


def _eos_ids(source: Source, generation: dict[str, Any] | None, in_config: Any) -> tuple[int, ...]:
    """As in transformers, generation_config.json has the last word where it exists."""
    if source.outage_hiding(GENERATION) and source.find_any(*WEIGHT_FILES):
        source.warn_if_hidden(GENERATION, "the end-of-text tokens are those of config.json")
    eos = in_config if generation is None else generation.get("eos_token_id")
    ids = [] if eos is None else eos if isinstance(eos, list | tuple) else [eos]
    if not all(isinstance(one, int) for one in ids):
        raise CheckpointError(f"eos_token_id of {source} must be token ids, got {eos!r}")
    return tuple(ids)
