"""A test of the `Model` protocol for models that users write."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec.models import cache as caches
from jspec.models.protocol import Model, can_branch, has_narrow_weights, require_model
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
        ValueError: naming what is wrong: the cache layout, the slots, the mask or the positions.
    """
    require_model("model", model)
    if tolerance is None:
        tolerance = 0.1 if has_narrow_weights(model) else 2e-3
    with jax.default_matmul_precision("highest"):
        _Probe(model, tolerance).run()


class _Probe:
    def __init__(self, model: Model, tolerance: float) -> None:
        self.model, self.tolerance = model, tolerance
        # Distinct where the vocabulary allows, so that attending to a wrong token shows.
        order = np.random.default_rng(0).permutation(max(model.vocab_size, 24))
        self.text, self.drafts = np.split(order[:24].reshape(2, 12) % model.vocab_size, 2, axis=1)
        self.start = np.array(_PREFIXES, np.int32)
        self.empty = caches.empty_cache(model, 2, _CAPACITY)
        self.jitted_score = jax.jit(caches.score)

    def score(
        self, cache: Any, tokens: Any, parents: Any, start: Any, shift: int = 0
    ) -> tuple[Array, Any]:
        tree = Tree(tokens, np.broadcast_to(parents, np.shape(tokens)))
        inputs = caches.tree_inputs(tree, jnp.asarray(start), _CAPACITY)
        inputs = inputs.replace(positions=inputs.positions.at[:, -1].add(shift))
        scores = self.jitted_score(self.model, inputs, cache)
        return scores.logits.astype(jnp.float32), scores.cache

    def recomputed(self, tails: np.ndarray) -> np.ndarray:
        """[B, M, V] the logits of `tails` after each prefix, in one pass from an empty cache."""
        rows = np.zeros((2, 12), np.int32)
        for row, text, start, tail in zip(rows, self.text, self.start, tails, strict=True):
            row[: start + len(tail)] = (*text[:start], *tail)
        logits, _ = self.score(self.empty, rows, np.arange(12) - 1, 0 * self.start)
        if not np.isfinite(np.asarray(logits).max(-1)).all():
            raise ValueError("the model's logits hold NaN or infinity")
        places = self.start[:, None] + np.arange(tails.shape[1])
        return np.take_along_axis(np.asarray(logits), places[..., None], axis=1)

    def differ(self, got: Any, expected: Any) -> bool:
        spread = np.ptp(np.asarray(expected)[np.isfinite(expected)])
        return not np.allclose(got, expected, rtol=0, atol=self.tolerance * spread)

    def run(self) -> None:
        _, cache = self.score(self.empty, self.text, _CHAIN, 0 * self.start)
        chain, _ = self.score(cache, self.drafts, _CHAIN, self.start)
        changed = self.drafts.copy()
        changed[:, 1] = (changed[:, 1] + 1) % self.model.vocab_size
        if self.differ(self.score(cache, changed, _CHAIN, self.start)[0][:, 0], chain[:, 0]):
            raise ValueError("mask ignored: a token's logits depend on the tokens after it")
        if self.differ(chain, self.recomputed(self.drafts)):
            raise ValueError(
                "cache or positions ignored: continuing from the cache differs from one pass. "
                "Write each row at inputs.slots, return the cache, and use inputs.positions"
            )
        if can_branch(self.model):
            self.check_tree(cache, changed)

    def check_tree(self, cache: Any, changed: np.ndarray) -> None:
        logits, filled = self.score(cache, self.drafts, _TREE, self.start)
        if self.differ(self.score(cache, changed, _TREE, self.start)[0][:, 2], logits[:, 2]):
            raise ValueError("mask ignored: a node's logits depend on its sibling; use inputs.mask")
        for path in ([0, 1, 3], [0, 2, 4], list(_ACCEPTED)):
            if self.differ(logits[:, path], self.recomputed(self.drafts[:, path])):
                shifted, _ = self.score(cache, self.drafts, _TREE, self.start, shift=1)
                raise ValueError(
                    "positions ignored: siblings differ in slot but share inputs.positions"
                    if np.array_equal(shifted, logits)
                    else "slots ignored: write the cache at inputs.slots, not at inputs.positions"
                )
        start = jnp.asarray(self.start)
        moved = caches.move(filled, start[:, None] + jnp.array([_ACCEPTED]), start)
        after, _ = self.score(moved, self.drafts, _CHAIN, self.start + len(_ACCEPTED))
        expected = self.recomputed(self.drafts[:, [*_ACCEPTED, 0]])
        if self.differ(after[:, 0], expected[:, -1]):
            raise ValueError(
                "cache layout: moving slots along the second to last axis changed the logits. "
                "A slot must hold everything about its token and nothing about its own index"
            )
