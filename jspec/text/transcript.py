"""One output as it arrives: its tokens, its text and its statistics."""

import collections
from collections.abc import Sequence

from jspec.engine.rows import Sample, Step
from jspec.text.output_text import OutputText
from jspec.text.poor_drafts import PoorDrafts
from jspec.text.results import Completion, Stats

TARGET, GRAMMAR = "target", "grammar"


class Transcript:
    def __init__(
        self,
        sample: Sample,
        text: OutputText,
        drafters: Sequence[str],
        seed: int | None = None,
        poor_drafts: PoorDrafts | None = None,
    ) -> None:
        self._seed, self._poor_drafts = seed, poor_drafts
        self.sample, self._text, self._drafters = sample, text, (*drafters, GRAMMAR)
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._sources: list[str] = []
        self.steps = 0
        # Keyed by drafter's name, and by depth.
        self._offered: collections.Counter[str | int] = collections.Counter()
        self._accepted: collections.Counter[str | int] = collections.Counter()
        self.finish_reason: str | None = None

    def catch_up(self) -> None:
        """Takes the sample's new steps, and stops it at a stop string."""
        while self.sample.unread and self.finish_reason is None:
            self._add(self.sample.unread.popleft())
        if self.finish_reason is None and not self.sample.running:
            self.finish_reason = self.sample.finish.name.lower()

    def _add(self, step: Step) -> None:
        guessers = [self._drafters[source] for source in step.guessers]
        self.ids += step.tokens
        self._logprobs += step.logprobs
        self._top_logprobs += step.top_logprobs
        self._sources += guessers + [TARGET] * (len(step.tokens) - len(guessers))
        self.steps += 1
        offered = [self._drafters[source] for source in step.offered]
        if self._poor_drafts:
            self._poor_drafts.notice(offered, guessers)
        self._offered.update(offered)
        self._offered.update(range(1, step.depth + 1))
        self._accepted.update([*guessers, *range(1, len(guessers) + 1)])
        if (end := self._text.stop_at(self.ids)) is not None:
            del self.ids[end:], self._logprobs[end:], self._top_logprobs[end:], self._sources[end:]
            self.finish_reason = "stop"
            self.sample.stop()

    def new_text(self) -> str:
        """The text since the last call, less any end that later tokens could still change."""
        return self._text.new_text(self._shown_ids(), finished=self.finish_reason is not None)

    def _shown_ids(self) -> list[int]:
        return self.ids[:-1] if self.finish_reason == "eos" else self.ids

    def completion(self) -> Completion:
        assert self.finish_reason is not None
        rates = {key: self._accepted[key] / offered for key, offered in self._offered.items()}
        names = [key for key in rates if isinstance(key, str)]
        stats = Stats(
            tokens=len(self.ids),
            steps=self.steps,
            drafted=sum(self._offered[name] for name in names),
            accepted=sum(source != TARGET for source in self._sources),
            acceptance_by_depth=tuple(rates[d] for d in range(1, len(rates) - len(names) + 1)),
            acceptance_by_drafter={name: rates[name] for name in names},
            cached_tokens=self.sample.cached_tokens,
            **self.sample.seconds,
        )
        return Completion(
            text=self._text.whole(self._shown_ids()),
            token_ids=self.ids,
            logprobs=self._logprobs,
            finish_reason=self.finish_reason,
            stats=stats,
            sources=self._sources,
            error=self._error() if self.finish_reason == "bad_logits" else None,
            top_logprobs=self._top_logprobs,
            prompt_token_ids=self.sample.job.ids.tolist(),
            seed=self._seed,
        )

    def _error(self) -> str:
        parser, when = self.sample.parser, f"after {len(self.ids)} tokens"
        if parser and parser.error:
            return f"the grammar failed {when}: {parser.error}"
        return f"the model's logits were NaN or infinite {when}, or every token was forbidden"
