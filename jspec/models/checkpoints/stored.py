"""The tensors that `save` writes for each weight: plain ones, or those of compressed-tensors."""

import dataclasses
from collections.abc import Sequence

import jax
import numpy as np

from jspec._internal._types import JsonObject
from jspec.cpu.matrices import Coded
from jspec.encoded import Matrix, as_array
from jspec.models.checkpoints import narrow, shards
from jspec.models.checkpoints.architectures.base import HEAD
from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.formats.compressed_tensors import Scheme, config_for
from jspec.models.checkpoints.fusing import Weight
from jspec.models.weights.requantizing import is_quantized_matrix
from jspec.quantized import Quantized


@dataclasses.dataclass(frozen=True)
class StoredWeight:
    """How one weight is written to a checkpoint.

    Attributes:
        scheme: None if it is written as plain arrays, of `dtype`. Else that is of the scales.
    """

    weight: Weight
    value: Matrix
    scheme: Scheme | None
    dtype: np.dtype

    @property
    def is_widened(self) -> bool:
        """Whether it is quantised in a way that compressed-tensors can't hold."""
        return self.scheme is None and is_quantized_matrix(self.value)

    @property
    def headers(self) -> shards.Headers:
        shapes = self.weight.stored_shapes
        if self.scheme is None:
            return {name: jax.ShapeDtypeStruct(shape, self.dtype) for name, shape in shapes.items()}
        return {
            name.removesuffix("weight") + part: header
            for name, shape in shapes.items()
            for part, header in self.scheme.headers(shape, self.dtype).items()
        }

    def tensors(self) -> list[np.ndarray]:
        """In the order of `headers`. Every process must ask for them."""
        if self.scheme is None:
            values = shards.on_host(as_array(self.value))
            return self.weight.separated(values.astype(self.dtype, copy=False))
        matrix = self.value.quantized() if isinstance(self.value, Coded) else self.value
        parts = narrow.separated(self.weight, Codes.of(jax.tree.map(shards.on_host, matrix)))
        return [tensor for part in parts for tensor in self.scheme.tensors(part)]


def as_stored(weight: Weight, value: Matrix, dtype: np.dtype) -> StoredWeight:
    # The format covers PyTorch's linear layers, which GPT-2's are not, nor Granite's experts.
    is_stack = len(weight.shape) > 2 and not weight.experts
    is_linear = not (weight.transposed or is_stack or "embed" in weight.sources[0])
    if not (isinstance(value, Quantized | Coded) and is_linear):
        return StoredWeight(weight, value, None, dtype)
    matrix = jax.eval_shape(Coded.quantized, value) if isinstance(value, Coded) else value
    return StoredWeight(weight, value, Scheme.of(matrix), matrix.scales.dtype)


def quantization_config(weights: Sequence[StoredWeight]) -> JsonObject | None:
    """None if all are plain."""
    if not any(one.scheme for one in weights):
        return None
    matrices = [one for one in weights if len(one.weight.shape) > 1]
    schemes = {name: one.scheme for one in matrices for name in one.weight.sources}
    schemes.setdefault(HEAD, None)  # which PyTorch has even where it is tied
    return config_for({name.removesuffix(".weight"): one for name, one in schemes.items()})
