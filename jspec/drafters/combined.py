"""Several drafters sharing one budget of nodes."""

import operator
from collections.abc import Callable

import jax
from jax import Array

from jspec._internal import _checks
from jspec._internal._pytree import Pytree, static
from jspec._internal._types import DrafterState
from jspec.drafters import protocol
from jspec.drafters.draft import Draft
from jspec.drafters.network_drafter import NetworkDrafter
from jspec.drafters.protocol import Drafter, Outcome, Request, require_drafter
from jspec.models.observed import Observers
from jspec.tree import MAX_NODES


class Combined(Pytree):
    """Pools the guesses of several drafters and keeps those most likely to be accepted.

    Draft models and heads go last, whatever the order given. They score the free guesses along
    with their own, and skip their passes when those are already confident.

    Attributes:
        drafters: the members, in the order in which they run.
        nodes: the tree's size, root included; by default the largest that a member asks for.
    """

    drafters: tuple[Drafter, ...]
    nodes: int = static()

    sampled = False

    def __init__(self, *drafters: Drafter, nodes: int | None = None) -> None:
        if not drafters:
            raise ValueError("Combined needs at least one drafter")
        for drafter in drafters:
            require_drafter(drafter)
            if drafter.sampled:
                raise ValueError("Combined reranks its guesses, so it can't take sampled drafts")
        flat = [member for drafter in drafters for member in members(drafter)]
        nodes = max(drafter.nodes for drafter in drafters) if nodes is None else nodes
        self._set(
            drafters=tuple(sorted(flat, key=lambda member: isinstance(member, NetworkDrafter))),
            nodes=_checks.count("nodes", nodes, 2, MAX_NODES),
        )

    @property
    def depth(self) -> int:
        """The most drafts on one path."""
        return max(drafter.depth for drafter in self.drafters)

    @property
    def observer(self) -> Observers | None:
        """The members' observers, if any has one."""
        each = tuple(map(protocol.observer_of, self.drafters))
        return Observers(each) if any(each) else None

    @property
    def reads_cache(self) -> bool:
        """Whether any member reads the target's KV cache."""
        return any(map(protocol.reads_cache, self.drafters))

    def init(self, request: Request) -> tuple[DrafterState, ...]:
        return tuple(drafter.init(request) for drafter in self.drafters)

    def propose(
        self, state: DrafterState, request: Request, draft: Draft
    ) -> tuple[DrafterState, Draft]:
        states = []
        for source, (drafter, own) in enumerate(zip(self.drafters, state, strict=True)):
            own_request = request.replace(target=None, notes=None, cache=None)
            if protocol.observer_of(drafter):
                own_request = request.replace(notes=request.notes[source], cache=None)
            if protocol.reads_cache(drafter):
                own_request = own_request.replace(target=request.target, cache=request.cache)
            with jax.named_scope(type(drafter).__name__):
                own, draft = drafter.propose(own, own_request, draft.replace(source=source))
            states.append(own)
        return tuple(states), draft

    def update(self, state: DrafterState, outcome: Outcome) -> tuple[DrafterState, ...]:
        pairs = zip(self.drafters, state, strict=True)
        return tuple(drafter.update(own, outcome) for drafter, own in pairs)

    def take_row(
        self, state: DrafterState, row: Array, single: DrafterState
    ) -> tuple[DrafterState, ...]:
        """`state` with `single`, the state of one row, at index `row`."""
        parts = zip(self.drafters, state, single, strict=True)
        return tuple(protocol.take_row(drafter, own, row, new) for drafter, own, new in parts)

    def catch_up(
        self, state: DrafterState, request: Request, kept: Array
    ) -> tuple[DrafterState, ...]:
        """As `init`, from a state whose text began with the same `kept` ([B]) tokens."""
        pairs = zip(self.drafters, state, strict=True)
        return tuple(protocol.catch_up(drafter, own, request, kept) for drafter, own in pairs)


def members(drafter: Drafter | None) -> tuple[Drafter, ...]:
    """The drafters that `Draft.sources` counts."""
    if drafter is None:
        return ()
    return drafter.drafters if isinstance(drafter, Combined) else (drafter,)


def map_members(change: Callable[[int, Drafter], Drafter], drafter: Drafter) -> Drafter:
    """With `change(place, member)` for each member. If none changes, it comes back as it is."""
    changed = tuple(change(place, member) for place, member in enumerate(members(drafter)))
    if all(map(operator.is_, changed, members(drafter))):
        return drafter
    return drafter.replace(drafters=changed) if isinstance(drafter, Combined) else changed[0]
