"""Writes weights as safetensors files, with one weight at a time in the host's memory."""

import json
import re
import struct
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from jspec._internal._memory import size_of
from jspec.models.checkpoints.tensors import TYPES
from jspec.models.checkpoints.weight_files import INDEX, SINGLE

_SHARD = re.compile(r"model-\d+-of-\d+\.safetensors")
_TYPE_CODES = {np.dtype(dtype): code for code, dtype in TYPES.items()}
_ALIGNMENT = 8  # of the data after the header

Headers: TypeAlias = dict[str, jax.ShapeDtypeStruct]  # of the tensors that hold one weight


def write_shards(
    folder: Path, weights: Sequence[Headers], values: Iterator[list[np.ndarray]], most_bytes: int
) -> None:
    """One file, or shards and their index. A weight that exceeds `most_bytes` has its own shard."""
    shards = list(_packed(weights, most_bytes))
    if len(shards) == 1:
        _write_file(folder / SINGLE, weights, values)
        return
    files: dict[str, str] = {}
    for number, shard in enumerate(shards, 1):
        name = f"model-{number:05}-of-{len(shards):05}.safetensors"
        _write_file(folder / name, shard, values)
        files |= {tensor: name for weight in shard for tensor in weight}
    index = {"metadata": {"total_size": size_of(weights)}, "weight_map": files}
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


def _packed(weights: Iterable[Headers], most_bytes: int) -> Iterator[list[Headers]]:
    shard, size = list[Headers](), 0
    for weight in weights:
        if shard and size + size_of(weight) > most_bytes:
            yield shard
            shard, size = [], 0
        shard.append(weight)
        size += size_of(weight)
    yield shard


def _write_file(path: Path, weights: Sequence[Headers], values: Iterator[list[np.ndarray]]) -> None:
    """The safetensors package can only write a file whose tensors are all in memory together."""
    entries: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for weight in weights:
        for name, tensor in weight.items():
            start, end, code = end, end + size_of(tensor), _TYPE_CODES[tensor.dtype]
            entries[name] = {"dtype": code, "shape": tensor.shape, "data_offsets": (start, end)}
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % _ALIGNMENT)
    with path.open("wb") as file:
        file.write(struct.pack("<Q", len(header)) + header)
        for _ in weights:
            file.writelines(np.ascontiguousarray(one).view(np.uint8).data for one in next(values))
