"""A batch's KV cache with a row of slots for each request, for models that can't be paged.

A prompt is prefilled in a cache of one row, and then moved to the batch. So steps can go on between
its chunks, and a pass has no lanes for the other rows.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np

from jspec import _memory
from jspec._types import Cache
from jspec.decode.start import cache_bytes, require_memory
from jspec.engine import programs
from jspec.engine.batch_spec import BatchSpec
from jspec.engine.kv_cache import KVCache, RequestTooLong, Usage
from jspec.engine.page_tables import PageTables
from jspec.engine.request import EngineRequest, Rows
from jspec.engine.scheduler import PREFILL_CHUNKS, Batch
from jspec.models.cache import has_only_slots
from jspec.models.observed import notes_in
from jspec.models.protocol import can_branch, defines

_TOGETHER_SAVING = 0.75  # a pass over several rows is another program, so it must save this much


@dataclasses.dataclass
class _Staged:
    """A cache of one row that holds `tokens`, which are the start of a request's `prefix_key`."""

    arrays: Cache
    tokens: np.ndarray


class DenseCache:
    """
    Attributes:
        arrays: the model's cache for all rows. A batch of one row lends it out for prefill.
    """

    def __init__(self, spec: BatchSpec, kv_cache: KVCache, batch: Batch) -> None:
        self._spec, self._programs, self._target = spec, spec.programs, spec.target_argument
        self._kv_cache, self._batch, self._siblings = kv_cache, batch, batch.siblings
        kv_cache.drop_unused()
        kv_cache.dense.add(self)
        is_sliceable = can_branch(spec.model) and has_only_slots(spec.model)
        self._prefixes = (
            kv_cache.prefixes if is_sliceable and kv_cache.prefix_limit.most_bytes else None
        )
        self.arrays: Cache = None
        self._rows, self._is_blank = 0, False
        self._partial: dict[EngineRequest, _Staged] = {}
        self._spare: _Staged | None = None  # the last prompt's, for its siblings
        self._unkept: dict[
            EngineRequest, int
        ] = {}  # rows whose prompts aren't in the prefix cache yet

    def require_memory(self, rows: int) -> None:
        """For that many rows and a staged one, beside what other batches hold."""
        spec, most = self._spec, self._kv_cache.most_bytes
        needed = (rows + (rows > 1)) * self._row_bytes + self._kv_cache.usage(besides=self).bytes
        if most is not None and needed > most:
            raise RequestTooLong(
                f"{rows} rows of {spec.slots:,} tokens need {needed:,} bytes of KV cache, and "
                f"there is room for {most:,}: raise kv_cache_bytes, lower max_new_tokens, or "
                "shorten the prompt"
            )
        require_memory(spec.model, spec.drafter, rows, spec.slots, needed, "lower ")

    def usage(self) -> Usage:
        if not self._rows:
            return Usage()
        tokens = sum(request.length - 1 for request in self._batch.running if request.is_prefilled)
        return Usage(self._rows * self._row_bytes, tokens * self._row_bytes // self._spec.slots)

    def tables(self, rows: Rows) -> PageTables:
        return self._spec.tables

    def reserve(self, tokens: int) -> None:
        """A row has room for all of its budget from the start."""

    def try_to_reserve(self, tokens: int) -> bool:
        return True

    @property
    def can_move_rows(self) -> bool:
        return not defines(self._spec.model, "take_row")

    def allocate(self, rows: int) -> None:
        """Starts anew with that many empty rows."""
        self.arrays, self._unkept = None, {}
        if not self._rows:  # so that prefill compiles while the rest is set up
            self._spare = _Staged(self._empty(1), np.zeros(0, np.int32))
            self._precompile_prefill(self._spare.arrays, 1)
        if rows == 1 and self._spare and not len(self._spare.tokens):
            self.arrays, self._spare = self._spare.arrays, None
        else:
            self.arrays = self._empty(rows)
        self._rows, self._is_blank = rows, True

    def move_rows(self, kept: Sequence[int]) -> None:
        """Row i becomes what row `kept[i]` was."""
        arguments = self._target, self.arrays, np.array(kept, np.int32)
        self.arrays = self._programs.run(programs.select_rows, (self._rows, len(kept)), *arguments)
        self._unkept = {request: kept.index(row) for request, row in self._unkept.items()}
        self._rows = len(kept)

    def prefill(
        self, rows: Rows, pending: Mapping[int, EngineRequest], chunks: float
    ) -> Iterator[Mapping[int, EngineRequest]]:
        """Of the `pending` rows, prefills all short prompts and `chunks` of the long ones.

        Yields the rows that each piece of work was for.
        """
        together: dict[int, EngineRequest] = {}
        for place, (row, request) in enumerate(pending.items()):
            self._keep_prompts()
            is_short = self._unread(request) <= PREFILL_CHUNKS * self._spec.chunk
            # The first goes alone, since the others probably begin as it does.
            if is_short and place and self._can_share_a_pass(request):
                together[row] = request
            elif is_short or chunks > 0:
                chunks -= self._prefill_alone(row, request, math.inf if is_short else chunks)
                yield {row: request}
        if together:
            self._keep_prompts()
        if self._is_quicker_together(together):
            self._prefill_together(rows, together)
            yield together
            return
        for row, request in together.items():
            self._keep_prompts()
            self._prefill_alone(row, request, math.inf)
            yield {row: request}

    def wait(self) -> None:
        jax.block_until_ready([self.arrays, *(one.arrays for one in self._partial.values())])

    def keep_prefix(self, row: int, request: EngineRequest) -> None:
        self._unkept.pop(request, None)
        if (prefixes := self._prefixes) is None or not request.is_prefilled:
            return

        def copy(start: int) -> Cache:
            arguments = self._target, self.arrays, np.int32(row), np.int32(start)
            size = prefixes.block_size
            return self._programs.run(programs.copy_block, self._rows, *arguments, size=size)

        prefixes.keep(self._spec.prefix_space, request.reusable, copy, self._block_bytes)

    def release(self, row: int, request: EngineRequest) -> None:
        if request.keeps_notes and request.is_prefilled:
            request.notes = jax.device_get(notes_in(self.arrays)[row])[: request.length - 1]
        self.keep_prefix(row, request)
        if staged := self._partial.pop(request, None):
            self._spare = staged

    def close(self) -> None:
        self.arrays, self._spare, self._partial = None, None, {}
        self._kv_cache.dense.discard(self)

    def warm_up(self, shares_passes: bool) -> None:
        """Precompiles all that prefill and the prefix cache need at this number of rows."""
        precompile, single, zero = self._programs.precompile, self._empty(1), np.int32(0)
        precompile(
            programs.empty_cache, (1, False), self._target, single, rows=1, slots=self._spec.slots
        )
        precompile(programs.take_row, self._rows, self._target, self.arrays, zero, single)
        if shares_passes and self._rows > 1 and can_branch(self._spec.model):
            self._precompile_prefill(self.arrays, self._rows)
        if self._prefixes is not None:
            arguments, size = (self._target, self.arrays, zero, zero), self._prefixes.block_size
            block = precompile(programs.copy_block, self._rows, *arguments, size=size).results
            precompile(programs.paste_block, 1, self._target, single, block, zero, zero)

    def _prefill_alone(self, row: int, request: EngineRequest, most_chunks: float) -> int:
        """Returns how many chunks it prefilled."""
        text, width, chunks = request.text[:-1], self._spec.chunk, 0
        staged = self._partial.get(request) or self._stage(request)
        self._partial[request] = staged
        while len(staged.tokens) < len(text) and chunks < most_chunks:
            staged.arrays = self._prefill_spans(staged.arrays, [(text, len(staged.tokens))])
            staged.tokens = request.prefix_key[: min(len(staged.tokens) + width, len(text))]
            chunks += 1
        if len(staged.tokens) == len(text):
            self._unstage(self._partial.pop(request), row, request)
            request.is_prefilled, self._unkept[request] = True, row
        return chunks

    def _prefill_together(self, rows: Rows, new: Mapping[int, EngineRequest]) -> None:
        """In the batch's own cache. The other rows get only padding, after their text."""
        nothing = np.zeros(0, np.int32)
        texts = [one.text[:-1] if one and one.is_prefilled else nothing for one in rows]
        starts = [len(text) for text in texts]
        for row, request in new.items():
            staged = self._stage(request)
            texts[row], starts[row] = request.text[:-1], len(staged.tokens)
            self._unstage(staged, row, request)
        longest = max(len(text) - start for text, start in zip(texts, starts, strict=True))
        for offset in range(0, longest, self._spec.pass_width(len(rows))):
            spans = [(text, start + offset) for text, start in zip(texts, starts, strict=True)]
            self.arrays = self._prefill_spans(self.arrays, spans)
        for row, request in new.items():
            request.is_prefilled, self._unkept[request] = True, row

    def _stage(self, request: EngineRequest) -> _Staged:
        """A cache of one row, with as much of the request's text as is cached anywhere."""
        text, spare, self._spare = request.prefix_key[:-1], self._spare, None
        if spare is None or not np.array_equal(spare.tokens, text):
            length, blocks = self._find(text)
            spare = _Staged(
                self._pasted(self._blank(spare, request), blocks, length), text[:length]
            )
        self._kv_cache.count_prompt(request, len(spare.tokens))
        return spare

    def _blank(self, spare: _Staged | None, request: EngineRequest) -> Cache:
        if spare is not None:
            return self._empty(1, spare.arrays) if len(spare.tokens) else spare.arrays
        if self._lends_its_row(request):
            arrays, self.arrays = self.arrays, None
            return arrays if self._is_blank else self._empty(1, arrays)
        return self._empty(1)

    def _unstage(self, staged: _Staged, row: int, request: EngineRequest) -> None:
        self._is_blank = False
        if self.arrays is None or self._lends_its_row(request):
            self.arrays = staged.arrays
        else:
            arguments = self._target, self.arrays, np.int32(row), staged.arrays
            self.arrays = self._programs.run(programs.take_row, self._rows, *arguments)
            self._spare = staged

    def _lends_its_row(self, request: EngineRequest) -> bool:
        """A batch of one row needs no second, unless a sibling is to copy the prompt from it."""
        return self._rows == 1 and self.arrays is not None and self._siblings.is_alone(request)

    def _pasted(self, single: Cache, blocks: Sequence[Cache], length: int) -> Cache:
        for index, block in enumerate(blocks):
            start = index * self._kv_cache.prefixes.block_size
            span = np.int32(start), np.int32(length - start)
            single = self._programs.run(programs.paste_block, 1, self._target, single, block, *span)
        return single

    def _find(self, text: np.ndarray) -> tuple[int, list[Cache]]:
        return self._prefixes.find(self._spec.prefix_space, text) if self._prefixes else (0, [])

    def _unread(self, request: EngineRequest) -> int:
        text = request.prefix_key[:-1]
        if request in self._partial:
            return len(text) - len(self._partial[request].tokens)
        if self._spare and np.array_equal(self._spare.tokens, text):
            return 0
        return len(text) - self._find(text)[0]

    def _keep_prompts(self) -> None:
        """Only once another prompt could use them: a lone request is kept when it ends."""
        for request, row in list(self._unkept.items()):
            self.keep_prefix(row, request)

    def _can_share_a_pass(self, request: EngineRequest) -> bool:
        is_new = request not in self._partial and self._siblings.is_alone(request)
        return is_new and can_branch(self._spec.model)

    def _is_quicker_together(self, new: Mapping[int, EngineRequest]) -> bool:
        if self._programs.is_warm(self._rows) and not self._programs.find(
            programs.prefill, self._rows
        ):
            return False
        unread = list(map(self._unread, new.values()))
        alone = sum(_rounded_up(count, self._spec.chunk) for count in unread)
        together = self._rows * _rounded_up(
            max(unread, default=0), self._spec.pass_width(self._rows)
        )
        return together < _TOGETHER_SAVING * alone

    def _prefill_spans(self, arrays: Cache, spans: Sequence[tuple[np.ndarray, int]]) -> Cache:
        return self._pass(self._programs.run, arrays, spans)

    def _precompile_prefill(self, arrays: Cache, rows: int) -> None:
        self._pass(self._programs.precompile, arrays, [(np.zeros(0, np.int32), 0)] * rows)

    def _pass(
        self, do: Callable[..., Cache], arrays: Cache, spans: Sequence[tuple[np.ndarray, int]]
    ) -> Cache:
        """A span is a row's text, and where in it the pass begins."""
        tokens = np.zeros((len(spans), self._spec.pass_width(len(spans))), np.int32)
        start, ends = np.zeros((2, len(spans)), np.int32)
        for row, (text, first) in enumerate(spans):
            start[row], ends[row] = min(first, len(text)), len(text)
            piece = text[first:][: tokens.shape[1]]
            tokens[row, : len(piece)] = piece
        static = {"slots": self._spec.slots, "backend": self._spec.backend}
        arguments = self._target, arrays, self._spec.tables, tokens, start, ends
        return do(programs.prefill, len(spans), *arguments, **static)

    def _empty(self, rows: int, spent: Cache = None) -> Cache:
        variant, shape = (rows, spent is None), {"rows": rows, "slots": self._spec.slots}
        return self._programs.run(programs.empty_cache, variant, self._target, spent, **shape)

    @functools.cached_property
    def _row_bytes(self) -> int:
        return cache_bytes(self._spec.model, self._spec.slots)

    @functools.cached_property
    def _block_bytes(self) -> int:
        slot_bytes = _memory.size_of(self.arrays) // (self._rows * self._spec.slots)
        return max(slot_bytes * self._kv_cache.prefixes.block_size, 1)


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
