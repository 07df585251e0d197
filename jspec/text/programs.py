"""The compiled programs that move prompts through a fixed number of rows."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jspec import _mesh, _program
from jspec._pytree import set_row
from jspec.decode import Finish, State, StepInfo
from jspec.decode.start import start_drafter
from jspec.decode.stepping import Options, advance
from jspec.drafters import protocol as drafters
from jspec.drafters.protocol import Drafter
from jspec.models import cache as caches
from jspec.models.protocol import Model
from jspec.rules import Rule

MAX_STEPS = 16  # in one run


def _text_of(state: State) -> State:
    """The parts that are jspec's own, and so have the batch first."""
    return state.replace(cache=None, drafter_state=None)


@_program.program(static_argnames=["rows"])
def idle_batch(target: Model, single: State, drafter: Drafter | None, rows: int) -> State:
    """A batch of finished rows, shaped after a state of one row."""

    def repeat(leaf: Array) -> Array:
        repeated = jnp.broadcast_to(leaf, (rows, *leaf.shape[1:]))
        return _mesh.constrain(repeated, _mesh.mesh_of(target), [_mesh.DATA])

    finished = single.replace(finish=jnp.full_like(single.finish, Finish.LENGTH.value))
    cache = caches.empty_cache(target, rows, single.context.tokens.shape[1])
    state = jax.tree.map(repeat, _text_of(finished)).replace(cache=cache)
    if drafter is None:
        return state
    return start_drafter(target, state, drafter, state.running, single.memory, "jnp")


@_program.program(donate_argnums=[1])
def insert(
    target: Model, batch: State, drafter: Drafter | None, single: State, row: Array, key_data: Array
) -> State:
    """Puts a prefilled state of one row into `row`, with its own key."""
    key = jax.random.wrap_key_data(key_data[None], impl="threefry2x32")
    single = single.replace(context=single.context.replace(keys=key))
    return set_row(_text_of(batch), row, _text_of(single)).replace(
        cache=caches.take_row(target, batch.cache, row, single.cache),
        drafter_state=drafters.take_row(drafter, batch.drafter_state, row, single.drafter_state),
    )


@_program.program(static_argnames=["backend"], donate_argnums=[1])
def wake(target: Model, state: State, drafter: Drafter, rows: Array, backend: str) -> State:
    """Brings the drafter up to date after plain decoding: one prefill beats many narrow passes."""
    return start_drafter(target, state, drafter, rows, state.memory, backend)


@_program.program(static_argnames=["options"], donate_argnums=[1])
def run(
    target: Model,
    state: State,
    drafter: Drafter | None,
    rule: Rule,
    stopped: Array,
    steps: Array,
    options: Options,
) -> tuple[State, Any]:
    """Ends the `stopped` rows, then takes up to `steps` steps, fewer if a row finishes.

    Returns the state, and the steps taken, their stacked infos and tree depths, and `finish`.
    """
    state = state.replace(finish=jnp.where(stopped, Finish.LENGTH.value, state.finish))
    running = state.running

    def logged_step(state: State) -> tuple[State, tuple[StepInfo, Array]]:
        state, info = advance(target, state, drafter, rule, options=options)
        return state, (info, info.tree.depths().max(1))

    def proceed(carry: Any) -> Array:
        state, taken, _ = carry
        return (taken < steps) & running.any() & (state.running == running).all()

    def one_step(carry: Any) -> Any:
        state, taken, log = carry
        state, entry = logged_step(state)
        return state, taken + 1, jax.tree.map(lambda all_, new: all_.at[taken].set(new), log, entry)

    shapes = jax.eval_shape(logged_step, state)[1]
    blank = jax.tree.map(lambda leaf: jnp.zeros((MAX_STEPS, *leaf.shape), leaf.dtype), shapes)
    state, taken, log = jax.lax.while_loop(proceed, one_step, (state, jnp.int32(0), blank))
    report = _mesh.replicate((taken, *log, state.finish), _mesh.mesh_of(target))
    return state, report


def fetch(values: Array) -> Any:
    """`values` on the host, even if other processes hold part of them."""
    return jax.device_get(values if values.is_fully_addressable else _replicated(values))


@jax.jit
def _replicated(values: Array) -> Array:
    return _mesh.replicate(values, _mesh.mesh_of(values))
