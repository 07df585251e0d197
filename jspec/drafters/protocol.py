"""What jspec asks of a drafter."""

import inspect
from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _control
from jspec._internal._pytree import Pytree, set_row, static
from jspec._internal._types import Cache, DrafterState, Notes, PyTree
from jspec.context import Context
from jspec.drafters.draft import Draft
from jspec.models.observed import Observer
from jspec.models.protocol import Model
from jspec.processors import Processors
from jspec.tree import Tree
from jspec.verification import Verdict


class Prices(Pytree):
    """What drafts cost in this step, as an `LLM` has measured it. Both are scalars.

    Attributes:
        least_prob: a node whose path is less likely than this won't repay being scored.
        streams: how many times as fast as one request alone the running ones write, together.
            Time spent on drafting holds up all of them.
    """

    least_prob: Array
    streams: Array


class Request(Pytree):
    """What the loop wants drafted.

    Attributes:
        context: the text so far.
        active: [B] which rows are still running.
        vocab_size: the target's V.
        nodes: N, the size of the tree that the target will score, root included.
        branching: whether that tree may branch.
        wants_logits: whether the rule reads `Draft.logits`.
        backend: the backend in use.
        wanted: a scalar, if the target will probably score only that many of the N nodes.
        target: the model, in `propose` of a drafter that has an `observer` or `reads_cache`.
        notes: likewise that observer's, on all of the text but the root.
        processors: what the target's logits will go through. `apply` does the same to a draft's.
        cache: the target's, for a drafter that `reads_cache`. In an `LLM` it may be in pages, which
            only jspec's own layers read.
        prices: in an `LLM` that tunes itself, what tells whether more drafting pays.
    """

    context: Context
    active: Array
    vocab_size: int = static()
    nodes: int = static()
    branching: bool = static()
    wants_logits: bool = static()
    backend: str = static()
    wanted: Array | None = None
    target: Model | None = None
    notes: Notes = None
    processors: Processors = Processors()
    cache: Cache = None
    prices: Prices | None = None

    @property
    def streams(self) -> Array:
        """As in `Prices`; without those, the active rows."""
        return self.prices.streams if self.prices else self.active.sum(dtype=jnp.float32)


class PackedLogits(Pytree):
    """The logits of a packed pass, in which B trees lie one after another.

    Attributes:
        values: [T, V].
        offsets: [B] where each tree's root is.
        counts: [B] how many of each tree's nodes were scored.
        backend: that reads them.
    """

    values: Array
    offsets: Array
    counts: Array
    backend: str = static(default="jnp")

    def places(self, nodes: int) -> Array:
        """[B, N] each node's token in the pass. Padding gets the last node's."""
        node = jnp.minimum(jnp.arange(nodes, dtype=jnp.int32)[None], self.counts[:, None] - 1)
        return jnp.maximum(self.offsets[:, None] + node, 0)

    def map(self, function: Callable[[Array], PyTree], nodes: int) -> PyTree:
        """As `Outcome.map_logits`."""
        first = jnp.where(self.counts > 0, self.offsets, len(self.values)).min()
        tokens = first + jnp.arange(min(len(self.values), len(self.offsets) * nodes))
        count = (self.offsets + self.counts - first).max(initial=0, where=self.counts > 0)
        by_token = _control.map_live(
            lambda own: function(self.values.at[own].get(mode="clip")), count, tokens
        )
        places = jnp.maximum(self.places(nodes) - first, 0)
        return jax.tree.map(lambda leaf: leaf.at[places].get(mode="clip"), by_token)


class Outcome(Pytree):
    """The target's verdict on a draft.

    Attributes:
        request: the request that it answered.
        tree: [B, N] the nodes that the target scored.
        origins: [B, N] the index of each of them in the `Draft`.
        logits: [B, N, V] the target's raw logits, at rejected nodes too.
        verdict: the accepted path. Meaningless for rows that were not active.
        packed: in an `LLM`, the logits as its pass gave them, for `map_logits`.
    """

    request: Request
    tree: Tree
    origins: Array
    logits: Array
    verdict: Verdict
    packed: PackedLogits | None = None

    def map_logits(self, function: Callable[[Array], PyTree]) -> PyTree:
        """`function(logits)`, for one that treats each node alone. Padding costs it nothing."""
        if self.packed is None:
            return function(self.logits)
        return self.packed.map(function, self.tree.size)


