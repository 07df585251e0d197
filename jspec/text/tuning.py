"""Picks the tree's size from the measured cost of a step and the running acceptance."""

import itertools
from collections.abc import Collection, Sequence

import numpy as np

from jspec import _device

_FORGETTING = 0.98  # a step
_PROBE_SHARE = 0.01  # of the time in plain decoding, which may go to trying drafts again
_SWITCH_MARGIN = 1.03  # a wider tree must promise this much more, since its promise is noisy


def free_tokens() -> int:
    """Roughly how many tokens a pass can score for the price of one."""
    return 8 if _device.is_cpu() else 128


def sizes_for(rows: int, most: int) -> list[int]:
    """The static tree sizes that could pay at this batch size. 1 is plain decoding."""
    sizes = sorted({most, *(2**n for n in range(most.bit_length()))})
    return [size for size in sizes if size <= 2 or rows * size <= 4 * free_tokens()]


def first_size(rows: int, sizes: Sequence[int]) -> int:
    return max(size for size in sizes if size == 1 or rows * size <= free_tokens())


class Tuner:
    """Nodes are ranked best first, so a step of one size also shows what each smaller one yields.

    A size is compiled only once going without it has lost as much time as compiling takes. So
    tuning never slows a short call, and at worst doubles a loss. After falling back to plain
    decoding it tries drafts again only when a small share of that time has paid for the attempt.
    """

    def __init__(self, rows: int, sizes: Sequence[int]) -> None:
        self.sizes, self.size = sizes, first_size(rows, sizes)
        # Until a size has run, its cost is guessed from the nearest one that has.
        self._guessed_cost = {size: 1 + rows * size / (3 * free_tokens()) for size in sizes}
        self._seconds: dict[int, float] = {}
        self._last_size = 0
        # Drafts accepted among the nodes that each size adds to the one before.
        self._hits, self._tries = dict.fromkeys(sizes, 0.0), dict.fromkeys(sizes, 0.0)
        self._lost_seconds = 0.0
        self._credit = 0.0  # seconds; negative after drafts were slower than plain decoding

    def record(self, seconds: float, steps: int, paths: np.ndarray) -> None:
        """Takes a run of `steps` at the current size, and the [M, D] paths that its rows kept."""
        for smaller, size in itertools.pairwise(self.sizes):
            self._hits[size] *= _FORGETTING**steps
            self._tries[size] *= _FORGETTING**steps
            if size <= self.size:
                self._hits[size] += int(((paths >= smaller) & (paths < size)).sum())
                self._tries[size] += len(paths)

        measured = seconds / steps
        known = self._seconds.get(self.size, measured)
        self._seconds[self.size] = known
        change = (measured / known) ** (1 - 0.8**steps)
        # A drift while the size stays the same comes from the context or the machine, and so
        # holds for every size.
        for size in self._seconds if self._last_size == self.size else [self.size]:
            self._seconds[size] *= change
        self._last_size = self.size

        rates = self.rates()
        self._lost_seconds += seconds * (1 - rates[self.size] / max(rates.values()))
        if self.size == 1:
            self._credit += _PROBE_SHARE * seconds
        else:
            plain_seconds = self._cost(1) * steps * (paths >= 0).sum() / max(len(paths), 1)
            self._credit = min(self._credit + plain_seconds - seconds, 0.0)

    def rates(self) -> dict[int, float]:
        """The tokens a second that each size is expected to give a row."""
        tokens, hope, rates = 1.0, 0.7, {1: 1 / self._cost(1)}
        for rank, (smaller, size) in enumerate(itertools.pairwise(self.sizes), 1):
            # One imagined step at the hoped-for rate brings back a size that has long been idle.
            gain = (self._hits[size] + hope * (size - smaller)) / (self._tries[size] + 1)
            tokens += gain
            rates[size] = tokens / self._cost(size) / _SWITCH_MARGIN**rank
            per_node = gain / (size - smaller)
            hope = per_node * max(per_node, 0.35)
        return rates

    def _cost(self, size: int) -> float:
        nearest = min(self._seconds, key=lambda known: abs(np.log(known / size)))
        return self._seconds[nearest] * self._guessed_cost[size] / self._guessed_cost[nearest]

    def choose(self, compiled: Collection[int], compile_seconds: float, wake_seconds: float) -> int:
        """The size for the next run. Leaving plain decoding costs the drafter `wake_seconds`."""
        if not self._seconds or (self.size == 1 and self._credit < wake_seconds):
            return self.size
        affordable = not compiled or self._lost_seconds > compile_seconds
        self.size = max(self.sizes if affordable else compiled, key=self.rates().__getitem__)
        if affordable:
            self._lost_seconds = 0.0
        return self.size
