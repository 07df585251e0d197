"""Grows a draft with passes of a network, best nodes first.

The network appears once in the program, inside a loop. It is batched, and all that happens between
its passes is written for one row. Each node that it has scored gets a place, numbered in order, and
a state of the network's choosing.
"""

import dataclasses
from collections.abc import Callable
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _control, _device
from jspec._internal._pytree import Pytree, static, take
from jspec._internal._types import Carry, PyTree
from jspec.drafters import ranking
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import Request
from jspec.drafters.vocabulary import Vocabulary
from jspec.tree import NO_NODE, NO_TOKEN, ROOT

USUAL_HIT_RATE = 0.7
_MAX_CHILDREN = 8
_HIGHEST_TRUST = 0.95  # in the network's chances for other drafters' guesses


class ScoredNodes(Pytree):
    """The nodes that the network has scored: M slots, of which `count` are in use."""

    nodes: Array  # [M] or -1
    favorites: Array  # [M] the first child that each was given
    states: PyTree  # [M, ...]
    count: Array


class Frontier(Pytree):
    """The W nodes of one pass. Those in use come first."""

    nodes: Array  # [W] or -1
    tokens: Array  # [W]
    places: Array  # [W] or -1
    on_path: Array  # [W, M] the places of each node and its ancestors
    scored: ScoredNodes  # by earlier passes


@dataclasses.dataclass(frozen=True)
class Traits:
    """How a network differs from a draft model."""

    vocabulary: Vocabulary = Vocabulary()  # the tokens that its logits stand for
    needs_parents: bool = False  # whether a node must wait for the pass after its parent's
    is_small: bool = False  # whether a pass costs an accelerator less than waiting for the host
    # From nodes' states, its own estimate that it can guess what follows each, if it has one.
    confidence: Callable[[PyTree], Array | None] = lambda states: None
    room_taken: Callable[[Array, Array], Array] | None = None  # by nodes with these tokens; else 1


class Network(Protocol):
    """Scores nodes for B rows. Its `progress`, such as a cache, goes from pass to pass."""

    @property
    def width(self) -> int:
        """W."""

    @property
    def traits(self) -> Traits:
        """Static."""

    def room(self, progress: PyTree) -> Array:
        """[B] the most nodes that the next pass can take."""

    def expand(self, progress: PyTree, frontier: Frontier) -> tuple[PyTree, Array, PyTree]:
        """One pass. Returns the progress after it, [B, W, V] logits, and [B, W, ...] states."""


class _GrowingRow(Pytree):
    draft: Draft
    scored: ScoredNodes
    passes: Array  # that have expanded a node
    allowed_passes: Array
    hit_rate: Array


