"""New weights for a loaded model, under the names and in the layout of its checkpoint."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec._internal import _mesh, _resharding
from jspec._internal._types import Params
from jspec.encoded import Matrix, as_array, flatten
from jspec.models.checkpoints.architectures import ARCHITECTURES
from jspec.models.checkpoints.architectures.base import HEAD, Architecture
from jspec.models.checkpoints.configs import MERGED_ADAPTER
from jspec.models.checkpoints.fusing import Weight
from jspec.models.checkpoints.layout import TensorLayout
from jspec.models.checkpoints.loading import load
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.tensors import OLD_BUFFERS, Tensors, is_other_part, plain_name
from jspec.models.config import Config
from jspec.models.protocol import defines, require_alive
from jspec.models.weights import packing, requantizing

# A trainer's checkpoints may differ in these, and the model keeps its own.
_KEPT = {"eos_ids", "bans", "max_length", "compute_dtype", "stored_digest"}


def architecture_of(model: Any) -> Architecture | None:
    """None unless it came from a checkpoint."""
    if not (defines(model, "score_packed") and model.config.stored_settings):
        return None
    return ARCHITECTURES[json.loads(model.config.stored_settings)["model_type"]]


def read_params(folder: str | os.PathLike[str], model: Any) -> Params:
    """For `with_params`: a whole checkpoint, or with no config.json any of its tensors."""
    if architecture_of(model) is None:
        raise TypeError(
            f"params must be weights, not the name or folder {folder!r}, since this model was not "
            "loaded from a checkpoint"
        )
    source = Source(Path(folder))
    if source.find("config.json"):
        return read_checkpoint(source, model)
    tensors = Tensors(source, is_partial=True)
    return {name: tensors.read(name) for name in tensors.shapes}


def read_checkpoint(folder: Path | Source, model: Any) -> Any:
    """A model with the same architecture."""
    new = load(folder, mesh=_mesh_under(model))
    for field in dataclasses.fields(new.config):  # the right shapes could be for another RoPE, say
        is_compared = field.compare and field.name not in _KEPT
        if is_compared and getattr(model.config, field.name) != getattr(new.config, field.name):
            raise ValueError(f"the new checkpoint's config differs in its {field.name}")
    if model.config.has_adapter and not new.config.has_adapter:
        raise ValueError(
            "the model has an adapter, and the new weights came with none: put an adapter's files "
            f'beside them. If they have it merged in, add "{MERGED_ADAPTER}": true to their '
            "config.json"
        )
    return new


def _mesh_under(model: Any) -> Mesh | None:
    return getattr(getattr(jax.tree.leaves(model)[0], "sharding", None), "mesh", None)


def has_stored_names(model: Any, params: Params) -> bool:
    """Whether `params` are named as in the model's checkpoint, and not as in the model."""
    if not (isinstance(params, Mapping) and architecture_of(model)):
        return False
    if not all(isinstance(name, str) and "blocks" not in name.split(".")[:2] for name in params):
        return False
    known = {HEAD}.union(*(layout.stored_shapes for layout in _layouts(model.config)))
    return any(plain_name(name) in known for name in params)


def fused(model: Any, params: Mapping[str, Any]) -> Iterator[tuple[int, Any]]:
    """Each weight that `params` change, one at a time, with its place among the model's leaves."""
    tensors, olds = _by_plain_name(model, params), flatten(model)[0]
    layouts = _layouts(model.config)
    layout = max(layouts, key=lambda one: len(one.stored_shapes.keys() & tensors.keys()))
    shapes = layout.stored_shapes
    for name, tensor in tensors.items():
        if name not in shapes:
            raise ValueError(f"params has the unknown tensor {name}")
        if tensor.shape != shapes[name] or not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise ValueError(
                f"{name} must be floats of shape {list(shapes[name])}, "
                f"got {tensor.dtype}{list(tensor.shape)}"
            )
    for place, (weight, old) in enumerate(zip(layout.weights, olds, strict=True)):
        parts = [tensors.get(name) for name in weight.sources]
        if any(part is None for part in parts):
            require_alive("the model", old)
        if any(part is not None for part in parts):
            yield place, _joined(weight, parts, old)


