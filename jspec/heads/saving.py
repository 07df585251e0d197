"""`save`."""

import json
import os
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from jspec.heads import formats
from jspec.heads.config import EagleOptions
from jspec.heads.head import Head, require_head
from jspec.models.checkpoints import companions
from jspec.models.checkpoints.source import Source

_CONFIG, _WEIGHTS = "config.json", "model.safetensors"
_NEW_CONFIG, _NEW_WEIGHTS = ".config.json.new", ".model.safetensors.new"
_SERVED_DEPTH = 3  # what an engine drafts with an EAGLE-3 head, unless it is told otherwise


def save(head: Head, folder: str | os.PathLike[str], *, target: Any = None) -> None:
    """Writes `config.json` and `model.safetensors` in the format of the `speculators` package.

    If it is cut short, the folder holds the head that was there before, or the whole new one.

    Args:
        head: from `create`, `train` or `load`.
        folder: made if need be. One that holds a model is refused.
        target: also writes the embedding and output layer that an EAGLE-3 head borrows from this
            model. jspec needs no copies, but without them `speculators` leaves those uninitialised.
    """
    require_head(head)
    folder = Path(folder).expanduser()
    depth = head.most_drafts or _SERVED_DEPTH
    config = formats.speculators_config(head.config, head.draft_vocab_size, depth)
    stored = formats.layout_of(head).stored(head)
    tensors = {formats.saved_name(name): values for name, values in stored.items()}
    if (ids := head.vocabulary) is not None:
        tensors["d2t"] = ids - np.arange(len(ids), dtype=np.int64)
        tensors["t2d"] = np.isin(np.arange(head.config.layer.vocab_size), ids)
    if target is not None:
        tensors = _borrowed(head, target) | tensors

    prepare(folder)
    try:
        write_through(folder / _NEW_WEIGHTS, safetensors.numpy.save(tensors, {"format": "pt"}))
        write_through(folder / _NEW_CONFIG, json.dumps(config, indent=2).encode())
    except BaseException:
        _tidy(folder)
        raise
    (folder / _NEW_WEIGHTS).replace(folder / _WEIGHTS)
    _tidy(folder)


def prepare(folder: Path) -> None:
    """Makes `folder`, or checks that a head would overwrite nothing else in it."""
    folder.mkdir(parents=True, exist_ok=True)
    _tidy(folder)
    is_used = (folder / _CONFIG).exists() or (folder / _WEIGHTS).exists()
    if is_used and not companions.holds_draft_head(Source(folder)):
        raise ValueError(f"{folder} holds a model, which a head would overwrite: choose another")


def config_name(folder: Path | None) -> str:
    """Two files can't be replaced at once. Once the weights have been, the new config counts."""
    is_half_done = (
        folder and (folder / _NEW_CONFIG).exists() and not (folder / _NEW_WEIGHTS).exists()
    )
    return _NEW_CONFIG if is_half_done else _CONFIG


def _borrowed(head: Head, target: Any) -> dict[str, np.ndarray]:
    """The target's tables that speculators' own files would hold."""
    head.require_target(target)
    is_eagle, tables = isinstance(head.config.options, EagleOptions), {}
    if is_eagle:
        tables[formats.EMBEDDING] = np.asarray(target.embedding_matrix)
    if head.vocabulary is not None:
        tables[formats.OUTPUT] = np.asarray(target.output_matrix)[head.vocabulary]
    elif is_eagle:
        tables[formats.OUTPUT] = np.asarray(target.output_matrix)
    return tables


def _tidy(folder: Path) -> None:
    """Finishes a save that has replaced the weights, and undoes one that hasn't."""
    if config_name(folder) == _NEW_CONFIG:
        (folder / _NEW_CONFIG).replace(folder / _CONFIG)
    for name in (_NEW_CONFIG, _NEW_WEIGHTS):
        (folder / name).unlink(missing_ok=True)


def write_through(path: Path, content: bytes) -> None:
    """To the disk itself, so that a later rename can't outlive the content."""
    with path.open("wb") as file:
        file.write(content)
        file.flush()
        os.fsync(file.fileno())
