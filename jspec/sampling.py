"""Sampling settings."""

import dataclasses
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _checks
from jspec._internal._checks import Numbers
from jspec._internal._pytree import Pytree


class _DefaultTemperature(float):
    """Zero, yet told apart from a zero that the caller passed."""


GREEDY = _DefaultTemperature()
UNFILTERED = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}  # the filters, with values that keep all


def _is_safe_divisor(values: np.ndarray) -> np.ndarray:
    """Logits that are divided by less could overflow."""
    return values >= np.float32(1e-20)


class Sampling(Pytree):
    """How logits become a distribution. `Sampling()` is greedy.

    Every setting is a scalar or [B], and is traced: changing it compiles nothing. Penalties apply
    first, then temperature, top-k, top-p and min-p. Tokens tied at a cut are all kept. Penalties
    and `min_new_tokens` need the text so far, so they are for `generate`, not `verify`.

    Attributes:
        temperature: 0 is greedy. Must be given if any filter is.
        top_k: keeps the k likeliest tokens; 0 keeps all.
        top_p: keeps the fewest tokens whose probability reaches this.
        min_p: keeps tokens at least this fraction as likely as the likeliest.
        repetition_penalty: divides positive logits, and multiplies negative ones, of tokens in
            the prompt or the output.
        presence_penalty: subtracted from the logit of each token in the output.
        frequency_penalty: subtracted once for each time that a token is in the output.
        min_new_tokens: forbids end-of-text until the output has this many tokens.
    """

    temperature: Array
    top_k: Array
    top_p: Array
    min_p: Array
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array
    min_new_tokens: Array

    def __init__(
        self,
        temperature: Numbers = GREEDY,
        top_k: Numbers = 0,
        top_p: Numbers = 1.0,
        min_p: Numbers = 0.0,
        *,
        repetition_penalty: Numbers = 1.0,
        presence_penalty: Numbers = 0.0,
        frequency_penalty: Numbers = 0.0,
        min_new_tokens: Numbers = 0,
    ) -> None:
        def setting(
            name: str,
            value: Numbers,
            convert: Callable[[str, Numbers], Array],
            valid: Callable[[np.ndarray], np.ndarray],
            expected: str,
        ) -> None:
            array = convert(name, value)
            if array.ndim > 1:
                raise ValueError(f"{name} must be a scalar or [B], got shape {array.shape}")
            _checks.require(name, array, lambda x: np.isfinite(x) & valid(x), expected)
            self._set(**{name: array})

        real, whole = _checks.floats, _checks.integers
        setting("temperature", temperature, real, lambda x: x >= 0, "finite and at least 0")
        setting("top_k", top_k, whole, lambda x: x >= 0, "at least 0: top_k=0 keeps every token")
        setting("top_p", top_p, real, lambda x: (x > 0) & (x <= 1), "above 0 and at most 1")
        setting("min_p", min_p, real, lambda x: (x >= 0) & (x <= 1), "from 0 to 1")
        setting("repetition_penalty", repetition_penalty, real, _is_safe_divisor, "at least 1e-20")
        setting("presence_penalty", presence_penalty, real, np.isfinite, "finite")
        setting("frequency_penalty", frequency_penalty, real, np.isfinite, "finite")
        setting("min_new_tokens", min_new_tokens, whole, lambda x: x >= 0, "at least 0")
        if temperature is GREEDY:
            for name, off in UNFILTERED.items():
                value = _checks.concrete(getattr(self, name))
                if value is None or np.any(value != off):
                    raise ValueError(
                        f"{name} has no effect on greedy decoding: give a temperature too"
                    )


SAMPLING_SETTINGS = tuple(field.name for field in dataclasses.fields(Sampling))


def per_row(sampling: Sampling, batch: int) -> Sampling:
    """`sampling` with every setting [B]."""
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a jspec.Sampling, got {type(sampling).__name__}")
    settings = vars(sampling).items()
    return sampling.replace(**{name: _checks.per_row(name, x, batch) for name, x in settings})


def is_filtered(sampling: Sampling) -> Array:
    """Which rows drop part of the vocabulary before sampling."""
    cuts = (sampling.top_k > 0) | (sampling.top_p < 1) | (sampling.min_p > 0)
    return cuts & (sampling.temperature > 0)


def is_penalized(sampling: Sampling) -> Array:
    """Which rows' logits depend on the text so far."""
    additive = (sampling.presence_penalty != 0) | (sampling.frequency_penalty != 0)
    return additive | (sampling.repetition_penalty != 1) | (sampling.min_new_tokens > 0)


def divisor(sampling: Sampling) -> Array:
    """What logits are divided by: 1 when greedy, and never so small that they overflow."""
    return jnp.where(sampling.temperature > 0, jnp.maximum(sampling.temperature, 1e-30), 1.0)
