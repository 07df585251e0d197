"""Trees as text, for a terminal."""

import unicodedata
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from jspec.text.trees.steps import DraftTree

_LABEL_COLUMNS = 36
_STYLES = {"accepted": "\x1b[32m", "rejected": "\x1b[2m", "cut": "\x1b[33m"}
_RESET = "\x1b[0m"


def as_text(trees: Sequence["DraftTree"], color: bool) -> str:
    return "\n".join(line for tree in trees for line in _lines(tree, color))


def totals(trees: Sequence["DraftTree"]) -> str:
    tokens = sum(len(tree.token_ids) for tree in trees)
    outcomes = [draft.outcome for tree in trees for draft in tree.drafts]
    return (
        f"{counted(tokens, 'token')} in {counted(len(trees), 'step')}, "
        f"{outcomes.count('accepted'):,} of {counted(len(outcomes), 'draft')} accepted"
    )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + "s" * (count != 1)


def visible(text: str) -> str:
    """Spells out whatever could move a cursor, reorder a line or break XML."""
    return "".join(one if one.isprintable() else repr(one)[1:-1] for one in text)


def columns(text: str) -> int:
    """Its width in a font of fixed pitch."""
    drawn = [one for one in text if not unicodedata.combining(one)]
    return len(drawn) + sum(unicodedata.east_asian_width(one) in "WF" for one in drawn)


def percent(probability: float) -> str:
    return "<1%" if probability < 0.005 else f"{probability:.0%}"


def depth_first(tree: "DraftTree") -> list[int]:
    """The drafts, each before its children. Of siblings, the one that was right comes first."""
    children: dict[int, list[int]] = {}
    for index, draft in enumerate(tree.drafts):
        children.setdefault(draft.parent, []).append(index)
    order, waiting = [], [-1]
    while waiting:
        order.append(waiting.pop())
        own = children.get(order[-1], [])
        waiting += sorted(own, key=lambda one: tree.drafts[one].outcome == "rejected")[::-1]
    return order[1:]


def _lines(tree: "DraftTree", color: bool) -> Iterator[str]:
    # `repr` spells out control characters, and its quotes show a token's spaces.
    yield f"step {tree.step}: {tree.root!r} → {' '.join(map(repr, tree.texts))}"
    order = depth_first(tree)
    last_children = {tree.drafts[index].parent: index for index in order}
    indents = {-1: "  "}
    for index in order:
        draft = tree.drafts[index]
        indent, is_last = indents[draft.parent], last_children[draft.parent] == index
        indents[index] = indent + ("  " if is_last else "│ ")
        branch, token = indent + ("└ " if is_last else "├ "), repr(draft.text)
        gap = " " * max(_LABEL_COLUMNS - columns(branch + token), 1)
        entry = f"{token}{gap}{percent(draft.probability):>4}  {draft.outcome:<8}  "
        entry += visible(draft.source)
        yield branch + (_STYLES[draft.outcome] + entry + _RESET if color else entry)
