"""Grows a draft from one pass of a block head, by look-ups in small tables.

The target's noise depends only on the position and the token. So each depth's few candidates can be
chosen before the tokens above them are known, and the head's selector scores every pair of them at
once. Nothing after that touches the vocabulary.
"""

from collections.abc import Callable
from typing import Self

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _control
from jspec._internal._pytree import Pytree, align, take
from jspec.drafters import ranking
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import Request
from jspec.drafters.vocabulary import Vocabulary
from jspec.tree import NO_NODE, NO_TOKEN, Tree, first_true


class Candidates(Pytree):
    """C tokens for each of K depths, and how likely each is after each of those above it.

    Attributes:
        tokens: [B, K, C].
        previous: [B, K, C + 1] the tokens of the depth above, and last -1 for any other token.
        chances: [B, K, C + 1, C] of each token after each of `previous`.
    """

    tokens: Array
    previous: Array
    chances: Array

    @classmethod
    def choose(
        cls,
        logits: Array,
        select: Callable[[Array, Array], Array],
        count: int,
        request: Request,
        vocabulary: Vocabulary,
    ) -> Self:
        """From a block's [B, K, Vd] `logits`. `select(previous, tokens)` corrects them by pairs."""
        batch, depth, size = logits.shape
        depths = jnp.broadcast_to(jnp.arange(depth, dtype=jnp.int32), (batch, depth))
        logits = _processed(logits, request, vocabulary)
        noise = ranking.targets_noise(logits, depths, request, vocabulary)
        best, columns = ranking.top_tokens(logits + noise, min(count, size), request.backend)
        tokens = vocabulary.tokens(columns)

        previous = jnp.pad(tokens[:, :-1], ((0, 0), (1, 0), (0, 1)), constant_values=NO_TOKEN)
        previous = previous.at[:, 0, 0].set(request.context.last_token)
        own_noise = jnp.take_along_axis(noise, columns, axis=-1, mode="clip")
        pairs = (best - own_noise)[:, :, None] + select(previous, tokens)
        pairs = ranking.filtered(pairs.reshape(batch, -1, tokens.shape[-1]), request)
        scores = pairs.reshape(*previous.shape, -1) + own_noise[:, :, None]

        # The target's token may be none of the candidates.
        weights = [jnp.exp((x - best[..., :1]) / ranking.SPREAD) for x in (best, logits + noise)]
        covered = weights[0].sum(-1) / weights[1].sum(-1)
        chances = jax.nn.softmax(scores / ranking.SPREAD) * align(covered, scores)
        return cls(tokens, previous, jnp.nan_to_num(chances))

    @property
    def favorites(self) -> Array:
        """[B] the likeliest token after the root."""
        return take(self.tokens[:, 0], self.chances[:, 0, 0].argmax(-1))

    def best_paths(self, width: int, deepest: Array) -> tuple[Array, Array, Array]:
        """For one row, the likeliest `width` nodes of each depth down to `deepest`.

        Returns their tokens, parents and chances, with the root's first.
        """
        count = self.tokens.shape[-1]
        nodes, picks, reach = jnp.zeros(1, jnp.int32), jnp.zeros(1, jnp.int32), jnp.ones(1, "f")
        levels, first = [(self.previous[0, :1], nodes + NO_NODE, reach)], 1
        for level, (tokens, table) in enumerate(zip(self.tokens, self.chances, strict=True)):
            chances = jnp.where(level < deepest, table[picks], 0.0)
            paths = (reach[:, None] * chances).ravel()
            reach, best = lax.top_k(paths, min(width, len(paths)))
            picks = best % count
            levels.append((tokens[picks], nodes[best // count], chances.ravel()[best]))
            nodes, first = first + jnp.arange(len(best), dtype=jnp.int32), first + len(best)
        return jax.tree.map(lambda *parts: jnp.concatenate(parts), *levels)

    def chances_of(self, draft: Draft, vocabulary: Vocabulary) -> Array:
        """For one row, its [P] estimates for the nodes of `draft`, or NaN."""
        level = jnp.clip(draft.depths - 1, 0, len(self.tokens) - 1)
        above = first_true(self.previous[level] == draft.tokens[draft.parents, None])
        chances = self.chances[level, above]  # -1 is the row for any other token
        is_candidate = self.tokens[level] == draft.tokens[:, None]
        own = jnp.maximum(jnp.where(is_candidate, chances, 0.0).sum(1), chances.min(1))
        has_opinion = (draft.depths <= len(self.tokens)) & vocabulary.columns(draft.tokens)[1]
        return jnp.where(has_opinion, own, jnp.nan)


def grow(
    candidates: Candidates,
    draft: Draft,
    width: int,
    deepest: Array,
    trust: Array,
    vocabulary: Vocabulary,
) -> Draft:
    """`draft` with the head's best paths, and its opinion of the guesses that were there."""
    opinions = jax.vmap(lambda own, row: own.chances_of(row, vocabulary))(candidates, draft)
    tokens, parents, chances = jax.vmap(lambda own, most: own.best_paths(width, most))(
        candidates, deepest
    )
    grown = draft.merge(Tree(tokens, parents, candidates.tokens.shape[1] + 1), chances)
    unsaid = (0, 0), (0, grown.size - draft.size)
    return grown.revise(jnp.pad(opinions, unsaid, constant_values=jnp.nan), trust)


def _processed(logits: Array, request: Request, vocabulary: Vocabulary) -> Array:
    """Processors ask for the path to each depth, for which the block's best guesses stand in."""

    def along_best_path() -> Array:
        best = vocabulary.tokens(logits.argmax(-1).astype(jnp.int32))
        is_above = jnp.tri(logits.shape[1], k=-1, dtype=bool)[None]
        return vocabulary.processed(logits, request, jnp.where(is_above, best[:, None], NO_TOKEN))

    rows = request.processors.affect(request.context)
    return _control.when("penalties", rows, along_best_path, lambda: logits)
