"""From a call's `seed` to the keys of its samples."""

import collections
import contextlib
import numbers
import secrets
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jspec import _checks, noise
from jspec.engine.request import EngineRequest

_REMEMBERED = 2**16  # samples


class _DefaultSeed(int):
    """Zero, yet told apart from a zero that the caller passed."""


DEFAULT_SEED = _DefaultSeed()


def seed_words(seed: Any) -> np.ndarray:
    """[2] or [prompts, 2], as `jax.random.key` would make them. None draws a fresh seed."""
    if seed is None:
        fresh = np.array([0, secrets.randbits(32)], np.uint32)
        is_shared = jax.process_count() > 1
        return np.asarray(multihost_utils.broadcast_one_to_all(fresh)) if is_shared else fresh
    is_array = isinstance(seed, jax.Array | np.ndarray)
    if is_array and seed.dtype == np.uint32 and seed.shape[-1:] == (2,):
        return np.asarray(seed)  # jax.random.PRNGKey's style
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        words = np.stack(noise.key_words(seed.reshape(-1)), axis=-1)
        return words.astype(np.uint32).reshape(*seed.shape, 2)
    if isinstance(seed, Sequence) and not isinstance(seed, str):
        return np.array([seed_words(one) for one in seed], np.uint32).reshape(-1, 2)
    if hasattr(seed, "tolist"):
        return seed_words(seed.tolist())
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


class RepeatedSamples:
    """Warns, once, when calls with no seed draw the same sample again."""

    def __init__(self) -> None:
        self._seen: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._has_warned = False

    def forget(self) -> None:
        """For new weights, under which the same noise gives other samples."""
        self._seen.clear()

    def notice(self, index: int, request: EngineRequest) -> None:
        if self._has_warned or not request.sampling.temperature > 0:
            return
        settings = (value.item() for value in vars(request.sampling).values())
        sample = hash((index, request.prompt_hash, request.grammar, *settings))
        if sample in self._seen:
            self._has_warned = True
            warnings.warn(
                "this call repeats an earlier sample, since the seed is 0 by default. Pass "
                "seed=None for fresh noise, n= for several samples, or seed=0 to silence this",
                stacklevel=1,
            )
        self._seen[sample] = None
        if len(self._seen) > _REMEMBERED:
            with contextlib.suppress(KeyError):  # another thread may just have cleared it
                self._seen.popitem(last=False)
