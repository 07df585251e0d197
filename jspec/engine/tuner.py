"""Chooses each run's shape from the measured cost of a step and the acceptance of drafts.

Nothing that it has learned is trusted for long. Plain decoding and the sizes next to the best are
tried again whenever a small share of the time has paid for the try, and a new job starts with only
a little of the last one's evidence.
"""

import collections
import dataclasses
from collections.abc import Sequence

import numpy as np

from jspec import _device
from jspec.engine.estimates import Acceptance, Costs, RunSummary, Shape, band

SCHEDULED_SIZES = (2, 4, 8, 16, 33)

_CARRIED_OVER = 0.2  # the weight that evidence keeps from one batch to the next
_TRIAL_SHARE = 0.02  # of the time, which may be lost on shapes that seem worse
_MARGIN = 0.1  # estimates of speed are no better than this
_FIRST_TREE = 2.5  # times a plain step's compiling, since it needs a drafting program too


@dataclasses.dataclass(frozen=True)
class Candidates:
    """The shapes that the next run could have, and what a change would cost."""

    rows: int  # at present
    ready: Sequence[Shape]  # compiled, with enough rows
    missing: Sequence[Shape]  # with enough rows, and neither compiled nor compiling
    compile_seconds: float  # that another shape would take; infinite while one is under way
    steps_left: float  # in the job at most, were it decoded plainly
    resume_seconds: float = 0.0  # for a paused drafter to prefill the text that it missed
    longest_chain: int = 0  # that any row's `Schedule` asks for


@dataclasses.dataclass(frozen=True)
class Choice:
    shape: Shape
    firm: bool = True  # if not, `revise` may still change the number of nodes
    compile: Shape | None = None  # in the background


class Sizer:
    """Keeps to the one shape that there is. Subclasses choose."""

    def begin_job(self) -> None:
        """A new batch begins."""

    def expects_drafts(self, shapes: Sequence[Shape]) -> bool:
        """Whether the first choice among `shapes` is likely to be a tree."""
        return any(shape.nodes > 1 for shape in shapes)

    def choose(self, candidates: Candidates) -> Choice:
        """The shape of the next run. If it isn't ready, decoding waits for it."""
        return Choice(candidates.ready[0])

    def revise(self, shapes: Sequence[Shape], path_probs: np.ndarray) -> Shape:
        """After a choice that wasn't firm: one of `shapes`, given the draft's [N] probabilities."""
        raise NotImplementedError

    def record(self, run: RunSummary) -> None:
        """Learns from a run."""

    def calibrate(self, shape: Shape, seconds: float) -> None:
        """Learns what a step costs, from one that was taken only to time it."""


class Scheduled(Sizer):
    """The smallest size that holds the longest chain that a `Schedule` asks for."""

    def choose(self, candidates: Candidates) -> Choice:
        return Choice(holding(candidates.rows, candidates.longest_chain))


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


