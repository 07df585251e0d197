"""Chooses how many tokens a step scores.

Drafts come with calibrated probabilities, so the likeliest n of all requests' drafts should yield
the sum of theirs. The tuner divides that by the measured time of a step of that size, and takes
the size with the best rate, or a plain step if that is better. A small share of the time pays for
trying the other kind of step and a larger one, so that no estimate stands for long.
Choosing takes time too, so in a long run of plain steps it looks at only one in several.
"""

import math
from typing import NamedTuple

import numpy as np

from jspec.engine.drafts.estimates import Costs, Yields

_TRIAL_SHARE = 0.01  # of the time, which may be lost on steps that seem worse
_MARGIN = 0.1  # estimates of speed are no better than this
_LARGER = 1.3  # times the work, for a step to count as larger
_DRAFTING_MEMORY = 0.9  # the weight that its measured time keeps after a step
_PAUSED_MEMORY = 0.95  # and that the last drafts keep after a plain step
_STRIDE = 8  # after this many plain steps in a row, it looks at one in this many


class StepSizes(NamedTuple):
    """For each number of live tokens from 1, what a step computes.

    Attributes:
        tokens: with any padding that takes time.
        work: its cost by the device's roofline, in reads of the weights.
    """

    tokens: np.ndarray
    work: np.ndarray


class DraftBudget(NamedTuple):
    """What a step may spend on drafts.

    Attributes:
        tokens: to score, the requests' roots included.
        least_prob: as in `Prices`.
        streams: likewise.
        is_firm: if not, `Tuner.revise` may change `tokens` once the drafts are known.
    """

    tokens: int
    least_prob: float = 0.0
    streams: float | None = None
    is_firm: bool = True


class StepSummary(NamedTuple):
    """How one step went."""

    rows: int
    tokens: int
    path_probs: np.ndarray | None  # [B, N] of the drafts, if the drafter ran
    seconds: float | None  # None if other work got in the way
    draft_seconds: float = 0.0  # if drafting was timed apart from those
    draft_work: float = 1.0  # as in `Tuner.choose`


