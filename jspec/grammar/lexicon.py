"""A tokenizer as llguidance sees it."""

import functools
import re
from collections.abc import Sequence
from typing import Any

from jspec._transformers import import_transformers
from jspec._types import HfTokenizer
from jspec.grammar.source import Grammar, import_llguidance


class Lexicon:
    """A tokenizer's bytes for each of a model's V tokens, and the tokens that end an answer."""

    def __init__(
        self,
        tokenizer: HfTokenizer,
        vocab_size: int,
        eos_ids: Sequence[int],
        skips_special: bool = True,
    ) -> None:
        if not isinstance(tokenizer, import_transformers().PreTrainedTokenizerFast):
            raise TypeError(
                "regex and json_schema need a fast tokenizer from transformers, "
                f"got a {type(tokenizer).__name__}"
            )
        self.ends = tuple(int(end) for end in eos_ids if end >= 0)
        if not self.ends:
            raise ValueError("regex and json_schema need a token to end on: give eos_ids")
        self.words = -(-vocab_size // 32)  # of a mask
        self._tokenizer = _converted(
            tokenizer, max(vocab_size, len(tokenizer)), self.ends, skips_special
        )

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, which may be only part of a character."""
        return self._tokenizer.decode_bytes([token])

    def matcher(self, grammar: Grammar) -> Any:
        """A new llguidance matcher, before the first token."""
        return _compiled(self._tokenizer, grammar).deep_copy()


@functools.lru_cache(maxsize=4)  # converting takes a second
def _converted(
    tokenizer: HfTokenizer, size: int, ends: tuple[int, ...], skips_special: bool
) -> Any:
    """Its text is what a result shows. llguidance would hide any added token such as `<think>`."""
    llguidance, distinct = import_llguidance(), list(dict.fromkeys(ends))
    usual = llguidance.hf.from_tokenizer(tokenizer, size, distinct)
    shown = {
        index: token.content.encode()
        for index, token in tokenizer.added_tokens_decoder.items()
        if usual.is_special_token(index) and index not in ends
        if tokenizer.decode(
            [index], skip_special_tokens=skips_special, clean_up_tokenization_spaces=False
        )
    }
    if not shown:
        return usual
    wrapper = llguidance.TokenizerWrapper(_WithShownTokens(usual, shown))
    return llguidance.LLTokenizer(wrapper, size, distinct)


class _WithShownTokens:
    """What llguidance's `TokenizerWrapper` takes."""

    bos_token_id = None

    def __init__(self, usual: Any, shown: dict[int, bytes]) -> None:
        self._usual, self._ids = usual, {text: index for index, text in shown.items()}
        longest_first = sorted(self._ids, key=len, reverse=True)
        self._any = re.compile(b"(%s)" % b"|".join(map(re.escape, longest_first)))
        ids, self.eos_token_id = range(usual.vocab_size), usual.eos_token
        self.tokens = [shown.get(index) or usual.decode_bytes([index]) for index in ids]
        self.special_token_ids = [n for n in ids if usual.is_special_token(n) and n not in shown]

    def __call__(self, text: bytes) -> list[int]:
        ids: list[int] = []
        for piece in filter(None, self._any.split(text)):
            ids += [self._ids[piece]] if piece in self._ids else self._usual.tokenize_bytes(piece)
        return ids


@functools.lru_cache(maxsize=16)
def _compiled(tokenizer: HfTokenizer, grammar: Grammar) -> Any:
    return import_llguidance().LLMatcher(tokenizer, grammar.source, log_level=0)
