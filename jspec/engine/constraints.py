"""Holds a batch's rows to their grammars. That is the host's work, between drafting and scoring."""

import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jspec.decode.proposal import Proposal
from jspec.engine import programs
from jspec.engine.request import Rows, occupied
from jspec.grammar import GrammarParser
from jspec.processors import Masks
from jspec.tree import NO_NODE, NO_TOKEN, ROOT, ResolvedTree

_NOT_DRAFTED = 2**30  # the origin of a forced token: no place in any draft, used or unused


class _Candidate(NamedTuple):
    drafts: tuple[int, ...]  # from below the root down to this node
    parent: int
    path_prob: float
    drafted: int | None  # its index in the drafter's tree


def fitted(proposal: Proposal, rows: Rows, source: int, branching: bool) -> Proposal:
    """On the host, without the drafts that grammars forbid, and with the text that they force.

    Forced tokens that nobody guessed count for the drafter `source`.
    """
    proposal = jax.tree.map(lambda leaf: np.array(programs.fetch(leaf)), proposal)
    for row, parser in _parsers(rows):
        own = jax.tree.map(lambda leaf, row=row: leaf[row], proposal)
        size = len(own.origins)
        _overwrite(own, list(itertools.islice(_best_first(own, parser, branching), size)), source)
    return proposal


def _best_first(row: Proposal, parser: GrammarParser, branching: bool) -> Iterator[_Candidate]:
    tokens, parents, path_probs = (
        x.tolist() for x in (row.tree.tokens, row.tree.parents, row.path_probs)
    )

    def children(node: _Candidate, index: int) -> Iterator[_Candidate]:
        guesses = {tokens[n]: n for n, parent in enumerate(parents) if parent == node.drafted}
        if (forced := parser.forced(node.drafts)) is not None:
            yield _Candidate((*node.drafts, forced), index, node.path_prob, guesses.get(forced))
            return
        for token, drafted in guesses.items():
            if parser.accepts(node.drafts, token):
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
    for index, node in enumerate(nodes[1:], 1):
        tree.tokens[index], tree.parents[index] = node.drafts[-1], node.parent
        tree.known_depths[index], row.path_probs[index] = len(node.drafts), node.path_prob
        tree.known_mask[index] |= tree.known_mask[node.parent]
        row.sources[index] = source if node.drafted is None else sources[node.drafted]
        if node.drafted is not None:
            row.origins[index] = origins[node.drafted]


def masks(rows: Rows, proposal: Proposal | None, nodes: int, vocab_size: int) -> Masks:
    """For the first `nodes` of the proposal's tree, or with no proposal for the root."""
    paths = np.full((len(rows), nodes, nodes), NO_TOKEN, np.int32)
    bits = np.full((len(rows), nodes, -(-vocab_size // 32)), 2**32 - 1, np.uint32)
    parsers = dict(_parsers(rows))
    if parsers and proposal is not None:
        tree = proposal.tree
        tokens, parents = (programs.fetch(x).tolist() for x in (tree.tokens, tree.parents))
    for row, parser in parsers.items():
        reached: dict[int, tuple[int, ...]] = {ROOT: ()}
        bits[row, ROOT] = parser.mask(())
        for node in range(1, nodes):
            token, parent = tokens[row][node], parents[row][node]
            if parent in reached and parser.accepts(reached[parent], token):
                reached[node] = drafts = (*reached[parent], token)
                paths[row, node, : len(drafts)], bits[row, node] = drafts, parser.mask(drafts)
    return Masks(paths, bits)  # type: ignore[arg-type]


def apply_to(rows: Rows) -> bool:
    return any(request.grammar for _, request in occupied(rows))


def _parsers(rows: Rows) -> Iterator[tuple[int, GrammarParser]]:
    for row, request in occupied(rows):
        if request.parser is not None:
            request.parser.commit(request.text[len(request.prompt) :].tolist())
            yield row, request.parser
