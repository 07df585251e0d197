"""What the loop carries from step to step."""

import enum

import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree
from jspec._internal._types import Cache, DrafterState
from jspec.context import Context
from jspec.drafters.protocol import Memory, memory_of


class Finish(enum.IntEnum):
    """Why a row stopped."""

    RUNNING = 0
    EOS = 1  # it emitted an end-of-text token
    LENGTH = 2  # it used up its budget
    CONTEXT = 3  # it reached the model's max_length
    BAD_LOGITS = 4  # the target gave NaN, +inf or only -inf
    BAD_PROMPT = 5  # a traced prompt was empty or held an id outside the vocabulary


class State(Pytree):
    """B rows in the middle of decoding.

    Attributes:
        context: the text so far: `context.tokens[b, :context.lengths[b]]`.
        budgets: [B] the most tokens that each row may emit in all.
        finish: [B] a `Finish` for each row.
        cache: the target's cache, which holds all of the text but its last token.
        drafter_state: the drafter's state, or None.
    """

    context: Context
    budgets: Array
    finish: Array
    cache: Cache
    drafter_state: DrafterState

    @property
    def running(self) -> Array:
        """[B] which rows have not finished."""
        return self.finish == Finish.RUNNING.value

    @property
    def memory(self) -> Memory:
        """What the drafter has learned, for a later call's `memory`."""
        return memory_of(self.drafter_state)


def first_reason(*reasons: tuple[Array, Finish]) -> Array:
    """[B] the first reason whose condition holds, else RUNNING."""
    finish = jnp.int32(Finish.RUNNING.value)
    for condition, reason in reversed(reasons):
        finish = jnp.where(condition, jnp.int32(reason.value), finish)
    return finish


def room(max_length: int | None, context: Context, budgets: Array) -> tuple[Array, Array]:
    """[B] the tokens left in each row's budget, and in the model's context."""
    in_budget = budgets - context.position
    return in_budget, in_budget if max_length is None else max_length - context.lengths
