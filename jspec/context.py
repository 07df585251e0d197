"""The text of each row so far."""

from jax import Array

from jspec._internal._pytree import Pytree, take
from jspec.sampling import Sampling


class Context(Pytree):
    """B rows of text in a buffer of C tokens.

    Attributes:
        keys: [B] each row's key.
        tokens: [B, C] the prompt, then the output.
        lengths: [B] how many of them there are. The last is the next tree's root.
        prompt_lengths: [B].
        sampling: the rows' settings, each [B].
        eos_ids: [B, E] the tokens that end a row, padded with -1.
        salts: [B] below 2³⁰. What a drafter learns from one row may reach only rows with the same
            salt. It is 0 for a row that has no `cache_salt`, and None outside an `LLM`.
    """

    keys: Array
    tokens: Array
    lengths: Array
    prompt_lengths: Array
    sampling: Sampling
    eos_ids: Array
    salts: Array | None = None

    @property
    def position(self) -> Array:
        """[B] how many tokens each row has emitted."""
        return self.lengths - self.prompt_lengths

    @property
    def last_token(self) -> Array:
        """[B] the next tree's root."""
        return take(self.tokens, self.lengths - 1)
