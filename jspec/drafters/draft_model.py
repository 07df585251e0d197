"""Drafts with a smaller model."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jspec import _checks
from jspec._pytree import Pytree, static, take
from jspec.drafters.draft import Draft
from jspec.drafters.growth import USUAL_HIT_RATE, Growth
from jspec.drafters.protocol import Outcome, Request
from jspec.models import cache as caches
from jspec.models.protocol import Model, can_branch, require_model
from jspec.schedules import MAX_K, Schedule
from jspec.tree import MAX_NODES, first_true

_MAX_WIDTH = 32


class _State(Pytree):
    cache: Any
    fed: Array  # [B] how many tokens of the text are in the cache; it may lag, and catches up
    scored: Array  # [B, M] the draft's node in each slot from the root's on, or -1
    favorites: Array  # [B, M] the model's first choice after each of them
    hit_rate: Array  # [B] how often the target has lately agreed with that choice
    k: Array  # [B]


class DraftModel(Pytree):
    """Guesses with a smaller model that shares the target's tokenizer.

    Each pass expands the `width` nodes whose paths are likeliest to be accepted. Guesses are
    ranked with the target's own noise, so they stay good at any temperature.

    Attributes:
        model: the draft model. If it can't branch, neither does the tree.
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
        width = width if can_branch(model) else 1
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
        batch, length = context.tokens.shape
        slots, fed = self.k * self.width, jnp.where(request.active, context.lengths - 1, 0)
        capacity = length + slots + self.width + 1  # a pass always writes all its lanes
        none = jnp.full((batch, slots), -1, jnp.int32)
        return _State(
            cache=caches.prefill(self.model, context.tokens, fed, capacity),
            fed=fed,
            scored=none,
            favorites=none,
            hit_rate=jnp.full(batch, USUAL_HIT_RATE, jnp.float32),
            k=jnp.full(batch, min(self.k, self.schedule.k) if self.schedule else self.k, jnp.int32),
        )

    def propose(self, state: _State, request: Request, draft: Draft) -> tuple[_State, Draft]:
        growth = Growth(
            model=self.model,
            request=request,
            passes=jnp.minimum(state.k, draft.depth),
            hit_rate=state.hit_rate,
            pass_cost=self.pass_cost,
            most_passes=min(self.k, draft.depth),
            width=self.width if request.branching else 1,
            sampled=self.sampled,
        )
        grown = growth.run(draft, state.cache, state.fed, state.scored.shape[1])
        fed = jnp.minimum(grown.cursor, request.context.lengths - 1)
        state = state.replace(
            cache=grown.cache, fed=fed, scored=grown.scored, favorites=grown.favorites
        )
        return state, grown.draft

    def update(self, state: _State, outcome: Outcome) -> _State:
        verdict, active = outcome.verdict, outcome.request.active
        reach = min(verdict.indices.shape[1], state.scored.shape[1])
        indices, tokens = verdict.indices[:, :reach], verdict.tokens[:, :reach]
        path = take(outcome.origins, indices)
        slots = first_true(state.scored[:, None] == path[..., None])
        cached = (slots >= 0) & (indices >= 0) & (tokens >= 0) & active[:, None]

        root = outcome.request.context.lengths - 1
        cache = state.cache
        if self.width > 1:  # one node a pass can only be a chain, which is already in place
            cache = caches.move(cache, root[:, None] + jnp.maximum(slots, 0), root)

        # The rate drifts back to the usual one, so that a drafter that fell silent is tried again.
        hits = (cached & (take(state.favorites, slots) == tokens)).sum(1, dtype=jnp.float32)
        tries = cached.sum(1, dtype=jnp.float32)
        hit_rate = (20 * state.hit_rate + hits + 0.2 * USUAL_HIT_RATE) / (20.2 + tries)
        k = self.schedule.next(state.k, verdict.num_accepted) if self.schedule else state.k
        return state.replace(
            cache=cache,
            fed=state.fed + cached.sum(1, dtype=jnp.int32),
            hit_rate=hit_rate,
            k=jnp.minimum(k, self.k),
        )
