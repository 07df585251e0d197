"""The gated delta rule for a packed pass, over a state for each row, [R, H, K, V].

It is the plain recurrence, along each path from a row's state to a leaf. So a token's output, and
the state after it, are the same to the bit in a plain step, a tree or a prefill, beside any
neighbours. `backend` is as the user chose it, or `CPU_KERNELS`.
"""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _mesh
from jspec._internal._types import Carry
from jspec.models.packed import PackedInputs
from jspec.pallas import backends, delta_on_gpu, delta_on_tpu, delta_steps, examples
from jspec.pallas.delta_steps import Changes, Paths, Steps
from jspec.pallas.launch import on_each_device, only_on
from jspec.pallas.trial import tried_first

_BY_HEAD = (None, _mesh.HEADS)


@functools.partial(jax.jit, static_argnames="most")
def paths_through(inputs: PackedInputs, tokens: Array, most: int) -> Paths:
    """A path to each leaf among `tokens` ([T] booleans), which must include their ancestors."""
    sees = inputs.sees() & tokens[:, None]
    is_leaf = sees.sum(0) == 1
    leaves = jnp.argsort(~is_leaf)[:most]
    on_path = sees[leaves] & is_leaf[leaves, None]
    on_earlier_path = on_path.argmax(0)[None] < jnp.arange(most)[:, None]
    depths = jnp.arange(inputs.recent.shape[1] + 1)[None]
    paths = Paths(
        used=is_leaf.sum(keepdims=True),
        rows=inputs.rows[leaves],
        lengths=on_path.sum(1),
        shared=(on_path & on_earlier_path).sum(1),
        first_tokens=inputs.ancestors(leaves, depths).T,
    )
    return jax.tree.map(lambda field: field.astype(jnp.int32), paths)


def read(
    steps: Steps, states: Array, paths: Paths, real: Array, backend: str
) -> tuple[Array, Array]:
    """Each token's output and update, [T, H, V]. The `real` ones are those on the paths."""
    return _read(steps, states, paths, real, _backend_for(states, backend))


def keep(states: Array, changes: Changes, paths: Paths, backend: str) -> Array:
    """Moves each path's state to its end, in place. A row has one path at most."""
    return _keep(states, changes, paths, _backend_for(states, backend))


def has_kernels(backend: str) -> bool:
    """On the current device. They take only heads of `delta_steps.HEAD_SIZE`."""
    return _kernels(backend) is not None


def _backend_for(states: Array, backend: str) -> str:
    is_covered = states.shape[2:] == (delta_steps.HEAD_SIZE,) * 2
    return backend if is_covered and has_kernels(backend) else "jnp"


def _kernels(backend: str) -> delta_on_gpu.GpuKernels | delta_on_tpu.TpuKernels | None:
    interpret = backend.startswith("interpret")
    if backends.runs_tpu_kernels(backend):
        return delta_on_tpu.TpuKernels(interpret)
    compiler = backends.paged_attention_compiler(backend)
    return delta_on_gpu.GpuKernels(compiler == "triton", interpret) if compiler else None


@tried_first(examples.delta_rule)
def _read(
    steps: Steps, states: Array, paths: Paths, real: Array, backend: str
) -> tuple[Array, Array]:
    if (kernels := _kernels(backend)) is None:
        return _read_in_jnp(steps, states, paths)
    fused = on_each_device(kernels.read, [states], [_BY_HEAD, _BY_HEAD, ()], _BY_HEAD)
    results = only_on(kernels.platform, backend, fused, _read_in_jnp)(steps, states, paths)
    # The kernels write nothing for padding.
    return jax.tree.map(lambda result: jnp.where(real[:, None, None], result, 0), results)


@tried_first(examples.delta_rule_keep)
def _keep(states: Array, changes: Changes, paths: Paths, backend: str) -> Array:
    if (kernels := _kernels(backend)) is None:
        return _keep_in_jnp(states, changes, paths)
    fused = on_each_device(kernels.keep, [states], [_BY_HEAD, _BY_HEAD, ()], _BY_HEAD)
    return only_on(kernels.platform, backend, fused, _keep_in_jnp)(states, changes, paths)


def _read_in_jnp(steps: Steps, states: Array, paths: Paths) -> tuple[Array, Array]:
    step_each_head = jax.vmap(functools.partial(delta_steps.step, recall=_recall_in_one_product))

    def follow(path: Array, results: Carry) -> Carry:
        def step(depth: Array, carry: Carry) -> Carry:
            (state, results), token = carry, paths.token(path, depth)
            own = Steps(*(field[token] for field in steps))
            own = own._replace(queries=own.queries[..., None], keys=own.keys[..., None])
            state, new = step_each_head(state, own)
            return state, jax.tree.map(lambda result, one: result.at[token].set(one), results, new)

        return lax.fori_loop(0, paths.lengths[path], step, (states[paths.rows[path]], results))[1]

    return lax.fori_loop(0, paths.used[0], follow, (jnp.zeros_like(steps.values),) * 2)


def _recall_in_one_product(query: Array, key: Array, state: Array) -> tuple[Array, Array]:
    """On a CPU that is much faster than two sums."""
    both = jnp.matmul(jnp.concatenate([query.T, key.T]), state, precision=lax.Precision.HIGHEST)
    return both[0], both[1]


def _keep_in_jnp(states: Array, changes: Changes, paths: Paths) -> Array:
    def follow(path: Array, states: Array) -> Array:
        def step(depth: Array, states: Array) -> Array:
            row, token = paths.rows[path], paths.token(path, depth)
            keys, updates, decays = (field[token] for field in changes)
            own = Changes(keys[..., None], updates, decays)
            state = jax.vmap(delta_steps.advance)(states[row], own)
            return states.at[row].set(state, mode="clip")

        return lax.fori_loop(0, paths.lengths[path], step, states)

    return lax.fori_loop(0, paths.used[0], follow, states)
