"""Drafts with a head that reads the target's hidden states."""

import functools
from typing import TYPE_CHECKING, TypeGuard

import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks, _device
from jspec._internal._checks import Numbers
from jspec._internal._pytree import Pytree, static
from jspec._internal._types import PyTree
from jspec.drafters import lookups
from jspec.drafters.draft import Draft
from jspec.drafters.growth import Frontier, Traits, trust_at
from jspec.drafters.network_drafter import NetworkDrafter, NetworkState
from jspec.drafters.protocol import Outcome, Request
from jspec.drafters.vocabulary import Vocabulary
from jspec.heads.nodes import Nodes, Root
from jspec.heads.targets import as_tapped
from jspec.schedules import Schedule
from jspec.tree import ROOT

if TYPE_CHECKING:
    from jspec.heads.head import Head

_USUAL_PASSES = 6


class _HeadNetwork(Pytree):
    head: "Head"
    root: Root
    start: PyTree  # what the head worked out before its first pass
    width: int = static()

    @property
    def traits(self) -> Traits:
        vocabulary, confidence = Vocabulary(self.head.vocabulary), self.head.confidence_in
        return Traits(vocabulary, needs_parents=True, is_small=True, confidence=confidence)

    def room(self, progress: None) -> Array:
        return jnp.full(len(self.root.tokens), self.width)

    def expand(self, progress: None, frontier: Frontier) -> tuple[None, Array, PyTree]:
        place = jnp.arange(frontier.on_path.shape[-1])[None, None]
        above = frontier.on_path & (place != frontier.places[..., None])
        nodes = Nodes(frontier.tokens, above, frontier.scored.states)
        return None, *self.head.expand(self.root, self.start, nodes)


class DraftHead(NetworkDrafter):
    """Guesses with a head from `jspec.heads`. The tree grows as `DraftModel`'s does.

    An EAGLE-3 head runs once in each pass. A block head runs once in a step, and a pass only
    corrects its logits for each node's token. If it has a selector, a tree takes no passes at all:
    it is the best `width` nodes of each depth, looked up in tables, whatever `pass_cost` is.

    Attributes:
        head: the head.
        k: the most passes in a step, and so the tree's depth. By default 6, or a block's drafts.
        width: the nodes expanded in a pass; by default 4 on a CPU and 8 elsewhere.
        nodes: the tree's size, root included; 1 + k * width by default.
        sampled: as in `DraftModel`.
        pass_cost: as in `DraftModel`: 0.1 if `nodes` is given, and else 0. An accelerator
            always runs k passes, since deciding would cost it more.
        schedule: as in `DraftModel`.
    """

    head: "Head"

    def __init__(
        self,
        head: "Head",
        k: int | None = None,
        *,
        width: int | None = None,
        nodes: int | None = None,
        sampled: bool = False,
        pass_cost: Numbers | None = None,
        schedule: Schedule | None = None,
    ) -> None:
        if not is_head(head):
            raise TypeError(
                f"head must come from jspec.heads.load or create, got a {type(head).__name__}"
            )
        if k is None:
            k = head.most_drafts or _USUAL_PASSES
        elif head.most_drafts:
            _checks.count("k, for a head with blocks of this size,", k, 1, head.most_drafts)
        width = _device.plan().draft_width if width is None else width
        self._configure(k, width, nodes, sampled, pass_cost, schedule, usual_cost=0.1, head=head)

    @property
    def observer(self) -> "Head":
        """The head itself, which notes what it needs of the target's hidden states."""
        return self.head

    def init(self, request: Request) -> NetworkState:
        return self._first_state(None, None, len(request.active))

    def propose(
        self, state: NetworkState, request: Request, draft: Draft
    ) -> tuple[NetworkState, Draft]:
        if request.target is None or request.notes is None:
            raise ValueError("a DraftHead needs the state that jspec.init made with that drafter")
        context = request.context
        place = context.last_token, context.lengths - 1
        root = Root(as_tapped(request.target), request.notes, *place, request.backend)
        width = self.width if request.branching else 1
        # Tables hold neither whole logits nor draws from them, and a chain can do without.
        if self.head.selector and width > 1 and not (self.sampled or request.wants_logits):
            return self._look_up(state, root, request, draft)
        start, states = self.head.begin(root, self._places)
        network = _HeadNetwork(self.head, root, start, width)
        state, draft = self._grow(network, state, states, request, draft)
        # The nodes' states are predictions, so the head's notes take the target's instead.
        return state.replace(scored=state.scored.replace(states=None)), draft

    def update(self, state: NetworkState, outcome: Outcome) -> NetworkState:
        return self._learn(state, outcome)[0]

    def _look_up(
        self, state: NetworkState, root: Root, request: Request, draft: Draft
    ) -> tuple[NetworkState, Draft]:
        selector, vocabulary = self.head.selector, Vocabulary(self.head.vocabulary)
        assert selector is not None
        slots, logits = self.head.block(root, min(self.k, draft.depth))
        select = functools.partial(selector.pairs, slots)
        candidates = lookups.Candidates.choose(logits, select, selector.top_k, request, vocabulary)
        deepest, trust = state.k * request.active, trust_at(state.hit_rate)
        draft = lookups.grow(candidates, draft, self.width, deepest, trust, vocabulary)

        # The hit rate is that of its first guess after the root.
        scored = self._nothing_scored(None, len(root.tokens))
        scored = scored.replace(
            nodes=scored.nodes.at[:, 0].set(ROOT),
            favorites=scored.favorites.at[:, 0].set(candidates.favorites),
        )
        return state.replace(scored=scored), draft


def is_head(value: object) -> TypeGuard["Head"]:
    """Whether it is a `Head`, checked without importing Flax."""
    return all(hasattr(value, member) for member in ("observe", "begin", "expand"))
