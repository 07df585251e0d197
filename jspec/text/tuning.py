"""Picks the tree's size from the measured cost of a step and the running acceptance."""

import dataclasses
import itertools
import math
from collections.abc import Collection, Sequence

import numpy as np

from jspec import _device

_FORGETTING = 0.98  # a step
_FIRST_STEPS = 5  # fewer say more about the luck of the text than about the drafter
_SETTLING_STEPS = 12
_FADING = 0.99  # a step
_PROBE_SHARE = 0.01  # of the time in plain decoding, which may go to trying drafts again
# Another size must promise this much more. Promises are noisy, and flatter smaller trees, which
# would not have been drafted with as many passes.
_SWITCH_MARGIN = 1.06
_UNTRIED_PLAIN_BONUS = 1.3  # with slow arithmetic it is that much cheaper than guessed
_SLOW_MODEL_BYTES = 10**9


def free_tokens() -> int:
    """Roughly how many tokens a pass can score for the price of one."""
    return _device.plan().free_tokens


def sizes_for(rows: int, most: int) -> list[int]:
    """The static tree sizes that could pay at this batch size. 1 is plain decoding."""
    sizes = sorted({most, *(2**n for n in range(most.bit_length()))})
    return [size for size in sizes if size <= 2 or rows * size <= 4 * free_tokens()]


def first_size(rows: int, sizes: Sequence[int]) -> int:
    return max(size for size in sizes if size == 1 or rows * size <= free_tokens())


def tunes_every_step(rows: int, weight_bytes: int) -> bool:
    """Whether a step is so slow that a trip to the host after each costs next to nothing."""
    return rows == 1 and not _device.plan().launch_bound and weight_bytes >= _SLOW_MODEL_BYTES


def repeat_length(text: Sequence[int]) -> int:
    """How many of the last two tokens have occurred before, in a row.

    That foretells what a free drafter will achieve, so each length gets a tuner of its own.
    """
    ids = np.asarray(text)
    last = ids[:-1] == ids[-1]
    return int(last.any()) + int((last[1:] & (ids[:-2] == ids[-2:-1])).any())


@dataclasses.dataclass
class Costs:
    """The seconds that a step of each size takes."""

    rows: int
    sizes: Sequence[int]
    draft_share: float = 0.0  # the drafter's weights as a share of the target's

    def __post_init__(self) -> None:
        self._seconds: dict[int, float] = {}
        self._last_size, self._stayed, self._warm = 0, 0, set[int]()

    def is_measured(self, size: int) -> bool:
        return size in self._warm

    def of(self, size: int) -> float:
        """Until a size has run, its cost is guessed from the nearest one that has."""
        nearest = min(self._seconds, key=lambda known: abs(math.log(known / size)))
        return self._guess(size, nearest)

    def _guess(self, size: int, known: int) -> float:
        def work(size: int) -> float:
            drafting = 1 + self.draft_share * math.log2(size)
            return (1 + self.rows * size / (3 * free_tokens())) * drafting

        return self._seconds[known] * work(size) / work(known)

    def record(self, current: int, measured: float, steps: int) -> None:
        known = self._seconds
        if current not in self._warm:  # a program's first run is slow, so its second replaces it
            self._warm |= {current} & known.keys()
            known[current] = measured
        self._stayed = steps + (self._stayed if self._last_size == current else 0)
        self._last_size = current
        if self._stayed - steps < _SETTLING_STEPS:  # a mean since the switch, from the old figure
            known[current] *= (measured / known[current]) ** (steps / (self._stayed + 2))
        else:  # a later drift comes from the context or the machine, and so holds for every size
            drift = (measured / known[current]) ** (1 - 0.85**steps)
            for size in known:
                known[size] *= drift
        # An old measurement fades into the guess, so that one unlucky run doesn't stand for good.
        for size in known:
            known[size] *= min(self._guess(size, current) / known[size], 1) ** (1 - _FADING**steps)


class Tuner:
    """Nodes are ranked best first, so a step of one size also shows what each smaller one yields.

    A size is compiled only once going without it has lost as much time as compiling takes. So
    a short call never waits for a second program, and a loss at worst doubles. After falling back
    to plain decoding it tries drafts again only once a small share of that time has paid for it.
    """

    def __init__(self, costs: Costs) -> None:
        self.costs, self.sizes = costs, costs.sizes
        self.size = first_size(costs.rows, costs.sizes)
        # Drafts accepted among the nodes that each size adds to the one before.
        self._hits, self._tries = dict.fromkeys(self.sizes, 0.0), dict.fromkeys(self.sizes, 0.0)
        # How acceptance falls from one size's nodes to the next's. A model has more good guesses.
        self._least_falloff = 0.7 if costs.draft_share else 0.5
        self._steps, self._lost_seconds = 0, 0.0
        self._credit = 0.0  # seconds; negative after drafts were slower than plain decoding

    def record(self, seconds: float, steps: int, paths: np.ndarray) -> None:
        """Takes a run of `steps` at the current size, and the [M, D] paths that its rows kept."""
        for smaller, size in itertools.pairwise(self.sizes):
            self._hits[size] *= _FORGETTING**steps
            self._tries[size] *= _FORGETTING**steps
            if size <= self.size:
                self._hits[size] += int(((paths >= smaller) & (paths < size)).sum())
                self._tries[size] += len(paths)

        self._steps += steps
        self.costs.record(self.size, seconds / steps, steps)
        promises = self._promises()
        self._lost_seconds += seconds * (1 - promises[self.size] / max(promises.values()))
        if self.size == 1:
            self._credit += _PROBE_SHARE * seconds
        else:
            plain_seconds = self.costs.of(1) * steps * (paths >= 0).sum() / max(len(paths), 1)
            self._credit = min(self._credit + plain_seconds - seconds, 0.0)

    def _promises(self) -> dict[int, float]:
        """The tokens a second that each size should give a row, with a bonus for staying put.

        Plain decoding always has a bonus, since it can't disappoint.
        """
        bonus = _SWITCH_MARGIN if self.costs.is_measured(1) else _UNTRIED_PLAIN_BONUS
        tokens, hope, rates = 1.0, 0.7, {1: bonus / self.costs.of(1)}
        for smaller, size in itertools.pairwise(self.sizes):
            # One imagined step at the hoped-for rate brings back a size that has long been idle.
            gain = (self._hits[size] + hope * (size - smaller)) / (self._tries[size] + 1)
            tokens += gain
            rates[size] = (
                tokens / self.costs.of(size) * (_SWITCH_MARGIN if size == self.size else 1)
            )
            per_node = gain / (size - smaller)
            hope = per_node * max(per_node, self._least_falloff)
        return rates

    def choose(self, compiled: Collection[int], compile_seconds: float, wake_seconds: float) -> int:
        """The size for the next run. Leaving plain decoding costs the drafter `wake_seconds`."""
        settling = self._steps < _FIRST_STEPS or not self.costs.is_measured(self.size)
        if settling or (self.size == 1 and self._credit < wake_seconds):
            return self.size
        affordable = not compiled or self._lost_seconds > compile_seconds
        self.size = max(self.sizes if affordable else compiled, key=self._promises().__getitem__)
        if affordable:
            self._lost_seconds = 0.0
        return self.size
