"""One output as it arrives: its tokens, its text and its statistics."""

import collections
from collections.abc import Sequence

from jspec.decode import Finish, StepInfo
from jspec.text.output_text import OutputText
from jspec.text.results import Completion, Stats

TARGET = "target"


class Transcript:
    def __init__(self, text: OutputText, drafters: Sequence[str]) -> None:
        self._text, self._drafters = text, drafters
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._sources: list[str] = []
        self.steps = 0
        # Keyed by drafter's name, and by depth.
        self._offered: collections.Counter[str | int] = collections.Counter()
        self._accepted: collections.Counter[str | int] = collections.Counter()
        self.seconds: dict[str, float] = collections.defaultdict(float)  # by field of Stats
        self.finish_reason: str | None = None

    def add(self, step: StepInfo, depth: int) -> None:
        """Takes one row of one step, whose tree was `depth` deep."""
        if self.finish_reason is not None:
            return
        emitted, accepted = int(step.emitted), int(step.accepted)
        guessers = [
            self._drafters[int(step.sources[n])] for n in step.verdict.indices[1 : accepted + 1]
        ]
        self.ids += step.tokens[:emitted].tolist()
        self._logprobs += step.logprobs[:emitted].tolist()
        self._sources += guessers + [TARGET] * (emitted - accepted)
        self.steps += 1
        self._offered.update([self._drafters[source] for source in step.sources if source >= 0])
        self._offered.update(range(1, depth + 1))
        self._accepted.update([*guessers, *range(1, accepted + 1)])
        if (end := self._text.stop_at(self.ids)) is not None:
            del self.ids[end:], self._logprobs[end:], self._sources[end:]
            self.finish_reason = "stop"

    def finish(self, reason: Finish) -> None:
        if self.finish_reason is None and reason != Finish.RUNNING:
            self.finish_reason = reason.name.lower()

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
            **self.seconds,
        )
        error = None
        if self.finish_reason == "bad_logits":
            error = f"the model's logits were NaN or infinite after {len(self.ids)} tokens"
        text = self._text.whole(self._shown_ids())
        return Completion(
            text, self.ids, self._logprobs, self.finish_reason, stats, self._sources, error
        )
