"""Runs jspec's own decoder, which takes a packed pass as it is and reads its pages in place."""

import dataclasses
import functools
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh

from jspec._internal import _mesh
from jspec._internal._pytree import Pytree
from jspec._internal._types import Cache, PyTree
from jspec.cpu.library import CPU_KERNELS
from jspec.engine.passes.scorer import Forwarded, KVCache, LaidOutPass, PassShape, Scorer, Tables
from jspec.models.attention import packed_attention
from jspec.models.attention.paged import FULL, WINDOW, Paged, is_paged, map_cache
from jspec.models.observed import (
    Kept,
    NotedCache,
    Observed,
    notes_in,
    own_cache,
    paged_rounds,
    unobserved,
)
from jspec.models.protocol import Model, defines
from jspec.models.weights import packing

T = TypeVar("T")


class _Pending(Pytree):
    """What depends on which tokens are kept."""

    changes: dict[int, PyTree]  # of each recurrent layer
    taps: Array | None  # for an observer


@dataclasses.dataclass(frozen=True)
class PagedScorer(Scorer):
    """Its passes have one of `sizes`, up to T. There are several only where padding costs time."""

    sizes: tuple[int, ...]
    notes_structure: jax.tree_util.PyTreeDef  # an observer's, whose leaves are the last pages
    chosen_backend: str  # as the user gave it: on a TPU it has kernels, where `backend` has none

    def shape_for(self, trees: list[int], text: int) -> PassShape:
        return PassShape(next(size for size in self.sizes if size >= sum(trees) + text))

    def shapes_for(self, requests: int) -> list[PassShape]:
        return list(map(PassShape, self.sizes))

    def padded(self, tokens: int) -> int:
        return self.shape_for([tokens], 0).tokens

    def blank(self, model: Model) -> KVCache:
        return self.split(model.init_cache(1, self.page_size))

    def forward(self, model: Model, cache: KVCache, laid: LaidOutPass) -> Forwarded:
        decoder: Any = unobserved(model)
        before, inputs = self._paged(cache, laid.tables), laid.inputs.leading(laid.shape.tokens)
        taps = model.observer.taps if isinstance(model, Observed) else ()
        scores, routes = decoder.score_packed(inputs, own_cache(before), taps, self.chosen_backend)
        layers = enumerate(decoder.config.layers)
        changes = {index: scores.cache[index] for index, layer in layers if layer.recurrent}
        own = [own_cache(before)[n] if n in changes else x for n, x in enumerate(scores.cache)]
        logits = jnp.pad(scores.logits, ((0, self.pass_tokens - laid.shape.tokens), (0, 0)))
        pending = _Pending(changes, scores.taps)
        return Forwarded(self._stored(own, notes_in(before)), logits, pending, routes)

    def in_model_order(self, laid: LaidOutPass, values: Array) -> tuple[Array, Array]:
        return values[: laid.shape.tokens], values[laid.inputs.wanted[: laid.shape.tokens]]

    def keep(
        self, model: Model, cache: KVCache, laid: LaidOutPass, pending: _Pending, kept: Array
    ) -> KVCache:
        inputs, kept = laid.inputs.leading(laid.shape.tokens), kept[: laid.shape.tokens]
        before = self._paged(cache, laid.tables)
        backend = CPU_KERNELS if packing.is_packed(unobserved(model)) else self.backend
        targets = jnp.where(kept & (inputs.slots != inputs.positions), inputs.positions, -1)

        def compacted(leaf: Paged) -> Paged:
            moves = inputs.rows, inputs.slots, targets
            return leaf.replace(
                pages=packed_attention.move(leaf.pages, leaf.table, *moves, backend)
            )

        own = [
            pending.changes[index].keep(entry, inputs, kept)
            if index in pending.changes
            else map_cache(compacted, entry)
            for index, entry in enumerate(own_cache(before))
        ]
        return self._stored(own, notes_in(before))

    def view(
        self, model: Model, cache: KVCache, tables: Tables, rows: Array, lengths: Array
    ) -> Cache:
        return self.joined(cache, lambda x, kind: Paged(x, tables[kind]), lambda x: x[rows])

    def observe(
        self, model: Observed, pages: list[Array], laid: LaidOutPass, pending: _Pending, kept: Array
    ) -> list[Array]:
        """Each token is a row of its own, which has its request's pages."""
        assert pending.taps is not None
        inputs = laid.inputs.leading(laid.shape.tokens)
        table = laid.tables[FULL][inputs.rows]
        notes = self.notes_structure.unflatten(Paged(leaf, table) for leaf in pages)
        lengths = kept[: laid.shape.tokens].astype(jnp.int32)
        start = jnp.maximum(inputs.positions, 0)
        one_each = Kept(inputs.tokens[:, None], pending.taps[:, None], start, lengths)
        observer = packing.with_live_rows(model.observer, inputs.live_count)
        for _ in range(paged_rounds(model.observer) or 0):
            notes = observer.observe(model.model, notes, one_each)
        return jax.tree.leaves(as_arrays(notes))

    def placed(self, leaves: T, mesh: AbstractMesh | None) -> T:
        def by_head(leaf: Array) -> Array:
            return _mesh.constrain(leaf, mesh, [None, _mesh.HEADS]) if leaf.ndim == 4 else leaf

        return jax.tree.map(by_head, leaves)

    def _paged(self, cache: KVCache, tables: Tables) -> Cache:
        return self.joined(cache, lambda x, kind: Paged(x, tables[kind]), lambda x: x)

    def _stored(self, own: Cache, notes: Cache) -> KVCache:
        return self.split(as_arrays(NotedCache(own, notes)))


def as_arrays(tree: PyTree) -> PyTree:
    return map_cache(lambda leaf: leaf.pages if is_paged(leaf) else leaf, tree)


def reads_pages(model: Model) -> bool:
    """A user's own layers and observers know only dense caches."""
    if isinstance(model, Observed):
        return paged_rounds(model.observer) is not None and reads_pages(model.model)
    return defines(model, "score_packed") and _has_only_own_layers(jax.tree.structure(model))


@functools.lru_cache(maxsize=16)
def _has_only_own_layers(structure: jax.tree_util.PyTreeDef) -> bool:
    return packing.has_only_own_layers(structure.unflatten(range(structure.num_leaves)))


def kinds_of_pages(model: Model, cache: Cache) -> tuple[tuple[int | None, ...], int]:
    """`Scorer.kinds` and `Scorer.window`."""
    config = unobserved(model).config  # type: ignore[attr-defined]
    kinds, widest = list[int | None](), 0
    for index, (layer, entry) in enumerate(zip(config.layers, own_cache(cache), strict=True)):
        readers = [layer, *(other for other in config.layers if other.keys_from == index)]
        window = max(reader.window or config.max_length for reader in readers)
        kind = None if layer.recurrent else WINDOW if window < config.max_length else FULL
        kinds += [kind] * len(jax.tree.leaves(entry))
        if kind == WINDOW:
            widest = max(widest, window)
    of_notes = [FULL] * len(jax.tree.leaves(notes_in(cache)))
    return (*kinds, *of_notes), widest if WINDOW in kinds else 0
