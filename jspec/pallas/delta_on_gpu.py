"""The delta rule's kernels for a GPU, through Mosaic GPU or Triton.

A job is a path, a head, and a tile of its state's columns, which depend on no others. The tile
stays in registers for the whole path, and the blocks of threads take the jobs in turns.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._types import Carry, Index, PyTree, Ref
from jspec.pallas import delta_steps, online_softmax
from jspec.pallas.delta_steps import HEAD_SIZE, Changes, Paths, Steps
from jspec.pallas.launch import RESIDENT_BLOCKS, Program, mosaic_kernel, triton_kernel, unravel

_BLOCKS = 8 * RESIDENT_BLOCKS  # several waves, so that little of the card idles in the last
_INTERPRETED_BLOCKS = 3


class _TileJob(NamedTuple):
    path: Array
    head: Array
    columns: Index


@dataclasses.dataclass(frozen=True)
class GpuKernels:
    on_triton: bool
    interpret: bool
    platform: ClassVar[str] = "cuda"

    def read(self, steps: Steps, states: Array, paths: Paths) -> tuple[Array, Array]:
        results = (jax.ShapeDtypeStruct(steps.values.shape, jnp.float32),) * 2
        kernel = self._kernel(self._read, "jspec_delta_rule", results)
        return kernel(paths, states, steps)

    def keep(self, states: Array, changes: Changes, paths: Paths) -> Array:
        name = "jspec_delta_rule_keep"
        if self.on_triton:
            result, aliases = jax.ShapeDtypeStruct(states.shape, states.dtype), {len(paths): 0}
            kernel = self._kernel(self._keep, name, result, aliases)
            return kernel(paths, states, changes)
        # Mosaic GPU has no aliases, but it writes to a reference in place.
        in_place = jax.new_ref(states)
        self._kernel(self._keep, name, None)(paths, in_place, changes)
        return jax.ref.freeze(in_place)

    def _read(
        self, job: _TileJob, paths: Paths, states: Ref, steps: Steps, results: tuple[Ref, Ref]
    ) -> None:
        from jax.experimental import pallas as pl

        (outputs, updates), shared = results, paths.shared[job.path]

        def load(token: Array) -> Steps:
            return Steps(
                queries=self._load(steps.queries, (token, job.head), axis=0),
                keys=self._load(steps.keys, (token, job.head), axis=0),
                values=self._load(steps.values, (token, job.head, job.columns), axis=1),
                rates=steps.rates[token, job.head],
                decays=steps.decays[token, job.head],
                overlaps=steps.overlaps[token, job.head],
            )

        def step(depth: Array, tile: Array, token: Steps) -> Array:
            queries, keys = _as_columns(token.queries, tile), _as_columns(token.keys, tile)
            tile, own = delta_steps.step(tile, token._replace(queries=queries, keys=keys))

            @pl.when(depth >= shared)
            def store() -> None:
                place = paths.token(job.path, depth), job.head, job.columns
                outputs[place], updates[place] = own

            return tile

        self._follow(job, paths, states, load, step)

    def _keep(
        self, job: _TileJob, paths: Paths, states: Ref, changes: Changes, alias: Ref | None
    ) -> None:
        def load(token: Array) -> Changes:
            return Changes(
                keys=self._load(changes.keys, (token, job.head), axis=0),
                updates=self._load(changes.updates, (token, job.head, job.columns), axis=1),
                decays=changes.decays[token, job.head],
            )

        def step(depth: Array, tile: Array, token: Changes) -> Array:
            return delta_steps.advance(tile, token._replace(keys=_as_columns(token.keys, tile)))

        tile = self._follow(job, paths, states, load, step)
        after = states if alias is None else alias
        after[paths.rows[job.path], job.head, :, job.columns] = tile

    def _follow(
        self,
        job: _TileJob,
        paths: Paths,
        states: Ref,
        load: Callable[[Array], PyTree],
        step: Callable[[Array, Array, PyTree], Array],
    ) -> Array:
        """The tile at the path's end. Each token is loaded during the step before its own."""
        length = paths.lengths[job.path]

        def load_and_step(depth: Array, carry: Carry) -> Carry:
            tile, token = carry
            following = load(paths.token(job.path, jnp.minimum(depth + 1, length - 1)))
            return step(depth, tile, token), following

        tile = self._load(states, (paths.rows[job.path], job.head, slice(None), job.columns))
        first = load(paths.token(job.path, jnp.int32(0)))
        return lax.fori_loop(jnp.int32(0), length, load_and_step, (tile, first))[0]

    def _load(self, ref: Ref, index: Index, axis: int | None = None) -> Array:
        """A tile, or a vector along one `axis` of it."""
        if self.on_triton:
            return ref[index]
        from jax.experimental.pallas import mosaic_gpu as plgpu

        layout = plgpu.Layout.WGMMA if axis is None else plgpu.Layout.WGMMA.reduce(1 - axis)
        return online_softmax.load(ref.at[index], layout)

    def _kernel(
        self, do_job: Program, name: str, results: PyTree, aliases: Mapping[int, int] | None = None
    ) -> Program:
        """A kernel that takes the paths, the states and the tokens."""
        from jax.experimental import pallas as pl

        blocks = _INTERPRETED_BLOCKS if self.interpret else _BLOCKS
        columns = 16 if self.on_triton else 32

        def take_turns(
            index: Sequence[Array], paths: Paths, states: Ref, tokens: PyTree, results: PyTree
        ) -> None:
            (block,) = index
            grid = paths.rows.shape[0], states.shape[1], HEAD_SIZE // columns

            def take_turn(turn: Array, _: None) -> None:
                path, head, tile = unravel(block + turn * blocks, grid)
                job = _TileJob(path, head, pl.ds(tile * columns, columns))
                do_job(job, paths, states, tokens, results)

            jobs = paths.used[0] * (grid[1] * grid[2])
            turns = lax.div(jobs - block + (blocks - 1), jnp.int32(blocks))
            lax.fori_loop(jnp.int32(0), turns, take_turn, None)

        if not self.on_triton:
            return mosaic_kernel(take_turns, [blocks], results, name, self.interpret)
        # With one warp, a sum over the tile's rows waits for no other.
        return triton_kernel(
            take_turns, [blocks], results, name, self.interpret, warps=1, aliases=aliases
        )


def _as_columns(vector: Array, tile: Array) -> Array:
    return lax.broadcast_in_dim(vector, tile.shape, [0])