class Growth(Pytree):
    network: Network
    request: Request
    pass_cost: Array
    most_passes: int = static()
    width: int = static()
    sampled: bool = static()

    @property
    def children(self) -> int:
        return min(self.width, _MAX_CHILDREN, self._vocabulary.size or self.request.vocab_size)

    @property
    def _vocabulary(self) -> Vocabulary:
        return self.network.traits.vocabulary

    def run(
        self, progress: PyTree, draft: Draft, blank: ScoredNodes, passes: Array, hit_rate: Array
    ) -> tuple[PyTree, Draft, ScoredNodes]:
        """Runs up to `passes` ([B]) for each row, while their expected gain exceeds their cost."""
        request, vocabulary, first_new = self.request, self._vocabulary, draft.size
        draft = draft.reserve(self.most_passes * self.width * self.children)
        keeps_logits = request.wants_logits and draft.logits is None
        if keeps_logits:
            shape = (len(passes), self.most_passes * self.width, request.vocab_size)
            draft = draft.replace(logits=jnp.zeros(shape, jnp.float32))
        price = self.pass_cost * request.streams

        def plan(progress: PyTree, rows: _GrowingRow) -> tuple[PyTree, _GrowingRow, Array, Array]:
            nodes, gains = jax.vmap(self._choose)(rows)
            return progress, rows, nodes, (nodes >= 0).any() & (gains.sum() >= price)

        def one_pass(carry: Carry) -> Carry:
            progress, rows, nodes, _ = carry
            frontier = jax.vmap(_frontier)(rows, nodes, self._fitting(progress, rows, nodes))
            progress, logits, states = self.network.expand(progress, frontier)
            paths = jax.vmap(_drafts_above)(rows.draft, frontier.nodes)
            logits = vocabulary.processed(logits, request, paths)
            if self.sampled:
                scores = ranking.with_fresh_noise(logits, frontier.places, request)
            else:
                depths = (paths >= 0).sum(-1, dtype=jnp.int32)
                scores = ranking.with_targets_noise(logits, depths, request, vocabulary)
            attach = jax.vmap(self._attach, (0, 0, 0, 0, 0, None))
            kept = vocabulary.widened(logits, request.vocab_size) if keeps_logits else None
            return plan(progress, attach(rows, frontier, scores, states, kept, first_new))

        rows = _GrowingRow(draft, blank, jnp.zeros_like(passes), passes * request.active, hit_rate)
        carry = plan(progress, rows)
        if self.network.traits.is_small and not _device.plan().cheap_loops:
            progress, rows, *_ = _control.fori_loop(
                self.most_passes, lambda _, c: one_pass(c), carry
            )
        else:
            progress, rows, *_ = _control.while_loop(lambda c: c[3], one_pass, carry)
        return progress, rows.draft, rows.scored

    def _fitting(self, progress: PyTree, rows: _GrowingRow, nodes: Array) -> Array:
        """[B] how many of `nodes` the next pass can take."""
        room, room_taken = self.network.room(progress), self.network.traits.room_taken
        if room_taken is None:
            return room
        ends = room_taken(nodes, take(rows.draft.tokens, nodes)).cumsum(1)
        return (ends <= room[:, None]).sum(1, dtype=jnp.int32)

    def _choose(self, row: _GrowingRow) -> tuple[Array, Array]:
        """The [W] nodes to expand next, or -1, and the accepted drafts that each should add."""
        draft, scored, size = row.draft, row.scored, self.request.nodes
        scores = draft.scores if self.request.branching else draft.chain_scores()
        # Only nodes that rank above the tree's last one leave room for a child.
        wanted = size if self.request.wanted is None else self.request.wanted
        ranked = lax.top_k(scores, min(size, draft.size))[0]
        cut = ranked.at[wanted - 1].get(mode="fill", fill_value=-jnp.inf)
        least = self.request.prices.least_prob if self.request.prices else 0.0
        unscored = (jnp.arange(draft.size)[:, None] != scored.nodes[None]).all(1)
        eligible = (
            unscored & (scores > jnp.maximum(cut, jnp.log(least))) & (draft.depths < draft.depth)
        )
        eligible &= row.passes < row.allowed_passes
        if self.network.traits.needs_parents:
            eligible &= (draft.parents < 0) | ~unscored[draft.parents]
        if self.width == 1:  # stay on a chain, where a node's place is its depth
            last = jnp.where(scored.count > 0, scored.nodes[scored.count - 1], NO_NODE)
            eligible &= draft.parents == last
        best, nodes = lax.top_k(jnp.where(eligible, scores, -jnp.inf), self.width)
        nodes = jnp.where(best > -jnp.inf, nodes, NO_NODE)

        # A pass gains its children's probabilities, less those of the nodes that they displace.
        covered = jnp.where(draft.parents[None] == nodes[:, None], draft.chances[None], 0.0).max(1)
        # It mostly finds a child that is sure or none, so only a sure one's scoring is charged.
        found = jnp.maximum(jnp.exp(best) - least, 0.0) * row.hit_rate * (1 - covered)
        return nodes, jnp.maximum(found - jnp.exp(cut), 0.0)

    def _attach(
        self,
        row: _GrowingRow,
        frontier: Frontier,
        scores: Array,
        states: PyTree,
        logits: Array | None,
        first_new: int,
    ) -> _GrowingRow:
        """Gives the frontier its children, from their [W, V] `scores`."""
        draft, nodes, places = row.draft, frontier.nodes, frontier.places
        if self.sampled:
            tokens, chances = ranking.drawn_children(scores, self.children, self._vocabulary)
        else:
            trust, confidence = trust_at(row.hit_rate), self.network.traits.confidence(states)
            how = self.children, trust, self._vocabulary, confidence, self.request.backend
            tokens, chances, draft = ranking.best_children(scores, nodes, draft, *how)
        new = first_new + row.passes * tokens.size + jnp.arange(tokens.size)
        draft = draft.add(new, tokens.ravel(), jnp.repeat(nodes, self.children), chances.ravel())
        if logits is not None:
            draft = draft.replace(
                logits=_set(draft.logits, places, logits),
                logit_rows=_set(draft.logit_rows, nodes, places),
            )
        old, count = row.scored, (nodes >= 0).sum(dtype=jnp.int32)
        new_ones = ScoredNodes(nodes, tokens[:, 0], states, count).replace(count=None)
        scored = _set(old.replace(count=None), places, new_ones).replace(count=old.count + count)
        return row.replace(draft=draft, scored=scored, passes=row.passes + jnp.minimum(count, 1))


def trust_at(hit_rate: Array) -> Array:
    """How far a network's opinion of other drafters' guesses counts."""
    return jnp.minimum(hit_rate / USUAL_HIT_RATE, _HIGHEST_TRUST)


def _set(table: PyTree, index: Array, values: PyTree) -> PyTree:
    def leaf(old: Array, new: Array) -> Array:
        return old.at[index].set(new, mode="drop", wrap_negative_indices=False)

    return jax.tree.map(leaf, table, values)


def _frontier(row: _GrowingRow, nodes: Array, room: Array) -> Frontier:
    rank = jnp.arange(len(nodes), dtype=jnp.int32)
    nodes = jnp.where(rank < room, nodes, NO_NODE)
    places = jnp.where(nodes >= 0, row.scored.count + rank, -1)
    holders = _set(row.scored.nodes, places, nodes)[None]
    on_path = (row.draft.ancestors[nodes][..., None] == holders[None]).any(1) & (holders >= 0)
    return Frontier(nodes, row.draft.tokens[nodes], places, on_path, row.scored)


def _drafts_above(draft: Draft, nodes: Array) -> Array:
    """[W, depth + 1] -1s, then the tokens from below the root down to each node."""
    ancestors = draft.ancestors[nodes, ::-1]
    return jnp.where(ancestors > ROOT, draft.tokens[ancestors], NO_TOKEN)
