"""From the engine's steps to the trees that a result shows."""

from collections.abc import Callable, Sequence

from jspec.engine.request import StepRecord
from jspec.text.trees.steps import DraftNode, DraftOutcome, DraftTree, DraftTrees


def trees_of(
    steps: Sequence[StepRecord], root: int, length: int, spell: Callable[[int], str]
) -> DraftTrees:
    """`root` is the prompt's last token. A stop string may have cut the answer to its `length`."""
    trees, position = [], 0
    for number, step in enumerate(steps):
        ids = tuple(step.tokens[: max(length - position, 0)])
        drafts = _nodes(step, len(ids), spell)
        trees.append(DraftTree(number, position, spell(root), drafts, ids, tuple(map(spell, ids))))
        root, position = step.tokens[-1], position + len(ids)
    return DraftTrees(trees)


def _nodes(step: StepRecord, emitted: int, spell: Callable[[int], str]) -> tuple[DraftNode, ...]:
    nodes: list[DraftNode] = []
    for token, parent, source, path_prob, is_on_path in step.drafts:
        depth = 1 if parent < 0 else nodes[parent].depth + 1
        outcome: DraftOutcome = "rejected"
        if is_on_path:
            outcome = "accepted" if depth <= emitted else "cut"
        nodes.append(DraftNode(token, spell(token), parent, depth, source, path_prob, outcome))
    return tuple(nodes)
