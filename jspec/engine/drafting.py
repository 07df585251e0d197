"""The drafter's state in a batch, kept in step with the rows."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec import _memory
from jspec.drafters.protocol import Memory, follows_rows, memory_of, observer_of, with_memory
from jspec.engine import programs
from jspec.engine.prefixes import shared_length
from jspec.engine.rows import Sample, occupied
from jspec.engine.setup import Setup

Rows = Sequence[Sample | None]


class Drafting:
    """A drafter with a state for each row sleeps through plain steps, and catches up afterwards.

    Attributes:
        state: the drafter's, or None if there is no drafter.
        is_free: whether it has nothing to catch up on, and costs next to nothing.
        is_awake: whether it reads new prompts at once.
    """

    def __init__(self, setup: Setup, memory: Memory) -> None:
        self._setup, self._kit, self.is_awake = setup, setup.kit, True
        self.state: Any = None if setup.drafter is None else self._idle([None] * setup.rows)
        self.is_free = setup.is_automatic and not follows_rows(self.state)
        if setup.remembers and memory:  # a copy, since steps donate their state
            self.state = with_memory(self.state, jax.tree.map(jnp.copy, memory))
        self._needs_text = setup.drafter is not None and not self.is_free
        self._last: tuple[np.ndarray, Any] | None = None  # a prompt, and one row's state after it
        # A head never falls behind.
        sleeping = _memory.size_of(setup.drafter) - _memory.size_of(observer_of(setup.drafter))
        self._share = sleeping / max(_memory.size_of(setup.target), 1)

    @property
    def memory(self) -> Memory:
        return memory_of(self.state)

    def admit(self, samples: Rows, row: int) -> None:
        """Shows the drafter the prompt in `row`. It needn't read what the last one began with."""
        setup, sample = self._setup, samples[row]
        if sample is None or not (self._needs_text and self.is_awake):
            return
        if setup.in_place and not setup.remembers:
            self.state, self._last = self._idle(samples), None
        text, single = self._last or (sample.text[:0], None)
        if setup.in_place:
            self.state = self._caught_up(samples, self.state, [shared_length(text, sample.text)])
        else:
            single = single if self._last else self._idle([sample])
            single = self._caught_up([sample], single, [shared_length(text, sample.text)])
            arguments = setup.split_drafter, self.state, np.int32(row), single
            self.state = self._kit.run(programs.take_drafter_row, len(samples), *arguments)
        self._last, sample.seen_by_drafter = (sample.text, single), sample.length
        jax.block_until_ready(self.state)

    def set_awake(self, awake: bool, samples: Rows) -> None:
        self.is_awake = awake
        if awake and self._missed_tokens(samples):
            kept = [sample.seen_by_drafter if sample else 0 for sample in samples]
            self.state = jax.block_until_ready(self._caught_up(samples, self.state, kept))
            if self._setup.in_place:
                self._last = None  # the row may have had another prompt since

    def wake_seconds(self, samples: Rows) -> float:
        """A guess, from the pace at which the target read these prompts."""
        if not (missed := self._missed_tokens(samples)):
            return 0.0
        seconds = sum(one.seconds["prefill_seconds"] for _, one in occupied(samples))
        read = sum(len(one.job.ids) - one.cached_tokens for _, one in occupied(samples))
        tokens = max(missed, self._setup.chunk) * len(samples)
        return self._share * tokens * seconds / max(read, self._setup.chunk)

    def rehearse(self) -> None:
        """Compiles what reading a prompt and waking need."""
        rows, self.is_awake = self._setup.rows, True
        if self._needs_text:
            self.admit([Sample(self._setup.work.jobs[0], 0), *[None] * (rows - 1)], 0)
        if self._needs_text and self._setup.is_tuned:
            self.state = self._caught_up([None] * rows, self.state, [0] * rows)

    def _missed_tokens(self, samples: Rows) -> int:
        """The most in any row."""
        missed = [sample.length - sample.seen_by_drafter for _, sample in occupied(samples)]
        return max(missed) if self._needs_text else 0

    def _idle(self, samples: Rows) -> Any:
        setup = self._setup
        arguments = setup.target, setup.text(samples), setup.split_drafter
        return self._kit.run(programs.idle_drafter, len(samples), *arguments, backend=setup.backend)

    def _caught_up(self, samples: Rows, state: Any, kept: Sequence[int]) -> Any:
        setup, lengths = self._setup, np.array(kept, np.int32)
        arguments = setup.target, setup.text(samples), setup.split_drafter, state, lengths
        return self._kit.run(programs.catch_up, len(samples), *arguments, backend=setup.backend)
