"""One output as it arrives: its tokens, its text and its statistics."""

import collections
import dataclasses
from collections.abc import Callable

import numpy as np

from jspec.engine.request import EngineRequest, StepRecord
from jspec.llm.poor_drafts import PoorDrafts
from jspec.llm.step_trees import trees_of
from jspec.text.output_text import OutputText
from jspec.text.results import TARGET, Completion, Delta, Stats
from jspec.text.trees import DraftTrees


class Transcript:
    """`spell` gives a token's text in the trees, for a request that keeps its drafts.

    Attributes:
        exception: what `result` will raise.
    """

    def __init__(
        self,
        request: EngineRequest,
        text: OutputText,
        seed: int | None = None,
        poor_drafts: PoorDrafts | None = None,
        spell: Callable[[int], str] = "<{}>".format,
    ) -> None:
        self.request, self._text, self.seed, self._poor_drafts = request, text, seed, poor_drafts
        self.ids: list[int] = []
        self._logprobs: list[float] = []
        self._top_logprobs: list[dict[int, float]] = []
        self._kept_tokens: list[np.ndarray] = []
        self._sources: list[str] = []
        self._weight_versions: list[int] = []
        self.steps, self._spell = 0, spell
        self._kept_steps: list[StepRecord] = []
        # Keyed by drafter's name, and by depth.
        self._offered: collections.Counter[str | int] = collections.Counter()
        self._accepted: collections.Counter[str | int] = collections.Counter()
        self.finish_reason: str | None = None
        self.exception: BaseException | None = None
        self._reported: tuple[int, str | None] = 0, None  # the tokens and ending in deltas so far

    def catch_up(self) -> None:
        """Takes the request's new steps, and ends it at a stop string. It raises nothing."""
        request = self.request
        reason = request.finish_reason  # first, since another thread may add steps meanwhile
        try:
            while request.unread and self.finish_reason is None:
                self._add(request.unread.popleft())
        except Exception as error:  # the tokenizer may be the user's own
            self.finish_reason, self.exception = "error", error
            request.finish("error")
        if self.finish_reason is None and reason is not None:
            self.finish_reason, self.exception = reason, request.error

    def cancel(self) -> None:
        self.catch_up()
        self.finish_reason = self.finish_reason or "cancelled"

    def _add(self, step: StepRecord) -> None:
        self.ids += step.tokens
        self._logprobs += step.logprobs
        self._top_logprobs += step.top_logprobs
        self._kept_tokens += step.kept_tokens
        self._sources += [*step.guessers, *[TARGET] * (len(step.tokens) - len(step.guessers))]
        self._weight_versions += [step.weight_version] * len(step.tokens)
        self.steps += 1
        if self.request.keeps_drafts:
            self._kept_steps.append(step)
        if step.offered:
            self._count_drafts(step)
        if (end := self._text.stop_at(self.ids)) is not None:
            del self.ids[end:], self._logprobs[end:], self._top_logprobs[end:]
            del self._sources[end:], self._weight_versions[end:], self._kept_tokens[end:]
            self.finish_reason = "stop"
            self.request.finish("stop")

    def _count_drafts(self, step: StepRecord) -> None:
        if self._poor_drafts:
            self._poor_drafts.notice(step.offered, step.guessers)
        self._offered.update([*step.offered, *range(1, step.depth + 1)])
        self._accepted.update([*step.guessers, *range(1, len(step.guessers) + 1)])

    def new_text(self) -> str:
        """The text since the last call, less any end that later tokens could still change."""
        return self._text.new_text(self._shown_ids(), finished=self.finish_reason is not None)

    def next_delta(self, sample: int) -> Delta | None:
        """None if nothing has happened since the last one, or if the request has failed."""
        reached = len(self.ids), self.finish_reason
        if self.exception or reached == self._reported:
            return None
        new, self._reported = slice(self._reported[0], None), reached
        return Delta(
            sample=sample,
            text=self.new_text(),
            token_ids=self.ids[new],
            logprobs=self._logprobs[new],
            top_logprobs=self._top_logprobs[new],
            weight_versions=self._weight_versions[new],
            finish_reason=self.finish_reason,
            stop_string=self._text.stop_string,
        )

    def _shown_ids(self) -> list[int]:
        return self.ids[:-1] if self.finish_reason == "eos" else self.ids

    def result(self) -> Completion:
        assert self.finish_reason is not None
        if self.exception:
            raise self.exception
        rates = {key: self._accepted[key] / offered for key, offered in self._offered.items()}
        names = [key for key in rates if isinstance(key, str)]
        most = self.request.kept_tokens
        stats = Stats(
            tokens=len(self.ids),
            steps=self.steps,
            drafted=sum(self._offered[name] for name in names),
            accepted=sum(source != TARGET for source in self._sources),
            acceptance_by_depth=tuple(rates[d] for d in range(1, len(rates) - len(names) + 1)),
            acceptance_by_drafter={name: rates[name] for name in names},
            cached_tokens=self.request.cached_tokens or 0,
            **dataclasses.asdict(self.request.timings),
        )
        return Completion(
            text=self._text.whole(self._shown_ids()),
            token_ids=self.ids,
            logprobs=self._logprobs,
            finish_reason=self.finish_reason,
            stats=stats,
            sources=self._sources,
            error=self._error() if self.finish_reason == "error" else None,
            top_logprobs=self._top_logprobs,
            prompt_token_ids=self.request.prompt.tolist(),
            seed=self.seed,
            weight_versions=self._weight_versions,
            draft_trees=self._trees(),
            routed_experts=self._routed_experts(),
            kept_tokens=np.array(self._kept_tokens, np.int32).reshape(-1, most) if most else None,
        )

    def _routed_experts(self) -> np.ndarray | None:
        log, fed = self.request.routes, len(self.request.prompt) + len(self.ids) - 1
        return log.first(fed if self.ids else 0) if log else None

    def _trees(self) -> DraftTrees | None:
        if not self.request.keeps_drafts:
            return None
        return trees_of(self._kept_steps, int(self.request.prompt[-1]), len(self.ids), self._spell)

    def failure(self, error: Exception) -> Completion:
        """In place of the result that raised `error`, with the tokens so far."""
        self.finish_reason, self.exception = "error", None
        try:
            return dataclasses.replace(self.result(), error=describe(error))
        except Exception:  # the tokenizer is what fails
            so_far = self.ids, self._logprobs, "error", Stats(), self._sources
            return Completion("", *so_far, describe(error), draft_trees=self._trees())

    def _error(self) -> str:
        constraint, when = self.request.constraint, f"after {len(self.ids)} tokens"
        if constraint and constraint.parser and constraint.parser.error:
            return f"the grammar failed {when}: {constraint.parser.error}"
        return f"the model's logits were NaN or infinite {when}, or every token was forbidden"


def describe(error: Exception) -> str:
    """Never empty, since programs ask `if result.error`."""
    return str(error) or type(error).__name__
