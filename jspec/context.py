"""The text of each row so far, and the penalties that depend on it."""

import jax
import jax.numpy as jnp
from jax import Array

from jspec import _control
from jspec._pytree import Pytree, align, take
from jspec.sampling import Sampling, is_penalized


class Context(Pytree):
    """B rows of text in a buffer of C tokens.

    Attributes:
        keys: [B] each row's key.
        tokens: [B, C] the prompt, then the output.
        lengths: [B] how many of them there are. The last is the next tree's root.
        prompt_lengths: [B].
        sampling: the rows' settings, each [B].
        eos_ids: [B, E] the tokens that end a row.
    """

    keys: Array
    tokens: Array
    lengths: Array
    prompt_lengths: Array
    sampling: Sampling
    eos_ids: Array

    @property
    def position(self) -> Array:
        """[B] how many tokens each row has emitted."""
        return self.lengths - self.prompt_lengths

    @property
    def last_token(self) -> Array:
        """[B] the next tree's root."""
        return take(self.tokens, self.lengths - 1)


def penalize(logits: Array, context: Context, paths: Array) -> Array:
    """Applies penalties and `min_new_tokens`, at no cost if no row has any.

    Args:
        logits: [B, T, V] for T nodes.
        context: the text up to the root.
        paths: [B, T, M] the drafts from below the root to each node, in any order; -1 is none.
    """
    vocab_size = logits.shape[-1]

    def count(counts: Array, tokens: Array) -> Array:
        return counts.at[tokens].add(1, mode="drop", wrap_negative_indices=False)

    def row(logits: Array, context: Context, paths: Array) -> Array:
        sampling, place = context.sampling, jnp.arange(len(context.tokens))
        text = jnp.where(place < context.lengths, context.tokens, -1)
        unseen = jnp.zeros(vocab_size, bool)
        in_text = unseen.at[text].set(True, mode="drop", wrap_negative_indices=False)[None]
        output = jnp.where(place < context.prompt_lengths, -1, text)
        so_far = count(jnp.zeros(vocab_size, jnp.int32), output)
        in_output = jax.vmap(count, (None, 0))(so_far, paths).astype(jnp.float32)

        penalty = sampling.repetition_penalty
        repeated = jnp.where(logits < 0, logits * penalty, logits / penalty)
        logits = jnp.where(in_text | (in_output > 0), repeated, logits)
        logits -= sampling.frequency_penalty * in_output
        logits -= jnp.where(in_output > 0, sampling.presence_penalty, 0.0)
        too_early = context.position + (paths >= 0).sum(-1) < sampling.min_new_tokens
        ends = (jnp.arange(vocab_size)[:, None] == context.eos_ids[None]).any(1)[None]
        return jnp.where(align(too_early, logits) & ends, -jnp.inf, logits)

    logits = logits.astype(jnp.float32)
    return _control.when(
        "penalties",
        is_penalized(context.sampling),
        lambda: jax.vmap(row)(logits, context, paths),
        lambda: logits,
    )
