"""One call of an `LLM`, from prompts to requests, and from those to completions."""

import collections
import contextlib
import dataclasses
import functools
from collections.abc import Collection, Generator, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jspec._internal._memory import RequestTooLong
from jspec.decode.stepping import check_options
from jspec.engine.layout import engine_model
from jspec.engine.models import Models
from jspec.engine.passes.paged import reads_pages
from jspec.engine.passes.routes import RouteLog, routes_shape
from jspec.engine.request import BatchKey, EngineRequest
from jspec.grammar import Lexicon
from jspec.llm.bans import BanMaker
from jspec.llm.call import Call
from jspec.llm.client import EngineClient
from jspec.llm.handle import RequestHandle
from jspec.llm.poor_drafts import PoorDrafts
from jspec.llm.thinking import Thinking
from jspec.llm.transcript import Transcript, describe
from jspec.models.attention.cache import has_only_slots
from jspec.text import tokenizer as tokenizers
from jspec.text.output_text import OutputText
from jspec.text.padding import Padding
from jspec.text.progress import progress_bar
from jspec.text.prompts import EncodedPrompt, ModelLimits, Prompt, encode, padding_of
from jspec.text.results import CUT_SHORT, Completion, Stats, error_in, raise_failures
from jspec.text.tokenizer import Tokenizer


