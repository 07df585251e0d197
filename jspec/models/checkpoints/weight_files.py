"""Finds a checkpoint's safetensors files, and refuses those that are damaged."""

import json
import math
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, NamedTuple

import safetensors

from jspec.models.checkpoints import companions
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source

WEIGHT_FILES = SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_CONVERSION = (
    ". jspec never unpickles pytorch_model.bin: convert it to safetensors, with "
    "safetensors.torch.save_file(torch.load('pytorch_model.bin', weights_only=True), "
    "'model.safetensors')"
)
_CHUNK = 2**20
_MOST_PADDING = 1 / 4  # of a matrix's rows


class StoredTensor(NamedTuple):
    """A tensor in a file: safetensors' name for its type, its shape, and where its bytes lie."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


def weight_files(source: Source) -> list[Path]:
    """model.safetensors, or the shards that the index lists."""
    shards = _indexed(source)
    single = None if SINGLE in shards else source.find(SINGLE)
    if single is not None:
        # An index alone is harmless: converters leave it behind.
        if rival := next(filter(source.find, shards), None):
            raise CheckpointError(
                f"{source} holds two sets of weights, {SINGLE} and shards such as {rival}: "
                "remove the stale one"
            )
        return [single]
    if not shards:
        companions.refuse_adapter(source)
        pickled = source.folder is None or any(source.folder.glob("*.bin"))
        raise source.why_missing(SINGLE, f"{source} has no {SINGLE}{_CONVERSION * pickled}")
    return [_shard(source, name) for name in shards]


def _indexed(source: Source) -> list[str]:
    if (index := source.read_json(INDEX)) is None:
        return []
    shards = index.get("weight_map")
    if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise CheckpointError(f"{INDEX} of {source} has no weight_map of file names")
    names = sorted(set(shards.values()))
    for name in names:
        if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
            raise CheckpointError(f"the index of {source} names a shard outside it: {name}")
    return names


def _shard(source: Source, name: str) -> Path:
    if (path := source.find(name)) is None:
        raise source.why_missing(name, f"{source} is missing the shard {name}")
    return path


def open_file(source: Source, path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise _damaged(source, path, error) from None


def entries_of(source: Source, path: Path) -> dict[str, StoredTensor]:
    """The file's tensors, sorted by name."""
    # safetensors checks the header, but doesn't tell the offsets.
    with open_file(source, path), path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        first = file.tell()
    header.pop("__metadata__", None)
    entries = {
        name: StoredTensor(
            one["dtype"], tuple(one["shape"]), *(first + x for x in one["data_offsets"])
        )
        for name, one in sorted(header.items())
    }
    if name := _first_unwritten(entries, _length_without_zeros(path)):
        raise _damaged(source, path, f"it holds only zeros from {name} on")
    return entries


def _length_without_zeros(path: Path) -> int:
    """Of the file, less the zero bytes at its end."""
    with path.open("rb") as file:
        for start in reversed(range(0, path.stat().st_size, _CHUNK)):
            file.seek(start)
            if written := file.read(_CHUNK).rstrip(b"\0"):
                return start + len(written)
    return 0


def _first_unwritten(entries: Mapping[str, StoredTensor], written: int) -> str | None:
    """A download or copy that reserved its space, and then stopped, leaves zeros to the file's end.

    A sound file may end in zeros too: in biases, norms and zero points, and in at most one matrix.
    That one is either all zeros, as a new adapter's B is, or is padded with whole rows of them.
    """
    rows = {
        name: (entry.end - max(written, entry.start)) / _row_bytes(entry)
        for name, entry in sorted(entries.items(), key=lambda item: item[1].start)
        if len(entry.shape) > 1 and entry.end > entry.start and not name.endswith("zero_point")
    }
    blank = [name for name in rows if rows[name] >= 1]
    if len(blank) == 1:
        count, total = rows[blank[0]], math.prod(entries[blank[0]].shape[:-1])
        if count == total or (count.is_integer() and count <= _MOST_PADDING * total):
            return None
    return next(iter(blank), None)


def _row_bytes(entry: StoredTensor) -> float:
    return (entry.end - entry.start) / math.prod(entry.shape[:-1])


def _damaged(source: Source, path: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{path.name} of {source} is damaged or cut short ({cause}): download or copy it again"
    )
