"""`load`."""

import contextlib
import dataclasses
import os
import warnings
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import numpy as np
from jax.typing import DTypeLike

from jspec._internal import _checks
from jspec._internal._types import Json
from jspec.heads import built_in, formats
from jspec.heads.block import BlockHead
from jspec.heads.config import BlockOptions, EagleOptions, HeadConfig, SelectorOptions
from jspec.heads.eagle import EagleHead
from jspec.heads.head import Head
from jspec.heads.selecting import SelectorHead
from jspec.heads.settings import StoredSettings
from jspec.heads.targets import as_tapped, embedding_of, mesh_under
from jspec.models.checkpoints import companions
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.layout import TensorLayout
from jspec.models.checkpoints.loading import type_name
from jspec.models.checkpoints.quantized_tensors import holds_mtp
from jspec.models.checkpoints.source import Source, as_source
from jspec.models.checkpoints.tensors import Tensors
from jspec.models.config import Config
from jspec.models.inputs import FINAL
from jspec.models.protocol import Model, TappedModel

_CLASSES: dict[type, type[Head]] = {
    EagleOptions: EagleHead,
    BlockOptions: BlockHead,
    SelectorOptions: SelectorHead,
}


def load(
    uri_or_folder: str | os.PathLike[str] | Source,
    target: Model,
    *,
    dtype: DTypeLike | None = None,
    taps: Sequence[int] | None = None,
    ignore: Collection[str] = (),
    overrides: Mapping[str, Json] | None = None,
    revision: str | None = None,
) -> Head:
    """Loads a saved head, one of EAGLE-3, DFlash (2), DSpark or JetSpec, or Gemma 4's assistant.

    Of a Qwen3.5 checkpoint it loads the MTP layer.

    It is sharded as `target` is. Stored copies of the target's weights are left out.

    Args:
        uri_or_folder: a hub name, `name@revision`, or a folder.
        target: the model that it was trained for, or a fine-tuned one of that.
        dtype: of its weights; by default that of the target's.
        taps: the hidden states that it reads, as in `Inputs.taps`, if its config has them wrong.
        ignore: options in its config.json that jspec doesn't know, and that don't matter.
        overrides: other values for options of its config.json, such as `sample_from_anchor` or
            `input_embedding_scale`.
        revision: a branch, tag or commit on the hub.

    Raises:
        CheckpointError: naming a tensor or option that is unknown, or how the target differs.
    """
    target = as_tapped(target)
    dtype = type_name("dtype", dtype) or embedding_of(target).dtype
    source = as_source(uri_or_folder, revision)
    stored = source.read_json("config.json")
    if stored is None:
        raise source.why_missing("config.json", f"head not found: {source} has no config.json")
    is_head = companions.is_draft_head(stored)
    if not (is_head or holds_mtp(source)):
        raise CheckpointError(f"{source} is no draft head: a whole model is for jspec.models.load")
    if is_head and not companions.is_assistant(stored):
        layout, tensors = _read(source, stored, target, taps, ignore, overrides)
    elif taps is not None or overrides:
        raise ValueError("an MTP layer or an assistant has fixed taps, and takes no overrides")
    else:
        with _blaming(source):
            layout, tensors = (
                built_in.read_assistant(source, stored, target)
                if is_head
                else built_in.read_mtp(source, target)
            )
    return layout.read(tensors, dtype, mesh_under(target))


def load_own(source: Source, target: Model) -> Head | None:
    """The MTP layer of the checkpoint that `target` came from, if it has one that can be used."""
    if not holds_mtp(source):
        return None
    try:
        return load(source, target)
    except CheckpointError as error:
        warnings.warn(f"drafting without the MTP layer: {error}", RuntimeWarning, stacklevel=4)
        return None


def _read(
    source: Source,
    stored: Mapping[str, Json],
    target: TappedModel,
    taps: Sequence[int] | None,
    ignore: Collection[str],
    overrides: Mapping[str, Json] | None,
) -> tuple[TensorLayout[Head], Tensors]:
    with _blaming(source):
        settings = StoredSettings(stored, overrides)
        formats.refuse_other_kinds(settings)
    tensors = Tensors(source, is_head=True)
    for name in list(tensors.shapes):
        tensors.rename(name, formats.usual_name(name))

    with _blaming(source):
        config = formats.read_config(
            settings, tensors.shapes, target.layer_count, _embedding_scale(target)
        )
        settings.refuse_unread(ignore)
        if taps is not None:
            chosen = tuple(_checks.count("a tap", tap, FINAL) for tap in taps)
            config = dataclasses.replace(config, taps=chosen)
        config = dataclasses.replace(config, vocabulary=_vocabulary(tensors, config))
        blank(config).require_target(target)
    config = _without_copies(config, tensors, target)
    layout = formats.layout_of(blank(config))
    layout.check(tensors, spare={*formats.SPARE, formats.EMBEDDING, formats.OUTPUT})
    return layout, tensors


def _embedding_scale(target: TappedModel) -> float:
    config = getattr(target, "config", None)
    return config.embedding_scale if isinstance(config, Config) else 1.0


def blank(config: HeadConfig) -> Head:
    """A head whose weights are only shapes."""
    return jax.eval_shape(lambda: _CLASSES[type(config.options)](config))


@contextlib.contextmanager
def _blaming(source: Source) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise CheckpointError(f"the head {source} can't be used: {error}") from error


def _vocabulary(tensors: Tensors, config: HeadConfig) -> bytes:
    if "d2t" not in tensors.shapes:
        return b""
    offsets, size = tensors.read("d2t").ravel(), config.layer.vocab_size
    ids = np.arange(len(offsets)) + offsets
    if not (len(ids) and np.all(np.diff(ids, prepend=-1, append=size) > 0)):
        raise CheckpointError(f"d2t must hold offsets to ascending token ids below {size}")
    return b"" if len(ids) == size else ids.astype(np.int32).tobytes()


def _without_copies(config: HeadConfig, tensors: Tensors, target: TappedModel) -> HeadConfig:
    def is_own(name: str, matrix: jax.Array) -> bool:
        if tensors.shapes.get(name) != matrix.shape:
            return name in tensors.shapes
        stored = tensors.read(name)
        return not np.array_equal(stored, np.asarray(matrix).astype(stored.dtype, copy=False))

    own_embedding = is_own(formats.EMBEDDING, target.embedding_matrix)
    own_output = is_own(formats.OUTPUT, target.output_matrix)
    if config.target_size != config.layer.hidden_size:  # the target's would not fit
        own_embedding = own_output = True
    return dataclasses.replace(config, own_embedding=own_embedding, own_output=own_output)
