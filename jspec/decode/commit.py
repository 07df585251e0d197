"""Cuts a verdict's tokens at the budget, the model's context and end-of-text."""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import put
from jspec.context import Context
from jspec.decode.state import Finish, State, first_reason, room
from jspec.tree import first_true
from jspec.verification import Verdict

T = TypeVar("T")


def cut(max_length: int | None, state: State, verdict: Verdict) -> tuple[Array, Array]:
    """How many of the verdict's tokens each row emits, and why it then stops."""
    in_budget, in_context = room(max_length, state.context, state.budgets)
    tokens = verdict.tokens
    is_end = (tokens[..., None] == state.context.eos_ids[:, None]).any(-1) & (tokens >= 0)
    until_end = jnp.where(is_end.any(1), first_true(is_end) + 1, tokens.shape[1] + 1)
    offered = (tokens >= 0).sum(1, dtype=jnp.int32)
    emitted = jnp.stack([offered, until_end, in_budget, in_context]).min(0)
    finish = first_reason(
        (emitted == until_end, Finish.EOS),
        (emitted == in_budget, Finish.LENGTH),
        (emitted == in_context, Finish.CONTEXT),
        (~verdict.ok, Finish.BAD_LOGITS),
    )
    return jnp.where(state.running, emitted, 0), jnp.where(state.running, finish, state.finish)


def append(context: Context, tokens: Array, emitted: Array) -> Context:
    text = write_step(context.tokens, context.lengths, emitted, tokens)
    return context.replace(tokens=text, lengths=context.lengths + emitted)


def write_step(buffer: T, start: Array, emitted: Array, values: T) -> T:
    """Writes the first `emitted` ([B]) of a step's [B, D, ...] `values` to `buffer` at `start`."""
    place = jnp.arange(jax.tree.leaves(values)[0].shape[1])[None]
    return put(buffer, jnp.where(place < emitted[:, None], start[:, None] + place, -1), values)
