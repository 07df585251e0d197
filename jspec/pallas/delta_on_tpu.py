"""The delta rule's kernels for a TPU.

A step of the grid takes a few heads along one path. Their tokens stay in VMEM for all the paths,
and Pallas fetches each path's state while the one before is at work.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._types import PyTree, Ref
from jspec.pallas import delta_steps
from jspec.pallas.delta_steps import HEAD_SIZE, Changes, Paths, Steps
from jspec.pallas.launch import tpu_interpreter

_MOST_HEADS = 8  # in a block
_MOST_VECTORS = 2048  # a block's heads times its tokens, which then take 10 MiB of VMEM


class _HeadIndex(NamedTuple):
    in_block: int  # as vectors are indexed
    among_all: Array  # as scalars are


@dataclasses.dataclass(frozen=True)
class TpuKernels:
    interpret: bool
    platform: ClassVar[str] = "tpu"

    def read(self, steps: Steps, states: Array, paths: Paths) -> tuple[Array, Array]:
        steps = _swapped(steps)
        results = (jax.ShapeDtypeStruct(steps.values.shape, jnp.float32),) * 2
        return _swapped(self._call(_read, "jspec_delta_rule", paths, states, steps, results))

    def keep(self, states: Array, changes: Changes, paths: Paths) -> Array:
        result = jax.ShapeDtypeStruct(states.shape, states.dtype)
        operands, aliases = (paths, states, _swapped(changes)), {len(paths): 0}
        return self._call(
            _keep, "jspec_delta_rule_keep", *operands, result, input_output_aliases=aliases
        )

    def _call(
        self,
        body: Callable[..., None],
        name: str,
        paths: Paths,
        states: Array,
        tokens: Steps | Changes,
        results: PyTree,
        **options: Any,
    ) -> PyTree:
        from jax.experimental import pallas as pl
        from jax.experimental.pallas import tpu as pltpu

        heads, count = tokens.decays.shape
        most = min(max(_MOST_VECTORS // count, 1), _MOST_HEADS)
        in_block = max(size for size in range(1, most + 1) if heads % size == 0)
        scalars = pl.BlockSpec(memory_space=pltpu.SMEM)
        vectors = pl.BlockSpec((in_block, count, HEAD_SIZE), lambda block, *_: (block, 0, 0))
        state = pl.BlockSpec(
            (None, in_block, HEAD_SIZE, HEAD_SIZE),
            lambda block, path, paths: (paths.rows[path], block, 0, 0),
        )
        by_rank = {2: scalars, 3: vectors, 4: state}
        in_specs, out_specs = jax.tree.map(lambda x: by_rank[x.ndim], ([states, tokens], results))
        # A result's block is stored even if no step fills it, so an empty pass takes an empty path.
        grid = heads // in_block, jnp.maximum(paths.used[0], 1)
        return pl.pallas_call(
            body,
            results,
            grid_spec=pltpu.PrefetchScalarGridSpec(1, grid, in_specs, out_specs),
            name=name,
            interpret=tpu_interpreter() if self.interpret else False,
            compiler_params=pltpu.CompilerParams(dimension_semantics=("parallel", "arbitrary")),
            **options,
        )(paths, states, tokens)


def _swapped(arrays: PyTree) -> PyTree:
    """Here heads come before tokens, so that a block may have any number of them."""
    return jax.tree.map(lambda array: array.swapaxes(0, 1), arrays)


def _read(paths: Paths, before: Ref, steps: Steps, outputs: Ref, updates: Ref) -> None:
    def step(state: Array, head: _HeadIndex, token: Array) -> Array:
        vector, scalar = (head.in_block, token), (head.among_all, token)
        own = Steps(
            queries=_as_columns(steps.queries[vector]),
            keys=_as_columns(steps.keys[vector]),
            values=steps.values[vector],
            rates=steps.rates[scalar],
            decays=steps.decays[scalar],
            overlaps=steps.overlaps[scalar],
        )
        state, (outputs[vector], updates[vector]) = delta_steps.step(state, own)
        return state

    _follow(paths, before, step)


def _keep(paths: Paths, before: Ref, changes: Changes, after: Ref) -> None:
    def step(state: Array, head: _HeadIndex, token: Array) -> Array:
        own = Changes(
            keys=_as_columns(changes.keys[head.in_block, token]),
            updates=changes.updates[head.in_block, token],
            decays=changes.decays[head.among_all, token],
        )
        return delta_steps.advance(state, own)

    for head, state in enumerate(_follow(paths, before, step)):
        after[head] = state


def _follow(
    paths: Paths, before: Ref, step: Callable[[Array, _HeadIndex, Array], Array]
) -> list[Array]:
    """Each head's state at the path's end. The heads are unrolled, so that their steps overlap."""
    from jax.experimental import pallas as pl

    count, block, path = before.shape[0], pl.program_id(0), pl.program_id(1)
    heads = [_HeadIndex(head, block * count + head) for head in range(count)]

    def step_each(depth: Array, states: list[Array]) -> list[Array]:
        token = paths.token(path, depth)
        return [step(state, head, token) for state, head in zip(states, heads, strict=True)]

    states = [before[head.in_block] for head in heads]
    return lax.fori_loop(jnp.int32(0), paths.lengths[path], step_each, states)


def _as_columns(vector: Array) -> Array:
    """It is stored along the lanes, and the state needs it down each of them."""
    return jnp.broadcast_to(vector, (HEAD_SIZE, HEAD_SIZE)).T
