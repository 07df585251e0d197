"""Reads prompts into the target's cache, without reading again what is kept."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jspec.decode.start import require_room
from jspec.engine import programs
from jspec.engine.jobs import Job
from jspec.engine.prefixes import Prefixes
from jspec.engine.rows import Sample, occupied
from jspec.engine.setup import Setup
from jspec.models.protocol import can_branch

_NARROWEST = 8  # tokens of each row in a pass over several
_TOGETHER_SAVING = 0.75  # reading together needs a program of its own, so it must save this much


class Reader:
    """A prompt is read in a cache of one row, and moved to the batch. Short ones are read there."""

    def __init__(self, setup: Setup, prefixes: Prefixes | None) -> None:
        self._setup, self._kit, self._prefixes = setup, setup.kit, prefixes
        self._job: Job | None = None  # whose prompt is in the cache of one row

    def start(self) -> Any:
        """The batch's empty cache. The program that reads a prompt is ordered meanwhile."""
        setup = self._setup
        rows = setup.rows + (not setup.in_place)
        require_room(setup.model, setup.drafter, rows, setup.slots, "lower batch_size or ")
        self._single, self._is_empty = self._empty_cache(1), True
        self._kit.order(programs.read, 1, *self._chunk(self._single, [None], 0), **self._static)
        return self._single if setup.in_place else self._empty_cache(setup.rows)

    def admit(
        self,
        cache: Any,
        samples: Sequence[Sample | None],
        new: Mapping[int, Sample],
        charge: Callable[[Sequence[Sample], float], None],
        keeps: bool,
    ) -> Any:
        """`cache` with the prompts of the `new` rows, which `samples` holds too."""
        waiting = dict(new)
        while waiting:
            # The first goes alone, since the others probably begin as it does.
            together = self._short(waiting, len(samples)) if len(waiting) < len(new) else {}
            alone = next((row for row in waiting if row not in together), None)
            group, began = together if alone is None else {alone: new[alone]}, self._kit.clock()
            if alone is None:
                cache = self._read_together(cache, samples, together)
            else:
                cache = self._read_alone(cache, len(samples), alone, new[alone])
            for row, sample in group.items():
                del waiting[row]
                if keeps or waiting:
                    self.keep(cache, len(samples), row, sample)
            jax.block_until_ready(cache)
            charge(list(group.values()), self._kit.clock() - began)
        return cache

    def keep(self, cache: Any, rows: int, row: int, sample: Sample) -> None:
        """Keeps a row's text for later prompts. Its last token isn't in the cache yet."""
        if (prefixes := self._prefixes) is None:
            return

        def copy(start: int) -> Any:
            arguments = self._setup.target, cache, np.int32(row), np.int32(start)
            return self._kit.run(programs.copy_block, rows, *arguments, size=prefixes.size)

        prefixes.keep(sample.text[:-1], copy)

    def rehearse(self, cache: Any) -> None:
        """Orders what a job could need besides."""
        rows = self._setup.rows
        setup, kit, single, zero = self._setup, self._kit, self._single, np.int32(0)
        kit.order(programs.empty_cache, (1, False), setup.target, single, rows=1, slots=setup.slots)
        if rows > 1:
            kit.order(programs.take_row, rows, setup.target, cache, zero, single)
            if can_branch(setup.model):
                chunk = self._chunk(cache, [None] * rows, 0)
                kit.order(programs.read, rows, *chunk, **self._static)
        if self._prefixes is not None:
            size = self._prefixes.size
            copy = kit.order(programs.copy_block, rows, setup.target, cache, zero, zero, size=size)
            kit.order(programs.paste_block, 1, setup.target, single, copy.results, zero, zero)

    def _empty_cache(self, rows: int, spent: Any = None) -> Any:
        variant, shape = (rows, spent is None), {"rows": rows, "slots": self._setup.slots}
        return self._kit.run(programs.empty_cache, variant, self._setup.target, spent, **shape)

    def _short(self, waiting: Mapping[int, Sample], rows: int) -> dict[int, Sample]:
        """The prompts that would be read sooner in one go, with a lane for every row."""
        setup = self._setup
        shares_a_prompt = len({sample.job for sample in waiting.values()}) < len(waiting)
        if setup.work.samples > 1 or shares_a_prompt or not can_branch(setup.model):
            return {}
        unread = {row: one.length - 1 - self._kept(one)[0] for row, one in waiting.items()}
        short = {row: count for row, count in unread.items() if count <= 2 * setup.chunk}
        alone = sum(_rounded_up(count, setup.chunk) for count in short.values())
        together = rows * _rounded_up(max(short.values(), default=0), self.width(rows))
        return {row: waiting[row] for row in short if together < _TOGETHER_SAVING * alone}

    def width(self, rows: int) -> int:
        """The tokens of each row in one pass."""
        chunk = self._setup.chunk
        return chunk if rows == 1 else min(max(2 * chunk // rows, _NARROWEST), chunk)

    def _kept(self, sample: Sample) -> tuple[int, list[Any]]:
        return self._prefixes.find(sample.text[:-1]) if self._prefixes else (0, [])

    def _restored(self, sample: Sample) -> Any:
        """A cache of one row with as much of the prompt as is kept."""
        single = self._single if self._is_empty else self._empty_cache(1, self._single)
        (sample.cached_tokens, blocks), self._is_empty = self._kept(sample), False
        for index, block in enumerate(blocks):
            assert self._prefixes is not None
            start = index * self._prefixes.size
            span = np.int32(start), np.int32(sample.cached_tokens - start)
            single = self._kit.run(
                programs.paste_block, 1, self._setup.target, single, block, *span
            )
        return single

    def _read_alone(self, cache: Any, rows: int, row: int, sample: Sample) -> Any:
        if self._setup.in_place:
            self._single = cache
            return self._read(self._restored(sample), [sample], {0: sample})
        if self._job is sample.job:
            sample.cached_tokens = sample.length - 1
        else:
            self._single = self._read(self._restored(sample), [sample], {0: sample})
            self._job = sample.job
        return self._moved(cache, rows, row)

    def _read_together(
        self, cache: Any, samples: Sequence[Sample | None], new: Mapping[int, Sample]
    ) -> Any:
        for row, sample in new.items():
            self._single, self._job = self._restored(sample), None
            cache = self._moved(cache, len(samples), row)
        return self._read(cache, samples, new)

    def _moved(self, cache: Any, rows: int, row: int) -> Any:
        arguments = self._setup.target, cache, np.int32(row), self._single
        return self._kit.run(programs.take_row, rows, *arguments)

    def _read(self, cache: Any, samples: Sequence[Sample | None], new: Mapping[int, Sample]) -> Any:
        """The other rows get only padding, after their text."""
        spans: list[tuple[np.ndarray, int] | None] = [None] * len(samples)
        for row, sample in occupied(samples):
            spans[row] = sample.text[:-1], sample.cached_tokens if row in new else sample.length
        longest = max(sample.length - 1 - sample.cached_tokens for sample in new.values())
        for offset in range(0, longest, self.width(len(samples))):
            arguments = self._chunk(cache, spans, offset)
            cache = self._kit.run(programs.read, len(samples), *arguments, **self._static)
        return cache

    def _chunk(
        self, cache: Any, spans: Sequence[tuple[np.ndarray, int] | None], offset: int
    ) -> tuple[Any, ...]:
        """The arguments of `programs.read`. A span is a row's text and where its reading began."""
        tokens = np.zeros((len(spans), self.width(len(spans))), np.int32)
        start, ends = np.zeros((2, len(spans)), np.int32)
        for row, span in enumerate(spans):
            if span is not None:
                text, first = span
                start[row], ends[row] = min(first + offset, len(text)), len(text)
                piece = text[start[row] :][: tokens.shape[1]]
                tokens[row, : len(piece)] = piece
        return self._setup.target, cache, tokens, start, ends

    @property
    def _static(self) -> dict[str, Any]:
        return {"slots": self._setup.slots, "backend": self._setup.backend}


def _rounded_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
