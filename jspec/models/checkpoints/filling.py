"""Builds a decoder abstractly, then fills it from a checkpoint tensor by tensor."""

import concurrent.futures
import dataclasses
import math
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec import _device, _memory, _mesh
from jspec.models.checkpoints.architectures import Architecture
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.tensors import Tensors
from jspec.models.config import Config
from jspec.models.decoder import Decoder
from jspec.models.weights import mismatch

_HEAD = "lm_head.weight"
_THREADS = 2  # each holds a temporary copy of one weight


@dataclasses.dataclass(frozen=True)
class _Weight:
    """One of the decoder's weights, and the stored tensors that make it."""

    module: str  # such as "attention.qkv"
    sources: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool


def fill(
    config: Config, architecture: Architecture, tensors: Tensors, dtype: Any, mesh: Mesh | None
) -> Decoder:
    embedding = f"{architecture.tensors['embedding'][0]}.weight"
    if config.tied_head and _HEAD in tensors.shapes and embedding not in tensors.shapes:
        tensors.rename(_HEAD, embedding)  # safetensors keeps either one of two tied tensors
    if config.tied_head and {_HEAD, embedding} <= tensors.shapes.keys():
        # As in transformers, a stored head that differs wins over the config.
        same = np.array_equal(tensors.read(_HEAD), tensors.read(embedding))
        config = dataclasses.replace(config, tied_head=same)
    named, structure = jax.tree.flatten_with_path(jax.eval_shape(lambda: Decoder(config)))
    weights = [_describe(path, leaf.shape, architecture) for path, leaf in named]
    _check_tensors(weights, tensors, config)
    dtype = np.dtype(dtype or _device.plan().weight_dtype or tensors.dtypes[embedding])
    size = sum(math.prod(weight.shape) for weight in weights) * dtype.itemsize
    _memory.require_room(
        f"the weights of {tensors.source} in {dtype}",
        weights=size,
        mesh=mesh,
        advice="use a smaller model, a narrower dtype or more devices",
    )

    def load(weight: _Weight) -> jax.Array:
        host = _assemble(weight, tensors, config).astype(dtype, order="C", copy=False)
        with jax.default_device(device):  # which is a setting of the caller's thread
            return _place(host, weight, config, mesh).block_until_ready()

    # Largest first, so that the biggest temporary copies come and go while memory is empty.
    by_size, device = (
        sorted(weights, key=lambda one: -math.prod(one.shape)),
        jax.default_device.value,
    )
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        placed = dict(zip(by_size, threads.map(load, by_size), strict=True))
    return jax.tree.unflatten(structure, [placed[weight] for weight in weights])


def _describe(path: Any, shape: tuple[int, ...], architecture: Architecture) -> _Weight:
    parts = jax.tree_util.keystr(path[:-1], simple=True, separator=".").split(".")
    layer = None
    if parts[0] == "blocks":
        _, layer, *parts = parts
    kind = parts.pop() if parts[-1] in ("weight", "bias") else "weight"
    module = ".".join(parts)
    sources = tuple(f"{name.format(layer)}.{kind}" for name in architecture.tensors[module])
    return _Weight(module, sources, shape, architecture.transposed and layer is not None)


def _row_counts(weight: _Weight, config: Config) -> list[int]:
    """The rows of each matrix that was fused into this one."""
    if weight.module == "attention.qkv":
        return [n * config.head_size for n in (config.heads, config.kv_heads, config.kv_heads)]
    return [weight.shape[0] // len(weight.sources)] * len(weight.sources)


def _check_tensors(weights: list[_Weight], tensors: Tensors, config: Config) -> None:
    expected = {}
    for weight in weights:
        counts = _row_counts(weight, config) if len(weight.sources) > 1 else weight.shape[:1]
        for name, rows in zip(weight.sources, counts, strict=True):
            expected[name] = (rows, *weight.shape[1:])[:: -1 if weight.transposed else 1]
    missing = sorted(expected.keys() - tensors.shapes.keys())
    unknown = sorted(tensors.shapes.keys() - expected.keys() - {_HEAD})
    if missing or unknown:
        raise CheckpointError(f"{tensors.source} {mismatch('tensor', missing, unknown)}")
    for name, shape in expected.items():
        if tensors.shapes[name] != shape:
            raise CheckpointError(
                f"{name} of {tensors.source} is {tensors.shapes[name]}, "
                f"but config.json implies {shape}"
            )


def _assemble(weight: _Weight, tensors: Tensors, config: Config) -> np.ndarray:
    parts = [tensors.read(name) for name in weight.sources]
    if weight.transposed:
        parts = [part.T for part in parts]
    if weight.module == "attention.qkv" and len(parts) == 1:
        parts = np.split(parts[0], np.cumsum(_row_counts(weight, config))[:-1])
    if len(parts) == 1:
        return parts[0]
    grouped = [part.reshape(_groups(weight, config), -1, *part.shape[1:]) for part in parts]
    return np.concatenate(grouped, axis=1).reshape(weight.shape)


def _groups(weight: _Weight, config: Config) -> int:
    """How many independent parts a module has: key heads, or hidden units."""
    return config.kv_heads if weight.module.startswith("attention") else config.mlp_size


def _place(host: np.ndarray, weight: _Weight, config: Config, mesh: Mesh | None) -> jax.Array:
    if mesh is None:
        return jax.device_put(host)
    axis, spec = _mesh.split(mesh, _mesh.MODEL, _groups(weight, config)), P()
    if weight.module in ("attention.qkv", "mlp.up"):
        spec = P(axis)
    elif weight.module in ("attention.out", "mlp.down") and host.ndim == 2:
        spec = P(None, axis)
    return jax.make_array_from_callback(host.shape, NamedSharding(mesh, spec), host.__getitem__)
