"""`load`. Flax and transformers are imported only when it is called."""

import dataclasses
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING

from jax.sharding import Mesh
from jax.typing import DTypeLike

from jspec._internal import _fork, _mesh
from jspec.models.checkpoints.adapter_config import AdapterConfig
from jspec.models.checkpoints.companions import own_adapter
from jspec.models.checkpoints.configs import read_config
from jspec.models.checkpoints.quantized_tensors import tensors_of
from jspec.models.checkpoints.source import Source, as_source
from jspec.models.weights.quantizing import check_kind
from jspec.quantized import Kind

if TYPE_CHECKING:
    from jspec.models.decoder import Decoder

_DTYPES = ("float32", "bfloat16", "float16")


def load(
    uri_or_folder: str | os.PathLike[str] | Source,
    dtype: DTypeLike | None = None,
    *,
    compute_dtype: DTypeLike | None = None,
    adapter: str | os.PathLike[str] | Source | None = None,
    revision: str | None = None,
    mesh: Mesh | None = None,
    quantize: Kind | None = None,
    mesh_axes: Mapping[str, str] | None = None,
) -> "Decoder":
    """Loads a safetensors checkpoint as a Flax NNX module that follows `Model`.

    Calling the result on tokens [B, L] gives logits [B, L, V], differentiably. Nothing is ever
    unpickled, and a checkpoint's own code never runs. FP8, compressed-tensors, AWQ and GPTQ
    checkpoints stay narrow.

    Args:
        uri_or_folder: a hub name, `name@revision`, or a folder.
        dtype: float32, bfloat16 or float16. By default float32 on a CPU, and the checkpoint's own
            type on an accelerator.
        compute_dtype: the type of activations; by default the weights'. "float32"
            over 16-bit weights gives the float32 model's tokens, with half the memory for weights.
        adapter: a PEFT LoRA or DoRA adapter, named as a model is. It is merged into plain weights,
            and kept beside quantised ones. By default the one in the model's folder, if any.
        revision: a branch, tag or commit on the hub.
        mesh: weights are split over its model axes ("model", "tp", "tensor", "expert", "ep"), and
            the batch over its data axes ("data", "dp", "fsdp", "batch", "replica").
        quantize: "int4", "int8" or "fp8" rounds each matrix as it is read, as `quantize` would
            afterwards. That is lossy.
        mesh_axes: what the mesh's other names mean, as in `{"x": "data", "y": "model"}`. The
            weights then lie on a mesh of the same devices, with those axes renamed.

    Raises:
        CheckpointError: naming what is missing, damaged or unsupported.
    """
    mesh = _mesh.with_known_axes(mesh, mesh_axes)
    settings = dtype, compute_dtype, adapter, revision, mesh, quantize
    return load_decoder(uri_or_folder, *settings, packed=False)


def load_decoder(
    uri_or_folder: str | os.PathLike[str] | Source,
    dtype: DTypeLike | None,
    compute_dtype: DTypeLike | None,
    adapter: str | os.PathLike[str] | Source | None,
    revision: str | None,
    mesh: Mesh | None,
    quantize: Kind | None,
    *,
    packed: bool,
) -> "Decoder":
    """As `load`. If `packed`, for the CPU kernels alone."""
    _fork.require_threads()
    dtype, compute_dtype = type_name("dtype", dtype), type_name("compute_dtype", compute_dtype)
    if quantize is not None:
        check_kind("quantize", quantize)
    source = as_source(uri_or_folder, revision)
    architecture, config = read_config(source)
    if adapter is None:
        adapter = own_adapter(source)
    else:
        adapter = as_source(adapter)
        AdapterConfig(adapter)  # so that it is refused before the model's weights are downloaded

    from jspec.models.checkpoints.filling import fill

    name = str(source.folder.resolve()) if source.folder else source.name
    has_adapter = config.has_adapter or adapter is not None
    config = dataclasses.replace(
        config, compute_dtype=compute_dtype, name=name, has_adapter=has_adapter
    )
    tensors = tensors_of(source, transposed=architecture.transposed)
    return fill(config, architecture, tensors, adapter, dtype, mesh, quantize, packed)


def type_name(argument: str, dtype: DTypeLike | None) -> str | None:
    name = None if dtype is None else str(getattr(dtype, "__name__", dtype))
    if name not in (None, *_DTYPES):
        raise ValueError(f"{argument} must be one of {', '.join(_DTYPES)}; got {dtype!r}")
    return name
