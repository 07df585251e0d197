"""The Gumbel noise that ties each output token to the seed, whatever the drafter.

It is a hash of (row's key, output index, token id), made only of operations that also lower
inside GPU kernels. Users' seeds depend on this definition: it must never change.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.custom_batching import sequential_vmap

from jspec._internal import _checks
from jspec._internal._checks import Numbers

_ROTATIONS = ((13, 15, 26, 6), (17, 29, 16, 24))
_KEY_PARITY = 0x1BD11BDA


def _shift_in_zeros(x: Any, bits: int) -> Any:
    if isinstance(x, np.ndarray):
        return (x.view(np.uint32) >> bits).view(np.int32)
    return lax.shift_right_logical(x, jnp.int32(bits))


def threefry(key0: Any, key1: Any, x0: Any, x1: Any) -> tuple[Any, Any]:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011), on int32 arrays of JAX or NumPy."""
    schedule = (key0, key1, key0 ^ key1 ^ _KEY_PARITY)
    x0, x1 = x0 + key0, x1 + key1
    for group in range(1, 6):
        for bits in _ROTATIONS[(group - 1) % 2]:
            x0 = x0 + x1
            x1 = ((x1 << bits) | _shift_in_zeros(x1, 32 - bits)) ^ x0
        x0, x1 = x0 + schedule[group % 3], x1 + (schedule[(group + 1) % 3] + group)
    return x0, x1


def gumbel(key0: Array, key1: Array, position: Array, token_ids: Array) -> Array:
    """The noise for `token_ids` at one output position."""
    bits, _ = threefry(key0, key1, position, token_ids)
    # 23 bits and a half are exact in float32, and strictly inside (0, 1).
    uniform = (_shift_in_zeros(bits, 9).astype(jnp.float32) + 0.5) * 2.0**-23
    return -jnp.log(0.0 - jnp.log(uniform))


def typed_key(key: Array) -> Array:
    """A new-style key array from either style."""
    dtype = getattr(key, "dtype", None)
    if dtype is not None and jax.dtypes.issubdtype(dtype, jax.dtypes.prng_key):
        return key
    if dtype != jnp.uint32 or key.ndim == 0:
        raise TypeError(f"key must be a JAX key such as jax.random.key(0), got {key!r}")
    return jax.random.wrap_key_data(key)


def row_keys(key: Array, batch: int) -> Array:
    """[B] keys: one key is folded with each row's index, and B keys are used as they are."""
    key = typed_key(key)
    if key.ndim == 0:
        fold_in = jax.random.fold_in if _has_two_words(key) else sequential_vmap(jax.random.fold_in)
        key = jax.vmap(fold_in, (None, 0))(key, jnp.arange(batch))
    if key.shape != (batch,):
        raise ValueError(f"key must be one key or one for each of {batch} rows, got {key.shape}")
    return _independent(key)


def _has_two_words(key: Array) -> bool:
    return jax.eval_shape(jax.random.key_data, key).shape[-1] == 2


def _independent(keys: Array) -> Array:
    """[B] keys that are safe under `vmap`, where `rbg` keys would all follow the first one."""
    if _has_two_words(keys):
        return keys
    words = jax.vmap(sequential_vmap(lambda key: jax.random.bits(key, (2,), jnp.uint32)))(keys)
    return jax.random.wrap_key_data(words, impl="threefry2x32")


def key_words(keys: Array) -> tuple[Array, Array]:
    """The two int32 words of each of [B] keys."""
    words = lax.bitcast_convert_type(jax.random.key_data(_independent(keys)), jnp.int32)
    return words[:, 0], words[:, 1]


def step_keys(keys: Array, position: Array, purpose: int) -> Array:
    """[B] keys for one step, independent of the noise and of other purposes."""
    return jax.vmap(lambda key, at: jax.random.fold_in(jax.random.fold_in(key, purpose), at))(
        keys, position
    )


COINS, DRAFTS = 1, 2  # purposes


@functools.partial(jax.jit, static_argnames="vocab_size")
def gumbel_noise(key: Array, position: Numbers, vocab_size: int) -> Array:
    """The noise of the default rule: token t is `argmax(logits / temperature + noise(t))`.

    Args:
        key: one row's key with a scalar position. Otherwise keys are taken as `verify` takes
            them: [B] keys, or one key that is folded with each row's index.
        position: a scalar, [B] or [B, T]: the index of the token in its row's output.
        vocab_size: V.

    Returns:
        float32 [V], [B, V] or [B, T, V].
    """
    key, position = typed_key(key), _checks.integers("position", position)
    if position.ndim == 0 and key.ndim == 0:
        return gumbel_noise(key[None], position[None], vocab_size)[0]
    if position.ndim == 0:
        position = jnp.broadcast_to(position, key.shape)
    token_ids = jnp.arange(_checks.count("vocab_size", vocab_size), dtype=jnp.int32)
    return gumbel_at(row_keys(key, len(position)), position, token_ids)


def gumbel_at(keys: Array, position: Array, token_ids: Array) -> Array:
    """[B, ..., C] the noise of [B] `keys` at `position` ([B, ...]), for C `token_ids` alone."""

    def row(key0: Array, key1: Array, positions: Array) -> Array:
        noise = jax.vmap(lambda at: gumbel(key0, key1, at, token_ids))(positions.ravel())
        return noise.reshape(*positions.shape, len(token_ids))

    return jax.vmap(row)(*key_words(keys), position)
