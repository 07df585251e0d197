"""One call of an `LLM`, from prompts to completions."""

import collections
import functools
import warnings
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import numpy as np

from jspec import _checks
from jspec.engine import buckets
from jspec.engine.batch import Batch
from jspec.engine.engine import Engine
from jspec.engine.jobs import Job, Work
from jspec.engine.rows import Sample
from jspec.engine.speculation import drafter_names
from jspec.grammar import Lexicon
from jspec.text import tokenizer as tokenizers
from jspec.text.call import Call
from jspec.text.output_text import OutputText
from jspec.text.poor_drafts import PoorDrafts
from jspec.text.progress import progress_bar
from jspec.text.prompts import Prompt, encode
from jspec.text.results import Completion, Stats
from jspec.text.seeds import RepeatedSamples
from jspec.text.tokenizer import Tokenizer
from jspec.text.transcript import Transcript


class Completer:
    def __init__(
        self,
        engine: Engine,
        tokenizer: Tokenizer,
        call: Call,
        repeats: RepeatedSamples,
        poor_drafts: PoorDrafts,
    ) -> None:
        self._repeats, self._poor_drafts = repeats, poor_drafts
        self._engine, self._tokenizer, self.call = engine, tokenizer, call
        self._specials_in = functools.cache(
            functools.partial(tokenizers.special_tokens_in, tokenizer)
        )
        size = engine.target.vocab_size
        inside = f"below the vocabulary's size of {size}"
        for ends in call.eos_ids:
            if ends is not None:  # negative ids are padding
                _checks.require("eos_ids", ends, lambda ids: ids < size, inside)
        if call.bias is not None:
            call.bias.require_fit(call.count, size)
        call.processors.checked(1, size)  # prompts move between rows, so none may be for one row

    def stream(self, prompt: Prompt) -> Generator[str, None, Completion]:
        """Refuses a bad prompt at once, not at the first piece."""
        batch = self.batch([self._job(0, prompt)])

        def pieces() -> Generator[str, None, Completion]:
            for transcript in self._transcripts(batch):
                if piece := transcript.new_text():
                    yield piece
            completion = transcript.completion()
            if completion.error:
                warnings.warn(completion.error, RuntimeWarning, stacklevel=2)
            return completion

        return pieces()

    def completed(
        self, prompts: Sequence[Any], skip: Collection[int], strict: bool
    ) -> Iterator[tuple[int, list[Completion]]]:
        """Each prompt's index and samples, as it finishes. If `strict`, a bad prompt raises."""

        def refused(error: Exception) -> list[Completion]:
            return [Completion("", [], [], "error", Stats(), [], str(error))] * self.call.samples

        jobs = []
        for index in (index for index in range(len(prompts)) if index not in skip):
            try:
                jobs.append(self._job(index, prompts[index]))
            except (TypeError, ValueError) as error:
                if strict:
                    raise
                yield index, refused(error)

        with progress_bar(len(jobs), "prompt", self.call.progress) as bar:
            for number, group in enumerate(buckets.by_length(self._engine.target, jobs)):
                unfinished = {job.index for job in group}
                try:
                    for index, samples in self._run_group(group):
                        unfinished.remove(index)
                        bar.update()
                        yield index, samples
                except MemoryError as error:
                    if number == 0:  # not even the shortest prompts fit
                        raise
                    yield from ((index, refused(error)) for index in sorted(unfinished))

    def batch(self, jobs: Sequence[Job]) -> Batch:
        """For jobs that have the same end tokens."""
        call, ends, lexicon = self.call, self._ends(jobs[0]), None
        if any(job.grammar for job in jobs):
            lexicon = Lexicon(
                self._tokenizer, self._engine.target.vocab_size, ends, call.skips_special
            )
        work = Work(
            *(jobs, call.samples, call.rule, call.logprobs, np.array(ends, np.int32)),
            top_logprobs=call.top_logprobs,
            processors=call.processors,
            lexicon=lexicon,
        )
        with self._engine.lock:
            return Batch(self._engine, work)

    def _job(self, index: int, prompt: Prompt) -> Job:
        encoded = encode(
            self._tokenizer, prompt, self._engine.target, self.call.template_kwargs[index]
        )
        job = self.call.job(index, *encoded)
        if not self.call.has_seed:
            with self._engine.lock:
                self._repeats.notice(job)
        return job

    def _ends(self, job: Job) -> tuple[int, ...]:
        model, stops = self._engine.target, self.call.stops[job.index]
        given = self.call.eos_ids[job.index]
        # A stop string that is just one special token acts as an end of text.
        more = [index for index, token in self._specials_in(stops).items() if token in stops]
        if given is None:
            more += tokenizers.turn_ends(self._tokenizer, model.eos_ids, job.is_chat)
        own = model.eos_ids if given is None else given.tolist()
        return *own, *(end for end in more if end < model.vocab_size)

    def _run_group(self, jobs: Sequence[Job]) -> Iterator[tuple[int, list[Completion]]]:
        """The rows of a batch share their end tokens, so chats may need one of their own."""
        by_ends = collections.defaultdict(list)
        for job in jobs:
            by_ends[self._ends(job)].append(job)
        for alike in by_ends.values():
            finished: dict[int, dict[int, Completion]] = collections.defaultdict(dict)
            for transcript in self._transcripts(self.batch(alike)):
                if transcript.finish_reason is not None:
                    index = transcript.sample.job.index
                    finished[index][transcript.sample.number] = transcript.completion()
                    if len(finished[index]) == self.call.samples:
                        yield index, [done for _, done in sorted(finished.pop(index).items())]

    def _transcripts(self, batch: Batch) -> Iterator[Transcript]:
        """Runs `batch`, and yields each transcript whenever it has grown or finished."""
        names = drafter_names(batch.setup.drafter)
        unfinished: dict[Sample, Transcript] = {}
        for sample in self._engine.in_turn(batch.run()):
            if sample not in unfinished:
                unfinished[sample] = Transcript(
                    sample,
                    self._text(sample.job),
                    names,
                    self.call.seed(sample.job.index),
                    self._poor_drafts,
                )
            unfinished[sample].catch_up()
            yield unfinished[sample] if sample.running else unfinished.pop(sample)

    def _text(self, job: Job) -> OutputText:
        stops = self.call.stops[job.index]
        hidden = self._specials_in(stops) if self.call.skips_special else {}
        inside = {index: text for index, text in hidden.items() if text not in stops}
        detokenizer = functools.partial(
            tokenizers.detokenizer_after, self._tokenizer, job.ids, self.call.skips_special
        )
        return OutputText(detokenizer, stops, inside)