class Completer:
    """Runs the prompts of one `call`."""

    def __init__(
        self,
        client: EngineClient,
        tokenizer: Tokenizer,
        call: Call,
        poor_drafts: PoorDrafts,
        ban_maker: BanMaker,
    ) -> None:
        self._client, self._tokenizer, self.call = client, tokenizer, call
        self._poor_drafts = poor_drafts
        self._specials_in = functools.cache(
            functools.partial(tokenizers.special_tokens_in, tokenizer)
        )
        self._spell = functools.cache(functools.partial(tokenizers.token_text, tokenizer))
        models = client.models()
        target = models.target  # which isn't kept, so that a long call doesn't keep old weights
        self._limits = ModelLimits(target.vocab_size, target.max_length, target.eos_ids)
        self._is_recurrent = not has_only_slots(target)
        call.require_fit(target.vocab_size)
        self._bans = ban_maker.bans(tokenizer, target.vocab_size, call.bad_words, call.allowed_ids)
        self._routes_shape = _require_routes(models) if call.returns_routes else None
        speculation = models.speculation_for(call.rule)
        drafter = speculation.drafter if speculation else None
        check_options(target, drafter, call.rule, 1, call.logprobs, call.top_logprobs, "jnp")
        self._key = BatchKey(call.rule, call.processors)
        # Under other rules, a drafter with a state makes a request's tokens depend on its batch.
        chosen = models.speculation
        is_stateless = chosen is None or chosen.automatic or chosen.scheduler == 0
        if self._key.drafts_shape_output and not is_stateless:
            self._key = dataclasses.replace(self._key, owner=call.identity)

    def submit(self, prompt: Prompt) -> RequestHandle[Any]:
        return self._started(self._one_prompt(prompt))

    def stream(self, prompt: Prompt) -> Generator[str, None, Completion]:
        """Refuses a bad prompt at once, and starts when the first piece is asked for."""
        requests = self._one_prompt(prompt)

        def pieces() -> Generator[str, None, Completion]:
            handle = self._started(requests)
            try:
                yield from handle
            finally:
                handle.cancel()
            if self.call.raises:
                raise_failures({0: handle.result()}, 1, CUT_SHORT)
            return handle.result()

        return pieces()

    def generate(self, prompts: Sequence[Prompt], is_alone: bool, failures: Collection[str]) -> Any:
        """`failures` are the finish reasons that raise."""
        call = self.call
        finished = self._completed(prompts, (), strict=is_alone and call.raises)
        results = {index: samples if call.n else samples[0] for index, samples in finished}
        if call.raises:
            raise_failures(results, len(prompts), failures)
        ordered = [results[index] for index in range(len(prompts))]
        return ordered[0] if is_alone else ordered

    def as_completed(
        self, prompts: Sequence[Prompt], skip: Collection[int]
    ) -> Iterator[tuple[int, Any]]:
        failed = {}
        with contextlib.closing(self._completed(prompts, skip, strict=False)) as finished:
            for index, samples in finished:
                result = samples if self.call.n else samples[0]
                if self.call.raises and error_in(result):
                    failed[index] = result
                else:
                    yield index, result
        raise_failures(failed, len(prompts))

    def warm_up(self) -> None:
        """For calls with these settings, for those with none, and for both together."""
        self._client.warm_up(
            self._requests(0, EncodedPrompt(np.zeros(1, np.int32), is_chat=False))[0]
        )

    def _completed(
        self, prompts: Sequence[Prompt], skip: Collection[int], strict: bool
    ) -> Generator[tuple[int, list[Completion]], None, None]:
        """Each prompt's index and samples, as it finishes. If `strict`, a failure raises."""
        places: dict[EngineRequest, tuple[int, int]] = {}
        padding = padding_of(self._tokenizer, self._limits, prompts)
        for index in (index for index in range(len(prompts)) if index not in skip):
            try:
                encoded = self._encoded(index, prompts[index], padding)
            except (TypeError, ValueError) as error:
                if strict:
                    raise
                yield index, [_refused(error)] * self.call.samples
            else:
                samples = enumerate(self._requests(index, encoded))
                places |= {request: (index, number) for number, request in samples}

        finished: dict[int, dict[int, Completion]] = collections.defaultdict(dict)
        transcripts = {one: self._transcript(one, index) for one, (index, _) in places.items()}
        shortest = min((request.most_tokens for request in places), default=0)
        with progress_bar(len(places) // self.call.samples, "prompt", self.call.progress) as bar:
            for request in self._client.as_done(list(places), lambda x: transcripts[x].catch_up()):
                (index, number), transcript = places.pop(request), transcripts.pop(request)
                try:
                    finished[index][number] = transcript.result()
                except Exception as error:
                    if strict or not self._is_its_own(error, request, shortest):
                        raise
                    finished[index][number] = transcript.failure(error)
                if len(finished[index]) == self.call.samples:
                    bar.update()
                    yield index, [one for _, one in sorted(finished.pop(index).items())]

    def _is_its_own(self, error: Exception, request: EngineRequest, shortest: int) -> bool:
        """Whether the error concerns only this prompt. One that would fail them all is raised."""
        if isinstance(error, MemoryError):
            return isinstance(error, RequestTooLong) or request.most_tokens > 2 * shortest
        in_a_callback = self.call.processors.members and isinstance(
            error, jax.errors.JaxRuntimeError
        )
        return bool(in_a_callback) or request.error is None  # then it was the tokenizer

    def _one_prompt(self, prompt: Prompt) -> list[EngineRequest]:
        requests = self._requests(0, self._encoded(0, prompt))
        _ = requests[0].constraint  # a slow grammar is compiled here, where it holds up nobody
        return requests

    def _started(self, requests: list[EngineRequest]) -> RequestHandle[Any]:
        transcripts = [self._transcript(request, 0) for request in requests]
        handle: RequestHandle[Any] = RequestHandle(
            self._client, transcripts, self.call.n is not None, self.call.raises
        )
        try:
            self._client.add(requests)
        except KeyboardInterrupt:
            handle.cancel()
            raise
        return handle

    def _encoded(self, index: int, prompt: Prompt, padding: Padding | None = None) -> EncodedPrompt:
        template_kwargs = self.call.template_kwargs[index]
        return encode(self._tokenizer, prompt, self._limits, template_kwargs, padding)

    def _requests(self, index: int, prompt: EncodedPrompt) -> list[EngineRequest]:
        ends = self._ends(index, prompt.is_chat)
        constraints = self._constraints(index, prompt.ids, ends)
        resume_at = self._last_turn(prompt.ids) if prompt.is_chat and self._is_recurrent else 0
        requests = self.call.requests(
            index, prompt.ids, self._key, ends, resume_at=resume_at, **constraints
        )
        for request in requests:
            request.routes = self._routes_shape and RouteLog(self._routes_shape)
        return requests

    def _constraints(self, index: int, prompt: np.ndarray, ends: tuple[int, ...]) -> dict[str, Any]:
        """As fields of an `EngineRequest`."""
        call, tokenizer = self.call, self._tokenizer
        grammar, budget, skips_special = call.grammars[index], None, call.skips_special
        if (tokens := call.thinking_budgets[index]) is not None:
            thinking = Thinking(tokenizer, prompt, call.template_kwargs[index])
            budget, grammar = thinking.budget(tokens, grammar), grammar and thinking.before(grammar)
            skips_special &= not (budget and thinking.has_special_markers)
        size = self._limits.vocab_size
        lexicon = Lexicon(tokenizer, size, ends, skips_special) if grammar else None
        return {
            "grammar": grammar,
            "lexicon": lexicon,
            "bans": self._bans,
            "thinking_budget": budget,
        }

    def _last_turn(self, ids: np.ndarray) -> int:
        """Where a chat's last turn begins. A template may write the rest otherwise next time."""
        marks = np.flatnonzero(np.isin(ids, self._special_ids))
        return int(marks[-1]) + 1 if len(marks) else 0

    @functools.cached_property
    def _special_ids(self) -> list[int]:
        return list(tokenizers.special_tokens(self._tokenizer))

    def _ends(self, index: int, is_chat: bool) -> tuple[int, ...]:
        model, stops, given = self._limits, self.call.stops[index], self.call.eos_ids[index]
        # A stop string that is just one special token acts as an end of text.
        more = [index for index, token in self._specials_in(stops).items() if token in stops]
        if given is None:
            more += tokenizers.turn_ends(self._tokenizer, model.eos_ids, is_chat)
        own = model.eos_ids if given is None else given.tolist()
        return *own, *(end for end in more if end < model.vocab_size)

    def _transcript(self, request: EngineRequest, index: int) -> Transcript:
        stops, skips_special = self.call.stops[index], self.call.skips_special
        hidden = self._specials_in(stops) if skips_special else {}
        inside = {index: text for index, text in hidden.items() if text not in stops}
        detokenizer = functools.partial(
            tokenizers.detokenizer_after, self._tokenizer, request.prompt, skips_special
        )
        new_condition = self.call.new_end_condition
        text = OutputText(detokenizer, stops, inside, new_condition() if new_condition else None)
        return Transcript(request, text, self.call.seed(index), self._poor_drafts, self._spell)


def _require_routes(models: Models) -> tuple[int, int]:
    if (shape := routes_shape(models.target)) is None or not reads_pages(engine_model(models)):
        raise ValueError(
            "return_routed_experts needs a mixture of experts from jspec.models.load, with no "
            "layer or observer of your own"
        )
    return shape


def _refused(error: Exception) -> Completion:
    return Completion("", [], [], "error", Stats(), [], describe(error))
