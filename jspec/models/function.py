"""Any causal function as a model."""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _checks, _program
from jspec._internal._pytree import Pytree, static, take
from jspec._internal._types import Params
from jspec.models.attention.cache import write_cache
from jspec.models.inputs import Inputs
from jspec.models.protocol import Scores


class FunctionModel(Pytree):
    """Its cache is just the tokens, and every pass runs the function on all of them."""

    params: Params
    fn: Callable[[Params, Array], Array] = static()
    vocab_size: int = static()
    max_length: int | None = static()
    eos_ids: tuple[int, ...] = static()

    branching = False

    def __call__(self, tokens: Array) -> Array:
        return self.fn(self.params, tokens)

    def init_cache(self, batch: int, capacity: int) -> Array:
        return jnp.zeros((batch, capacity, 1), jnp.int32)

    def score(self, inputs: Inputs, cache: Array) -> Scores:
        cache = write_cache(cache, inputs.slots, inputs.tokens[..., None])
        return Scores(take(self(cache[:, : self.max_length, 0]), inputs.slots), cache)


def from_function(
    fn: Callable[[Params, Array], Array],
    params: Params,
    *,
    max_length: int | None = None,
    eos_ids: int | Sequence[int] = (),
) -> FunctionModel:
    """Wraps a causal function with no cache, as a target or a draft. It scores chains only.

    Args:
        fn: `fn(params, tokens[B, L]) -> logits[B, L, V]`, such as a Flax Linen module's `apply`.
            It is static, so define it once.
        params: its weights, any pytree.
        max_length: the longest L that it takes.
        eos_ids: the tokens that end a text.
    """
    if max_length is not None:
        max_length = _checks.count("max_length", max_length, 2)
    length = min(8, max_length or 8)
    logits = _program.shapes_of(fn, params, jnp.zeros((1, length), jnp.int32))
    shape: tuple[int, ...] = getattr(logits, "shape", ())
    if len(shape) != 3 or shape[:2] != (1, length):
        raise ValueError(
            f"fn must return logits [B, L, V], but for tokens [1, {length}] it gave "
            f"{list(shape) or type(logits).__name__}"
        )
    ends = tuple(np.ravel(_checks.integers("eos_ids", eos_ids)).tolist())
    return FunctionModel(params, fn, shape[-1], max_length, ends)
