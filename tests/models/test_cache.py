"""Chunked prefill and attention, at sizes that the chunks don't divide."""

import jax
import numpy as np
import pytest

import jspec
from jspec.models import cache as caches
from tests import tiny


@pytest.mark.parametrize("window", [None, 9])
def test_the_last_chunks_overlap_without_counting_twice(window):
    model = tiny.decoder(window=window)
    ids, lengths = tiny.prompts([141, 150])

    @jax.jit
    def next_logits(model):
        cache = caches.prefill(model, ids, lengths - 1, 157)
        roots = jspec.Tree.chain(ids[np.arange(2), lengths - 1, None])
        return caches.score(model, caches.tree_inputs(roots, lengths - 1, 157), cache).logits[:, 0]

    expected = [tiny.forward(model, row[:n])[-1] for row, n in zip(ids, lengths, strict=True)]
    np.testing.assert_allclose(next_logits(model), expected, atol=1e-4)
