"""Where the time of an engine's steps goes, for `jspec bench`."""

import collections
from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

import jax

T = TypeVar("T")


class StepTimer:
    """Times the steps that only decode, from the start of each to that of the next.

    A launch doesn't wait for the device, so a clock around it says nothing. If the timer `waits`,
    each program is waited for, and each step is recorded before the next begins. Then nothing
    overlaps, and the time that no program took is the host's.

    Attributes:
        steps: those that were timed.
        seconds: theirs, without compiling.
        by_program: the part of that for each program's function, if it `waits`.
    """

    def __init__(self, clock: Callable[[], float], waits: bool) -> None:
        self._clock, self.waits = clock, waits
        self.steps, self.seconds = 0, 0.0
        self.by_program: dict[Callable[..., object], float] = collections.defaultdict(float)
        self._began: float | None = None

    def begin_step(self, is_timed: bool) -> None:
        """Ends the one before."""
        now = self._clock()
        if self._began is not None:
            self.steps, self.seconds = self.steps + 1, self.seconds + now - self._began
        self._began = now if is_timed else None

    def run(self, function: Callable[..., object], launch: Callable[[], T]) -> T:
        if not self.waits:
            return launch()
        began = perf_counter()
        results = jax.block_until_ready(launch())
        if self._began is not None:
            self.by_program[function] += perf_counter() - began
        return results
