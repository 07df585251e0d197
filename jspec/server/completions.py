"""`/v1/completions`."""

import numpy as np

from jspec._internal._types import JsonObject
from jspec.server import limits
from jspec.server.bodies import CompletionBody
from jspec.server.errors import ApiError
from jspec.server.logprobs import CompletionLogprobs, prompt_logprobs
from jspec.server.reply import Reply
from jspec.server.served import ServedModel
from jspec.server.settings import constraint_of, settings_of
from jspec.server.token_spans import DecodedSpans, TokenSpan, encoded_spans
from jspec.text.results import Delta
from jspec.text.tokenizer import detokenizer_after


class CompletionReply(Reply):
    body: CompletionBody

    def __init__(self, served: ServedModel, body: CompletionBody) -> None:
        super().__init__(served, body, "cmpl", "text_completion")
        if body.choices > limits.MOST_CHOICES:
            message = (
                f"n times the prompts is {body.choices}, over the limit of {limits.MOST_CHOICES}"
            )
            raise ApiError(400, message, "n")
        self._constraint = constraint_of(body)
        self._echoes: list[str] = []
        self._echo_spans: list[list[TokenSpan]] = []
        self._begun: set[int] = set()
        self._logprobs: dict[int, CompletionLogprobs] = {}

    @property
    def has_grammar(self) -> bool:
        return bool(self._constraint)

    @property
    def _top_logprobs(self) -> int:
        return self.body.logprobs or 0

    def _submit_all(self) -> None:
        served, body = self._served, self.body
        prompts = [served.encode_prompt(prompt, body.add_special_tokens) for prompt in body.prompts]
        lengths = list(map(len, prompts))
        prompts = [served.truncated(prompt, body, body.max_tokens) for prompt in prompts]
        budgets = [served.budget_after(prompt, body.max_tokens) for prompt in prompts]
        settings = (
            settings_of(body, served, is_chat=False, has_grammar=self.has_grammar)
            | self._constraint
        )
        if body.logprobs is not None:
            settings["top_logprobs"] = body.logprobs
        self._submit(prompts, budgets, settings, body.logprobs if body.echo else None)
        if body.echo:
            for given, prompt, length in zip(body.prompts, prompts, lengths, strict=True):
                text = given if isinstance(given, str) and len(prompt) == length else None
                self._echoes.append(self._text_of(prompt) if text is None else text)
                if body.logprobs is not None:
                    self._echo_spans.append(self._spans_of(text, prompt))

    def _text_of(self, prompt: np.ndarray) -> str:
        return self._served.text_of(prompt.tolist(), self.body.skip_special_tokens)

    def _spans_of(self, given: str | None, prompt: np.ndarray) -> list[TokenSpan]:
        served, tokens = self._served, prompt.tolist()
        if given is not None:
            return encoded_spans(served.tokenizer, given, tokens, served.bytes_of)
        detokenizer = detokenizer_after(served.tokenizer, prompt[:0], self.body.skip_special_tokens)
        return list(map(DecodedSpans(detokenizer, served.bytes_of).add, tokens))

    def _addition(self, index: int, delta: Delta, text: str) -> JsonObject:
        body, number = self.body, index // self.body.n
        addition: JsonObject = {"text": text}
        if index not in self._begun:
            self._begun.add(index)
            if body.return_token_ids:
                addition["prompt_token_ids"] = self._prompts[number].tolist()
            if body.prompt_logprobs is not None:
                score = self._prompt_scores[number]
                addition["prompt_logprobs"] = prompt_logprobs(
                    self._served, score, body.prompt_logprobs
                )
            if body.echo:
                addition["text"] = self._echoes[number] + text
            if body.logprobs is not None:
                self._logprobs[index] = self._new_logprobs(number)
        if body.logprobs is not None:
            addition["logprobs"] = self._logprobs[index].add(delta, text)
        return addition

    def _new_logprobs(self, number: int) -> CompletionLogprobs:
        served, body, prompt = self._served, self.body, self._prompts[number]
        detokenizer = detokenizer_after(served.tokenizer, prompt, body.skip_special_tokens)
        logprobs = CompletionLogprobs(served, body, detokenizer)
        if body.echo:
            spans, score = self._echo_spans[number], self._prompt_scores[number]
            logprobs.echo(self._echoes[number], spans, score, self._top_logprobs)
        return logprobs
