"""How large the next steps are to be."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jspec import _device

SCHEDULED_SIZES = (2, 4, 8, 16, 33)


class Shape(NamedTuple):
    """What a step is compiled for. One node is plain decoding."""

    rows: int
    nodes: int


@dataclasses.dataclass(frozen=True)
class Situation:
    """What the scheduler knows before a run."""

    ready: Sequence[Shape]  # compiled, with enough rows
    missing: Sequence[Shape]  # with enough rows, and not compiled or ordered
    compile_seconds: float  # that another shape would take; infinite while one is under way
    steps_left: float  # in the job at most, were it decoded plainly
    wake_seconds: float = 0.0  # for the drafter to read the text that it has missed


@dataclasses.dataclass(frozen=True)
class Choice:
    shape: Shape
    firm: bool = True  # or else the draft's own chances may still change the number of nodes
    compile: Shape | None = None  # in the background


@dataclasses.dataclass(frozen=True)
class Run:
    """A few steps of one shape. Counts are means over the steps and the rows in use."""

    shape: Shape
    steps: int
    hits: np.ndarray  # [N] how often each node was accepted
    chances: np.ndarray | None  # [N or more] what the drafter expected, if that is known
    seconds: float | None  # a step; None if other work got in the way
    draft_seconds: float = 0.0  # if drafting was timed apart from those
    wake_seconds: float = 0.0


class Sizer:
    """Keeps to one shape. Subclasses choose."""

    def __init__(self, shape: Shape) -> None:
        self.shape = shape

    def expects_drafts(self, shapes: Sequence[Shape]) -> bool:
        """Whether the first choice among `shapes` is likely to be a tree."""
        return any(shape.nodes > 1 for shape in shapes)

    def choose(self, situation: Situation) -> Choice:
        """The shape of the next run. If it isn't ready, decoding waits for it."""
        return Choice(self.shape)

    def revise(self, shapes: Sequence[Shape], chances: np.ndarray) -> Shape:
        """After a choice that wasn't firm: one of `shapes`, given the draft's [N] mean chances."""
        raise NotImplementedError

    def record(self, run: Run) -> None:
        """Learns from a run."""

    def calibrate(self, shape: Shape, seconds: float) -> None:
        """Learns what a step costs, from one that was taken only to time it."""


class Scheduled(Sizer):
    """The smallest size that holds the longest chain that a `Schedule` asks for."""

    def __init__(self, rows: int, longest_chain: Callable[[], int]) -> None:
        self._rows, self._longest_chain = rows, longest_chain

    def choose(self, situation: Situation) -> Choice:
        return Choice(holding(self._rows, self._longest_chain()))


def holding(rows: int, drafts: int) -> Shape:
    return Shape(rows, next(size for size in SCHEDULED_SIZES if size > drafts))


def sizes_for(rows: int, most: int) -> list[int]:
    """The numbers of nodes that could pay at this many rows."""
    sizes = sorted({most, *(2**n for n in range(most.bit_length()))})
    return [size for size in sizes if size <= 2 or rows * size <= 4 * _device.plan().free_tokens]


def nearly_free(rows: int, most: int) -> Shape:
    """The largest tree that should cost little more than a plain step."""
    free = _device.plan().free_tokens
    return Shape(rows, max(n for n in sizes_for(rows, most) if n == 1 or rows * n <= free))
