"""A tokenizer as llguidance sees it."""

import functools
import re
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from jspec._internal._transformers import import_transformers
from jspec._internal._types import HfTokenizer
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
        # Converting holds the GIL, so all end tokens share one conversion, with the usual one.
        usual_end = self.ends[0] if tokenizer.eos_token_id is None else tokenizer.eos_token_id
        size = max(vocab_size, len(tokenizer))
        self._tokenizer = _converted(tokenizer, size, usual_end, skips_special)
        never_text = {usual_end, *tokenizer.added_tokens_decoder.keys() & self.ends}
        self._text_bits, self._end_bits = ~self._bits_of(never_text), self._bits_of(self.ends)

    def with_own_ends(self, bits: np.ndarray, may_end: bool) -> np.ndarray:
        """From a matcher's mask."""
        text = bits[: self.words] & self._text_bits
        return text | self._end_bits if may_end else text

    def bytes_of(self, token: int) -> bytes:
        """A token's bytes, which may be only part of a character."""
        return self._tokenizer.decode_bytes([token])

    def matcher(self, grammar: Grammar) -> Any:
        """A new llguidance matcher, before the first token."""
        return _compiled(self._tokenizer, grammar).deep_copy()

    def _bits_of(self, tokens: Collection[int]) -> np.ndarray:
        bits = np.zeros(self.words, np.uint32)
        for token in (token for token in tokens if token < 32 * self.words):
            bits[token // 32] |= np.uint32(1 << token % 32)
        return bits


@functools.lru_cache(maxsize=4)  # converting takes a second
def _converted(tokenizer: HfTokenizer, size: int, end: int, skips_special: bool) -> Any:
    """Its text is what a result shows. llguidance would hide any added token such as `<think>`."""
    llguidance = import_llguidance()
    usual = llguidance.hf.from_tokenizer(tokenizer, size, end)
    shown = {
        index: token.content.encode()
        for index, token in tokenizer.added_tokens_decoder.items()
        if usual.is_special_token(index) and index != end
        if tokenizer.decode(
            [index], skip_special_tokens=skips_special, clean_up_tokenization_spaces=False
        )
    }
    if not shown:
        return usual
    wrapper = llguidance.TokenizerWrapper(_WithShownTokens(usual, shown))
    return llguidance.LLTokenizer(wrapper, size, end)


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
