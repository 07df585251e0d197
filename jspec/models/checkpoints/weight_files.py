"""Finds a checkpoint's safetensors files, and refuses those that are damaged."""

import json
from pathlib import Path, PurePath
from typing import Any

import safetensors

from jspec.models.checkpoints import companions
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.unwritten import StoredTensor, first_unwritten

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_CONVERSION = (
    ". jspec never unpickles pytorch_model.bin: convert it to safetensors, with "
    "safetensors.torch.save_file(torch.load('pytorch_model.bin', weights_only=True), "
    "'model.safetensors')"
)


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
    if name := first_unwritten(path, entries):
        raise _damaged(source, path, f"it has a stretch of only zeros from {name} on")
    return entries


def _damaged(source: Source, path: Path, cause: object) -> CheckpointError:
    return CheckpointError(
        f"{path.name} of {source} is damaged or cut short ({cause}): download or copy it again"
    )
