"""The small parts that DSpark, DFlash 2 and jspec's own block head add to a block."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal._flax import nnx
from jspec.heads.config import BlockOptions
from jspec.models.layers.basic import Linear, weight


def _rows(table: nnx.Param, tokens: Array, like: Array) -> Array:
    return jnp.take(table[...], tokens, axis=0, mode="clip").astype(like.dtype)


class Markov(nnx.Module):
    """DSpark's bias on a slot's logits, from the token before it."""

    def __init__(self, options: BlockOptions, size: int, vocab_size: int, drafts: int) -> None:
        rank, kind = options.markov_rank, options.markov_type
        self.table, self.readout = weight(vocab_size, rank), Linear(rank, drafts)
        self.gate = Linear(size + rank, rank, bias=True) if kind == "gated" else None
        self.joint = Linear(size + 2 * rank, 3 * rank, bias=True) if kind == "rnn" else None

    def embed(self, previous: Array, slots: Array) -> Array:
        return _rows(self.table, previous, slots)

    def __call__(self, slots: Array, previous: Array, state: Array) -> tuple[Array, Array]:
        """[B, T, Vd] for `slots` ([B, T, H]), and the next [B, T, rank] state."""
        x = self.embed(previous, slots)
        if self.gate:
            x *= jax.nn.sigmoid(self.gate(jnp.concatenate([slots, x], axis=-1)))
        if self.joint:
            joint = self.joint(jnp.concatenate([state, x, slots], axis=-1))
            keep, candidate, output = jnp.split(joint, 3, axis=-1)
            keep = jax.nn.sigmoid(keep)
            state, x = keep * state + (1 - keep) * jnp.tanh(candidate), jnp.tanh(output)
        return self.readout(x).astype(jnp.float32), state


class Selector(nnx.Module):
    """Scores a slot's best few tokens, given the token before it.

    Its tables have a row for each token of `vocabulary`, as in `HeadConfig`.
    """

    def __init__(
        self,
        size: int,
        rank: int,
        top_k: int,
        vocab_size: int,
        vocabulary: bytes = b"",
        bias: bool = False,
    ) -> None:
        self.top_k, self.vocab_size, self.vocabulary = top_k, vocab_size, vocabulary
        rows = len(np.frombuffer(vocabulary, np.int32)) or vocab_size
        self.predecessors, self.successors = weight(rows, rank), weight(rows, rank)
        self.projection = Linear(size, rank, bias)

    def pairs(self, slots: Array, previous: Array, tokens: Array) -> Array:
        """[B, T, A, C] what to add to the logits of C `tokens`, after each of A `previous` ones."""
        queries = (
            self._rows(self.predecessors, previous, slots) * self.projection(slots)[:, :, None]
        )
        keys = self._rows(self.successors, tokens, slots)
        return jnp.einsum("btar,btcr->btac", queries, keys, preferred_element_type=jnp.float32)

    def __call__(
        self, logits: Array, slots: Array, previous: Array, vocabulary: np.ndarray | None
    ) -> Array:
        """`logits` ([B, T, Vd]) after `previous` ([B, T]), with -inf for all but those tokens."""
        scores, columns = lax.top_k(logits, min(self.top_k, logits.shape[-1]))
        tokens = columns if vocabulary is None else jnp.asarray(vocabulary)[columns]
        scores += self.pairs(slots, previous[..., None], tokens)[:, :, 0]
        impossible = jnp.full_like(logits, -jnp.inf)
        return jnp.put_along_axis(impossible, columns, scores, axis=-1, inplace=False)

    def _rows(self, table: nnx.Param, tokens: Array, like: Array) -> Array:
        """Zeros for -1, and for a token that has no row."""
        if self.vocabulary:
            ids, places = np.frombuffer(self.vocabulary, np.int32), np.full(self.vocab_size + 1, -1)
            places[ids] = np.arange(len(ids))
            tokens = jnp.asarray(places, jnp.int32).at[tokens].get(mode="clip")
        return jnp.where(tokens[..., None] >= 0, _rows(table, tokens, like), 0)


class Convolution(nnx.Module):
    """DFlash 2's mixing of each slot with those before it, on both sides of a sublayer."""

    def __init__(self, options: BlockOptions, size: int) -> None:
        self.slots, self.group = options.size, options.conv_group
        self.kernel = weight(2, options.conv_size, size)
        self.projection = Linear(size, 2 * options.conv_size * (size // self.group))

    def kernels(self, x: Array) -> tuple[Array, Array]:
        """[B, T, width, H] for the sublayer's input, and for its output."""
        base = self.kernel[...].astype(x.dtype)
        offsets = self.projection(x).reshape(*x.shape[:2], *base.shape[:2], -1)
        both = base[None, None] + jnp.repeat(offsets, self.group, axis=-1)
        return both[:, :, 0], both[:, :, 1]

    def __call__(self, x: Array, kernel: Array) -> Array:
        """`x` is [B, T, H], with whole blocks along T."""
        slot, total = jnp.arange(x.shape[1])[None, :, None] % self.slots, jnp.zeros_like(x)
        for lag in range(kernel.shape[2]):
            total += jnp.where(slot >= lag, kernel[:, :, lag] * jnp.roll(x, lag, axis=1), 0)
        return total
