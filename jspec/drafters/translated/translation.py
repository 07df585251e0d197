"""Tables that turn the target's tokens into a draft model's, and its logits into the target's."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal._pytree import Pytree, static
from jspec.drafters.translated.spelling import Speller
from jspec.drafters.translated.turns import Turn, separators
from jspec.drafters.vocabulary import Vocabulary

START = -1  # in a phrase, the place before a text's first token
ANYTHING = -2  # pads a phrase

Phrases = dict[tuple[int, ...], list[int]]


class Translation(Pytree):
    """Between two tokenizers, for a `TranslatedDraftModel`. Making one takes a few seconds.

    Tokens are matched by their bytes, so either may be byte-level or SentencePiece. If both have a
    chat template, the draft model reads a prompt's turns in its own.

    Args:
        target_tokenizer: a fast tokenizer from transformers, or a `tokenizers.Tokenizer`.
        draft_tokenizer: likewise.
    """

    # An entry is one of the target's tokens or, after those, a phrase of them. Its spelling in the
    # draft's tokens is `pieces[starts[entry] : starts[entry + 1]]`.
    pieces: Array
    starts: Array
    phrases: Array  # [R, L] the longest first
    # A draft token stands for the target's token with which its bytes begin.
    guessed: bytes = static()  # those of the target's, ascending
    columns: Array  # for each of them, one draft token that stands for it
    others: Array  # [2, K] the remaining draft tokens, and the places of theirs in `guessed`
    sizes: tuple[int, int] = static()  # of the two vocabularies, without added tokens

    def __init__(self, target_tokenizer: Any, draft_tokenizer: Any) -> None:
        target = Speller("target_tokenizer", target_tokenizer)
        draft = Speller("draft_tokenizer", draft_tokenizer)
        templates = separators(target_tokenizer), separators(draft_tokenizer)
        phrases = _openings(target, draft) | _turns(target, draft, *templates)
        ordered = sorted(phrases, key=len, reverse=True)
        spellings = _spellings(target, draft) + [phrases[phrase] for phrase in ordered]

        firsts = [spelling[0] for spelling in _spellings(draft, target)]
        guessed, columns, places = np.unique(firsts, return_index=True, return_inverse=True)
        others = np.setdiff1d(np.arange(len(firsts)), columns)
        tables = {
            "pieces": list(itertools.chain.from_iterable(spellings)),
            "starts": np.cumsum([0, *map(len, spellings)]),
            "phrases": [one + (ANYTHING,) * (len(ordered[0]) - len(one)) for one in ordered],
            "columns": columns,
            "others": [others, places[others]],
        }
        self._set(**{name: jax.device_put(np.array(x, np.int32)) for name, x in tables.items()})
        self._set(guessed=guessed.astype(np.int32).tobytes(), sizes=(target.size, draft.size))

    def require_fit(self, side: str, vocab_size: int) -> None:
        """`side` is "target" or "draft"."""
        if vocab_size < (size := self.sizes[side == "draft"]):
            raise ValueError(
                f"the translation's {side} tokenizer has {size} tokens, but that model has only "
                f"{vocab_size}: make it as Translation(target_tokenizer, draft_tokenizer)"
            )

    def vocabulary(self, vocab_size: int) -> Vocabulary:
        """The target's tokens that the draft model can guess."""
        ids = np.frombuffer(self.guessed, np.int32)
        return Vocabulary(ids[ids < vocab_size])

    def logits(self, own: Array, vocab_size: int) -> Array:
        """Over the `vocabulary`, from the draft model's `own`."""

        def at(tokens: Array) -> Array:
            return jnp.take(own, tokens, axis=-1, mode="fill", fill_value=-jnp.inf)

        logits = at(self.columns[: self.vocabulary(vocab_size).size])
        # Unlike a sum, the maximum doesn't depend on the order in which a GPU scatters.
        return logits.at[..., self.others[1]].max(at(self.others[0]), mode="drop")

    def entries(self, tokens: Array) -> Array:
        """Those of single tokens. A model may have more than its tokenizer."""
        return jnp.clip(tokens, 0, self.first_phrase - 1)

    @property
    def first_phrase(self) -> int:
        return len(self.starts) - 1 - len(self.phrases)

    def lengths(self, entries: Array) -> Array:
        return self.starts[entries + 1] - self.starts[entries]

    def spelled(self, entries: Array, lengths: Array, places: Array) -> tuple[Array, Array]:
        """Lays the first `lengths` pieces of `entries` ([E]) end to end, and reads `places`.

        Returns:
            The piece at each place, and the index of its entry, which is E past the end.
        """
        ends = jnp.cumsum(lengths)
        index = jnp.searchsorted(ends, places, side="right", method="compare_all")
        first = (self.starts[entries] - (ends - lengths)).at[index].get(mode="clip")
        return self.pieces.at[first + places].get(mode="clip"), index


def _openings(target: Speller, draft: Speller) -> Phrases:
    """The draft's text begins as its tokenizer would begin it."""
    phrases: Phrases = {(START,): draft.opening}
    return phrases | {(START, *target.opening): draft.opening} if draft.opening else phrases


def _turns(
    target: Speller, draft: Speller, ours: dict[Turn, str], theirs: dict[Turn, str]
) -> Phrases:
    """What the target's chat template writes between messages becomes what the draft's does."""
    phrases: Phrases = {}
    for turn, text in ours.items():
        start = (START,) if turn[0] is None else ()
        if text.strip() and theirs.get(turn):
            # White space before it may share a token with the message's last word.
            for form in text, text.lstrip():
                phrases[(*start, *target.encode(form))] = draft.encode(theirs[turn])
    return phrases


def _spellings(source: Speller, other: Speller) -> list[list[int]]:
    """Each of the `source`'s tokens in the `other`'s."""
    spellings = other.spell(source.texts)
    start = other.end if other.start is None else other.start
    for own, counterpart in (source.start, start), (source.end, other.end):
        if own is not None and counterpart is not None and source.texts[own] not in other.ids:
            spellings[own] = [counterpart]
    return spellings
