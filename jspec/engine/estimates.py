"""What a step of each shape should cost and yield, from measurements and from the text."""

import collections
import dataclasses
import math
from typing import NamedTuple

import numpy as np

from jspec import _device
from jspec.tree import MAX_NODES

_MEMORY = 0.97  # the weight that evidence keeps after a step
_NOISE = math.log(1.5)  # the most by which one step's time is expected to stray
_BANDS = MAX_NODES.bit_length()  # band b holds the nodes whose index has b bits
# The drafts that each band usually yields without a draft model. One doubles them.
_USUAL_DRAFTS = np.pad([0.0, 0.35, 0.3, 0.25, 0.15, 0.1], (0, _BANDS - 6), mode="edge")


class Shape(NamedTuple):
    """A step's requests, and their mean number of nodes. One node is plain decoding."""

    rows: int
    nodes: int


@dataclasses.dataclass(frozen=True)
class StepSummary:
    """How one step went. Counts are means over its requests."""

    shape: Shape
    hits: np.ndarray  # [N] how often each node was accepted
    path_probs: np.ndarray | None  # [N] what the drafter expected, if it ran
    scored_probs: np.ndarray  # [N] the same, with 0 for the nodes that were left out
    seconds: float | None  # None if other work got in the way
    draft_seconds: float = 0.0  # if drafting was timed apart from those
    resume_seconds: float = 0.0


class Costs:
    """The seconds that a step takes: a level that drifts for all shapes, times a factor for each.

    A surprise moves the factor of a shape that has seldom run lately, and otherwise the level.
    """

    def __init__(self) -> None:
        self._level = 0.0  # both are logarithms
        self._factors: dict[Shape, float] = {}
        self.weights: dict[Shape, float] = collections.defaultdict(float)  # of the evidence

    def __getitem__(self, shape: Shape) -> float:
        """Until a shape has run, its cost is guessed from the nearest one that has."""

        def distance(known: Shape) -> float:
            return abs(math.log(math.prod(known) / math.prod(shape)))

        is_known = shape in self._factors
        nearest = shape if is_known else min(self._factors, key=distance, default=shape)
        factor = self._factors.get(nearest, 0.0) + math.log(_work(shape) / _work(nearest))
        # Fewer nodes can't cost more, whatever an older measurement says.
        bounds = [
            own
            for known, own in self._factors.items()
            if known.rows == shape.rows and known > shape
            if self.weights[known] > self.weights[shape]
        ]
        return math.exp(self._level + min([factor, *bounds]))

    def record(self, shape: Shape, seconds: float) -> None:
        if not self._factors:
            self._level = math.log(seconds)
        guess = self[shape]
        # One step that the machine held up must not count for much.
        surprise = min(math.log(seconds / guess), _NOISE)
        is_bad_guess = shape not in self._factors and surprise < -_NOISE
        own = 1.0 if is_bad_guess else 1 / (self.weights[shape] + 2)
        self._factors[shape] = math.log(guess) - self._level + own * surprise
        self._level += 0.25 * max(1 - 2 * own, 0) * surprise
        self.fade(_MEMORY)
        self.weights[shape] += 1

    def fade(self, kept: float) -> None:
        for shape in self.weights:
            self.weights[shape] *= kept


def _work(shape: Shape) -> float:
    """A step's cost in reads of the weights, roughly. The first further token costs the most."""
    if not _device.plan().pays_for_padding:
        return 1.0 if shape.nodes == 1 else 1.15
    tokens = math.prod(shape)
    return 1.0 if tokens == 1 else 1.15 + tokens / (3 * _device.plan().free_tokens)


class Acceptance:
    """The drafts that each band of nodes yields: the drafter's estimate, times its hit rate."""

    def __init__(self, has_draft_model: bool) -> None:
        self._expected = _USUAL_DRAFTS * (2 if has_draft_model else 1)
        # The weight of the prior, in steps. An answer's first tokens are hard to guess, and
        # resuming a draft model costs a prefill, so a few misses must not pause it.
        self._patience = 8 if has_draft_model else 2
        self._hits, self._promised, self._weights = np.zeros((3, _BANDS))

    def tokens(self, path_probs: np.ndarray | None = None) -> np.ndarray:
        """For each band, the tokens a step from a tree that ends with it."""
        patience = self._patience
        overall = (self._hits.sum() + patience) / (self._promised.sum() + patience)
        record = (self._hits + patience * overall) / (self._promised + patience)
        expected = self._expected if path_probs is None else _by_band(path_probs)
        return 1 + np.append(0, (record * expected)[1:].cumsum())

    def record(self, step: StepSummary) -> None:
        assert step.path_probs is not None
        if step.shape.nodes > 1:
            self._hits = _MEMORY * self._hits + _by_band(step.hits)
            self._promised = _MEMORY * self._promised + _by_band(step.scored_probs)
        drafted = np.arange(_BANDS) <= band(len(step.path_probs))
        self._weights = self._weights * _MEMORY + drafted
        share = drafted / (self._weights + self._patience)
        self._expected += share * (_by_band(step.path_probs) - self._expected)

    def fade(self, kept: float) -> None:
        for evidence in (self._hits, self._promised, self._weights):
            evidence *= kept


def band(nodes: int) -> int:
    """The band of a tree's last node."""
    return (nodes - 1).bit_length()


def _by_band(values: np.ndarray) -> np.ndarray:
    """Sums of `values` ([N]), without the root's."""
    bands = np.frexp(np.arange(1, len(values)))[1]
    return np.bincount(bands, values[1:], _BANDS).astype(float)
