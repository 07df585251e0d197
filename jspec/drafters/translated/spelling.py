"""The bytes that a tokenizer's tokens stand for, and how it would write another's tokens."""

import copy
import re
from collections.abc import Sequence
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")  # SentencePiece's
# Byte-level vocabularies show printable bytes as themselves, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_HIDDEN = sorted(set(range(256)) - set(_PRINTABLE))
_SHOWN_BYTES = {chr(x): x for x in _PRINTABLE} | {chr(256 + n): x for n, x in enumerate(_HIDDEN)}


class Speller:
    """A tokenizer from transformers or `tokenizers`.

    Attributes:
        texts: by id, the bytes of each token in the middle of a text.
        ids: by its bytes, each token.
        size: of its vocabulary, without added tokens.
        start: the token that begins a text, or None.
        end: the one that ends a text or a turn, or None.
    """

    def __init__(self, name: str, tokenizer: Any) -> None:
        self._backend = getattr(tokenizer, "backend_tokenizer", tokenizer)
        if not hasattr(self._backend, "get_added_tokens_decoder"):
            raise TypeError(
                f"{name} must be a fast tokenizer from transformers or a tokenizers.Tokenizer, "
                f"got a {type(tokenizer).__name__}"
            )
        if self._backend.padding or self._backend.truncation:
            self._backend = copy.deepcopy(self._backend)
            self._backend.no_padding()
            self._backend.no_truncation()
        self.size: int = self._backend.get_vocab_size(with_added_tokens=False)
        self.start: int | None = getattr(tokenizer, "bos_token_id", None)
        self.end: int | None = getattr(tokenizer, "eos_token_id", None)
        self._unknown: int = getattr(tokenizer, "unk_token_id", None) or 0

        by_id = {index: piece for piece, index in self._backend.get_vocab().items()}
        pieces = [by_id.get(index, "") for index in range(max(by_id) + 1)]
        self.texts = self._texts_of(pieces)
        # Of two tokens with the same bytes, a tokenizer writes the one that is no fallback.
        ranked = sorted(by_id, key=lambda n: (bool(_BYTE_TOKEN.fullmatch(pieces[n])), n))
        self.ids = {self.texts[n]: n for n in reversed(ranked) if self.texts[n]}

    @property
    def opening(self) -> list[int]:
        """What it puts before any text."""
        encoded = self._backend.encode("a")
        return encoded.ids[: [*encoded.special_tokens_mask, 0].index(0)]

    def encode(self, text: str) -> list[int]:
        return self._backend.encode(text, add_special_tokens=False).ids

    def spell(self, texts: Sequence[bytes]) -> list[list[int]]:
        """At least one token for each of `texts`, as it would stand in the middle of a text."""
        spelled = {text: [self.ids[text]] for text in texts if text in self.ids}
        others = [text for text in texts if text not in spelled]
        readable = [text.decode(errors="ignore") for text in others]
        encoded = self._backend.encode_batch_fast(readable, add_special_tokens=False)
        for text, ids in zip(others, (one.ids for one in encoded), strict=True):
            # It may have added a space or changed a letter, and it can't take half a character.
            is_exact = b"".join(self.texts[token] for token in ids) == text
            spelled[text] = (ids if is_exact else self._longest_first(text)) or [self._unknown]
        return [spelled[text] for text in texts]

    def _longest_first(self, text: bytes) -> list[int]:
        """Leaves out what it has no token for, but for white space, which becomes a blank."""
        ids: list[int] = []
        while text:
            size = next((n for n in range(len(text), 0, -1) if text[:n] in self.ids), 0)
            if size:
                ids.append(self.ids[text[:size]])
            elif text[:1].isspace() and b" " in self.ids:
                ids.append(self.ids[b" "])
            text = text[size or 1 :]
        return ids

    def _texts_of(self, pieces: list[str]) -> list[bytes]:
        """Each is decoded after a word, since a decoder drops the space at a text's start."""
        word = self.encode("a")[-1:]
        skipped = len(self._backend.decode(word, skip_special_tokens=False))
        pairs = [[*word, index] for index in range(len(pieces))]
        decoded = self._backend.decode_batch(pairs, skip_special_tokens=False)
        texts = [
            _bytes_of(*both) for both in zip(pieces, (x[skipped:] for x in decoded), strict=True)
        ]
        for index, token in self._backend.get_added_tokens_decoder().items():
            if token.special:
                texts[index] = token.content.encode()
        return texts


def _bytes_of(piece: str, decoded: str) -> bytes:
    """Only its name in the vocabulary tells the bytes of a token that splits a character."""
    if found := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(found[1])
    if "\N{REPLACEMENT CHARACTER}" in decoded and _SHOWN_BYTES.keys() >= set(piece):
        return bytes(_SHOWN_BYTES[character] for character in piece)
    return decoded.encode()
