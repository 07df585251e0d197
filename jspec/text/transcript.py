"""One output as it arrives: its text, its stop strings and its statistics."""

import collections
from collections.abc import Callable, Sequence

from jspec.decode import Finish, StepInfo
from jspec.text.results import Completion, Stats
from jspec.text.tokenizer import UNFINISHED_CHARACTER

TARGET = "target"


class Transcript:
    def __init__(
        self, decode: Callable[[Sequence[int]], str], stops: Sequence[str], drafters: Sequence[str]
    ) -> None:
        self._decode, self._stops, self._drafters = decode, stops, drafters
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._sources: list[str] = []
        self.steps = 0
        # Keyed by drafter's name, and by depth.
        self._offered: collections.Counter[str | int] = collections.Counter()
        self._accepted: collections.Counter[str | int] = collections.Counter()
        self._streamed = ""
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
        if self._has_stop(len(self.ids)):
            ends = range(len(self.ids) - emitted + 1, len(self.ids) + 1)
            end = next(filter(self._has_stop, ends))
            del self.ids[end:], self._logprobs[end:], self._sources[end:]
            self.finish_reason = "stop"

    def finish(self, reason: Finish) -> None:
        if self.finish_reason is None and reason != Finish.RUNNING:
            self.finish_reason = reason.name.lower()

    def _has_stop(self, length: int) -> bool:
        text = self._decode(self.ids[:length]) if self._stops else ""
        return any(stop in text for stop in self._stops)

    def _text(self) -> str:
        text = self._decode(self.ids[:-1] if self.finish_reason == "eos" else self.ids)
        return text[: min((text.find(stop) for stop in self._stops if stop in text), default=None)]

    def new_text(self) -> str:
        """The text since the last call, less any end that later tokens could still change."""
        text = self._text()
        if self.finish_reason is None:
            text = text.rstrip(UNFINISHED_CHARACTER)
            starts = (stop[:n] for stop in self._stops for n in range(1, len(stop)))
            held = max((len(start) for start in starts if text.endswith(start)), default=0)
            text = text[: len(text) - held]
        piece = text[len(self._streamed) :]
        self._streamed += piece
        return piece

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
        return Completion(
            self._text(), self.ids, self._logprobs, self.finish_reason, stats, self._sources, error
        )
