"""Which of a batch's caches are paged, and how its programs get to see them so."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jspec import _mesh
from jspec._pytree import Pytree, static
from jspec._types import Cache, DrafterState, PyTree
from jspec.drafters import Combined, DraftModel
from jspec.drafters.combined import members
from jspec.drafters.model_network import Progress
from jspec.drafters.protocol import Drafter, observer_of
from jspec.models import packing
from jspec.models.observed import NotedCache, unobserved
from jspec.models.paged import FULL, WINDOW, Paged, is_paged, map_cache
from jspec.models.protocol import Model, defines


class PageTables(Pytree):
    """Between programs a paged cache is plain arrays. With no tables, every cache is dense.

    Attributes:
        tables: [B, W] for each kind of page.
        kinds: for each leaf of the target's cache; None for a recurrent state.
        draft: the place among the drafters of the model whose cache is paged too, if any.
    """

    tables: tuple[Any, ...] = ()
    kinds: tuple[int | None, ...] = static(default=())
    draft: int | None = static(default=None)

    def of_target(self, cache: Cache) -> Cache:
        if not self.tables:
            return cache
        return self.map(lambda x, kind: x if kind is None else Paged(x, self.tables[kind]), cache)

    def map(self, function: Callable[[PyTree, int | None], PyTree], cache: Cache) -> PyTree:
        """Over the leaves of the target's cache, each with its kind."""
        kinds = iter(self.kinds)
        return jax.tree.map(lambda leaf: function(leaf, next(kinds)), cache)

    def of_whole_text(self, cache: Cache) -> Cache:
        """For a head's notes or a draft model's cache, which give no page back."""
        return jax.tree.map(lambda x: Paged(x, self.tables[FULL]), cache) if self.tables else cache

    def of_drafter(self, drafter: Drafter | None, state: DrafterState) -> DrafterState:
        if self.draft is None or drafter is None:
            return state
        cache = self.of_whole_text(self.draft_progress(state).cache)
        return self.with_draft_progress(state, cache=cache)

    def draft_progress(self, state: DrafterState) -> Progress:
        assert self.draft is not None
        return (state[self.draft] if isinstance(state, tuple) else state).progress

    def with_draft_progress(self, state: DrafterState, **fields: PyTree) -> DrafterState:
        """The drafter's state, with another `cache` or `fed` for its draft model."""
        if self.draft is None:
            return state
        progress = self.draft_progress(state).replace(**fields)
        if not isinstance(state, tuple):
            return state.replace(progress=progress)
        own = state[self.draft].replace(progress=progress)
        return *state[: self.draft], own, *state[self.draft + 1 :]

    def blank(self, rows: int) -> "PageTables":
        """For that many rows with no pages."""
        return jax.tree.map(lambda table: np.zeros((rows, table.shape[1]), np.int32), self)


def as_arrays(tree: PyTree) -> PyTree:
    return map_cache(lambda leaf: leaf.pages if is_paged(leaf) else leaf, tree)


def can_page(target: Model, drafter: Drafter | None) -> bool:
    """Only jspec's own layers know of pages.

    Rows that are split over a mesh would each need the whole pool, so they keep a dense cache.
    """
    mesh = _mesh.mesh_of(target)
    if not _is_own_decoder(target) or (mesh is not None and mesh.shape.get(_mesh.DATA, 1) > 1):
        return False
    observers = filter(None, map(observer_of, members(drafter)))
    return all(type(observer).__module__.startswith("jspec.heads.") for observer in observers)


def paged_draft(drafter: Drafter | None) -> int | None:
    """The place of a draft model that can share the target's page tables."""
    each = members(drafter)
    is_own = all(type(one).__module__.startswith("jspec.") for one in each)
    places = [place for place, one in enumerate(each) if isinstance(one, DraftModel)]
    if not (is_own and len(places) == 1 and type(drafter) in (Combined, DraftModel)):
        return None
    model = draft_model(drafter, places[0])
    return places[0] if _is_own_decoder(model) and model.config.delta is None else None


def draft_model(drafter: Drafter | None, place: int) -> Any:
    return members(drafter)[place].model  # type: ignore[attr-defined]


class CacheLayout(NamedTuple):
    kinds: tuple[int | None, ...]
    window: int  # 0 if no layer gives pages back


def layout_of(model: Model, cache: Cache) -> CacheLayout:
    config = unobserved(model).config  # type: ignore[attr-defined]
    own, notes = (cache.own, cache.notes) if isinstance(cache, NotedCache) else (cache, None)
    kinds, widest = list[int | None](), 0
    for index, (layer, entry) in enumerate(zip(config.layers, own, strict=True)):
        readers = [layer, *(other for other in config.layers if other.keys_from == index)]
        window = max(reader.window or config.max_length for reader in readers)
        kind = None if layer.recurrent else WINDOW if window < config.max_length else FULL
        kinds += [kind] * len(jax.tree.leaves(entry))
        widest = max(widest, window * (kind == WINDOW))
    return CacheLayout((*kinds, *[FULL] * len(jax.tree.leaves(notes))), widest * (WINDOW in kinds))


def _is_own_decoder(model: Model) -> bool:
    return defines(model, "is_packed") and _has_only_own_layers(jax.tree.structure(model))


@functools.lru_cache(maxsize=16)
def _has_only_own_layers(structure: jax.tree_util.PyTreeDef) -> bool:
    return packing.has_only_own_layers(structure.unflatten(range(structure.num_leaves)))
