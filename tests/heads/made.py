"""Tiny heads with random weights, for tiny targets."""

import functools

import jax
import numpy as np

import jspec
from tests import tiny

KINDS = ("eagle3", "dspark", "selector")
VOCABULARY = tuple(token for token in range(tiny.VOCAB) if token % 5)


@functools.cache
def head(kind, vocabulary=VOCABULARY, **options):
    """Every weight is random, those that start at 0 or 1 too."""
    made = jspec.heads.create(tiny.KEY, tiny.decoder(), kind, vocabulary=vocabulary, **options)
    return tiny.perturbed(made, 0.2)


def same_weights(one, other):
    pairs = zip(jax.tree.leaves(one), jax.tree.leaves(other), strict=True)
    return all(np.array_equal(*pair) for pair in pairs)
