"""Builds a decoder abstractly, then fills it from a checkpoint."""

import dataclasses
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh

from jspec import _device
from jspec.models.checkpoints.architectures import Architecture
from jspec.models.checkpoints.layout import Layout
from jspec.models.checkpoints.tensors import Tensors
from jspec.models.config import Config
from jspec.models.decoder import Decoder

_HEAD = "lm_head.weight"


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
    shapes = jax.eval_shape(lambda: Decoder(config))
    layout = Layout(shapes, config, architecture.tensors, architecture.transposed)
    layout.check(tensors, spare={_HEAD})
    return layout.read(
        tensors, dtype or _device.plan().weight_dtype or tensors.dtypes[embedding], mesh
    )
