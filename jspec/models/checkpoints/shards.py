"""Writes weights as safetensors files, with one weight at a time in the host's memory."""

import json
import math
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jspec.models.checkpoints.fusing import Weight
from jspec.models.checkpoints.tensors import INDEX, SINGLE

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_TYPE_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_ALIGNMENT = 8  # of the data after the header


def write_shards(
    folder: Path,
    weights: Sequence[Weight],
    values: Iterator[np.ndarray],
    dtype: np.dtype,
    most_bytes: int,
) -> None:
    """One file, or shards and their index. A weight that exceeds `most_bytes` has its own shard."""
    shards = list(_packed(weights, most_bytes // dtype.itemsize))
    if len(shards) == 1:
        _write_file(folder / SINGLE, weights, values, dtype)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(folder / name, shard, values, dtype)
        files |= {source: name for weight in shard for source in weight.sources}
    total = sum(weight.size for weight in weights) * dtype.itemsize
    index = {"metadata": {"total_size": total}, "weight_map": files}
    (folder / INDEX).write_text(json.dumps(index, indent=2))


def weight_files_in(folder: Path) -> set[str]:
    """The names that an earlier checkpoint's weights may have there."""
    try:
        indexed = set(json.loads((folder / INDEX).read_bytes())["weight_map"].values())
    except (OSError, ValueError, KeyError, TypeError, AttributeError):  # absent, or damaged
        indexed = set()
    names = [path.name for path in folder.glob("*.safetensors")]
    return {SINGLE, INDEX, *(name for name in names if name in indexed or _SHARD.fullmatch(name))}


def on_host(leaf: jax.Array | np.ndarray) -> np.ndarray:
    """If several processes hold parts of `leaf`, they must all ask for it."""
    if not isinstance(leaf, jax.Array):
        return leaf
    if not leaf.is_fully_addressable:
        return multihost_utils.process_allgather(jnp.copy(leaf), tiled=True)
    # An array keeps the host's copy of itself for as long as it lives, so a brief twin is fetched.
    return np.asarray(jax.device_put(leaf, may_alias=False))


def _packed(weights: Iterable[Weight], most_elements: int) -> Iterator[list[Weight]]:
    shard, size = list[Weight](), 0
    for weight in weights:
        if shard and size + weight.size > most_elements:
            yield shard
            shard, size = [], 0
        shard.append(weight)
        size += weight.size
    yield shard


def _write_file(
    path: Path, weights: Sequence[Weight], values: Iterator[np.ndarray], dtype: np.dtype
) -> None:
    """The safetensors package can only write a file whose tensors are all in memory together."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    code, end = _TYPE_CODES[dtype.name], 0
    for weight in weights:
        for name, shape in weight.stored_shapes.items():
            start, end = end, end + math.prod(shape) * dtype.itemsize
            entries[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for weight in weights:
            tensors = weight.separated(next(values).astype(dtype, copy=False))
            file.writelines(tensor.view(np.uint8).data for tensor in tensors)
