"""A draft network's reduced vocabulary: the subset of the target's tokens that it scores."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec import _control
from jspec.drafters.protocol import Request


@dataclasses.dataclass(frozen=True, eq=False)
class Vocabulary:
    """Logits keep the reduced size where they can, since top-k is much of a head's cost."""

    ids: np.ndarray | None = None  # ascending; None is every token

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