class Tuner:
    """It has no clock of its own."""

    def __init__(self, has_network: bool = False) -> None:
        self._costs, self._yields = Costs(), Yields(0.75 if has_network else 0.45)
        self._drafting = np.zeros(2)  # seconds, and the work that they were spent on
        self._resume_seconds = 0.0  # that a paused drafter last needed
        self._speedup = 1.0  # of the best choice over a plain step
        self._savings, self._trials = 0.0, 0  # seconds that trials may lose, and their count
        self._resume_paid = math.inf  # seconds that the latest step, if a trial, has saved up for
        self._rows = 0  # in the latest step
        self._plain_run = 0  # steps in a row, with that many, for which drafts would not have paid

    def begin_job(self) -> None:
        """Its text and its size may be unlike the last one's."""
        self._costs.fade(0.6, drift=0.3)
        self._yields.fade(0.5)
        self._drafting *= 0.2
        self._trials = self._plain_run = 0

    def choose(
        self,
        rows: int,
        sizes: StepSizes,
        steps_left: float,
        resume_seconds: float,
        draft_work: float = 1.0,
    ) -> DraftBudget | None:
        """None is a plain step.

        Args:
            rows: the requests that decode.
            sizes: up to the largest step that they may take.
            steps_left: in the job at most, were it decoded plainly.
            resume_seconds: for a paused drafter to prefill the text that it missed.
            draft_work: how many times as long as one row these would take to draft, roughly.
        """
        self._plain_run = self._plain_run + 1 if rows == self._rows else 0
        self._rows, self._resume_paid = rows, math.inf
        if self._is_coasting:
            return None
        plain = self._costs(sizes.tokens[:rows], sizes.work[:rows], has_drafts=False)
        plain_rate, scoring = rows / plain[-1], self._costs(*sizes, has_drafts=True)[rows - 1 :]
        seconds = scoring + draft_work * self._seconds_to_draft
        drafts, accepted = self._yields.best_first()
        tokens = rows * (1 + np.interp(np.arange(len(seconds)) / rows, drafts, accepted))
        rates = tokens / seconds
        best = int(rates.argmax())
        best_rate = max(rates[best], plain_rate)
        self._speedup = best_rate / plain_rate
        self._resume_seconds = resume_seconds or self._resume_seconds

        def budget(size: int, is_firm: bool) -> DraftBudget:
            # A further node must beat the time that it takes, or else the node that it displaces.
            after = min(size + 1, len(tokens) - 1)
            last_prob = tokens[after] - tokens[after - 1]
            price = best_rate * (scoring[after] - scoring[after - 1])
            return DraftBudget(rows + size, min(last_prob, price), plain_rate * plain[0], is_firm)

        saved = steps_left * rows * (1 / plain_rate - 1 / rates[best])
        if pays := saved > resume_seconds:
            self._plain_run = 0
        is_larger = sizes.work[rows - 1 :] >= _LARGER * sizes.work[rows - 1 + best]
        larger = int((rates * is_larger).argmax()) if is_larger.any() else len(rates) - 1
        if self._trials % 2:
            trial, rate, taken = budget(larger, True), rates[larger], seconds[larger]
        elif pays:
            trial, rate, taken = None, plain_rate, plain[-1]
        else:
            trial, rate, taken = budget(best, False), rates[best], seconds[best]
        loss = taken * max(1 - rate / best_rate, _MARGIN)
        loss += resume_seconds if trial else self._resume_seconds  # a plain step pauses it
        if self._savings > loss:
            self._savings, self._trials = 0.0, self._trials + 1
            self._resume_paid = resume_seconds
            return trial
        return budget(best, False) if pays else None

    def record_resume(self, seconds: float) -> None:
        """What catching up took for the step just chosen. If a trial overran, the next waits."""
        self._savings -= max(seconds - self._resume_paid, 0.0)

    def revise(self, sizes: StepSizes, path_probs: np.ndarray) -> int:
        """The tokens to score, now that the step's drafts ([B, N]) are known."""
        rows = len(path_probs)
        seconds = self._costs(*sizes, has_drafts=True)[rows - 1 :]
        best_first = -np.sort(-path_probs[:, 1:], axis=None)[: len(seconds) - 1]
        accepted = np.concatenate([[0.0], best_first[best_first > 0].cumsum()])
        # A step may have been timed since `choose`, so that one's rate is in other units.
        plain = self._costs(sizes.tokens[:rows], sizes.work[:rows], has_drafts=False)[-1]
        rate = self._speedup * rows / plain
        return rows + int((accepted - rate * seconds[: len(accepted)]).argmax())

    def record(self, sizes: StepSizes, step: StepSummary) -> None:
        has_drafts = step.path_probs is not None
        if step.path_probs is not None:
            self._yields.record(step.path_probs)
        else:
            self._yields.fade(_PAUSED_MEMORY)
        if step.seconds is None:
            return
        self._savings += _TRIAL_SHARE * (step.seconds + step.draft_seconds)
        if self._is_coasting and not has_drafts:
            return
        size = min(step.tokens, len(sizes.work)) - 1
        self._costs.record(sizes.tokens[size], sizes.work[size], has_drafts, step.seconds)
        # One step that the machine held up must not count for much.
        most = max(3 * step.draft_work * self._seconds_to_draft, step.seconds)
        self._drafting *= _DRAFTING_MEMORY
        self._drafting += (min(step.draft_seconds, most), step.draft_work * has_drafts)

    @property
    def _is_coasting(self) -> bool:
        return self._plain_run > _STRIDE and self._plain_run % _STRIDE > 0

    @property
    def _seconds_to_draft(self) -> float:
        """For one row alone."""
        return self._drafting[0] / max(self._drafting[1], 1e-9)