class Shared(Pytree):
    """Marks the part of a drafter's state that has no batch axis and outlives any one prompt.

    Attributes:
        value: any pytree.
    """

    value: PyTree


Memory: TypeAlias = tuple[Shared, ...]  # what a drafter has learned


class Drafter(Protocol):
    """A pytree that guesses tokens. Its state is a pytree of [B, ...] arrays and `Shared` parts.

    To read the target's hidden states, it has an `observer`: see `jspec.models.Observer`.

    An `LLM` also uses these members, where they exist:

    - `take_row(state, row, single)`, as a `Model` has: for a state of another layout.
    - `catch_up(state, request, kept)`: as `init`, from a state whose text began with the same
      `kept` ([B]) tokens. It needn't read those again.
    """

    @property
    def nodes(self) -> int:
        """The size of the tree that it asks for, root included."""

    @property
    def depth(self) -> int:
        """The most drafts on one path."""

    @property
    def sampled(self) -> bool:
        """Whether siblings are drawn from `Draft.logits` without replacement, not picked."""

    def init(self, request: Request) -> DrafterState:
        """The state for the text so far. Work for rows that are not active can wait."""

    def propose(
        self, state: DrafterState, request: Request, draft: Draft
    ) -> tuple[DrafterState, Draft]:
        """Adds guesses to `draft`, which holds the root and those of earlier drafters."""

    def update(self, state: DrafterState, outcome: Outcome) -> DrafterState:
        """Learns what the target made of them."""


def require_drafter(drafter: object) -> None:
    needed = ("nodes", "depth", "sampled", "init", "propose", "update")
    if isinstance(drafter, type) or not all(hasattr(drafter, member) for member in needed):
        raise TypeError(
            "drafter must be an instance such as jspec.drafters.Ngram() or DraftModel(model), "
            f"got a {type(drafter).__name__}"
        )


def is_shared(node: object) -> bool:
    return isinstance(node, Shared)


def _member(drafter: Drafter | None, name: str) -> Any:
    """Ignores attributes that a wrapper forwards, since its state may differ from the inner one."""
    return getattr(drafter, name) if inspect.getattr_static(drafter, name, None) else None


def observer_of(drafter: Drafter | None) -> Observer | None:
    """The drafter's `Observer`, if any. An unrelated attribute of that name is ignored."""
    observer = getattr(drafter, "observer", None)
    return observer if hasattr(observer, "init_notes") else None


def reads_cache(drafter: Drafter | None) -> bool:
    return getattr(drafter, "reads_cache", False) is True


def take_row(
    drafter: Drafter | None, state: DrafterState, row: Array, single: DrafterState
) -> DrafterState:
    """`state` with `single`, the state of one row, at index `row`. Shared parts stay."""
    if own := _member(drafter, "take_row"):
        return own(state, row, single)

    def leaf(rows: PyTree, new: PyTree) -> PyTree:
        return rows if is_shared(rows) else set_row(rows, row, new)

    return jax.tree.map(leaf, state, single, is_leaf=is_shared)


def catch_up(drafter: Drafter, state: DrafterState, request: Request, kept: Array) -> DrafterState:
    """The state for the text so far, of which `state` has seen the first `kept` ([B]) tokens."""
    if own := _member(drafter, "catch_up"):
        return own(state, request, kept)
    return with_memory(drafter.init(request), memory_of(state))


def follows_rows(state: DrafterState) -> bool:
    """Whether any of `state` belongs to a row, and so goes stale if it misses some text."""
    return not all(map(is_shared, jax.tree.leaves(state, is_leaf=is_shared)))


def memory_of(state: DrafterState) -> Memory:
    return tuple(filter(is_shared, jax.tree.leaves(state, is_leaf=is_shared)))


def with_memory(state: DrafterState, memory: Memory) -> DrafterState:
    parts = iter(memory)
    return jax.tree.map(lambda x: next(parts) if is_shared(x) else x, state, is_leaf=is_shared)


def require_memory_of(state: DrafterState, memory: Memory) -> None:
    def shapes(parts: PyTree) -> PyTree:
        return jax.tree.map(lambda leaf: leaf.shape, [vars(part) for part in parts])

    if str(shapes(memory)) != str(shapes(memory_of(state))):
        raise ValueError("memory must come from a call with the same drafter and vocabulary")
