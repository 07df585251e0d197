"""Packs booleans into bits."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._types import Ref
from jspec.pallas import examples
from jspec.pallas.launch import launch
from jspec.pallas.trial import tried_first

_WORDS = 1024  # a block
_GATHER_LOW_BITS = 0x01020408  # times this, the low bits of a word's four bytes meet at bit 24


@tried_first(examples.pack_words)
@functools.partial(jax.jit, static_argnames="backend")
def pack_nibbles(booleans: Array, backend: str) -> Array:
    """Entry i holds `booleans[4i:4i + 4]`, lowest bit first. Zeros follow the end.

    Segments may start at any bit, and a GPU can't load vectors from there. So the kernel reads
    the booleans in aligned words, and the caller shifts the much smaller result.
    """
    blocks = len(booleans) // (4 * _WORDS) + 1
    padded = jnp.pad(booleans.astype(jnp.uint8), (0, blocks * 4 * _WORDS - len(booleans)))
    words = lax.bitcast_convert_type(padded.reshape(blocks, _WORDS, 4), jnp.int32)

    def pack_words(index: Sequence[Array], words: Ref) -> Array:
        return lax.shift_right_logical(words[index[0]] * _GATHER_LOW_BITS, jnp.int32(24))

    return launch(pack_words, (blocks,), words, backend=backend).ravel()
