"""What is fixed for as long as a batch has a runner: its models, sizes and programs."""

import copy
import functools
import itertools
from typing import TypeVar

import jax
import numpy as np

from jspec import _device, _mesh
from jspec._program import Argument
from jspec.context import Context
from jspec.decode import Finish, State
from jspec.drafters.protocol import observer_of
from jspec.engine.compile import Compiler, ProgramCache
from jspec.engine.page_tables import PageTables, can_page, draft_model, paged_draft
from jspec.engine.request import Rows, occupied
from jspec.engine.scheduler import Batch
from jspec.engine.weights import Models
from jspec.models import passes
from jspec.models.observed import observed, unobserved
from jspec.models.protocol import can_branch, with_bans
from jspec.pallas.backends import resolve
from jspec.sampling import Sampling
from jspec.tree import NO_TOKEN

T = TypeVar("T")

_GREEDY = Sampling()
_NARROWEST = 8  # tokens of each row in a pass over several


class BatchSpec:
    """
    Attributes:
        model: the target, with the drafter's observer if it has one.
        target_argument: that model, flattened once; likewise the drafter and the rule.
        row_counts: the sizes that the batch may have, in rising order.
        slots: in each row of the KV cache.
        chunk: the tokens of one prompt that a prefill pass reads.
        tables: of one row with no pages, if the KV cache is paged.
        pool_sizes: likewise the pool's own list.
    """

    def __init__(
        self, models: Models, batch: Batch, batch_size: int, backend: str, compiler: Compiler
    ) -> None:
        self.models, self.key, self.length = models, batch.key, batch.length
        self.speculation = models.speculation_for(self.key.rule)
        self.drafter = self.speculation.drafter if self.speculation else None
        self.model = observed(models.target, observer_of(self.drafter))
        self.backend, self.nodes = resolve(backend), getattr(self.drafter, "nodes", 1)

        mesh = _mesh.mesh_of(self.model)
        shards = mesh.shape.get(_mesh.DATA, 1) if mesh else 1
        counts = [*(2**n for n in range(batch_size.bit_length())), batch_size]
        self.row_counts = sorted({-(-count // shards) * shards for count in counts})

        _, self.chunk = passes.chunks_for(self.length)
        # After a cached prefix, a chunk or a block may start at any slot.
        overhang = max(self.chunk, _device.plan().prefix_block)
        overhang *= can_branch(self.model) or self.key.scores
        self.slots = passes.capacity_for(
            self.model, self.length, self.length + max(self.nodes, overhang)
        )

        arguments = _on_device(
            tuple(map(Argument.split, (self.model, self.drafter, self.key.rule)))
        )
        self.target_argument, self.drafter_argument, self.rule_argument = arguments
        self.processors = _on_device(with_bans(self.key.processors, unobserved(models.target)))
        self.is_paged = can_page(models.target, self.drafter)
        self.tables, self.pool_sizes = PageTables(), list[int]()
        sizes = self.slots, self.chunk, self.key.end_tokens
        self._programs = functools.cache(
            functools.partial(
                compiler.programs_for, (arguments, self.processors), self.key.jax_settings, sizes
            )
        )

    @property
    def programs(self) -> ProgramCache:
        return self._programs(*self.pool_sizes)

    def frozen(self) -> "BatchSpec":
        """For another thread: a copy whose programs stay those of the pool's present size."""
        copied = copy.copy(self)
        copied.pool_sizes = list(self.pool_sizes)
        return copied

    @property
    def is_automatic(self) -> bool:
        """Whether jspec chose the drafter, and so knows what it may leave out or vary."""
        return bool(self.speculation and self.speculation.automatic)

    @functools.cached_property
    def prefix_space(self) -> object:
        """Batches share cached prefixes if this is equal."""
        place = paged_draft(self.drafter) if self.is_paged else None
        draft = None if place is None else draft_model(self.drafter, place)
        structure = jax.tree.structure((self.model, draft))
        return structure, place, self.key.jax_settings

    def pass_width(self, rows: int) -> int:
        """The tokens of each row in a pass over the whole batch."""
        return self.chunk if rows == 1 else min(max(2 * self.chunk // rows, _NARROWEST), self.chunk)

    def moves(self, before: int, after: int) -> list[tuple[int, int]]:
        """From one number of rows to another, through each size between."""
        passed = [n for n in self.row_counts if min(before, after) <= n <= max(before, after)]
        return list(itertools.pairwise(passed if before < after else passed[::-1]))

    def text_of(self, rows: Rows) -> State:
        """The state without a KV cache or a drafter's. Empty rows have finished."""
        count, ends = len(rows), self.key.end_tokens
        tokens, keys = np.zeros((count, self.slots), np.int32), np.zeros((count, 2), np.uint32)
        lengths, prompt_lengths, budgets = np.ones((3, count), np.int32)
        eos_ids = np.full((count, ends), NO_TOKEN, np.int32)
        finish = np.full(count, Finish.LENGTH.value, np.int32)
        salts = np.zeros(count, np.int32)
        for row, request in occupied(rows):
            salts[row] = request.salt_digest >> 32
            tokens[row, : request.length], keys[row] = request.text, request.noise_key
            lengths[row], prompt_lengths[row] = request.length, len(request.prompt)
            eos_ids[row, : len(request.eos_ids)] = request.eos_ids
            budgets[row], finish[row] = request.budget, Finish.RUNNING.value
        samplings = [request.sampling if request else _GREEDY for request in rows]
        context = Context(
            keys=jax.random.wrap_key_data(jax.device_put(keys), impl="threefry2x32"),
            tokens=jax.device_put(tokens),
            lengths=lengths,  # type: ignore[arg-type]
            prompt_lengths=prompt_lengths,  # type: ignore[arg-type]
            sampling=jax.tree.map(lambda *values: np.array(values), *samplings),
            eos_ids=eos_ids,  # type: ignore[arg-type]
            salts=salts,  # type: ignore[arg-type]
        )
        return State(context, budgets, finish, None, None)  # type: ignore[arg-type]


def _on_device(tree: T) -> T:
    """With any NumPy arrays sent there once, rather than at every step."""
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)
