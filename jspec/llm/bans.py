"""From `bad_words` and `allowed_token_ids` to the tokens that an answer may not write."""

import numpy as np

from jspec.grammar.constraint import TokenBans
from jspec.text.tokenizer import Tokenizer, encode_text


class BanMaker:
    """Keeps the latest words' tokens, since a server makes a call for each prompt of a request."""

    def __init__(self) -> None:
        self._latest: tuple[Tokenizer | None, tuple[str, ...], list[list[int]]] = None, (), []

    def bans(
        self,
        tokenizer: Tokenizer,
        vocab_size: int,
        bad_words: tuple[str, ...],
        allowed_ids: np.ndarray | None,
    ) -> TokenBans | None:
        if not bad_words and allowed_ids is None:
            return None
        known_tokenizer, known_words, spellings = self._latest
        if known_tokenizer is not tokenizer or known_words != bad_words:
            spellings = _spellings(tokenizer, bad_words)
            self._latest = tokenizer, bad_words, spellings
        phrases = [ids for ids in spellings if ids and max(ids) < vocab_size]
        return TokenBans(vocab_size, allowed_ids, phrases)


def _spellings(tokenizer: Tokenizer, bad_words: tuple[str, ...]) -> list[list[int]]:
    """A word has other tokens after a space than at a text's start."""
    words = {word.lstrip(" ") or word for word in bad_words}
    texts = [*words, *(f" {word}" for word in words)]
    return [list(encode_text(tokenizer, text, False)) for text in texts]
