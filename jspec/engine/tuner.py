"""Chooses each run's shape from the measured cost of a step and the acceptance of drafts.

Nothing that it has learned is trusted for long. Plain decoding and the sizes next to the best are
tried again whenever a small share of the time has paid for the try, and a new job starts with only
a little of the last one's evidence.
"""

import collections
import math
from collections.abc import Sequence

import numpy as np

from jspec import _device
from jspec.engine.sizing import Choice, Run, Shape, Situation, Sizer
from jspec.tree import MAX_NODES

_MEMORY = 0.97  # the weight that evidence keeps after a step
_CARRIED_OVER = 0.2  # and after a job
_TRIAL_SHARE = 0.02  # of the time, which may be lost on shapes that seem worse
_MARGIN = 0.1  # estimates of speed are no better than this
_NOISE = math.log(1.5)  # the most by which one step's time is expected to stray
_BANDS = MAX_NODES.bit_length()  # band b holds the nodes whose index has b bits
# The drafts that each band usually yields without a draft model. One doubles them.
_USUAL_DRAFTS = np.pad([0.0, 0.35, 0.3, 0.25, 0.15, 0.1], (0, _BANDS - 6), mode="edge")


class _Costs:
    """The seconds that a step takes: a level that drifts for all shapes, times a factor for each.

    A surprise moves the factor of a shape that has seldom run lately, and otherwise the level.
    """

    def __init__(self) -> None:
        self._level = 0.0  # both are logarithms
        self._factors: dict[Shape, float] = {}
        self.weights: dict[Shape, float] = collections.defaultdict(float)  # of the evidence

    def __getitem__(self, shape: Shape) -> float:
        """Until a shape has run, its cost is guessed from the nearest one that has."""

        def distance(known: Shape) -> tuple[float, bool]:
            return abs(math.log(math.prod(known) / math.prod(shape))), known != shape

        nearest = min(self._factors, key=distance, default=shape)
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

    def set(self, shape: Shape, seconds: float) -> None:
        self._factors[shape], self.weights[shape] = math.log(seconds) - self._level, 1.0

    def fade(self, kept: float) -> None:
        for shape in self.weights:
            self.weights[shape] *= kept


def _work(shape: Shape) -> float:
    """A step's cost in reads of the weights, roughly. The first further token costs the most."""
    tokens = math.prod(shape)
    return 1.0 if tokens == 1 else 1.15 + tokens / (3 * _device.plan().free_tokens)


class _Acceptance:
    """The drafts that each band of nodes yields: what the drafter expects, times its record."""

    def __init__(self, has_draft_model: bool) -> None:
        self._expected = _USUAL_DRAFTS * (2 if has_draft_model else 1)
        # The steps that earlier belief counts as. An answer's first tokens are hard to guess, and a
        # few misses must not put a draft model to sleep, since waking it is dear.
        self._patience = 8 if has_draft_model else 2
        self._hits, self._promised, self._weights = np.zeros((3, _BANDS))

    def tokens(self, chances: np.ndarray | None = None) -> np.ndarray:
        """For each band, the tokens a step from a tree that ends with it."""
        patience = self._patience
        overall = (self._hits.sum() + patience) / (self._promised.sum() + patience)
        record = (self._hits + patience * overall) / (self._promised + patience)
        expected = self._expected if chances is None else _by_band(chances)
        return 1 + np.append(0, (record * expected)[1:].cumsum())

    def record(self, run: Run) -> None:
        assert run.chances is not None
        if run.shape.nodes > 1:
            kept = _MEMORY**run.steps
            self._hits = kept * self._hits + run.steps * _by_band(run.hits)
            scored = _by_band(run.chances[: run.shape.nodes])
            self._promised = kept * self._promised + run.steps * scored
        drafted = np.arange(_BANDS) <= _band(len(run.chances))
        self._weights = self._weights * _MEMORY**run.steps + drafted * run.steps
        share = np.minimum(drafted * run.steps / (self._weights + self._patience), 1)
        self._expected += share * (_by_band(run.chances) - self._expected)

    def fade(self, kept: float) -> None:
        for evidence in (self._hits, self._promised, self._weights):
            evidence *= kept


def _band(nodes: int) -> int:
    """That of a tree's last node."""
    return (nodes - 1).bit_length()


def _by_band(values: np.ndarray) -> np.ndarray:
    """Sums of `values` ([N]), without the root's."""
    bands = np.frexp(np.arange(1, len(values)))[1]
    return np.bincount(bands, values[1:], _BANDS).astype(float)


