"""Chooses how many nodes a step scores, from its measured cost and the acceptance of drafts.

Nothing that it has learned is trusted for long. Plain decoding and the sizes next to the best are
tried again whenever a small share of the time has paid for the try, and a new job starts with only
a little of the last one's evidence.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jspec.engine.estimates import Acceptance, Costs, Shape, StepSummary, band

_CARRIED_OVER = 0.2  # the weight that evidence keeps from one job to the next
_TRIAL_SHARE = 0.02  # of the time, which may be lost on shapes that seem worse
_DRAFTING_MEMORY = 0.95  # the weight that its measured time keeps after a step
_MARGIN = 0.1  # estimates of speed are no better than this


class Choice(NamedTuple):
    shape: Shape
    firm: bool = True  # if not, `revise` may still change the number of nodes


class Tuner:
    def __init__(self, has_draft_model: bool = False) -> None:
        self._costs, self._acceptance = Costs(), Acceptance(has_draft_model)
        self._drafting, self._drafted_rows = 0.0, 0.0  # seconds for each row, and their weight
        self._savings = 0.0  # seconds that trials may lose
        self._resume_seconds = 0.0  # that it last took to resume the drafter
        self._rate, self._on_trial = 1.0, False  # a row's tokens a second, at the best shape
        self._could_try = False  # else savings would pile up, for a burst of trials later

    def begin_job(self) -> None:
        self._costs.fade(_CARRIED_OVER)
        self._acceptance.fade(_CARRIED_OVER)
        self._savings = max(self._savings, 0.0)  # a slow job's debt would stop a quick one's trials

    def choose(self, shapes: Sequence[Shape], steps_left: float, resume_seconds: float) -> Choice:
        """One of `shapes`, which rise from a plain step.

        Args:
            shapes: of one number of rows.
            steps_left: in the job at most, were it decoded plainly.
            resume_seconds: for a paused drafter to prefill the text that it missed.
        """
        tokens, plain = self._acceptance.tokens(), shapes[0]
        rates = {shape: tokens[band(shape.nodes)] / self._seconds(shape) for shape in shapes}
        best = max(shapes, key=rates.__getitem__)
        self._rate, self._could_try = rates[best], len(shapes) > 1
        self._resume_seconds = resume_seconds or self._resume_seconds

        trial = self._affordable_trial(rates, best, resume_seconds)
        self._on_trial = trial is not None
        if trial is not None:
            return Choice(trial)

        # Resuming the drafter must pay for itself in what is left of the job.
        if steps_left * (1 / rates[plain] - 1 / self._rate) < resume_seconds:
            best = plain
        # A plain step drafts too, in case of a good guess, if that costs next to nothing.
        is_costly = self._drafting * best.rows > _TRIAL_SHARE * self._costs[best]
        return Choice(best, firm=best == plain and is_costly)

    def revise(self, shapes: Sequence[Shape], path_probs: np.ndarray) -> Shape:
        """After a choice that wasn't firm: one of `shapes`, given the draft's [N] probabilities."""
        tokens = self._acceptance.tokens(path_probs)
        return max(shapes, key=lambda s: tokens[band(s.nodes)] - self._rate * self._costs[s])

    def record(self, step: StepSummary) -> None:
        if step.seconds is not None:
            self._account(step, step.seconds + step.draft_seconds)
            self._costs.record(step.shape, step.seconds)
            if step.path_probs is not None:
                # A sure copy takes no time and a network's tree much, so it needs many steps.
                self._drafted_rows = _DRAFTING_MEMORY * self._drafted_rows + step.shape.rows
                surprise = step.draft_seconds - self._drafting * step.shape.rows
                self._drafting += surprise / self._drafted_rows
        elif self._on_trial:
            self._savings = 0.0
        if step.path_probs is not None:
            self._acceptance.record(step)

    def _seconds(self, shape: Shape) -> float:
        return self._costs[shape] + (shape.nodes > 1) * self._drafting * shape.rows

    def _affordable_trial(
        self, rates: dict[Shape, float], best: Shape, resume_seconds: float
    ) -> Shape | None:
        """Of plain decoding and the sizes next to the best, the one that is least known."""
        sizes = list(rates)
        place = sizes.index(best)
        if not (others := sorted({sizes[0], *sizes[max(place - 1, 0) : place + 2]} - {best})):
            return None
        shape = min(others, key=self._costs.weights.__getitem__)
        loss = self._seconds(shape) * max(1 - rates[shape] / rates[best], _MARGIN)
        # A plain step pauses the drafter.
        loss += resume_seconds if shape.nodes > 1 else self._resume_seconds
        return shape if self._savings > loss else None

    def _account(self, step: StepSummary, seconds: float) -> None:
        if not any(self._costs.weights.values()):
            return  # the estimates had no unit yet
        if self._on_trial:
            # A trial that beats the best shape has paid for another.
            worth = (1 + step.hits[1:].sum()) / self._rate
            resuming = step.resume_seconds if step.shape.nodes > 1 else self._resume_seconds
            self._savings += worth - seconds * (1 + _MARGIN) - resuming
        else:
            saved = self._savings + _TRIAL_SHARE * seconds
            self._savings = saved if self._could_try else min(saved, 0.0)
