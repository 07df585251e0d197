"""A test of the `Model` protocol for models that users write."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _program
from jspec._internal._types import Cache, PyTree
from jspec.models import passes
from jspec.models.attention import cache as caches
from jspec.models.attention.cache import Path
from jspec.models.protocol import Model, Scores, can_branch, has_low_precision, require_model
from jspec.tree import Tree

_CAPACITY = 19  # a prime, unlikely to be the size of another axis too
_PREFIXES = (3, 5)
_CHAIN = (-1, 0, 1, 2, 3, 4)
_TREE = (-1, 0, 0, 1, 2, 2)
_ACCEPTED = (0, 2, 5)


def check(model: Model, *, tolerance: float | None = None) -> None:
    """Compares cached logits on a small tree with recomputing each path from the start.

    Args:
        model: the model, with weights that make its logits depend on the context.
        tolerance: the largest difference allowed, as a share of the logits' spread. By default
            0.002, or 0.1 if any weight has 16 bits.

    Raises:
        ValueError: naming what is wrong: the cache's layout, the slots, the mask, the positions,
            `keep_path` or `take_row`.
    """
    require_model("model", model)
    if tolerance is None:
        tolerance = 0.1 if has_low_precision(model) else 2e-3
    with jax.default_matmul_precision("highest"):
        _Probe(model, tolerance).run()


@_program.program()
def _score(model: Model, cache: Cache, tree: Tree, start: Array, shift: Array) -> Scores:
    inputs = passes.tree_inputs(model, tree, start, _CAPACITY)
    inputs = inputs.replace(positions=inputs.positions.at[:, -1].add(shift))
    scores = passes.score(model, inputs, cache)
    return scores.replace(logits=scores.logits.astype(jnp.float32))


class _Probe:
    def __init__(self, model: Model, tolerance: float) -> None:
        self.model, self.tolerance = model, tolerance
        # Distinct where the vocabulary allows, so that attending to a wrong token shows.
        order = np.random.default_rng(0).permutation(max(model.vocab_size, 24))
        self.text, self.drafts = np.split(order[:24].reshape(2, 12) % model.vocab_size, 2, axis=1)
        self.start = np.array(_PREFIXES, np.int32)
        self.empty = caches.empty_cache(model, 2, _CAPACITY)

    def score(self, cache: Cache, tokens: Any, parents: Any, start: Any, shift: int = 0) -> Scores:
        tree = Tree(tokens, np.broadcast_to(parents, np.shape(tokens)))
        return _score(self.model, cache, tree, start, np.int32(shift))

    def prefilled(self, empty: Cache, text: np.ndarray, lengths: np.ndarray) -> Cache:
        start = jnp.zeros_like(lengths)
        path = Path.leading(start, jnp.asarray(lengths), len(_CHAIN))
        return caches.keep_path(self.model, self.score(empty, text, _CHAIN, start).cache, path)

    def recomputed(self, tails: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """[B, M, V] the logits of `tails` after each prefix, in one pass from an empty cache."""
        rows = np.zeros((2, 12), np.int32)
        for row, text, start, tail in zip(rows, self.text, starts, tails, strict=True):
            row[: start + len(tail)] = (*text[:start], *tail)
        logits = np.asarray(self.score(self.empty, rows, np.arange(12) - 1, 0 * starts).logits)
        if not np.isfinite(logits.max(-1)).all():
            raise ValueError("the model's logits hold NaN or infinity")
        places = starts[:, None] + np.arange(tails.shape[1])
        return np.take_along_axis(logits, places[..., None], axis=1)

    def differ(self, got: PyTree, expected: PyTree) -> bool:
        spread = np.ptp(np.asarray(expected)[np.isfinite(expected)])
        return not np.allclose(got, expected, rtol=0, atol=self.tolerance * spread)

    def run(self) -> None:
        self.check_chain(np.full(2, _PREFIXES[0], np.int32))
        try:
            cache, chain = self.check_chain(self.start)
        except ValueError:
            raise ValueError(
                "shared write index: rows of one length pass, but rows of different lengths "
                "don't. Write each row at its own inputs.slots[b], and use its own positions"
            ) from None
        if can_branch(self.model):
            self.check_tree(cache)
        self.check_take_row(cache, chain)

    def changed_drafts(self) -> np.ndarray:
        changed = self.drafts.copy()
        changed[:, 1] = (changed[:, 1] + 1) % self.model.vocab_size
        return changed

    def check_chain(self, start: np.ndarray) -> tuple[Cache, Array]:
        cache = self.prefilled(self.empty, self.text, start)
        chain = self.score(cache, self.drafts, _CHAIN, start).logits
        other = self.score(cache, self.changed_drafts(), _CHAIN, start).logits
        if self.differ(other[:, 0], chain[:, 0]):
            raise ValueError("mask ignored: a token's logits depend on the tokens after it")
        if self.differ(chain, self.recomputed(self.drafts, start)):
            raise ValueError(
                "cache or positions ignored: continuing from the cache differs from one pass. "
                "Write each row at inputs.slots, return the cache, and use inputs.positions. "
                "A keep_path must keep only the first path.lengths tokens"
            )
        return cache, chain

    def check_tree(self, cache: Cache) -> None:
        scores = self.score(cache, self.drafts, _TREE, self.start)
        other = self.score(cache, self.changed_drafts(), _TREE, self.start).logits
        if self.differ(other[:, 2], scores.logits[:, 2]):
            raise ValueError("mask ignored: a node's logits depend on its sibling; use inputs.mask")
        for nodes in ([0, 1, 3], [0, 2, 4], list(_ACCEPTED)):
            expected = self.recomputed(self.drafts[:, nodes], self.start)
            if self.differ(scores.logits[:, nodes], expected):
                shifted = self.score(cache, self.drafts, _TREE, self.start, shift=1).logits
                raise ValueError(
                    "positions ignored: siblings differ in slot but share inputs.positions"
                    if np.array_equal(shifted, scores.logits)
                    else "slots ignored: write the cache at inputs.slots, not at inputs.positions"
                )
        path = Path(
            jnp.asarray(self.start), jnp.array([_ACCEPTED] * 2), jnp.full(2, len(_ACCEPTED))
        )
        kept = caches.keep_path(self.model, scores.cache, path)
        after = self.score(kept, self.drafts, _CHAIN, self.start + len(_ACCEPTED)).logits
        expected = self.recomputed(self.drafts[:, [*_ACCEPTED, 0]], self.start)
        if self.differ(after[:, 0], expected[:, -1]):
            raise ValueError(
                "cache layout: keeping a path changed the logits. A slot must hold everything "
                "about its token and nothing about its own index, or keep_path must see to it"
            )

    def check_take_row(self, cache: Cache, chain: Array) -> None:
        """Row 0's prefix, read alone, replaces row 1's."""
        empty = caches.empty_cache(self.model, 1, _CAPACITY)
        single = self.prefilled(empty, self.text[:1], self.start[:1])
        cache = caches.take_row(self.model, cache, jnp.int32(1), single)
        twice = np.zeros(2, int)
        logits = self.score(cache, self.drafts[twice], _CHAIN, self.start[twice]).logits
        if self.differ(logits, chain[twice]):
            raise ValueError(
                "cache layout: a row that was read alone and taken into a batch gives other "
                "logits. Name the batch axis in cache_axes, or correct take_row"
            )
