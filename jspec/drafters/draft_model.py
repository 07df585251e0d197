"""Drafts with a smaller model."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jspec import _checks, _device
from jspec._pytree import Pytree, set_row, static, take
from jspec.drafters.draft import Draft
from jspec.drafters.growth import USUAL_HIT_RATE, Growth, Scored
from jspec.drafters.model_network import ModelNetwork, Progress, keep_places, node_states
from jspec.drafters.protocol import Outcome, Request
from jspec.models import cache as caches
from jspec.models import passes
from jspec.models.cache import Path
from jspec.models.protocol import Model, can_branch, require_model
from jspec.schedules import MAX_K, Schedule
from jspec.tree import MAX_NODES, NO_NODE, first_true

_MAX_WIDTH = 32


class _State(Pytree):
    progress: Progress
    scored: Scored  # in the last step
    hit_rate: Array  # [B] how often the target has lately agreed with the model's first choice
    k: Array  # [B]


class DraftModel(Pytree):
    """Guesses with a smaller model that shares the target's tokenizer.

    Each pass expands the `width` nodes whose paths are likeliest to be accepted. Guesses are
    ranked with the target's own noise, so they stay good at any temperature.

    Attributes:
        model: the draft model. If it can't branch, or has a recurrent state, it drafts a chain.
        k: the most passes in a step, and so the tree's depth; at most 32.
        width: the nodes expanded in a pass, and the children of each (at most 8). 1 is a chain.
        nodes: the tree's size, root included; 1 + k * width by default. Giving it makes the tree
            dynamic (EAGLE-2): drafting stops as soon as another pass isn't worth `pass_cost`.
        sampled: draws siblings without replacement into a tree of fixed shape, which is what
            `Rejection` and `Traversal` need.
        pass_cost: a pass's time as a share of the time that a token takes. 0.25 for a dynamic tree
            unless given; 0, which always runs k passes, otherwise.
        schedule: varies the depth from step to step, up to `k`.
    """

    model: Model
    pass_cost: Array
    schedule: Schedule | None
    k: int = static()
    width: int = static()
    nodes: int = static()
    sampled: bool = static()

    def __init__(
        self,
        model: Model,
        k: int = 4,
        *,
        width: int = 1,
        nodes: int | None = None,
        sampled: bool = False,
        pass_cost: Any = None,
        schedule: Schedule | None = None,
    ) -> None:
        require_model("model", model)
        k, width = _checks.count("k", k, 1, MAX_K), _checks.count("width", width, 1, _MAX_WIDTH)
        axes = caches.named_axes(model)
        if any(leaf.batch is None for leaf in jax.tree.leaves(axes)):
            raise ValueError("a draft model's cache needs a batch axis in every leaf")
        if not can_branch(model) or any(leaf.slot is None for leaf in jax.tree.leaves(axes)):
            width = 1
        if sampled and pass_cost is not None:
            raise ValueError("a sampled tree has a fixed shape, so it takes no pass_cost")
        if pass_cost is None:
            pass_cost = 0.0 if nodes is None or sampled else 0.25
        pass_cost = _checks.floats("pass_cost", pass_cost)
        _checks.require("pass_cost", pass_cost, lambda cost: cost >= 0, "at least 0")
        nodes = min(1 + k * width, MAX_NODES) if nodes is None else nodes
        self._set(
            model=model,
            pass_cost=pass_cost,
            schedule=schedule,
            k=k,
            width=width,
            nodes=_checks.count("nodes", nodes, 2, MAX_NODES),
            sampled=bool(sampled),
        )

    @property
    def depth(self) -> int:
        """The most drafts on one path."""
        return self.k

    def init(self, request: Request) -> _State:
        context = request.context
        fed = jnp.where(request.active, context.lengths - 1, 0)
        capacity = self._capacity(request)
        cache = passes.prefill(self.model, context.tokens, fed, capacity, request.backend)
        return self._fresh(Progress(cache, fed))

    def catch_up(self, state: _State, request: Request, kept: Array) -> _State:
        """As `init`, from a state whose text began with the same `kept` ([B]) tokens."""
        if not caches.has_only_slots(self.model):
            return self.init(request)
        context = request.context
        fed = jnp.where(request.active, context.lengths - 1, 0)
        kept = jnp.minimum(jnp.minimum(kept, state.progress.fed), fed)
        cache = caches.clear_from(self.model, state.progress.cache, kept)
        room = self._capacity(request), request.backend
        return self._fresh(
            Progress(passes.resume(self.model, cache, context.tokens, kept, fed, *room), fed)
        )

    def _fresh(self, progress: Progress) -> _State:
        batch, states = len(progress.fed), node_states(self.model, progress.cache, self._places)
        return _State(
            progress=progress,
            scored=self._nothing_scored(states, batch),
            hit_rate=jnp.full(batch, USUAL_HIT_RATE, jnp.float32),
            k=jnp.full(batch, min(self.k, self.schedule.k) if self.schedule else self.k, jnp.int32),
        )

    @property
    def _places(self) -> int:
        """The most nodes that the model scores in a step."""
        return self.k * self.width

    def _capacity(self, request: Request) -> int:
        length = request.context.tokens.shape[1]
        # A pass always writes all its lanes.
        return passes.capacity_for(self.model, length, length + (self.k + 1) * self.width + 1)

    def _nothing_scored(self, states: Any, batch: int) -> Scored:
        none = jnp.full((batch, self._places), NO_NODE, jnp.int32)
        return Scored(none, none, states, jnp.zeros(batch, jnp.int32))

    def propose(self, state: _State, request: Request, draft: Draft) -> tuple[_State, Draft]:
        width, batch = self.width if request.branching else 1, len(request.active)
        # A second lane carries the text after a fully accepted chain, and saves a pass.
        lanes = width if batch == 1 and _device.plan().single_lane else max(width, 2)
        network = ModelNetwork(self.model, request, width, lanes, self._capacity(request))
        most_passes = min(self.k, draft.depth)
        growth = Growth(network, request, self.pass_cost, most_passes, width, self.sampled)
        blank = self._nothing_scored(state.scored.states, batch)
        allowed = jnp.minimum(state.k, most_passes)
        progress, draft, scored = growth.run(state.progress, draft, blank, allowed, state.hit_rate)
        return state.replace(progress=progress, scored=scored), draft

    def take_row(self, state: _State, row: Array, single: _State) -> _State:
        """`state` with `single`, the state of one row, at index `row`."""
        ours, theirs = state.progress, single.progress
        cache = caches.take_row(self.model, ours.cache, row, theirs.cache)
        rest = set_row(state.replace(progress=None), row, single.replace(progress=None))
        return rest.replace(progress=Progress(cache, set_row(ours.fed, row, theirs.fed)))

    def select_rows(self, state: _State, rows: Array) -> _State:
        """The state of a batch that has only `rows`."""
        cache = caches.select_rows(self.model, state.progress.cache, rows)
        rest = jax.tree.map(lambda leaf: leaf[rows], state.replace(progress=None))
        return rest.replace(progress=Progress(cache, state.progress.fed[rows]))

    def update(self, state: _State, outcome: Outcome) -> _State:
        verdict, request, scored = outcome.verdict, outcome.request, state.scored
        reach = min(verdict.indices.shape[1], scored.nodes.shape[1])
        indices, tokens = verdict.indices[:, :reach], verdict.tokens[:, :reach]
        places = first_true(scored.nodes[:, None] == take(outcome.origins, indices)[..., None])
        cached = (places >= 0) & (indices >= 0) & (tokens >= 0) & request.active[:, None]

        # One node a pass can only be a chain, which is already in place.
        lengths, root = cached.sum(1, dtype=jnp.int32), request.context.lengths - 1
        path = Path(root, jnp.maximum(places, 0), lengths, in_order=self.width == 1)
        cache = keep_places(self.model, state.progress.cache, scored.states, path)

        # The rate drifts back to the usual one, so that a drafter that fell silent is tried again.
        hits = (cached & (take(scored.favorites, places) == tokens)).sum(1, dtype=jnp.float32)
        hit_rate = (20 * state.hit_rate + hits + 0.2 * USUAL_HIT_RATE) / (
            20.2 + lengths.astype(jnp.float32)
        )
        k = self.schedule.next(state.k, verdict.num_accepted) if self.schedule else state.k
        return state.replace(
            progress=Progress(cache, state.progress.fed + lengths),
            hit_rate=hit_rate,
            k=jnp.minimum(k, self.k),
        )
