"""Writes weights as safetensors files, with one weight at a time in the host's memory."""

import json
import math
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import jax
import numpy as np
from jax.experimental import multihost_utils

from jspec.models.checkpoints.fusing import Weight
from jspec.models.checkpoints.tensors import INDEX, SINGLE

Filled = tuple[Weight, jax.Array]

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_TYPE_CODES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16"}
_ALIGNMENT = 8  # of the data after the header


def write_shards(folder: Path, weights: Sequence[Filled], dtype: np.dtype, most_bytes: int) -> None:
    """One file, or shards and their index. A weight that exceeds `most_bytes` has its own shard."""
    shards = list(_packed(weights, most_bytes // dtype.itemsize))
    if len(shards) == 1:
        _write_file(folder / SINGLE, weights, dtype)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(folder / name, shard, dtype)
        files |= {source: name for weight, _ in shard for source in weight.sources}
    total = sum(leaf.size for _, leaf in weights) * dtype.itemsize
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
    # An array keeps the host's copy of itself for as long as it lives, so a brief twin is fetched.
    twin = jax.device_put(leaf, may_alias=False)
    if twin.is_fully_addressable:
        return np.asarray(twin)
    return multihost_utils.process_allgather(twin, tiled=True)


def _packed(weights: Iterable[Filled], most_elements: int) -> Iterator[list[Filled]]:
    shard, size = list[Filled](), 0
    for weight, leaf in weights:
        if shard and size + leaf.size > most_elements:
            yield shard
            shard, size = [], 0
        shard.append((weight, leaf))
        size += leaf.size
    yield shard


def _write_file(path: Path, weights: Sequence[Filled], dtype: np.dtype) -> None:
    """The safetensors package can only write a file whose tensors are all in memory together."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    code, end = _TYPE_CODES[dtype.name], 0
    for weight, _ in weights:
        for name, shape in weight.stored_shapes.items():
            start, end = end, end + math.prod(shape) * dtype.itemsize
            entries[name] = {"dtype": code, "shape": shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for weight, leaf in weights:
            tensors = weight.separated(on_host(leaf).astype(dtype, copy=False))
            file.writelines(tensor.view(np.uint8).data for tensor in tensors)
