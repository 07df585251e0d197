"""Runs a user's own model, which knows only `[B, T]` tokens and a dense cache.

Its cache lies in pages like any other. For each pass, the rows that take part are gathered into a
dense one, and afterwards the slots that are kept go back.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _mesh
from jspec._internal._pytree import align
from jspec._internal._types import Cache, PyTree
from jspec.engine.pass_size import powers_of_four
from jspec.engine.passes.scorer import Forwarded, KVCache, LaidOutPass, PassShape, Scorer, Tables
from jspec.models import passes
from jspec.models.attention import cache as caches
from jspec.models.attention.cache import CacheAxes, Path
from jspec.models.attention.paged import FULL
from jspec.models.inputs import Inputs
from jspec.models.observed import NotedCache
from jspec.models.packed import PackedInputs
from jspec.models.protocol import Model, Scores, can_branch, defines
from jspec.models.wrapper import ModelWrapper


class _Grid(NamedTuple):
    """A packed pass with a row for each segment."""

    rows: Array  # [B] or -1
    start: Array  # [B]
    places: Array  # [B, width] in the packed pass
    real: Array  # [B, width]

    @classmethod
    def of(cls, inputs: PackedInputs, shape: PassShape) -> "_Grid":
        segments = jnp.arange(shape.rows, dtype=jnp.int32)
        rows = inputs.segment_rows.at[segments].get(mode="fill", fill_value=-1)
        offsets = inputs.segment_offsets.at[segments].get(mode="clip")
        places = offsets[:, None] + jnp.arange(shape.width, dtype=jnp.int32)[None]
        is_own = (places < len(inputs.tokens)) & (inputs.segments[places] == segments[:, None])
        real = is_own & inputs.real[places] & (rows >= 0)[:, None]
        return cls(rows, jnp.where(rows >= 0, inputs.positions[offsets], 0), places, real)


@dataclasses.dataclass(frozen=True)
class DenseScorer(Scorer):
    """Gathers a pass's rows into a dense cache, and writes back what is kept.

    Attributes:
        widths: the numbers of nodes that a pass of trees may have, in rising order.
    """

    chunk_alone: int
    widths: tuple[int, ...]

    def shape_for(self, trees: list[int], text: int) -> PassShape:
        if text:
            return PassShape(self.pass_tokens, 1, self.chunk_alone)
        rows = next(count for count in powers_of_four(self.most_trees) if count >= len(trees))
        width = next(width for width in self.widths if width >= max(trees))
        return PassShape(self.pass_tokens, rows, width, has_trees=width > 1)

    def shapes_for(self, requests: int) -> list[PassShape]:
        requests = min(requests, self.most_trees)
        trees = [self.shape_for([width] * requests, 0) for width in self.widths]
        return [self.shape_for([], 1), *trees]

    def blank(self, model: Model) -> KVCache:
        model = with_batch_axes(model)
        page, row = (
            self.split(_in_pool_order(model, caches.empty_cache(model, 1, slots)))
            for slots in (self.page_size, self.capacity)
        )
        return KVCache(page.pages, row.states)

    def forward(self, model: Model, cache: KVCache, laid: LaidOutPass) -> Forwarded:
        inputs, shape = laid.inputs, laid.shape
        model, grid = with_batch_axes(model), _Grid.of(inputs, shape)
        sees = inputs.sees()[grid.places[..., None], grid.places[:, None]]
        both_real = grid.real[..., None] & grid.real[:, None]
        mask = (sees & both_real) | jnp.eye(shape.width, dtype=bool)[None]
        given = Inputs.after(
            grid.start,
            inputs.tokens[grid.places],
            mask,
            self.capacity,
            real=grid.real,
            tentative=shape.has_trees and defines(model, "keep_path"),
            backend=self.backend,
        )
        dense = self._gathered(model, cache, laid.tables[FULL][grid.rows], grid.rows, grid.start)
        scores = passes.score(model, given, dense)
        segments = inputs.segments[inputs.wanted]
        columns = inputs.wanted - inputs.segment_offsets[segments]
        logits = scores.logits.at[segments, columns].get(mode="clip").astype(jnp.float32)
        return Forwarded(cache, logits, scores.cache)

    def in_model_order(self, laid: LaidOutPass, values: Array) -> tuple[Array, Array]:
        own = values[_Grid.of(laid.inputs, laid.shape).places].ravel()
        return own, own

    def keep(
        self, model: Model, cache: KVCache, laid: LaidOutPass, pending: PyTree, kept: Array
    ) -> KVCache:
        model, shape, grid = with_batch_axes(model), laid.shape, _Grid.of(laid.inputs, laid.shape)
        stays = kept[grid.places] & grid.real
        lengths = stays.sum(1, dtype=jnp.int32)
        if shape.has_trees and shape.width > 2 and can_branch(model):
            path = Path(grid.start, jnp.argsort(~stays, axis=1).astype(jnp.int32), lengths)
        else:
            path = Path.leading(grid.start, lengths, shape.width)
        after = self.split(_in_pool_order(model, caches.keep_path(model, pending, path)))

        place = jnp.arange(shape.width)[None]
        slots, row = grid.start[:, None] + place, jnp.arange(shape.rows)[:, None]
        pages = laid.tables[FULL][grid.rows[:, None], slots // self.page_size]
        pages = jnp.where(place < lengths[:, None], pages, 0)
        rows = jnp.where(lengths > 0, grid.rows, -1)
        return KVCache(
            pages=[
                pool.at[pages, slots % self.page_size].set(dense[row, slots])
                for pool, dense in zip(cache.pages, after.pages, strict=True)
            ],
            states=[
                states.at[rows].set(new, mode="drop", wrap_negative_indices=False)
                for states, new in zip(cache.states, after.states, strict=True)
            ],
        )

    def view(
        self, model: Model, cache: KVCache, tables: Tables, rows: Array, lengths: Array
    ) -> Cache:
        dense = self._gathered(with_batch_axes(model), cache, tables[FULL], rows, lengths)
        if defines(model, "take_row") and isinstance(dense, NotedCache):
            return dense.replace(notes=jax.tree.map(lambda leaf: leaf[:, 0], dense.notes))
        return dense

    def _gathered(
        self, model: Model, cache: KVCache, table: Array, rows: Array, lengths: Array
    ) -> Cache:
        """Slots past `lengths` are as the model made them, since a dense mask can't hide NaN."""
        empty = caches.empty_cache(model, len(rows), self.capacity)
        blanks = iter(self.split(_in_pool_order(model, empty)).pages)
        is_filled = jnp.arange(self.capacity)[None] < lengths[:, None]

        def slots(pool: Array, kind: int) -> Array:
            pages = pool[table[:, : -(-self.capacity // self.page_size)]]
            dense = pages.reshape(len(rows), -1, *pool.shape[2:])[:, : self.capacity]
            return jnp.where(align(is_filled, dense), dense, next(blanks))

        dense = self.joined(cache, slots, lambda states: states[rows])
        dense = _mesh.constrain(dense, _mesh.mesh_of(model), [_mesh.DATA])
        return jax.tree.map(
            lambda leaf, axes: jnp.moveaxis(leaf, range(len(_named(axes))), _named(axes)),
            dense,
            caches.axes_of(model, dense),
        )


def _named(axes: CacheAxes) -> list[int]:
    return [axis for axis in (axes.batch, axes.slot) if axis is not None]


def _in_pool_order(model: Model, cache: Cache) -> Cache:
    """With each leaf's batch axis first, and any axis of slots second."""
    return jax.tree.map(
        lambda leaf, axes: jnp.moveaxis(leaf, _named(axes), range(len(_named(axes)))),
        cache,
        caches.axes_of(model, cache),
    )


def kinds_of_leaves(model: Model, cache: Cache) -> tuple[int | None, ...]:
    """`Scorer.kinds`, for a model that comes `with_batch_axes`."""
    each = jax.tree.leaves(caches.axes_of(model, cache))
    return tuple(None if axes.slot is None else FULL for axes in each)


def with_batch_axes(model: Model) -> Model:
    return _RowByRow(model) if defines(model, "take_row") else model


class _RowByRow(ModelWrapper):
    """A model whose cache is opaque, mapped over caches of one row. Each is a request's state."""

    cache_axes = CacheAxes(batch=0, slot=None)

    def init_cache(self, batch: int, capacity: int) -> Cache:
        single = caches.empty_cache(self.model, 1, capacity)
        return jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (batch, *leaf.shape)), single)

    def score(self, inputs: Inputs, cache: Cache) -> Scores:
        inputs = inputs.replace(tentative=inputs.tentative and defines(self.model, "keep_path"))
        scores = jax.vmap(self.model.score)(_as_batches(inputs), cache)
        return Scores(scores.logits[:, 0], scores.cache)

    def keep_path(self, scored: Cache, path: Path) -> Cache:
        return jax.vmap(lambda *own: caches.keep_path(self.model, *own))(scored, _as_batches(path))


def _as_batches(rows: PyTree) -> PyTree:
    return jax.tree.map(lambda leaf: leaf[:, None], rows)
