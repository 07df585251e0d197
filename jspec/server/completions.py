"""`/v1/completions`."""

import numpy as np

from jspec._types import JsonObject
from jspec.engine.scoring import Pair
from jspec.server import limits
from jspec.server.bodies import CompletionBody
from jspec.server.errors import ApiError, shutting_down
from jspec.server.logprobs import LogprobWriter
from jspec.server.reply import Reply
from jspec.server.served import ServedModel
from jspec.server.settings import constraint_of, settings_of
from jspec.text.results import Delta, Score
from jspec.text.scores import ScoreCancelled, ScoreHandle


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
        self._scoring: list[ScoreHandle] = []
        self._prompt_scores: dict[int, Score] = {}
        self._writers: dict[int, LogprobWriter] = {}  # of the choices that have begun

    @property
    def has_grammar(self) -> bool:
        return bool(self._constraint)

    def _submit_all(self) -> None:
        served, body = self._served, self.body
        prompts = [served.encode(prompt, body.add_special_tokens) for prompt in body.prompts]
        budgets = [served.budget_after(prompt, body.max_tokens) for prompt in prompts]
        settings = (
            settings_of(body, served, is_chat=False, has_grammar=self.has_grammar)
            | self._constraint
        )
        if body.logprobs is not None:
            settings["top_logprobs"] = body.logprobs
            served.prepare_vocabulary()
        for given, prompt, budget in zip(body.prompts, prompts, budgets, strict=True):
            self._submit(prompt, budget, settings)
            if body.echo:
                self._echoes.append(given if isinstance(given, str) else self._text_of(prompt))
            if body.echo and body.logprobs is not None:
                score = ScoreHandle(served.llm._client, Pair(prompt[:1], prompt[1:]), body.logprobs)
                self._scoring.append(score)
                self._own(score)

    def _text_of(self, prompt: np.ndarray) -> str:
        return self._served.text_of(prompt.tolist(), self.body.skip_special_tokens)

    async def _before_first(self, prompt: int) -> None:
        if self._scoring:
            try:
                self._prompt_scores[prompt] = await self._scoring[prompt].result()
            except ScoreCancelled:
                raise shutting_down() from None

    def _addition(self, index: int, delta: Delta, text: str) -> JsonObject:
        body, number = self.body, index // self.body.n
        tokens, tops = delta.token_ids, delta.top_logprobs
        logprobs: list[float | None] = list(delta.logprobs)
        addition: JsonObject = {}
        if index not in self._writers:
            self._writers[index] = LogprobWriter(self._served, body)
            prompt = self._prompts[number].tolist()
            if body.return_token_ids:
                addition["prompt_token_ids"] = prompt
            if body.echo:
                text = self._echoes[number] + text
            if score := self._prompt_scores.get(number):
                tokens, logprobs = prompt + tokens, [None, *score.logprobs, *logprobs]
                tops = [{}, *score.top_logprobs, *tops] if body.logprobs else []
        if body.logprobs is not None:
            addition["logprobs"] = self._writers[index].for_completion(tokens, logprobs, tops)
        return addition | {"text": text}
