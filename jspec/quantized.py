"""The one form of quantised weights, into which every checkpoint's format is repacked."""

import functools
from typing import Any, Literal, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import DTypeLike

from jspec._internal import _memory
from jspec._internal._pytree import static
from jspec.encoded import EncodedMatrix, Matrix, as_array

Kind: TypeAlias = Literal["int4", "int8", "fp8"]
Codes = TypeVar("Codes", np.ndarray, Array)

KINDS: tuple[Kind, ...] = ("int4", "int8", "fp8")
BITS = {"int4": 4, "int8": 8, "fp8": 8}
NIBBLES = 4  # in a word of int4 codes
FP8 = jnp.float8_e4m3fn

_LARGEST_FP8 = 448


class Quantized(EncodedMatrix):
    """Each weight is (code - zero) * scale, with a scale and a zero for each group of inputs.

    Attributes:
        codes: [..., outputs, inputs] in int8 or FP8. Those of int4 lie four to a uint16, lowest
            bits first, each plus 8: a `jnp.int4` takes a whole byte on a CPU.
        scales: [..., groups, outputs], in the type that they were published in.
        zeros: likewise in int8, or None where all are 0.
        group: the inputs that share a scale. The last group may be short.
        backend: for its products, as in `jspec.verify`.
    """

    codes: Array
    scales: Array
    zeros: Array | None
    kind: Kind = static()
    inputs: int = static()
    group: int = static()
    dtype: np.dtype = static()
    backend: str = static(default="jnp")

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.codes.shape[:-1], self.inputs

    @property
    def nbytes(self) -> int:
        return _memory.size_of((self.codes, self.scales, self.zeros))

    def signed_codes(self) -> Any:
        """[..., outputs, inputs] in int8 or FP8, on the host if `codes` are."""
        if self.kind != "int4":
            return self.codes
        shifts = np.arange(0, 16, 4, dtype=np.uint16).reshape(*[1] * self.codes.ndim, -1)
        nibbles = (self.codes[..., None] >> shifts & 15).astype(np.int8) - 8
        return nibbles.reshape(*self.codes.shape[:-1], -1)[..., : self.inputs]

    def in_groups(self, dtype: DTypeLike) -> Array:
        """[..., outputs, groups, group] each code less its zero, which is exact in any float."""
        codes = by_group(self.signed_codes().astype(dtype), self.group)
        return codes if self.zeros is None else codes - self.zeros.mT[..., None].astype(dtype)

    def with_rows(self, indices: Array) -> "Quantized":
        scales, zeros = jax.tree.map(lambda x: x[:, indices], (self.scales, self.zeros))
        return self.replace(codes=self.codes[indices], scales=scales, zeros=zeros)

    def rows(self, indices: Array) -> Array:
        return self.with_rows(indices.ravel()).decoded().reshape(*indices.shape, -1)

    def decoded(self) -> Array:
        values = self.in_groups(jnp.float32) * self.scales.mT[..., None].astype(jnp.float32)
        return values.reshape(*values.shape[:-2], -1)[..., : self.inputs].astype(self.dtype)


def from_codes(
    codes: Any, scales: Any, zeros: Any, kind: Kind, group: int, dtype: DTypeLike = np.float32
) -> Quantized:
    """`codes` are signed, one to an element, and `scales` and `zeros` [..., outputs, groups]."""
    inputs = codes.shape[-1]
    if kind == "int4":
        nibbles = (by_group(codes, NIBBLES) + 8).astype(np.uint16)
        codes = functools.reduce(
            lambda word, place: word | nibbles[..., place] << 4 * place,
            range(1, NIBBLES),
            nibbles[..., 0],
        )
    zeros = None if zeros is None else zeros.astype(np.int8).mT
    return Quantized(codes, scales.mT, zeros, kind, inputs, min(group, inputs), np.dtype(dtype))


def by_group(values: Codes, group: int) -> Codes:
    """[..., groups, group] from [..., inputs], with zeros after the last input."""
    if padding := -values.shape[-1] % group:
        widths = [*[(0, 0)] * (values.ndim - 1), (0, padding)]
        values = values.__array_namespace__().pad(values, widths)
    return values.reshape(*values.shape[:-1], -1, group)


@functools.partial(jax.jit, static_argnames=("kind", "group"))
def quantize_matrix(matrix: Matrix, kind: Kind, group: int) -> Quantized:
    """Rounds each weight to the nearest code, under a scale in bfloat16."""
    inputs = matrix.shape[-1]
    groups = by_group(as_array(matrix).astype(jnp.float32), min(group, inputs))
    lowest, highest = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    peaks, half = jnp.where(-lowest > highest, lowest, highest), 2 ** (BITS[kind] - 1)
    # Integers reach one further below zero than above it, and the largest weight gets that one.
    scales = abs(peaks) / _LARGEST_FP8 if kind == "fp8" else peaks / -half
    scales = lax.reduce_precision(scales, exponent_bits=8, mantissa_bits=7)
    scaled = groups / jnp.where(scales == 0, 1, scales)
    if kind == "fp8":
        codes = scaled.clip(-_LARGEST_FP8, _LARGEST_FP8).astype(FP8)
    else:
        codes = scaled.round().clip(-half, half - 1).astype(jnp.int8)
    codes = codes.reshape(*codes.shape[:-2], -1)[..., :inputs]
    return from_codes(codes, scales[..., 0].astype(jnp.bfloat16), None, kind, group, matrix.dtype)
