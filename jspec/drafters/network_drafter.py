"""What drafting with a model and with a head have in common."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks
from jspec._internal._checks import Numbers
from jspec._internal._pytree import Pytree, static, take
from jspec._internal._types import PyTree
from jspec.drafters.draft import Draft
from jspec.drafters.growth import USUAL_HIT_RATE, Growth, Network, ScoredNodes
from jspec.drafters.protocol import Outcome, Request
from jspec.models.attention.cache import Path
from jspec.schedules import MAX_K, Schedule
from jspec.tree import MAX_NODES, NO_NODE, first_true

_MAX_WIDTH = 32


class NetworkState(Pytree):
    progress: PyTree  # the network's
    scored: ScoredNodes  # in the last step
    hit_rate: Array  # [B] how often the target has lately agreed with the network's first choice
    k: Array  # [B]


class NetworkDrafter(Pytree):
    """The fields are described in `DraftModel`."""

    pass_cost: Array
    schedule: Schedule | None
    k: int = static()
    width: int = static()
    nodes: int = static()
    sampled: bool = static()

    @property
    def depth(self) -> int:
        """The most drafts on one path."""
        return self.k

    def _configure(
        self,
        k: int,
        width: int,
        nodes: int | None,
        sampled: bool,
        pass_cost: Numbers | None,
        schedule: Schedule | None,
        usual_cost: float,
        **network: Any,
    ) -> None:
        k, width = _checks.count("k", k, 1, MAX_K), _checks.count("width", width, 1, _MAX_WIDTH)
        if sampled and pass_cost is not None:
            raise ValueError("a sampled tree has a fixed shape, so it takes no pass_cost")
        if pass_cost is None:
            pass_cost = 0.0 if nodes is None or sampled else usual_cost
        pass_cost = _checks.floats("pass_cost", pass_cost)
        _checks.require("pass_cost", pass_cost, lambda cost: cost >= 0, "at least 0")
        nodes = min(1 + k * width, MAX_NODES) if nodes is None else nodes
        self._set(
            pass_cost=pass_cost,
            schedule=schedule,
            k=k,
            width=width,
            nodes=_checks.count("nodes", nodes, 2, MAX_NODES),
            sampled=bool(sampled),
            **network,
        )

    @property
    def _places(self) -> int:
        """The most nodes that the network scores in a step."""
        return self.k * self.width

    def _nothing_scored(self, states: PyTree, batch: int) -> ScoredNodes:
        none = jnp.full((batch, self._places), NO_NODE, jnp.int32)
        return ScoredNodes(none, none, states, jnp.zeros(batch, jnp.int32))

    def _first_state(self, progress: PyTree, states: PyTree, batch: int) -> NetworkState:
        return NetworkState(
            progress=progress,
            scored=self._nothing_scored(states, batch),
            hit_rate=jnp.full(batch, USUAL_HIT_RATE, jnp.float32),
            k=jnp.full(batch, min(self.k, self.schedule.k) if self.schedule else self.k, jnp.int32),
        )

    def _grow(
        self, network: Network, state: NetworkState, states: PyTree, request: Request, draft: Draft
    ) -> tuple[NetworkState, Draft]:
        """`states` has room for those of the nodes."""
        most_passes = min(self.k, draft.depth)
        growth = Growth(network, request, self.pass_cost, most_passes, network.width, self.sampled)
        blank = self._nothing_scored(states, len(request.active))
        allowed = jnp.minimum(state.k, most_passes)
        progress, draft, scored = growth.run(state.progress, draft, blank, allowed, state.hit_rate)
        return state.replace(progress=progress, scored=scored), draft

    def _learn(self, state: NetworkState, outcome: Outcome) -> tuple[NetworkState, Path]:
        """Also returns the places of the accepted nodes that the network had scored."""
        verdict, request, scored = outcome.verdict, outcome.request, state.scored
        reach = min(verdict.indices.shape[1], scored.nodes.shape[1])
        indices, tokens = verdict.indices[:, :reach], verdict.tokens[:, :reach]
        places = first_true(scored.nodes[:, None] == take(outcome.origins, indices)[..., None])
        cached = (places >= 0) & (indices >= 0) & (tokens >= 0) & request.active[:, None]

        # One node a pass can only be a chain, which is already in place.
        lengths, root = cached.sum(1, dtype=jnp.int32), request.context.lengths - 1
        path = Path(root, jnp.maximum(places, 0), lengths, in_order=self.width == 1)

        # The rate drifts back to the usual one, so that a drafter that fell silent is tried again.
        hits = (cached & (take(scored.favorites, places) == tokens)).sum(1, dtype=jnp.float32)
        hit_rate = (20 * state.hit_rate + hits + 0.2 * USUAL_HIT_RATE) / (
            20.2 + lengths.astype(jnp.float32)
        )
        k = self.schedule.next(state.k, verdict.num_accepted) if self.schedule else state.k
        return state.replace(hit_rate=hit_rate, k=jnp.minimum(k, self.k)), path
