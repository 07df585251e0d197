"""Matrices as the CPU kernels read them.

A matrix of [outputs, inputs] is cut into panels of 32 outputs. A 32-bit word holds the weights of
one output for 2, 4 or 8 consecutive inputs, and the words of a panel's outputs lie side by side. So
a product reads its matrix from front to back, and no sum has to cross a vector's lanes.
"""

import enum
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, Self, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Sharding
from jax.typing import DTypeLike

from jspec._pytree import Pytree, static

Rows = TypeVar("Rows", np.ndarray, Array)

PANEL = 32  # outputs
GROUP = 32  # inputs that share a scale; rows are padded to whole groups

_ALIGNMENT = 64  # bytes; JAX would copy an array that has less
_shared: weakref.WeakValueDictionary[Any, Array] = weakref.WeakValueDictionary()


class Format(enum.IntEnum):
    BFLOAT16, FLOAT16, FLOAT32, INT8, INT4 = range(5)


class Packed(Pytree):
    """Stands for an array of `shape` and `dtype`: a matrix, or a stack of experts' matrices.

    Attributes:
        words: [matrices, panels, words in a row, PANEL] uint32.
        format: a `Format`. It is no part of the structure, so that changing it compiles nothing.
        index: which matrix of a stack is meant, after `of_expert`.
    """

    words: Array
    format: Array
    index: Array | None
    shape: tuple[int, ...] = static()
    dtype: np.dtype = static()

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Self:
        """Only `[...]`, which is how Flax takes a value out of its `Param`."""
        if key is not Ellipsis:
            raise TypeError("a packed matrix can't be indexed: use rows or unpacked")
        return self

    def of_expert(self, index: Array) -> Self:
        """One matrix of a stack, with no copy."""
        return self.replace(index=index.astype(jnp.int32), shape=self.shape[1:])

    def rows(self, indices: Array) -> Array:
        """`matrix[indices]`."""
        return self._decode(lambda x: x[self._own, indices // PANEL, :, indices % PANEL])

    @jax.jit
    def unpacked(self) -> Array:
        def by_row(panels: Array) -> Array:
            panels = panels if len(self.shape) == 3 else panels[self._own]
            rows = panels.swapaxes(-1, -2).reshape(*self.shape[:-2], -1, panels.shape[-2])
            return rows[..., : self.shape[-2], :]

        return self._decode(by_row)

    @property
    def _own(self) -> Array | int:
        return 0 if self.index is None else self.index

    def _decode(self, pick: Callable[[Array], Array]) -> Array:
        """The values of the rows that `pick` takes out of an array in panels."""
        raise NotImplementedError


class Exact(Packed):
    """Every bit of each weight, in as few bytes as hold them all.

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
        is_wide = self.dtype.itemsize == 4 and (is_traced or int(self.format) == Format.FLOAT32)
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
            jnp.where(self.format == Format.FLOAT16.value, bits, joined), jnp.float32
        )


class Quantized(Packed):
    """Each weight is (code - 2^(bits - 1)) * scale. Of 4-bit codes, byte b holds b and b + 4.

    Attributes:
        scales: [matrices, panels, groups in a row, PANEL] bfloat16.
    """

    scales: Array
    bits: int = static()

    @property
    def nbytes(self) -> int:
        return self.words.size * 4 + self.scales.size * 2

    def _decode(self, pick: Callable[[Array], Array]) -> Array:
        codes, scales = lax.bitcast_convert_type(pick(self.words), jnp.uint8), pick(self.scales)
        if self.bits == 4:
            codes = jnp.concatenate([codes & 15, codes >> 4], axis=-1)
        groups = codes.reshape(*scales.shape, GROUP).astype(jnp.float32) - 2 ** (self.bits - 1)
        values = groups * scales[..., None].astype(jnp.float32)
        return values.reshape(*scales.shape[:-1], -1)[..., : self.shape[-1]].astype(self.dtype)


def is_packed(node: object) -> TypeGuard[Packed]:
    return isinstance(node, Packed)


def flatten(tree: Any) -> tuple[list[Any], Any]:
    """`jax.tree.flatten`, where a packed matrix is one leaf, as the array it stands for is."""
    return jax.tree.flatten(tree, is_leaf=is_packed)


def as_array(matrix: Array | Packed) -> Array:
    return matrix.unpacked() if isinstance(matrix, Packed) else matrix


def pack(values: np.ndarray, dtype: DTypeLike, sharding: Sharding | None = None) -> Exact:
    """Stands for `values.astype(dtype)`. It is made on the host, and compiles nothing."""
    dtype = np.dtype(dtype)
    if dtype.itemsize == 2 or values.dtype.itemsize != 2:
        values = values.astype(dtype, copy=False)
    kind, halves = _narrowest(np.ascontiguousarray(values))
    words, *lower = (jax.device_put(_as_words(one), sharding) for one in halves)
    if dtype.itemsize == 4 and not lower:
        lower = [_constant(words.shape, lambda: _untouched_zeros(words.shape), words, sharding)]
    tag = _constant(kind, lambda: np.array(kind, np.int32), words, sharding)
    return Exact(words, tag, None, values.shape, dtype, lower[0] if lower else None)


def likely_bytes(values: np.ndarray) -> int:
    """What `pack` would take, to judge by the first row."""
    _, halves = _narrowest(np.ascontiguousarray(values[..., :1, :]))
    return values.size * 2 * len(halves)


def _narrowest(values: np.ndarray) -> tuple[Format, list[np.ndarray]]:
    """The format that loses nothing, and the 16-bit arrays that it stores."""
    if values.dtype.itemsize == 2:
        return Format.FLOAT16 if values.dtype == np.float16 else Format.BFLOAT16, [values]
    pairs = values.view(np.uint16)
    upper, lower = pairs[..., 1::2], pairs[..., ::2]
    used_bits = np.bitwise_or.reduce(values.view(np.uint32), axis=None) & 0xFFFF
    if not used_bits:
        return Format.BFLOAT16, [upper]
    if not used_bits & 0x1FFF:  # the bits that a float16 lacks
        with np.errstate(over="ignore", under="ignore"):
            if np.array_equal(halves := values.astype(np.float16), values):
                return Format.FLOAT16, [halves]
    return Format.FLOAT32, [upper, lower]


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
    name: Any, make: Callable[[], np.ndarray], beside: Array, sharding: Sharding | None
) -> Array:
    """One array for all the matrices on a device that need it."""
    key = name, beside.sharding, sharding
    if (array := _shared.get(key)) is None:
        array = _shared[key] = jax.device_put(make(), sharding)
    return array


@functools.partial(jax.jit, static_argnames="bits")
def quantize(matrix: Any, bits: int) -> Quantized:
    """Rounds each weight to 4 or 8 bits, with a scale for each group."""
    outputs, inputs = matrix.shape[-2:]
    values = as_array(matrix).astype(jnp.float32).reshape(-1, outputs, inputs)
    values = jnp.pad(values, ((0, 0), (0, -outputs % PANEL), (0, -inputs % GROUP)))
    groups, zero = values.reshape(*values.shape[:2], -1, GROUP), 2 ** (bits - 1)

    # Codes reach one further below zero than above it, and the largest weight gets that one.
    lowest, highest = groups.min(-1, keepdims=True), groups.max(-1, keepdims=True)
    scales = lax.reduce_precision(jnp.where(-lowest > highest, lowest, highest) / -zero, 8, 7)
    codes = jnp.round(groups / jnp.where(scales == 0, 1, scales)) + zero
    codes = codes.clip(0, 2 * zero - 1).astype(jnp.uint8).reshape(*values.shape[:2], -1, 32 // bits)
    if bits == 4:
        codes = codes[..., :4] | codes[..., 4:] << 4

    words = _in_panels(lax.bitcast_convert_type(codes, jnp.uint32))
    kind = jnp.int32(Format.INT4 if bits == 4 else Format.INT8)
    scales = _in_panels(scales[..., 0].astype(jnp.bfloat16))
    return Quantized(words, kind, None, matrix.shape, np.dtype(matrix.dtype), scales, bits)
