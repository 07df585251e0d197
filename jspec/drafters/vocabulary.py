"""A draft network's reduced vocabulary: the subset of the target's tokens that it scores."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _checks, _control
from jspec._internal._checks import Numbers
from jspec.drafters.protocol import Request


def packed_ids(vocabulary: Numbers | None) -> bytes:
    """A user's token ids, checked, in a form that can be a static field. None is empty."""
    if vocabulary is None:
        return b""
    ids = np.asarray(_checks.integers("vocabulary", vocabulary))
    if ids.ndim != 1 or not len(ids):
        raise ValueError(f"vocabulary must be a flat list of token ids, got shape {ids.shape}")
    _checks.require("vocabulary", ids, lambda ids: ids >= 0, "token ids, from 0")
    return np.unique(ids).astype(np.int32).tobytes()


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """Logits keep the reduced size where they can, since top-k is much of a head's cost."""

    ids: np.ndarray | None = None  # ascending; None is every token

    @classmethod
    def unpacked(cls, packed: bytes, vocab_size: int | None = None) -> "Vocabulary":
        """From what `packed_ids` gave. It must fit the target's `vocab_size`, if that is known."""
        ids = np.frombuffer(packed, np.int32) if packed else None
        if ids is not None and vocab_size is not None and ids[-1] >= vocab_size:
            raise ValueError(f"vocabulary has the id {ids[-1]}, which the target lacks")
        return cls(ids)

    @property
    def size(self) -> int | None:
        return None if self.ids is None else len(self.ids)

    def tokens(self, columns: Array) -> Array:
        return columns if self.ids is None else jnp.asarray(self.ids)[columns]

    def columns(self, tokens: Array) -> tuple[Array, Array]:
        """The column of each of `tokens`, and whether it has one."""
        if self.ids is None:
            return tokens, jnp.ones(tokens.shape, bool)
        table = np.zeros(self.ids[-1] + 1, np.int32)
        table[self.ids] = np.arange(len(self.ids))
        columns = jnp.asarray(table).at[tokens].get(mode="clip")
        return columns, self.tokens(columns) == tokens

    def widened(self, logits: Array, vocab_size: int) -> Array:
        """[B, W, V]. Models that share a tokenizer may pad their output layers differently."""
        if self.ids is None:
            padding = (0, 0), (0, 0), (0, max(vocab_size - logits.shape[-1], 0))
            return jnp.pad(logits[..., :vocab_size], padding, constant_values=-jnp.inf)
        impossible = jnp.full((*logits.shape[:-1], vocab_size), -jnp.inf, logits.dtype)
        return impossible.at[..., self.ids].set(logits)

    def processed(self, logits: Array, request: Request, paths: Array) -> Array:
        """As `Processors.apply`."""
        context, processors = request.context, request.processors

        def widely() -> Array:
            return processors.apply(self.widened(logits, request.vocab_size), context, paths)

        if self.ids is None:
            return widely()
        rows = processors.affect(context)
        return _control.when("penalties", rows, lambda: widely()[..., self.ids], lambda: logits)
