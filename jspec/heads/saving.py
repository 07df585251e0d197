"""`save`."""

import json
import os
from pathlib import Path

import numpy as np
import safetensors.numpy

from jspec.heads import formats
from jspec.heads.config import EagleOptions
from jspec.heads.head import Head, require_head
from jspec.heads.targets import as_tapped
from jspec.models.checkpoints import companions, shards, staging
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.weight_files import INDEX, SINGLE
from jspec.models.protocol import Model

_CONFIG = "config.json"
_SERVED_DEPTH = 3  # what an engine drafts with an EAGLE-3 head, unless it is told otherwise


def save(head: Head, folder: str | os.PathLike[str], *, target: Model | None = None) -> None:
    """Writes `config.json` and `model.safetensors` in the format of the `speculators` package.

    If it is cut short, the folder holds the head that was there before, or the whole new one.

    Args:
        head: from `create`, `train` or `load`.
        folder: made if need be. One that holds a model, or a head in another format, is refused.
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
    with staging.replacing(folder, lambda: shards.weight_files_in(folder)) as new:
        (new / SINGLE).write_bytes(safetensors.numpy.save(tensors, {"format": "pt"}))
        (new / _CONFIG).write_text(json.dumps(config, indent=2))


def prepare(folder: Path) -> None:
    """Makes `folder`, or checks that a head would overwrite nothing else in it."""
    folder.mkdir(parents=True, exist_ok=True)
    source = Source(folder)  # which completes an earlier save
    if not any((folder / name).exists() for name in (_CONFIG, SINGLE, INDEX)):
        return
    config = source.read_json(_CONFIG) or {}
    if not companions.is_draft_head(config):
        raise ValueError(f"{folder} holds a model, which a head would overwrite: choose another")
    if "speculators_model_type" not in config:
        raise ValueError(
            f"{folder} holds a head in another format, whose settings would be lost: choose another"
        )


def _borrowed(head: Head, target: Model) -> dict[str, np.ndarray]:
    """The target's tables that speculators' own files would hold."""
    target = as_tapped(target)
    head.require_target(target)
    is_eagle, tables = type(head.config.options) is EagleOptions, {}
    if is_eagle:
        tables[formats.EMBEDDING] = np.asarray(target.embedding_matrix)
    if head.vocabulary is not None:
        tables[formats.OUTPUT] = np.asarray(target.output_matrix)[head.vocabulary]
    elif is_eagle:
        tables[formats.OUTPUT] = np.asarray(target.output_matrix)
    return tables
