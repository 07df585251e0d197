"""Holds requests to their constraints. That is the host's work, between drafting and scoring."""

import heapq
import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jspec.decode.proposal import Proposal
from jspec.engine.request import EngineRequest
from jspec.grammar.constraint import Constraint
from jspec.tree import NO_NODE, ROOT, ResolvedTree

_NOT_DRAFTED = 2**30  # the origin of a forced token: no place in any draft, used or unused


class _Candidate(NamedTuple):
    drafts: tuple[int, ...]  # from below the root down to this node
    parent: int
    path_prob: float
    drafted: int | None  # its index in the drafter's tree


def bind(requests: Sequence[EngineRequest], step_tokens: int) -> bool:
    """Notes whose constraints matter to the next step, and returns whether any does.

    A thinking budget matters only around its end. Until then no step has to wait for the host.
    """
    for request in requests:
        ahead, constraint = (request.steps_in_flight + 1) * step_tokens, request.constraint
        request.is_bound = constraint is not None and constraint.binds(request.output_ids, ahead)
    return any(request.is_bound for request in requests)


def fit(trees: Proposal, requests: Sequence[EngineRequest], source: int, branching: bool) -> None:
    """Takes out of `trees` the drafts that constraints forbid, and puts in the text they force.

    `trees` holds NumPy arrays for all rows. Forced tokens that nobody guessed count for `source`.
    """
    for request in requests:
        if constraint := _up_to_date(request):
            own = jax.tree.map(operator.itemgetter(request.row), trees)
            nodes = itertools.islice(_best_first(own, constraint, branching), len(own.origins))
            _overwrite(own, list(nodes), source)


def _best_first(row: Proposal, constraint: Constraint, branching: bool) -> Iterator[_Candidate]:
    tokens, parents, path_probs = (
        x.tolist() for x in (row.tree.tokens, row.tree.parents, row.path_probs)
    )

    def children(node: _Candidate, index: int) -> Iterator[_Candidate]:
        guesses = {tokens[n]: n for n, parent in enumerate(parents) if parent == node.drafted}
        if (forced := constraint.forced(node.drafts)) is not None:
            yield _Candidate((*node.drafts, forced), index, node.path_prob, guesses.get(forced))
            return
        for token, drafted in guesses.items():
            if constraint.accepts(node.drafts, token):
                path_prob = (
                    node.path_prob * path_probs[drafted] / max(path_probs[parents[drafted]], 1e-30)
                )
                yield _Candidate((*node.drafts, token), index, path_prob, drafted)

    waiting = [(-1.0, _Candidate((), NO_NODE, 1.0, ROOT))]
    for index in itertools.count():
        if not waiting:
            return
        yield (node := heapq.heappop(waiting)[1])
        if len(node.drafts) + 1 < row.tree.longest_path:
            for child in itertools.islice(children(node, index), None if branching else 1):
                heapq.heappush(waiting, (-child.path_prob, child))


def _overwrite(row: Proposal, nodes: Sequence[_Candidate], source: int) -> None:
    """`row` holds views of NumPy arrays."""
    tree, origins, sources = row.tree, row.origins.copy(), row.sources.copy()
    assert isinstance(tree, ResolvedTree)
    tree.parents[1:], tree.known_depths[1:], row.path_probs[1:] = NO_NODE, -1, 0.0
    tree.known_mask[:], row.origins[1:] = np.eye(len(origins)), _NOT_DRAFTED
    for evidence in jax.tree.leaves(row.evidence):  # a forced token has none, like the root
        evidence[: len(nodes)] = evidence[[node.drafted or ROOT for node in nodes]]
    for index, node in enumerate(nodes[1:], 1):
        tree.tokens[index], tree.parents[index] = node.drafts[-1], node.parent
        tree.known_depths[index], row.path_probs[index] = len(node.drafts), node.path_prob
        tree.known_mask[index] |= tree.known_mask[node.parent]
        row.sources[index] = source if node.drafted is None else sources[node.drafted]
        if node.drafted is not None:
            row.origins[index] = origins[node.drafted]


def masks(
    requests: Sequence[EngineRequest],
    nodes: Sequence[int],
    trees: Proposal | None,
    size: int,
    vocab_size: int,
) -> np.ndarray:
    """[size, V / 32] the tokens that may follow each node, for trees that lie end to end."""
    bits, root = np.full((size, -(-vocab_size // 32)), 2**32 - 1, np.uint32), 0
    for request, count in zip(requests, nodes, strict=True):
        if constraint := _up_to_date(request):
            constraint.restrict(bits[root], ())
            if trees is not None:
                tokens, parents = (
                    x[request.row, :count] for x in (trees.tree.tokens, trees.tree.parents)
                )
                for node, drafts in _allowed_paths(constraint, tokens.tolist(), parents.tolist()):
                    constraint.restrict(bits[root + node], drafts)
        root += count
    return bits


def _allowed_paths(
    constraint: Constraint, tokens: list[int], parents: list[int]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    reached: dict[int, tuple[int, ...]] = {ROOT: ()}
    for node, (token, parent) in enumerate(zip(tokens, parents, strict=True)):
        if parent in reached and constraint.accepts(reached[parent], token):
            reached[node] = (*reached[parent], token)
            yield node, reached[node]


def _up_to_date(request: EngineRequest) -> Constraint | None:
    """Its constraint, if that binds, having read all of the output."""
    if request.constraint is None or not request.is_bound:
        return None
    request.constraint.commit(request.output_ids)
    return request.constraint
