"""Drafts with a smaller model."""

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _device
from jspec._internal._checks import Numbers
from jspec._internal._pytree import set_row, static
from jspec.drafters.draft import Draft
from jspec.drafters.growth import Traits
from jspec.drafters.model_network import ModelNetwork, ModelProgress, keep_places, node_states
from jspec.drafters.network_drafter import NetworkDrafter, NetworkState
from jspec.drafters.protocol import Outcome, Request
from jspec.drafters.vocabulary import Vocabulary, packed_ids
from jspec.models import passes
from jspec.models.attention import cache as caches
from jspec.models.protocol import Model, can_branch, require_model
from jspec.models.weights.outputs import with_outputs
from jspec.schedules import Schedule


class DraftModel(NetworkDrafter):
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
        vocabulary: the only token ids that it guesses, as from `jspec.heads.common_tokens`. It then
            reads just their rows of its output layer, and leaves others' guesses of the rest alone.
    """

    model: Model
    vocabulary: bytes = static()

    def __init__(
        self,
        model: Model,
        k: int = 4,
        *,
        width: int = 1,
        nodes: int | None = None,
        sampled: bool = False,
        pass_cost: Numbers | None = None,
        schedule: Schedule | None = None,
        vocabulary: Numbers | None = None,
    ) -> None:
        require_model("model", model)
        self._set(vocabulary=packed_ids(vocabulary))
        model = with_outputs(model, Vocabulary.unpacked(self.vocabulary).ids)
        self._configure(k, width, nodes, sampled, pass_cost, schedule, usual_cost=0.25, model=model)
        axes = caches.named_axes(model)
        if any(leaf.batch is None for leaf in jax.tree.leaves(axes)):
            raise ValueError("a draft model's cache needs a batch axis in every leaf")
        if not can_branch(model) or any(leaf.slot is None for leaf in jax.tree.leaves(axes)):
            self._set(width=1, nodes=1 + self.k if nodes is None else self.nodes)

    def init(self, request: Request) -> NetworkState:
        context = request.context
        fed = jnp.where(request.active, context.lengths - 1, 0)
        capacity = self._capacity(request)
        cache = passes.prefill(self.model, context.tokens, fed, capacity, request.backend)
        return self._fresh(ModelProgress(cache, fed))

    def catch_up(self, state: NetworkState, request: Request, kept: Array) -> NetworkState:
        """As `init`, from a state whose text began with the same `kept` ([B]) tokens."""
        if not caches.has_only_slots(self.model):
            return self.init(request)
        context = request.context
        fed = jnp.where(request.active, context.lengths - 1, 0)
        kept = jnp.minimum(jnp.minimum(kept, state.progress.fed), fed)
        cache = caches.clear_from(self.model, state.progress.cache, kept)
        room = self._capacity(request), request.backend
        return self._fresh(
            ModelProgress(passes.resume(self.model, cache, context.tokens, kept, fed, *room), fed)
        )

    def _fresh(self, progress: ModelProgress) -> NetworkState:
        states = node_states(self.model, progress.cache, self._places)
        return self._first_state(progress, states, len(progress.fed))

    def _capacity(self, request: Request) -> int:
        length = request.context.tokens.shape[1]
        # A pass always writes all its lanes.
        return passes.capacity_for(self.model, length, length + (self.k + 1) * self.width + 1)

    def propose(
        self, state: NetworkState, request: Request, draft: Draft
    ) -> tuple[NetworkState, Draft]:
        width, batch = self.width if request.branching else 1, len(request.active)
        # A second lane carries the text after a fully accepted chain, and saves a pass.
        lanes = width if batch == 1 and _device.plan().single_lane else max(width, 2)
        traits = Traits(Vocabulary.unpacked(self.vocabulary, request.vocab_size))
        network = ModelNetwork(self.model, request, width, lanes, self._capacity(request), traits)
        return self._grow(network, state, state.scored.states, request, draft)

    def take_row(self, state: NetworkState, row: Array, single: NetworkState) -> NetworkState:
        """`state` with `single`, the state of one row, at index `row`."""
        ours, theirs = state.progress, single.progress
        cache = caches.take_row(self.model, ours.cache, row, theirs.cache)
        rest = set_row(state.replace(progress=None), row, single.replace(progress=None))
        return rest.replace(progress=ModelProgress(cache, set_row(ours.fed, row, theirs.fed)))

    def update(self, state: NetworkState, outcome: Outcome) -> NetworkState:
        state, path = self._learn(state, outcome)
        cache = keep_places(self.model, state.progress.cache, state.scored.states, path)
        return state.replace(progress=ModelProgress(cache, state.progress.fed + path.lengths))