@functools.lru_cache(maxsize=8)
def _layouts(config: Config) -> list[TensorLayout[Any]]:
    from jspec.models.decoder import Decoder

    blank = Decoder.blank(config)
    architecture = architecture_of(blank)
    assert architecture is not None
    return [TensorLayout(blank, config, x, architecture.transposed) for x in architecture.spellings]


def _by_plain_name(model: Any, params: Mapping[str, Any]) -> dict[str, Any]:
    architecture, tensors = architecture_of(model), dict[str, Any]()
    assert architecture is not None
    for stored, tensor in params.items():
        name = plain_name(stored)
        if is_other_part(name) or OLD_BUFFERS.search(name):
            continue
        if not isinstance(tensor, jax.Array | np.ndarray):
            raise TypeError(f"{stored} must be a JAX or NumPy array, got a {type(tensor).__name__}")
        name = architecture.embedding if name == HEAD and model.config.tied_head else name
        earlier = tensors.setdefault(name, tensor)
        is_known = not isinstance(tensor, jax.core.Tracer)
        if earlier is not tensor and is_known and not _are_equal(earlier, tensor):
            raise ValueError(f"params has two different tensors for the model's one {name}")
    return tensors


def _are_equal(one: Any, other: Any) -> bool:
    return bool((np if _is_on_host(one, other) else jnp).array_equal(one, other))


def _is_on_host(*arrays: Any) -> bool:
    """NumPy then does the work, and compiles nothing."""

    def is_in_main_memory(array: Any) -> bool:
        if isinstance(array, jax.core.Tracer | np.ndarray):
            return isinstance(array, np.ndarray)
        return [device.platform for device in array.sharding.device_set] == ["cpu"]

    return all(map(is_in_main_memory, jax.tree.leaves(arrays)))


def _joined(weight: Weight, parts: list[Any], old: Any) -> Any:
    """The parts that are None stay as they are in `old`."""
    is_whole = all(part is not None for part in parts)
    if not is_whole and requantizing.form_of(old):  # rounding again would change the others
        raise ValueError(
            f"{weight.sources[0]} to {weight.sources[-1]} are quantised as one matrix: give them "
            "in one call"
        )
    given = [part for part in parts if part is not None]
    kept: list[Any]
    if _is_on_host(given, None if is_whole else old):
        kept = [] if is_whole else weight.separated(np.asarray(packing.unpack(old)))
        # A copy, since a CPU device would share the memory of an array that its owner may change.
        return np.array(weight.joined(_filled([_as_numpy(part) for part in parts], kept)))
    if len(parts) == 1 and not (weight.transposed or weight.is_fused):
        return parts[0]
    kept = [] if is_whole else weight.separated(_mesh.automatic(as_array(old)))
    joined = weight.joined([_beside(old, part) for part in _filled(parts, kept)])
    is_placed = isinstance(old, jax.Array) and not isinstance(old, jax.core.Tracer)
    return _resharding.moved(joined, old.sharding) if is_placed and old.committed else joined


def _as_numpy(part: Any) -> np.ndarray | None:
    return None if part is None else np.asarray(part)


def _filled(parts: list[Any], kept: list[Any]) -> list[Any]:
    """In one type, which for two kinds of 16 bits is float32."""
    filled = [kept[place] if part is None else part for place, part in enumerate(parts)]
    is_mixed = len({part.dtype for part in filled}) > 1
    return [part.astype(np.float32) for part in filled] if is_mixed else filled


def _beside(old: Matrix, part: Any) -> Any:
    """Whole on the devices of `old`, since the parts may lie on different meshes."""
    there = jax.tree.leaves(old)[0]
    if isinstance(there, jax.core.Tracer) or isinstance(part, jax.core.Tracer):
        return jnp.asarray(part)
    sharding = _mesh.automatic(there).sharding
    if isinstance(sharding, NamedSharding):
        sharding = sharding.update(spec=P())
    if isinstance(part, np.ndarray):
        return jax.make_array_from_callback(part.shape, sharding, part.__getitem__)
    return _resharding.moved(part, sharding)
