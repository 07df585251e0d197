"""The drafter's state in a batch, kept in step with the rows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jspec.drafters.protocol import follows_rows, memory_of, with_memory
from jspec.engine import programs
from jspec.engine.prefixes import shared_length
from jspec.engine.rows import Sample, occupied
from jspec.engine.setup import Setup


class Drafting:
    """A drafter with a state for each row sleeps through plain steps, and catches up afterwards.

    Attributes:
        state: the drafter's, or None if there is no drafter.
        is_free: whether it has nothing to catch up on, and costs next to nothing.
    """

    def __init__(self, setup: Setup, samples: Sequence[Sample | None], memory: Any) -> None:
        self._setup, self._kit = setup, setup.kit
        self.state = None if setup.drafter is None else self._idle(samples)
        self.is_free = setup.is_automatic and not follows_rows(self.state)
        if setup.remembers and memory:  # a copy, since steps donate their state
            self.state = with_memory(self.state, jax.tree.map(jnp.copy, memory))
        self._needs_text = setup.drafter is not None and not self.is_free
        self._last: tuple[np.ndarray, Any] | None = None  # a prompt, and one row's state after it

    @property
    def memory(self) -> Any:
        return memory_of(self.state)

    def admit(self, samples: Sequence[Sample | None], row: int) -> None:
        """Shows the drafter the prompt in `row`. It needn't read what the last one began with."""
        setup, sample = self._setup, samples[row]
        assert sample is not None
        if not self._needs_text:
            return
        in_place = setup.in_place
        if in_place and not setup.remembers:
            self.state, self._last = self._idle(samples), None
        text, single = self._last or (sample.text[:0], None if in_place else self._idle([sample]))
        kept = [shared_length(text, sample.text)]
        single = self._caught_up([sample], self.state if in_place else single, kept)
        self._last = sample.text, None if in_place else single
        if not in_place:
            arguments = setup.split_drafter, self.state, np.int32(row), single
            single = self._kit.run(programs.take_drafter_row, len(samples), *arguments)
        self.state, sample.seen_by_drafter = jax.block_until_ready(single), sample.length

    def missed_tokens(self, samples: Sequence[Sample | None]) -> int:
        """The most that it has missed in any row."""
        missed = [one.length - one.seen_by_drafter for _, one in occupied(samples)]
        return max(missed) * self._needs_text

    def wake(self, samples: Sequence[Sample | None]) -> None:
        kept = [sample.seen_by_drafter if sample else 0 for sample in samples]
        self.state = jax.block_until_ready(self._caught_up(samples, self.state, kept))
        if len(samples) == 1:
            self._last = None  # its state was that of the row

    def rehearse(self, state: Any, rows: int) -> None:
        """Orders what waking a `state` of that many rows needs."""
        if self._needs_text and self._setup.is_tuned:
            self._caught_up([None] * rows, state, [0] * rows, self._kit.order)

    def _idle(self, samples: Sequence[Sample | None]) -> Any:
        setup = self._setup
        arguments = setup.target, setup.text(samples), setup.split_drafter
        return self._kit.run(programs.idle_drafter, len(samples), *arguments, backend=setup.backend)

    def _caught_up(
        self,
        samples: Sequence[Sample | None],
        state: Any,
        kept: Sequence[int],
        do: Callable[..., Any] | None = None,
    ) -> Any:
        setup = self._setup
        arguments = setup.text(samples), setup.split_drafter, state, np.array(kept, np.int32)
        return (do or self._kit.run)(
            programs.catch_up, len(samples), setup.target, *arguments, backend=setup.backend
        )