class Tuner(Sizer):
    def __init__(self, has_draft_model: bool = False) -> None:
        self._costs, self._acceptance = Costs(), Acceptance(has_draft_model)
        self._drafting: dict[int, float] = collections.defaultdict(float)  # seconds, by rows
        self._lost: dict[Shape, float] = collections.defaultdict(float)  # for want of a shape
        self._savings = 0.0  # seconds that trials may lose
        self._resume_seconds = 0.0  # that it last took to resume the drafter
        self._rate, self._on_trial = 1.0, False  # a row's tokens a second, at the best shape
        self._could_try = False  # else savings would pile up, for a burst of trials later
        self._missing: Sequence[Shape] = ()

    def begin_job(self) -> None:
        self._costs.fade(_CARRIED_OVER)
        self._acceptance.fade(_CARRIED_OVER)
        self._savings = max(self._savings, 0.0)  # a slow job's debt would stop a quick one's trials

    def expects_drafts(self, shapes: Sequence[Shape]) -> bool:
        return max(shapes, key=self._rates(shapes).__getitem__).nodes > 1

    def choose(self, candidates: Candidates) -> Choice:
        rates = self._rates([*candidates.ready, *candidates.missing])
        best = max(candidates.ready, key=rates.__getitem__)
        self._rate, self._missing = rates[best], candidates.missing
        self._resume_seconds = candidates.resume_seconds or self._resume_seconds
        wanted = self._worth_compiling(candidates, rates)

        trial = self._affordable_trial(candidates, rates, best)
        self._on_trial = trial is not None
        if trial is not None:
            return Choice(trial, compile=wanted)

        # Resuming the drafter must pay for itself in what is left of the job.
        plain = Shape(best.rows, 1)
        if plain in candidates.ready:
            gain = candidates.steps_left * (1 / rates[plain] - 1 / self._rate)
            best = best if gain >= candidates.resume_seconds else plain
        # A plain step drafts too, in case of a good guess, if that costs next to nothing.
        is_costly = self._drafting[best.rows] > _TRIAL_SHARE * self._costs[best]
        return Choice(best, firm=best == plain and is_costly, compile=wanted)

    def revise(self, shapes: Sequence[Shape], path_probs: np.ndarray) -> Shape:
        tokens = self._acceptance.tokens(path_probs)
        return max(shapes, key=lambda s: tokens[band(s.nodes)] - self._rate * self._costs[s])

    def record(self, run: RunSummary) -> None:
        if run.seconds is not None:
            self._account(run, run.seconds + run.draft_seconds)
            self._costs.record(run.shape, run.seconds)
            if run.path_probs is not None:
                drafting = self._drafting[run.shape.rows]
                self._drafting[run.shape.rows] += 0.2 * (run.draft_seconds - drafting)
        elif self._on_trial:
            self._savings = 0.0
        if run.path_probs is not None:
            self._acceptance.record(run)

    def calibrate(self, shape: Shape, seconds: float) -> None:
        self._costs.set(shape, seconds)

    def _seconds(self, shape: Shape) -> float:
        return self._costs[shape] + (shape.nodes > 1) * self._drafting[shape.rows]

    def _rates(self, shapes: Sequence[Shape]) -> dict[Shape, float]:
        tokens = self._acceptance.tokens()
        return {shape: tokens[band(shape.nodes)] / self._seconds(shape) for shape in shapes}

    def _affordable_trial(
        self, candidates: Candidates, rates: dict[Shape, float], best: Shape
    ) -> Shape | None:
        """Of plain decoding and the sizes next to the best, the one that is least known."""
        sizes = sorted(shape for shape in candidates.ready if shape.rows == best.rows)
        place, self._could_try = sizes.index(best), len(sizes) > 1
        if not (others := sorted({sizes[0], *sizes[max(place - 1, 0) : place + 2]} - {best})):
            return None
        shape = min(others, key=self._costs.weights.__getitem__)
        loss = self._seconds(shape) * max(1 - rates[shape] / rates[best], _MARGIN)
        # A plain step pauses the drafter.
        loss += candidates.resume_seconds if shape.nodes > 1 else self._resume_seconds
        return shape if self._savings > loss else None

    def _account(self, run: RunSummary, seconds: float) -> None:
        """Adds to the savings, and to what each missing shape would have saved."""
        if not any(self._costs.weights.values()):
            return  # the estimates had no unit yet
        if self._on_trial:
            # A trial that beats the best shape has paid for another.
            worth = (1 + run.hits[1:].sum()) / self._rate
            resuming = run.resume_seconds if run.shape.nodes > 1 else self._resume_seconds
            self._savings += run.steps * (worth - seconds * (1 + _MARGIN)) - resuming
        else:
            saved = self._savings + _TRIAL_SHARE * run.steps * seconds
            self._savings = saved if self._could_try else min(saved, 0.0)

        tokens = self._acceptance.tokens()
        if run.path_probs is not None:
            drafted = band(len(run.path_probs)) + 1
            now = self._acceptance.tokens(run.path_probs)[:drafted]
            tokens = np.append(now, tokens[drafted:] + now[-1] - tokens[drafted - 1])

        def surplus(shape: Shape) -> float:
            return tokens[band(shape.nodes)] / self._rate - self._seconds(shape)

        rows, nodes = run.shape
        for shape in self._missing:
            # The estimates of untried trees run high.
            doubt = _MARGIN * seconds * (1 + (shape.nodes > 1))
            # Only running them tells what plain steps cost, and whether drafts would pay.
            curiosity = {(rows, 1): _MARGIN, (rows, 2 * nodes): _TRIAL_SHARE / 2}.get(shape, 0.0)
            gain = max(surplus(shape) - surplus(run.shape) - doubt, curiosity * seconds)
            self._lost[shape] += run.steps * gain

    def _worth_compiling(self, candidates: Candidates, rates: dict[Shape, float]) -> Shape | None:
        """A shape that has been missed for as long as it takes to compile.

        The rest of the job must be able to win that time back, or else it must have been missed
        for much longer, as in many short jobs.
        """
        paid = {candidates.rows, *(one.rows for one in candidates.ready if one.nodes > 1)}

        def cost(shape: Shape) -> float:
            """A smaller batch could make do with plain steps."""
            return _FIRST_TREE if shape.nodes > 1 and shape.rows not in paid else 1.0

        shape = max(candidates.missing, key=lambda one: self._lost[one] / cost(one), default=None)
        if shape is None:
            return None
        seconds = cost(shape) * candidates.compile_seconds
        to_win = candidates.steps_left * (1 / self._rate - 1 / rates[shape])
        patience = 0.5 if to_win > 2 * seconds else 2
        if self._lost[shape] <= patience * seconds:
            return None
        for other in candidates.missing:
            self._lost[other] *= _CARRIED_OVER
        return shape
