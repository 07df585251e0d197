"""Builds a decoder abstractly, then fills it from a checkpoint."""

import dataclasses

import numpy as np
from jax.sharding import Mesh

from jspec._internal import _device
from jspec.models.checkpoints.adapter import Adapted
from jspec.models.checkpoints.architectures.base import HEAD, Architecture
from jspec.models.checkpoints.layout import Names, TensorLayout, closest
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.tensors import Readable, Tensors
from jspec.models.config import Config
from jspec.models.decoder import Decoder
from jspec.quantized import Kind


def fill(
    config: Config,
    architecture: Architecture,
    base: Tensors,
    adapter: Source | None,
    dtype: str | None,
    mesh: Mesh | None,
    quantize: Kind | None,
    packed: bool,
) -> Decoder:
    embedding = architecture.embedding
    if config.tied_head and HEAD in base.shapes and embedding not in base.shapes:
        base.rename(HEAD, embedding)  # safetensors keeps either one of two tied tensors
    config, layout = _fitted(config, architecture, base)
    tensors: Readable = base
    if adapter is not None:
        tied = (embedding, HEAD) if config.tied_head else ()
        tensors = Adapted(base, adapter, tied, architecture.transposed)
        # An adapter that was trained with more tokens brings its own embedding.
        config = dataclasses.replace(config, vocab_size=tensors.shapes[embedding][0])
        config, layout = _fitted(config, architecture, tensors)
    dtype = dtype or _device.plan().weight_dtype or base.dtypes[embedding]
    wide = set()
    if config.compute_dtype == "float32" and np.dtype(dtype) == base.dtypes[embedding]:
        wide = {name for name, stored in base.dtypes.items() if stored != np.dtype(dtype)}
    return layout.read(tensors, dtype, mesh, packed, wide, quantize)


def _fitted(
    config: Config, architecture: Architecture, tensors: Readable
) -> tuple[Config, TensorLayout[Decoder]]:
    """The config, corrected to match `tensors`, and its layout, checked against them."""
    if config.tied_head and {HEAD, architecture.embedding} <= tensors.shapes.keys():
        # As in transformers, a stored head that differs wins over the config.
        same = np.array_equal(tensors.read(HEAD), tensors.read(architecture.embedding))
        config = dataclasses.replace(config, tied_head=same)
    blank, spellings = Decoder.blank(config), architecture.spellings
    layouts = [TensorLayout(blank, config, names, architecture.transposed) for names in spellings]
    layout = closest(layouts, tensors)
    layout.check(
        tensors, {HEAD, *_unread_keys(config, architecture.tensors), *_idle_biases(tensors)}
    )
    return config, layout


def _idle_biases(tensors: Readable) -> set[str]:
    """GPTQ's writers may give every matrix a bias, of zeros where the model has none."""
    biases = {name.removesuffix("weight") + "bias" for name in tensors.kinds}
    return {name for name in biases & tensors.shapes.keys() if not tensors.read(name).any()}


def _unread_keys(config: Config, names: Names) -> set[str]:
    """Layers that borrow their keys and values may still be stored with matrices for them."""
    borrowers = [index for index, layer in enumerate(config.layers) if layer.keys_from is not None]
    modules = [*names["attention.qkv"][1:], *names.get("attention.k_norm", ())]
    return {f"{module.format(index)}.weight" for module in modules for index in borrowers}
