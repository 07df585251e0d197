"""A row's text in the draft model's tokens, of which it keeps the beginning and the end."""

from typing import Self

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _control
from jspec._internal._pytree import Pytree
from jspec.drafters.protocol import Request
from jspec.drafters.translated.translation import ANYTHING, START, Translation

_AT_ONCE = 64  # of the target's tokens


class OwnText(Pytree):
    """The first quarter of the window stays. When the rest is full, its older half is dropped.

    So what it holds follows from the text alone, whatever the steps in which that arrived.

    Attributes:
        tokens: [B, window].
        count: [B] the draft's tokens so far, dropped ones included.
        read: [B] how many of the target's tokens those spell, or START.
    """

    tokens: Array
    count: Array
    read: Array

    @classmethod
    def empty(cls, batch: int, window: int) -> Self:
        none = jnp.zeros(batch, jnp.int32)
        return cls(jnp.zeros((batch, window), jnp.int32), none, none + START)

    @property
    def head(self) -> int:
        """How many leading tokens always stay."""
        return self.tokens.shape[-1] // 4

    @property
    def dropped(self) -> Array:
        window = self.tokens.shape[-1]
        stride = (window - self.head) // 2
        return -(-jnp.maximum(self.count - window, 0) // stride) * stride

    @property
    def lengths(self) -> Array:
        return self.count - self.dropped

    def following(self, request: Request, translation: Translation) -> Self:
        """With all the text of the active rows."""
        context = request.context
        ends = jnp.where(request.active, context.lengths, START)
        extended = jax.vmap(OwnText._extended, (0, None, 0, 0, 0))
        return _control.while_loop(
            lambda text: (text.read < ends).any(),
            lambda text: extended(text, translation, context.tokens, context.prompt_lengths, ends),
            self,
        )

    def _extended(self, translation: Translation, text: Array, prompt: Array, end: Array) -> Self:
        """For one row, by the next few of its `text` before `end`."""
        places = self.read + jnp.arange(_AT_ONCE, dtype=jnp.int32)
        entries, spans = _entries_at(places, translation, text, prompt)
        reach = jax.lax.cummax(jnp.where(places < end, places + spans, self.read))
        is_new = (places < end) & (places >= jnp.append(self.read, reach[:-1]))
        lengths = jnp.where(is_new, translation.lengths(entries), 0)
        after = self.replace(count=self.count + lengths.sum(dtype=jnp.int32), read=reach[-1])

        slots = jnp.arange(len(self.tokens), dtype=jnp.int32)
        is_tail = slots >= self.head
        wanted = slots + is_tail * after.dropped
        old = self.tokens.at[wanted - is_tail * self.dropped].get(mode="clip")
        new, _ = translation.spelled(entries, lengths, wanted - self.count)
        return after.replace(tokens=jnp.where(wanted < self.count, old, new))


def _entries_at(
    places: Array, translation: Translation, text: Array, prompt_length: Array
) -> tuple[Array, Array]:
    """The longest phrase of the prompt that begins at each place, or else the token there.

    Also returns how many tokens each spans.
    """
    phrases = translation.phrases
    ahead = places[:, None] + jnp.arange(phrases.shape[1], dtype=jnp.int32)[None]
    tokens = jnp.where(ahead == START, START, text.at[ahead].get(mode="clip"))
    seen = jnp.where(ahead < prompt_length, tokens, ANYTHING)
    matches = ((seen[:, None] == phrases[None]) | (phrases == ANYTHING)[None]).all(2)
    is_phrase, phrase = matches.any(1), matches.argmax(1).astype(jnp.int32)
    spans = (phrases != ANYTHING).sum(1, dtype=jnp.int32)[phrase]
    return (
        jnp.where(is_phrase, translation.first_phrase + phrase, translation.entries(tokens[:, 0])),
        jnp.where(is_phrase, spans, 1),
    )
