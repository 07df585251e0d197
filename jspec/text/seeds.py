"""From a call's `seed` to the keys of its samples."""

import itertools
import numbers
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jspec import noise
from jspec._internal import _checks

_SEED_BITS = 53  # which JSON and tables keep exactly


def fresh_seed() -> int:
    return secrets.randbits(_SEED_BITS)


class SeedStream:
    """The seeds for an `LLM`'s calls that have none. Any thread may draw one.

    Args:
        seed: decides them all. None is fresh entropy.
        spans_processes: whether every process must draw the same ones.
    """

    def __init__(self, seed: Any, spans_processes: bool = False) -> None:
        self._words, self._drawn = seed_words(seed), itertools.count()
        if self._words.ndim != 1:
            raise ValueError(f"an LLM takes one seed, got {len(self._words)}")
        if seed is None and spans_processes:
            self._words = np.asarray(multihost_utils.broadcast_one_to_all(self._words))

    def draw(self) -> int:
        words = _fold(self._words, np.array([next(self._drawn) % 2**32]))
        return as_integer(words[0]) % 2**_SEED_BITS


def as_integer(words: np.ndarray) -> int:
    high, low = words.tolist()
    return high << 32 | low


def seed_words(seed: Any, draw: Callable[[], int] = fresh_seed) -> np.ndarray:
    """[2] or [prompts, 2], as `jax.random.key` would make them. Each None is drawn."""
    if seed is None:
        return seed_words(draw())
    is_array = isinstance(seed, jax.Array | np.ndarray)
    if is_array and seed.dtype == np.uint32 and seed.shape[-1:] == (2,):
        return np.asarray(seed)  # jax.random.PRNGKey's style
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        words = np.stack(noise.key_words(seed.reshape(-1)), axis=-1)
        return words.astype(np.uint32).reshape(*seed.shape, 2)
    if isinstance(seed, Sequence) and not isinstance(seed, str):
        return np.array([seed_words(one, draw) for one in seed], np.uint32).reshape(-1, 2)
    if hasattr(seed, "tolist"):
        return seed_words(seed.tolist(), draw)
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer, a jax.random.key or None, got {seed!r}")
    return np.array(divmod(_checks.count("seed", seed, 0, 2**64 - 1), 2**32), np.uint32)


def sample_keys(words: np.ndarray, count: int, samples: int) -> np.ndarray:
    """[count, samples, 2]. A prompt with a seed of its own counts as the first of its call."""
    place = np.arange(count) * (words.ndim == 1)
    keys = _fold(np.broadcast_to(words, (count, 2)), place)[:, None]
    return np.concatenate([keys, _fold(keys, np.arange(1, samples)[None])], axis=1)


def _fold(words: np.ndarray, data: np.ndarray) -> np.ndarray:
    """`jax.random.fold_in` on the host, where a new number of prompts compiles nothing."""
    key0, key1, data = np.broadcast_arrays(words[..., 0], words[..., 1], data.astype(np.uint32))
    signed = (part.astype(np.int32) for part in (key0, key1, 0 * data, data))
    return np.stack(noise.threefry(*signed), axis=-1).astype(np.uint32)
