"""What each step of an answer guessed, and what became of the guesses."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, TypeAlias, overload

from jspec.text.trees import outline, picture

DraftOutcome: TypeAlias = Literal["accepted", "rejected", "cut"]


@dataclasses.dataclass(frozen=True, slots=True)
class DraftNode:
    """One draft that the target scored.

    Attributes:
        token_id: its id.
        text: the token by itself, or `<id>` if it is no whole text, such as a part of a character.
        parent: the index of an earlier one among its tree's `drafts`, or -1 for the root.
        depth: 1 for a child of the root.
        source: the drafter that guessed it first, or "grammar" if it was forced.
        probability: as promised before the pass, that the whole path to it would be accepted.
        outcome: "accepted", "rejected", or "cut" if it was right but the answer ended before it.
    """

    token_id: int
    text: str
    parent: int
    depth: int
    source: str
    probability: float
    outcome: DraftOutcome


@dataclasses.dataclass(frozen=True, slots=True)
class DraftTree:
    """One step of an answer.

    Attributes:
        step: its number, from 0.
        position: how many tokens the answer had before it.
        root: the text of the token that it follows.
        drafts: those that were scored. A plain step has none.
        token_ids: what it added: the accepted drafts, then the target's own token unless the answer
            had ended.
        texts: the text of each of those.
    """

    step: int
    position: int
    root: str
    drafts: tuple[DraftNode, ...]
    token_ids: tuple[int, ...]
    texts: tuple[str, ...]

    def __str__(self) -> str:
        return outline.as_text([self], color=False)

    def _repr_svg_(self) -> str:
        return picture.as_svg([self], 1)


class DraftTrees(Sequence[DraftTree]):
    """A `DraftTree` for each step. A notebook draws it, and `print` lists it. So do its slices."""

    def __init__(self, trees: Iterable[DraftTree] = ()) -> None:
        self._trees = tuple(trees)

    def to_svg(self, max_steps: int = 24) -> str:
        """A picture of the first `max_steps`, under a chart of all the steps if there are more."""
        if not isinstance(max_steps, int) or max_steps < 0:
            raise ValueError(f"max_steps must be an integer, at least 0; got {max_steps!r:.60}")
        return picture.as_svg(self._trees, max_steps)

    def to_text(self, color: bool = False) -> str:
        """A line for each step and each draft. `color` adds a terminal's escape codes."""
        return outline.as_text(self._trees, color)

    @overload
    def __getitem__(self, index: int) -> DraftTree: ...
    @overload
    def __getitem__(self, index: slice) -> "DraftTrees": ...
    def __getitem__(self, index: int | slice) -> "DraftTree | DraftTrees":
        return DraftTrees(self._trees[index]) if isinstance(index, slice) else self._trees[index]

    def __iter__(self) -> Iterator[DraftTree]:
        return iter(self._trees)

    def __len__(self) -> int:
        return len(self._trees)

    def __repr__(self) -> str:
        return f"<DraftTrees: {outline.totals(self._trees)}>"

    def __str__(self) -> str:
        return self.to_text()

    def _repr_svg_(self) -> str:
        return self.to_svg()
