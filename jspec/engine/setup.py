"""Everything about a batch that is settled before it starts."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jspec import _device
from jspec._program import Argument
from jspec.decode import State
from jspec.decode.stepping import Options, check_options
from jspec.drafters.protocol import observer_of
from jspec.engine import buckets
from jspec.engine.engine import Engine
from jspec.engine.jobs import Work
from jspec.engine.kit import Kit
from jspec.engine.rows import Sample, text_of
from jspec.engine.speculation import for_rule
from jspec.models import passes
from jspec.models.observed import observed
from jspec.models.protocol import can_branch, has_narrow_weights
from jspec.rules import Coupled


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
        self.model = observed(engine.target, observer_of(self.drafter))
        # This also refuses a rule that doesn't suit the drafter.
        _, self._options = check_options(self.drafter, work.rule, 1, work.logprobs, engine.backend)
        self.backend, self.nodes = self._options.backend, getattr(self.drafter, "nodes", 1)

        self.rows = buckets.rows_for(self.model, len(work.jobs) * work.samples, engine.batch_size)
        longest = buckets.capacity_for(self.model, work.jobs, self.rows)
        _, self.chunk = passes.chunks_for(longest)
        # After a kept prefix, a chunk or a block may start at any slot.
        overhang = max(self.chunk, _device.plan().prefix_block) * can_branch(self.model)
        self.slots = passes.capacity_for(self.model, longest, longest + max(self.nodes, overhang))

        self.in_place = self.rows == work.samples == 1  # else prompts are read in a row apart
        self.is_coupled = isinstance(work.rule, Coupled)
        self.is_automatic = bool(speculation and speculation.automatic)
        # What the drafter learned earlier may shape only the speed, never the output.
        self.remembers = engine.remembers and speculation is engine.speculation
        tuned = bool(speculation and speculation.tune)
        # Processes have different clocks, and must all run the same programs.
        self.follows_clock = jax.process_count() == 1 and (
            tuned or (self.is_coupled and not has_narrow_weights(engine.target))
        )
        self.is_tuned = self.follows_clock and (tuned or (engine.tune and speculation is None))

        arguments = tuple(map(_flattened, (self.model, self.drafter, work.rule)))
        self.target, self.split_drafter, self.rule = arguments
        self.kit = Kit(
            engine, arguments, (self.slots, self.chunk, work.logprobs, len(work.eos_ids))
        )

    def options(self, nodes: int) -> Options:
        return dataclasses.replace(self._options, nodes=nodes)

    def text(self, samples: Sequence[Sample | None]) -> State:
        return text_of(samples, self.work.jobs[0], self.slots, self.work.eos_ids)


def _flattened(tree: Any) -> Argument:
    """With any NumPy weights sent to the device once, rather than at every step."""
    split = Argument.split(tree)
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, split)
