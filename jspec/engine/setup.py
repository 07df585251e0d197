"""Everything about a batch that is settled before it starts."""

import dataclasses
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np

from jspec import _device
from jspec._program import Argument
from jspec.decode import State
from jspec.decode.stepping import Options, check_options
from jspec.drafters.protocol import observer_of
from jspec.engine import buckets
from jspec.engine.compiler import shape_of
from jspec.engine.engine import Engine
from jspec.engine.jobs import Work
from jspec.engine.kit import Kit
from jspec.engine.rows import Sample, text_of
from jspec.engine.speculation import for_rule
from jspec.models import passes
from jspec.models.observed import observed, unobserved
from jspec.models.protocol import can_branch, has_low_precision, with_bans
from jspec.processors import Processors
from jspec.rules import Coupled

T = TypeVar("T")


class Setup:
    """The sizes of a batch, how it may be tuned, and its arguments, flattened once.

    Attributes:
        rows: at the start.
        slots: in each row.
        chunk: the tokens of one prompt that a pass reads.
        follows_clock: whether timings may shape the work. They may where they can't change a token.
    """

    def __init__(self, engine: Engine, work: Work) -> None:
        self.work = work
        self.speculation = speculation = for_rule(engine.speculation, work.rule)
        self.drafter = speculation.drafter if speculation else None
        if engine.quantized and isinstance(work.rule, Coupled):
            self.drafter = engine.quantized
        self.model = observed(engine.target, observer_of(self.drafter))
        # This also refuses a rule that doesn't suit the drafter.
        reports = work.logprobs, work.top_logprobs
        _, self._options = check_options(
            self.model, self.drafter, work.rule, 1, *reports, engine.backend
        )
        self.backend, self.nodes = self._options.backend, getattr(self.drafter, "nodes", 1)

        self.rows = buckets.rows_for(self.model, len(work.jobs) * work.samples, engine.batch_size)
        longest = buckets.capacity_for(self.model, work.jobs, self.rows)
        _, self.chunk = passes.chunks_for(longest)
        # After a kept prefix, a chunk or a block may start at any slot.
        overhang = max(self.chunk, _device.plan().prefix_block)
        overhang *= can_branch(self.model) or work.scores
        self.slots = passes.capacity_for(self.model, longest, longest + max(self.nodes, overhang))

        # Otherwise prompts are read in a row apart, from which each of their samples is copied.
        self.in_place = self.rows == work.samples == 1 and not work.scores
        self.is_coupled = isinstance(work.rule, Coupled)
        self.is_automatic = bool(speculation and speculation.automatic)
        # What the drafter learned earlier may shape only the speed, never the output.
        self.remembers = engine.remembers and speculation is engine.speculation
        tuned = bool(speculation and speculation.tune)
        # Processes have different clocks, and must all run the same programs.
        self.follows_clock = jax.process_count() == 1 and (
            tuned or (self.is_coupled and not has_low_precision(engine.target))
        )
        self.is_tuned = self.follows_clock and (tuned or (engine.tune and speculation is None))

        arguments = _on_device(tuple(map(Argument.split, (self.model, self.drafter, work.rule))))
        self.target, self.split_drafter, self.rule = arguments
        self.is_constrained = work.lexicon is not None
        self._processors = _on_device(with_bans(work.processors, unobserved(engine.target)))
        processors = self.processors([None])
        shapes = jax.tree.structure(processors), *map(shape_of, jax.tree.leaves(processors))
        kind = self.slots, self.chunk, reports, len(work.eos_ids), shapes, self.is_constrained
        self.kit = Kit(engine, arguments, kind)

    def processors(self, samples: Sequence[Sample | None]) -> Processors:
        """The call's own, then the biases of these rows."""
        idle = self.work.jobs[0]
        if idle.bias is None:
            return self._processors
        biases = [sample.job.bias if sample else idle.bias for sample in samples]
        return self._processors.then(jax.tree.map(lambda *rows: np.concatenate(rows), *biases))

    def options(self, nodes: int) -> Options:
        return dataclasses.replace(self._options, nodes=nodes)

    def text(self, samples: Sequence[Sample | None]) -> State:
        return text_of(samples, self.work.jobs[0], self.slots, self.work.eos_ids)


def _on_device(tree: T) -> T:
    """With any NumPy arrays sent there once, rather than at every step."""
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)
