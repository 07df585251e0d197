"""Packs segments of booleans into bytes."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _checks
from jspec._internal._checks import Numbers
from jspec.pallas.backends import resolve
from jspec.pallas.bits import pack_nibbles
from jspec.sgl import arguments


def segment_packbits(
    x: Numbers,
    input_indptr: Numbers,
    output_indptr: Numbers,
    y: Numbers,
    batch_size: int,
    *,
    backend: str = "auto",
) -> Array:
    """Packs each `x[input_indptr[i]:input_indptr[i + 1]]` into `y` from `output_indptr[i]` on.

    Bits go lowest first, and zeros pad each segment to a whole byte. `x` is flat booleans, `y`
    flat uint8, and both pointer arrays are [B + 1]. Returns `y`.
    """
    batch = _checks.count("batch_size", batch_size, 0)
    x = arguments.typed("x", x, np.bool_, (None,))
    y = jnp.asarray(arguments.typed("y", y, np.uint8, (None,)))
    starts = arguments.indices("input_indptr", input_indptr, (batch + 1,), 0, len(x))
    places = arguments.indices("output_indptr", output_indptr, (batch + 1,), 0, len(y))
    lengths = jnp.diff(starts)
    _checks.require("the steps of input_indptr", lengths, lambda n: n >= 0, "at least 0")
    spare = jnp.diff(places) - (lengths + 7) // 8
    _checks.require("output_indptr's room beyond a segment", spare, lambda n: n >= 0, "at least 0")
    nibbles = pack_nibbles(x, resolve(backend))

    byte = jnp.arange(len(y), dtype=jnp.int32)
    segment = jnp.searchsorted(places, byte, side="right") - 1
    done = 8 * (byte - places[segment])
    left = arguments.read(lengths, segment, jnp.int32(0)) - done
    first = starts[segment] + done
    window = sum(arguments.read(nibbles, first // 4 + n, jnp.int32(0)) << 4 * n for n in range(3))
    packed = (window >> first % 4) & ((1 << jnp.clip(left, 0, 8)) - 1)
    return jnp.where((segment >= 0) & (left > 0), packed.astype(y.dtype), y)
