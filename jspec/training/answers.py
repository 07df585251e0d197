"""The target answers prompts, and its hidden states are kept as it goes."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec import _device
from jspec._pytree import Pytree, static
from jspec.engine import buckets, disk_cache
from jspec.engine.batch import Batch
from jspec.engine.compiler import Compiler
from jspec.engine.engine import Engine, default_prefix_bytes
from jspec.engine.jobs import Job, Work
from jspec.engine.rows import Sample
from jspec.heads.examples import Example, Examples
from jspec.heads.targets import as_tapped, embedding_of
from jspec.models.observed import Kept, notes_in, observed
from jspec.models.packing import pack
from jspec.models.protocol import Model, TappedModel
from jspec.rules import Coupled


class _Recorder(Pytree):
    """An `Observer` whose notes are the hidden states themselves."""

    taps: tuple[int, ...] = static()

    def init_notes(self, target: Model, batch: int, capacity: int) -> Array:
        size = len(self.taps) * embedding_of(as_tapped(target)).shape[1]
        return jnp.zeros((batch, capacity, size), jnp.float32)

    def observe(self, target: Model, notes: Array, kept: Kept) -> Array:
        return kept.write(notes, kept.taps.reshape(*kept.tokens.shape, -1))


class Writer:
    def __init__(
        self, target: TappedModel, taps: tuple[int, ...], eos_ids: Sequence[int], rows: int
    ):
        self._taps, self._eos_ids = taps, np.array(eos_ids, np.int32)
        model = observed(pack(target), _Recorder(taps) if _device.plan().keeps_states else None)
        compiler = Compiler(disk_cache.folder_for(True))
        self._engine = Engine(
            model, None, compiler, rows, "auto", True, default_prefix_bytes(target)
        )

    def write(
        self, jobs: Sequence[Job], examples: Examples, goes_on: Callable[[int], bool]
    ) -> None:
        """Appends the answers to `examples`.

        `goes_on` is told of new tokens as they come. Once it says no, all end where they are.
        """
        for group in buckets.by_length(self._engine.target, jobs):
            batch = Batch(self._engine, Work(group, 1, Coupled(), "raw", self._eos_ids))
            for sample in batch.run(functools.partial(self._collect, examples)):
                count = sum(len(step.tokens) for step in sample.unread)
                sample.unread.clear()
                if not goes_on(count):
                    batch.cancel()
            if not goes_on(0):
                return

    def _collect(self, examples: Examples, sample: Sample, cache: Any, row: int) -> None:
        if not sample.emitted:
            return
        states, notes = None, notes_in(cache)
        if notes is not None and examples.has_room:
            states = jax.device_get(notes[row])[: sample.length - 1]
            states = states.reshape(len(states), len(self._taps), -1)
        examples.append(Example(sample.text, len(sample.job.ids), states))