class Tuner(Sizer):
    def __init__(self, has_draft_model: bool = False) -> None:
        self._costs, self._acceptance = _Costs(), _Acceptance(has_draft_model)
        self._drafting: dict[int, float] = collections.defaultdict(float)  # seconds, by rows
        self._lost: dict[Shape, float] = collections.defaultdict(float)  # for want of a shape
        self._savings = 0.0  # seconds that trials may lose
        self._waking = 0.0  # the seconds that it last took to wake the drafter
        self._rate, self._on_trial = 1.0, False  # a row's tokens a second, at the best shape
        self._could_try = False  # else savings would pile up, for a burst of trials later
        self._missing: Sequence[Shape] = ()

    def begin_job(self) -> None:
        self._costs.fade(_CARRIED_OVER)
        self._acceptance.fade(_CARRIED_OVER)
        self._savings = max(self._savings, 0.0)  # a slow job's debt would stop a quick one's trials

    def expects_drafts(self, shapes: Sequence[Shape]) -> bool:
        return max(shapes, key=self._rates(shapes).__getitem__).nodes > 1

    def choose(self, situation: Situation) -> Choice:
        rates = self._rates([*situation.ready, *situation.missing])
        best = max(situation.ready, key=rates.__getitem__)
        self._rate, self._missing = rates[best], situation.missing
        self._waking = situation.wake_seconds or self._waking
        wanted = self._worth_compiling(situation, rates)

        trial = self._affordable_trial(situation, rates, best)
        self._on_trial = trial is not None
        if trial is not None:
            return Choice(trial, compile=wanted)

        # Waking the drafter must pay for itself in what is left of the job.
        plain = Shape(best.rows, 1)
        if plain in situation.ready:
            gain = situation.steps_left * (1 / rates[plain] - 1 / self._rate)
            best = best if gain >= situation.wake_seconds else plain
        # A plain step drafts too, in case of a good guess, if that costs next to nothing.
        is_dear = self._drafting[best.rows] > _TRIAL_SHARE * self._costs[best]
        return Choice(best, firm=best == plain and is_dear, compile=wanted)

    def revise(self, shapes: Sequence[Shape], chances: np.ndarray) -> Shape:
        tokens = self._acceptance.tokens(chances)
        return max(shapes, key=lambda s: tokens[_band(s.nodes)] - self._rate * self._costs[s])

    def record(self, run: Run) -> None:
        if run.seconds is not None:
            self._account(run, run.seconds + run.draft_seconds)
            self._costs.record(run.shape, run.seconds)
            if run.chances is not None:
                drafting = self._drafting[run.shape.rows]
                self._drafting[run.shape.rows] += 0.2 * (run.draft_seconds - drafting)
        elif self._on_trial:
            self._savings = 0.0
        if run.chances is not None:
            self._acceptance.record(run)

    def calibrate(self, shape: Shape, seconds: float) -> None:
        self._costs.set(shape, seconds)

    def _seconds(self, shape: Shape) -> float:
        return self._costs[shape] + (shape.nodes > 1) * self._drafting[shape.rows]

    def _rates(self, shapes: Sequence[Shape]) -> dict[Shape, float]:
        tokens = self._acceptance.tokens()
        return {shape: tokens[_band(shape.nodes)] / self._seconds(shape) for shape in shapes}

    def _affordable_trial(
        self, situation: Situation, rates: dict[Shape, float], best: Shape
    ) -> Shape | None:
        """Of plain decoding and the sizes next to the best, the one that is least known."""
        sizes = sorted(shape for shape in situation.ready if shape.rows == best.rows)
        place, self._could_try = sizes.index(best), len(sizes) > 1
        if not (others := sorted({sizes[0], *sizes[max(place - 1, 0) : place + 2]} - {best})):
            return None
        shape = min(others, key=self._costs.weights.__getitem__)
        loss = self._seconds(shape) * max(1 - rates[shape] / rates[best], _MARGIN)
        # A plain step puts the drafter to sleep.
        loss += situation.wake_seconds if shape.nodes > 1 else self._waking
        return shape if self._savings > loss else None

    def _account(self, run: Run, seconds: float) -> None:
        """Adds to the savings, and to what each missing shape would have saved."""
        if not any(self._costs.weights.values()):
            return  # the estimates had no unit yet
        if self._on_trial:
            # A trial that beats the best shape has paid for another.
            worth = (1 + run.hits[1:].sum()) / self._rate
            waking = run.wake_seconds if run.shape.nodes > 1 else self._waking
            self._savings += run.steps * (worth - seconds * (1 + _MARGIN)) - waking
        else:
            saved = self._savings + _TRIAL_SHARE * run.steps * seconds
            self._savings = saved if self._could_try else min(saved, 0.0)

        tokens = self._acceptance.tokens()
        if run.chances is not None:
            drafted = _band(len(run.chances)) + 1
            now = self._acceptance.tokens(run.chances)[:drafted]
            tokens = np.append(now, tokens[drafted:] + now[-1] - tokens[drafted - 1])

        def surplus(shape: Shape) -> float:
            return tokens[_band(shape.nodes)] / self._rate - self._seconds(shape)

        rows, nodes = run.shape
        for shape in self._missing:
            doubt = _MARGIN * seconds * (1 + (shape.nodes > 1))  # guesses flatter an untried tree
            # Only running them tells what plain steps cost, and whether drafts would pay.
            curiosity = {(rows, 1): _MARGIN, (rows, 2 * nodes): _TRIAL_SHARE / 2}.get(shape, 0.0)
            gain = max(surplus(shape) - surplus(run.shape) - doubt, curiosity * seconds)
            self._lost[shape] += run.steps * gain

    def _worth_compiling(self, situation: Situation, rates: dict[Shape, float]) -> Shape | None:
        """A shape that has been missed for as long as it takes to compile.

        The rest of the job must be able to win that time back, or else it must have been missed
        for much longer, as in many short jobs.
        """
        shape = max(situation.missing, key=self._lost.__getitem__, default=None)
        if shape is None:
            return None
        to_win = situation.steps_left * (1 / self._rate - 1 / rates[shape])
        patience = 0.5 if to_win > 2 * situation.compile_seconds else 2
        if self._lost[shape] <= patience * situation.compile_seconds:
            return None
        for other in situation.missing:
            self._lost[other] *= _CARRIED_OVER
        return shape
