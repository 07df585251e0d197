"""From `thinking_token_budget` and a prompt to what the engine holds an answer to."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from jspec._internal._types import HfTokenizer
from jspec.grammar import Grammar
from jspec.grammar.constraint import ThinkingBudget
from jspec.text import tokenizer as tokenizers
from jspec.text.chat.formats import AnswerFormat
from jspec.text.chat.template import source_of


class Thinking:
    """How the model may think after one prompt.

    Attributes:
        has_special_markers: whether a grammar needs special tokens to spell a thought.
    """

    def __init__(
        self, tokenizer: HfTokenizer, prompt: np.ndarray, template_kwargs: Mapping[str, Any]
    ) -> None:
        form = AnswerFormat.of(source_of(tokenizer, template_kwargs))
        if form.thought is None:
            raise ValueError(
                "thinking_token_budget needs a model that thinks, and this one's chat template "
                "has no thought that jspec knows"
            )
        self._tokenizer, self._thought = tokenizer, form.thought
        opening, closing = form.thought.opening, form.thought.closing
        self.has_special_markers = bool(tokenizers.special_tokens_in(tokenizer, [opening, closing]))
        turn = _last_turn(tokenizer, prompt, opening + closing)
        self._is_open = turn.rfind(opening) > turn.rfind(closing)
        self._is_over = turn.rstrip().endswith(closing)

    def budget(self, tokens: int, grammar: Grammar | None) -> ThinkingBudget | None:
        if self._is_over:
            return None
        thought, endings = self._thought, [self._thought.closing]
        if grammar and grammar.start_of_call:
            endings.append(grammar.start_of_call)
        closing = tokenizers.encode_text(self._tokenizer, thought.padding + thought.closing, False)
        spell = _spelling_of(self._tokenizer)
        return ThinkingBudget(tokens, self._is_open, thought.opening, endings, closing, spell)

    def before(self, grammar: Grammar) -> Grammar:
        """`grammar`, for what follows the thought."""
        if self._is_over or grammar.has_thought:
            return grammar
        opening = "" if self._is_open else self._thought.opening
        return grammar.after_thought(opening, self._thought.closing)


def _last_turn(tokenizer: HfTokenizer, prompt: np.ndarray, markers: str) -> str:
    """The text after the template's last token of its own, since users may write anything."""
    added = tokenizer.added_tokens_decoder.items()
    marks = [token for token, one in added if one.content.strip() and one.content not in markers]
    start = np.flatnonzero(np.isin(prompt, marks)).max(initial=-1) + 1
    return tokenizer.decode(prompt[start:].tolist())


@functools.lru_cache(maxsize=4)
def _spelling_of(tokenizer: HfTokenizer) -> Callable[[int], str]:
    return functools.cache(functools.partial(tokenizers.token_text, tokenizer))
