"""With a count of live rows, the kernels compute those to the same bits and touch no others."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.cpu import attention, library, matrices
from jspec.encoded import Adjusted
from jspec.models.layers.basic import Linear, project
from jspec.models.weights import packing
from jspec.models.weights.packing import with_live_rows
from jspec.quantized import quantize_matrix
from tests.cpu.test_products import normal

pytestmark = pytest.mark.skipif(not library.instruction_set(), reason="no CPU kernels")

ROWS, UNWRITTEN = 20, 12345.0
WEIGHTS = normal(70, 96)
MATRICES = {
    "exact": lambda: matrices.pack(WEIGHTS, "float32"),
    "quantised": lambda: matrices.pack_codes(quantize_matrix(WEIGHTS, "int4", 32)),
    "for drafts": lambda: matrices.for_drafts(WEIGHTS, 8),
}


def over_old_results(function, *arguments):
    """Its results, in buffers that held `UNWRITTEN`."""
    old = jax.tree.map(
        lambda like: jnp.full(like.shape, UNWRITTEN), jax.eval_shape(function, *arguments)
    )
    reusing = jax.jit(lambda _, *rest: function(*rest), donate_argnums=0, keep_unused=True)
    return jax.device_get(reusing(old, *arguments))


@pytest.mark.parametrize("kind", MATRICES)
def test_a_product_computes_only_its_live_rows(kind):
    x, matrix, residual = normal(1, ROWS, 96), MATRICES[kind](), normal(1, ROWS, 35)
    layer = functools.partial(project, x, gate="silu", residual=residual)
    whole = layer(matrix)
    for count in 0, 1, 13, ROWS + 5:
        got = over_old_results(layer, with_live_rows(matrix, count))
        np.testing.assert_array_equal(got[:, :count], whole[:, :count])
        np.testing.assert_array_equal(got[:, count:], UNWRITTEN)


def test_an_adjusted_matrix_computes_only_the_blocks_that_hold_live_rows():
    order, low_rank = np.random.default_rng(0).permutation(96), (normal(70, 4), normal(4, 96))
    matrix = Adjusted(MATRICES["quantised"](), order, low_rank)
    x, residual = jnp.asarray(normal(ROWS, 96)), normal(ROWS, 35)
    layer = jax.jit(functools.partial(project, x, gate="silu", residual=residual))
    whole = layer(with_live_rows(matrix, ROWS))
    np.testing.assert_allclose(whole, layer(matrix), rtol=1e-4, atol=1e-3)
    for count in 1, 9, 17:
        np.testing.assert_array_equal(layer(with_live_rows(matrix, count))[:count], whole[:count])
    got = over_old_results(layer, with_live_rows(matrix, 8))
    assert np.isin(got[8:], [0, UNWRITTEN]).all()


def test_only_live_tokens_are_split_into_heads():
    split = functools.partial(attention.split_heads, normal(ROWS, 1, 2, 5, 8), None, None, None)
    for got, whole in zip(over_old_results(split, jnp.int32(3)), split(), strict=True):
        np.testing.assert_array_equal(got[:3], whole[:3])
        np.testing.assert_array_equal(got[3:], UNWRITTEN)


def test_a_layer_gives_the_count_only_if_it_is_packed():
    plain = Linear(8, 8)
    assert with_live_rows(packing.pack(plain), 3).live_rows == 3
    assert packing.pack(plain).live_rows is None and with_live_rows(plain, 3).live_rows is None
