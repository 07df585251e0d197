"""Where the time of an engine's steps goes, for `jspec bench`."""

from collections.abc import Callable
from time import perf_counter
from typing import TypeVar

import jax

T = TypeVar("T")

# By their programs' names. Any other program is upkeep.
_PARTS = {"forward": "target", "verify": "verifying"} | dict.fromkeys(
    ("draft", "learn", "catch_up", "first_state", "observe"), "drafting"
)


class StepTimer:
    """Times the steps that only decode, from the start of each to that of the next.

    A launch doesn't wait for the device, so a clock around it says nothing. If the timer `waits`,
    each program is waited for, and each step is recorded before the next begins. Then nothing
    overlaps, and the time that no program took is the host's.

    Attributes:
        steps: those that were timed.
        seconds: theirs, without compiling.
        parts: if it `waits`, the seconds of drafting, the target, verifying and upkeep.
        clock: seconds that leave out compiling.
    """

    def __init__(self, clock: Callable[[], float], waits: bool) -> None:
        self.clock, self.waits = clock, waits
        self.steps, self.seconds = 0, 0.0
        self.parts = dict.fromkeys(("drafting", "target", "verifying", "upkeep"), 0.0)
        self._began: float | None = None

    def begin_step(self, is_timed: bool) -> None:
        """Ends the one before."""
        now = self.clock()
        if self._began is not None:
            self.steps, self.seconds = self.steps + 1, self.seconds + now - self._began
        self._began = now if is_timed else None

    def run(self, function: Callable[..., object], launch: Callable[[], T]) -> T:
        if not self.waits:
            return launch()
        began = perf_counter()
        results = jax.block_until_ready(launch())
        if self._began is not None:
            self.parts[_PARTS.get(function.__name__, "upkeep")] += perf_counter() - began
        return results
