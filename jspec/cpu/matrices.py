"""Matrices as the CPU kernels read them.

A matrix of [outputs, inputs] is cut into panels of 32 outputs. A 32-bit word holds the weights of
one output for 2, 4 or 8 consecutive inputs, and the words of a panel's outputs lie side by side. So
a product reads its matrix from front to back, and no sum has to cross a vector's lanes.
"""

import enum
import functools
import math
import weakref
from collections.abc import Callable, Hashable
from typing import Self, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jspec._internal import _memory
from jspec._internal._pytree import static
from jspec.encoded import EncodedMatrix, Matrix
from jspec.quantized import BITS, FP8, Kind, Quantized, by_group, from_codes, quantize_matrix

Rows = TypeVar("Rows", np.ndarray, Array)

PANEL = 32  # outputs
GROUP = 32  # inputs; a row is padded to a multiple, and a scale is for one

_ALIGNMENT = 64  # bytes; JAX would copy an array that has less
_shared: weakref.WeakValueDictionary[Hashable, Array] = weakref.WeakValueDictionary()


class WeightFormat(enum.IntEnum):
    BFLOAT16, FLOAT16, FLOAT32, INT8, INT4, FP8 = range(6)


class PackedMatrix(EncodedMatrix):
    """A matrix, or a stack of them, in the panels that the CPU kernels read.

    Attributes:
        words: [matrices, panels, words in a row, PANEL] uint32.
        format: a `WeightFormat`. It is traced, so that changing it compiles nothing.
        index: which matrix of a stack is meant, after `of_expert`.
        live_rows: how many of its leading rows a product computes, or None for all.
    """

    words: Array
    format: Array
    index: Array | None
    live_rows: Array | None
    shape: tuple[int, ...] = static()
    dtype: np.dtype = static()

    def of_expert(self, index: Array) -> Self:
        """One matrix of a stack, with no copy."""
        return self.replace(index=index.astype(jnp.int32), shape=self.shape[1:])

    def rows(self, indices: Array) -> Array:
        values = self._decode(lambda panels: self._picked_rows(panels, indices.ravel()))
        return values.reshape(*indices.shape, -1)

    @jax.jit
    def decoded(self) -> Array:
        return self._decode(self._all_rows)

    @property
    def _own(self) -> Array | int:
        return 0 if self.index is None else self.index

    def _picked_rows(self, panels: Array, indices: Array) -> Array:
        return panels[self._own, indices // PANEL, :, indices % PANEL]

    def _all_rows(self, panels: Array) -> Array:
        panels = panels if len(self.shape) == 3 else panels[self._own]
        rows = panels.swapaxes(-1, -2).reshape(*self.shape[:-2], -1, panels.shape[-2])
        return rows[..., : self.shape[-2], :]

    def _decode(self, pick: Callable[[Array], Array]) -> Array:
        """The values of the rows that `pick` takes out of an array in panels."""
        raise NotImplementedError


class Exact(PackedMatrix):
    """A matrix stored losslessly, in the narrowest format that holds its weights.

    A float32 is a bfloat16 followed by 16 more bits, and those are zero in published weights. Such
    matrices share an array of zeros for them, which nothing reads and so takes no memory. Weights
    that have been trained since can then take their place in a compiled program.

    Attributes:
        lower_words: as `words`, with the lower halves. None if `dtype` has 16 bits.
    """

    lower_words: Array | None

    @property
    def nbytes(self) -> int:
        """The memory that it takes, or for a traced matrix might take."""
        is_traced = isinstance(self.format, jax.core.Tracer)
        is_wide = self.dtype.itemsize == 4 and (
            is_traced or int(self.format) == WeightFormat.FLOAT32
        )
        return math.prod(self.shape) * (4 if is_wide else 2)

    def _decode(self, pick: Callable[[Array], Array]) -> Array:
        def halves(words: Array) -> Array:
            pairs = lax.bitcast_convert_type(pick(words), jnp.uint16)
            return pairs.reshape(*pairs.shape[:-2], -1)[..., : self.shape[-1]]

        upper = halves(self.words)
        if self.lower_words is None:
            return lax.bitcast_convert_type(upper, self.dtype)
        joined = upper.astype(jnp.uint32) << 16 | halves(self.lower_words).astype(jnp.uint32)
        widened = lax.bitcast_convert_type(upper, jnp.float16).astype(jnp.float32)
        bits = lax.bitcast_convert_type(widened, jnp.uint32)
        return lax.bitcast_convert_type(
            jnp.where(self.format == WeightFormat.FLOAT16.value, bits, joined), jnp.float32
        )


class Coded(PackedMatrix):
    """A `Quantized` in panels. An integer is stored plus half its range; of int4's eight in a word,
    byte b holds the b-th and the (b + 4)-th.

    Attributes:
        scales: [matrices, panels, groups, PANEL], in bfloat16 if they were so, or else float32.
        zeros: likewise in bfloat16, or None.
        scale_dtype: that of the `Quantized`.
        rounds_inputs: whether a product first rounds each group of its inputs to bytes. That is
            faster, and only for drafts.
    """

    scales: Array
    zeros: Array | None
    kind: Kind = static()
    group: int = static()
    scale_dtype: np.dtype = static()
    rounds_inputs: bool = static(default=False)

    @property
    def nbytes(self) -> int:
        return _memory.size_of((self.words, self.scales, self.zeros))

    @jax.jit
    def quantized(self) -> Quantized:
        """The inverse of `pack_codes`."""
        return self._quantized(self._all_rows)

    def _decode(self, pick: Callable[[Array], Array]) -> Array:
        return self._quantized(pick).decoded()

    def _quantized(self, pick: Callable[[Array], Array]) -> Quantized:
        codes = lax.bitcast_convert_type(pick(self.words), jnp.uint8)
        if self.kind == "int4":
            codes = jnp.concatenate([codes & 15, codes >> 4], axis=-1)
        codes = codes.reshape(*codes.shape[:-2], -1)[..., : self.shape[-1]]
        if self.kind == "fp8":
            codes = lax.bitcast_convert_type(codes, FP8)
        else:
            codes = lax.bitcast_convert_type(codes - _half(self.kind), jnp.int8)
        scales, zeros = pick(self.scales).astype(self.scale_dtype), jax.tree.map(pick, self.zeros)
        return from_codes(codes, scales, zeros, self.kind, self.group, self.dtype)


def _half(kind: Kind) -> np.uint8:
    return np.uint8(2 ** (BITS[kind] - 1))


def is_packed(node: object) -> TypeGuard[PackedMatrix]:
    return isinstance(node, PackedMatrix)


def pack(values: np.ndarray, dtype: DTypeLike, sharding: Sharding | None = None) -> Exact:
    """The packed form of `values.astype(dtype)`. It is made on the host, and compiles nothing."""
    dtype = np.dtype(dtype)
    if dtype.itemsize == 2 or values.dtype.itemsize != 2:
        values = values.astype(dtype, copy=False)
    kind, halves = _narrowest(np.ascontiguousarray(values))
    words, *lower = (jax.device_put(_as_words(one), sharding) for one in halves)
    if dtype.itemsize == 4 and not lower:
        lower = [_constant(words.shape, lambda: _untouched_zeros(words.shape), words, sharding)]
    tag = _constant(kind, lambda: np.array(kind, np.int32), words, sharding)
    return Exact(words, tag, None, None, values.shape, dtype, lower[0] if lower else None)


def likely_bytes(values: np.ndarray) -> int:
    """What `pack` would take, to judge by the first row."""
    _, halves = _narrowest(np.ascontiguousarray(values[..., :1, :]))
    return values.size * 2 * len(halves)


def _narrowest(values: np.ndarray) -> tuple[WeightFormat, list[np.ndarray]]:
    """The format that loses nothing, and the 16-bit arrays that it stores."""
    if values.dtype.itemsize == 2:
        return WeightFormat.FLOAT16 if values.dtype == np.float16 else WeightFormat.BFLOAT16, [
            values
        ]
    pairs = values.view(np.uint16)
    upper, lower = pairs[..., 1::2], pairs[..., ::2]
    used_bits = np.bitwise_or.reduce(values.view(np.uint32), axis=None) & 0xFFFF
    if not used_bits:
        return WeightFormat.BFLOAT16, [upper]
    if not used_bits & 0x1FFF:  # the bits that a float16 lacks
        with np.errstate(over="ignore", under="ignore"):
            if np.array_equal(halves := values.astype(np.float16), values):
                return WeightFormat.FLOAT16, [halves]
    return WeightFormat.FLOAT32, [upper, lower]


def _in_panels(rows: Rows) -> Rows:
    """From [matrices, outputs, X] to [matrices, panels, X, PANEL]."""
    return rows.reshape(len(rows), -1, PANEL, rows.shape[-1]).swapaxes(2, 3)


def _as_words(halves: np.ndarray) -> np.ndarray:
    halves = halves.view(np.uint16).reshape(-1, *halves.shape[-2:])
    if any(padding := (-halves.shape[1] % PANEL, -halves.shape[2] % GROUP)):
        halves = np.pad(halves, [(0, 0), *((0, size) for size in padding)])
    panels = _in_panels(np.ascontiguousarray(halves).view(np.uint32))
    words = _untouched_zeros(panels.shape)
    words[...] = panels
    return words


def _untouched_zeros(shape: tuple[int, ...]) -> np.ndarray:
    """Aligned words, to which the system gives memory only once they are written."""
    size = math.prod(shape)
    words = np.zeros(size + _ALIGNMENT // 4, np.uint32)
    return words[-words.ctypes.data % _ALIGNMENT // 4 :][:size].reshape(shape)


def _constant(
    name: Hashable, make: Callable[[], np.ndarray], beside: Array, sharding: Sharding | None
) -> Array:
    """One array for all the matrices on a device that need it."""
    key = name, beside.sharding, sharding
    if (array := _shared.get(key)) is None:
        array = _shared[key] = jax.device_put(make(), sharding)
    return array


def can_pack_codes(matrix: Quantized) -> bool:
    return matrix.group % GROUP == 0 or matrix.group == matrix.inputs


@jax.jit
def pack_codes(matrix: Quantized) -> Coded:
    outputs, kind = matrix.shape[-2], matrix.kind

    def in_panels(rows: Array) -> Array:
        stacked = rows.reshape(-1, outputs, rows.shape[-1])
        return _in_panels(jnp.pad(stacked, ((0, 0), (0, -outputs % PANEL), (0, 0))))

    codes = lax.bitcast_convert_type(by_group(matrix.signed_codes(), GROUP), jnp.uint8)
    codes = codes if kind == "fp8" else codes + _half(kind)
    codes = codes.reshape(*matrix.shape[:-1], -1, 32 // BITS[kind])
    if kind == "int4":
        codes = codes[..., :4] | codes[..., 4:] << 4
    words = in_panels(lax.bitcast_convert_type(codes, jnp.uint32))

    scale_dtype = matrix.scales.dtype
    scales = matrix.scales if scale_dtype == jnp.bfloat16 else matrix.scales.astype(jnp.float32)
    zeros = None if matrix.zeros is None else in_panels(matrix.zeros.mT.astype(jnp.bfloat16))
    stored = words, jnp.int32(WeightFormat[kind.upper()]), None, None, matrix.shape, matrix.dtype
    return Coded(*stored, in_panels(scales.mT), zeros, kind, matrix.group, scale_dtype)


@functools.partial(jax.jit, static_argnames="bits")
def for_drafts(matrix: Matrix, bits: int) -> Coded:
    """In 4 or 8 bits, for products that round their inputs too."""
    quantized = quantize_matrix(matrix, "int4" if bits == 4 else "int8", GROUP)
    return pack_codes(quantized).replace(rounds_inputs=True)
