"""How a model runs a packed pass over pages. `paged` and `dense` have the two ways."""

import abc
import dataclasses
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh

from jspec._internal import _mesh
from jspec._internal._pytree import Pytree, static
from jspec._internal._types import Cache, PyTree
from jspec.engine.compile import donating
from jspec.models.adapters.adapter_bank import AdapterBank
from jspec.models.observed import Observed, unobserved
from jspec.models.packed import PackedInputs
from jspec.models.protocol import Model

T = TypeVar("T")

Tables = tuple[Array, ...]  # [R, width] each row's pages, for each kind of page


class KVCache(Pytree):
    """The leaves of a model's cache, as they lie between programs.

    Attributes:
        pages: those that have slots, with a page in place of each row.
        states: the recurrent ones, with R rows first.
    """

    pages: list[Array]
    states: list[Array]


class Forwarded(NamedTuple):
    cache: KVCache
    logits: Array  # [T, V] float32, for `inputs.wanted`
    pending: PyTree  # for `keep`
    routes: Array | None = None  # [tokens, routed layers, K]


class PassShape(NamedTuple):
    """What a forward program is compiled for. Only a dense model's has more than `tokens`."""

    tokens: int
    rows: int = 0
    width: int = 0
    has_trees: bool = False


class LaidOutPass(Pytree):
    """A pass's tokens, and where their rows' pages lie."""

    inputs: PackedInputs
    tables: Tables
    shape: PassShape = static()


@dataclasses.dataclass(frozen=True)
class Scorer(abc.ABC):
    """Its methods that take arrays are pure, and it is a static argument of their programs.

    Attributes:
        structure: of the model's own cache.
        kinds: for each leaf of that, its kind of page; None for a recurrent state.
        window: the tokens that layers with pages of the second kind see, or 0 if there are none.
        pass_tokens: T.
        most_trees: in one pass.
        chunk_alone: the most tokens in a chunk of text, if each needs a pass to itself.
        always_keeps: whether `keep` has work to do even after a pass with no drafts.
        capacity: the slots in a row of a dense cache, or 0 if it reads pages in place.
        note_leaves: how many of `KVCache.pages`, the last ones, are left for `observe` to write.
    """

    structure: jax.tree_util.PyTreeDef
    kinds: tuple[int | None, ...]
    window: int
    page_size: int
    pass_tokens: int
    backend: str
    most_trees: int
    chunk_alone: int | None
    always_keeps: bool
    capacity: int
    note_leaves: int

    @property
    def page_kinds(self) -> list[int]:
        """For each of `KVCache.pages`."""
        return [kind for kind in self.kinds if kind is not None]

    @abc.abstractmethod
    def shape_for(self, trees: list[int], text: int) -> PassShape:
        """For trees of these sizes, and that many tokens of text."""

    @abc.abstractmethod
    def shapes_for(self, requests: int) -> list[PassShape]:
        """All that a step of that many requests may need, with any drafts."""

    def padded(self, tokens: int) -> int:
        """How many tokens' work a pass does for so many live ones, where padding costs time."""
        return tokens

    @abc.abstractmethod
    def blank(self, model: Model) -> KVCache:
        """One empty page, and one row's states."""

    @abc.abstractmethod
    def forward(self, model: Model, cache: KVCache, laid: LaidOutPass) -> Forwarded:
        """Writes all the pass's keys and values."""

    @abc.abstractmethod
    def in_model_order(self, laid: LaidOutPass, values: Array) -> tuple[Array, Array]:
        """[T] `values`, for the rows that its layers take, and for those of its logits."""

    @abc.abstractmethod
    def keep(
        self, model: Model, cache: KVCache, laid: LaidOutPass, pending: PyTree, kept: Array
    ) -> KVCache:
        """The cache in which the `kept` ([T]) tokens of that pass lie at their positions."""

    @abc.abstractmethod
    def view(
        self, model: Model, cache: KVCache, tables: Tables, rows: Array, lengths: Array
    ) -> Cache:
        """The model's own cache for a drafter's `rows` ([B]), whose `tables` are [B, width]."""

    def observe(
        self, model: Observed, pages: list[Array], laid: LaidOutPass, pending: PyTree, kept: Array
    ) -> list[Array]:
        """The `pages` of an observer's notes, with those on the `kept` ([T]) tokens of a pass."""
        return pages

    def placed(self, leaves: T, mesh: AbstractMesh | None) -> T:
        """Pages or states, split over the mesh as they are to stay."""
        return leaves

    def joined(
        self,
        cache: KVCache,
        paged: Callable[[Array, int], PyTree],
        state: Callable[[Array], PyTree],
    ) -> Cache:
        """The model's own structure, around `paged(leaf, kind)` and `state(leaf)`."""
        pages, states = iter(cache.pages), iter(cache.states)
        return self.structure.unflatten(
            state(next(states)) if kind is None else paged(next(pages), kind) for kind in self.kinds
        )

    def split(self, cache: Cache) -> KVCache:
        leaves = list(zip(jax.tree.leaves(cache), self.kinds, strict=True))
        return KVCache(
            pages=[leaf for leaf, kind in leaves if kind is not None],
            states=[leaf for leaf, kind in leaves if kind is None],
        )


@donating(1)
def forward(
    model: Model,
    cache: KVCache,
    laid: LaidOutPass,
    bank: AdapterBank | None = None,
    slots: Array | None = None,
    *,
    scorer: Scorer,
) -> Forwarded:
    """All the layers: the same program for prefill, scoring, plain steps and trees.

    `slots` ([R]) are each row's in `bank`, or -1.
    """
    if bank is not None and slots is not None:
        by_token = jnp.where(laid.inputs.real, slots[laid.inputs.rows], -1)
        adapted = bank.attached(unobserved(model), *scorer.in_model_order(laid, by_token))
        model = model.replace(model=adapted) if isinstance(model, Observed) else adapted
    with jax.named_scope("score"):
        after = scorer.forward(model, cache, laid)
    return after._replace(cache=scorer.placed(after.cache, _mesh.mesh_of(model)))


@donating(1)
def keep(
    model: Model, cache: KVCache, laid: LaidOutPass, pending: PyTree, kept: Array, *, scorer: Scorer
) -> KVCache:
    with jax.named_scope("commit"):
        cache = scorer.keep(model, cache, laid, pending, kept & laid.inputs.real)
    return scorer.placed(cache, _mesh.mesh_of(model))


@donating(1)
def observe(
    model: Observed,
    pages: list[Array],
    laid: LaidOutPass,
    pending: PyTree,
    kept: Array,
    *,
    scorer: Scorer,
) -> list[Array]:
    with jax.named_scope("observe"):
        pages = scorer.observe(model, pages, laid, pending, kept & laid.inputs.real)
    return scorer.placed(pages, _mesh.mesh_of(model))
