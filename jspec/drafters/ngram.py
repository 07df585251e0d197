"""Drafts by copying what followed the same words before."""

import functools
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal import _checks, _control, _device
from jspec._internal._checks import Numbers
from jspec._internal._pytree import Pytree, static
from jspec.context import Context
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import Outcome, Request
from jspec.tree import MAX_NODES, NO_NODE, NO_TOKEN, ROOT, Tree

T = TypeVar("T")

LONGEST_MATCH = 16
_SEARCH_WIDTHS = (1024, 4096, 32_768)
_HALF_CHANCE_MATCH = 1.8  # an undisputed match this long is continued half of the time


class Ngram(Pytree):
    """Finds the longest suffix of the text earlier in it, or in a corpus. Needs no model.

    Attributes:
        k: the most tokens copied after a match.
        width: how many matches, each with a different next token, make up the tree.
        nodes: the tree's size, root included; k + 1 by default.
        corpus: more text to search, such as earlier rollouts. Give a list of token sequences or
            an [R, M] array for all rows, or [B, R, M] for each row; pad arrays with -1. It is
            traced, so a new corpus of the same shape compiles nothing.
    """

    corpus: Array | None
    k: int = static()
    width: int = static()
    nodes: int = static()

    sampled = False

    def __init__(
        self, k: int = 7, *, width: int = 3, nodes: int | None = None, corpus: Numbers | None = None
    ) -> None:
        width = _checks.count("width", width, 1, 64)
        k = _checks.count(f"k, at width {width},", k, 1, (MAX_NODES - 1) // width)
        self._set(
            k=k,
            width=width,
            nodes=k + 1 if nodes is None else _checks.count("nodes", nodes, 2, MAX_NODES),
            corpus=None if corpus is None else _joined(corpus),
        )

    @property
    def depth(self) -> int:
        """The most drafts on one path."""
        return self.k

    def init(self, request: Request) -> None:
        return None

    def propose(self, state: None, request: Request, draft: Draft) -> tuple[None, Draft]:
        context, depth = request.context, min(self.k, draft.depth)
        batch = len(context.tokens)
        corpus = jnp.zeros((1, 0), jnp.int32) if self.corpus is None else self.corpus
        if len(corpus) not in (1, batch):
            raise ValueError(f"corpus is for {len(corpus)} rows, but the batch has {batch}")
        corpus = jnp.broadcast_to(corpus, (batch, corpus.shape[1]))
        copy = jax.vmap(functools.partial(_continuations, width=self.width, depth=depth))
        tokens, chances = _within_texts(lambda own: copy(corpus, own, context.lengths), context)

        node = 1 + np.arange(self.width * depth).reshape(self.width, depth)
        parents = np.append(NO_NODE, np.where(np.arange(depth) == 0, ROOT, node - 1))
        tokens, chances = (
            jnp.pad(x.reshape(batch, -1), ((0, 0), (1, 0))) for x in (tokens, chances)
        )
        tree = Tree(tokens, np.broadcast_to(parents, tokens.shape), depth + 1)
        return None, draft.merge(tree, jnp.where(tokens < request.vocab_size, chances, 0.0))

    def update(self, state: None, outcome: Outcome) -> None:
        return None


def _acceptance_after(matched: Array) -> Array:
    """The probability that the copy continues, after an undisputed match of that length."""
    return matched / (matched + _HALF_CHANCE_MATCH)


def _within_texts(search: Callable[[Array], T], context: Context) -> T:
    """`search(context.tokens)`, on little more than the longest text where branches are cheap."""
    width = context.tokens.shape[1]
    shorter = [size for size in _SEARCH_WIDTHS if 4 * size <= width and _device.plan().cheap_loops]

    def within(sizes: list[int]) -> T:
        if not sizes:
            return search(context.tokens)
        fits = context.lengths.max() <= sizes[0]
        return _control.cond(
            fits, lambda: search(context.tokens[:, : sizes[0]]), lambda: within(sizes[1:])
        )

    return within(shorter)


def _joined(corpus: Numbers) -> Array:
    """[1 or B, M]: each row's sequences one after another, with -1 between them."""
    if isinstance(corpus, Sequence):
        if any(np.ndim(sequence) != 1 for sequence in corpus):
            raise ValueError("corpus must be a list of token sequences, or an array")
        ended = [np.append(_checks.integers("corpus", ids), [NO_TOKEN]) for ids in corpus]
        joined = np.concatenate([[NO_TOKEN], *ended]).astype(np.int32)
        # A power of two, so that a growing corpus rarely compiles again.
        padding = (1 << (len(joined) - 1).bit_length()) - len(joined)
        return jnp.pad(joined, (0, padding), constant_values=NO_TOKEN)[None]
    array = _checks.integers("corpus", corpus)
    if array.ndim not in (2, 3):
        raise ValueError(f"corpus must be [R, M] or [B, R, M], got {array.shape}")
    array = array if array.ndim == 3 else array[None]
    return jnp.pad(array, ((0, 0), (0, 0), (0, 1)), constant_values=NO_TOKEN).reshape(
        len(array), -1
    )


def _continuations(
    corpus: Array, tokens: Array, length: Array, width: int, depth: int
) -> tuple[Array, Array]:
    """For one row, [width, depth] tokens that followed the best matches, and their chances."""
    own = jnp.where(jnp.arange(len(tokens)) < length, tokens, NO_TOKEN)
    text = jnp.concatenate([jnp.full(LONGEST_MATCH, NO_TOKEN, jnp.int32), corpus, own])
    end = LONGEST_MATCH + len(corpus) + length

    # matched[i] is how many tokens before text[i] equal those before the end.
    agrees, matched = text >= 0, jnp.zeros_like(text)
    padded = jnp.pad(text, (LONGEST_MATCH, 0), constant_values=NO_TOKEN)
    last = lax.dynamic_slice_in_dim(text, end - LONGEST_MATCH, LONGEST_MATCH)
    for back in range(1, LONGEST_MATCH + 1):
        agrees &= (padded[LONGEST_MATCH - back : -back] == last[-back]) & (back <= length)
        matched += agrees.astype(jnp.int32)

    votes = jnp.where(matched > 0, 1 << matched, 0).astype(jnp.float32) ** 2
    branches, chances = [], []
    steps = jnp.arange(depth)
    for _ in range(width):
        longest = matched.max()
        start = jnp.max(jnp.where(matched == longest, jnp.arange(len(text)), 0))  # the latest
        # A copy that catches up with the end of the text goes on by copying itself.
        branches.append(text[start + steps % jnp.maximum(end - start, 1)])
        evidence = (longest + steps).astype(jnp.float32)
        chance = jnp.where(longest > 0, _acceptance_after(evidence), 0.0)
        alike = text == text[start]
        share = jnp.where(alike, votes, 0.0).sum() / jnp.maximum(votes.sum(), 1.0)
        chances.append(chance.at[0].multiply(share**0.75))
        matched = jnp.where(alike, 0, matched)
    return jnp.stack(branches), jnp.stack(chances)
