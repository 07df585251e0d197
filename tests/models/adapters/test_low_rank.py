"""The updates of a pass whose tokens each use another adapter, against NumPy."""

import jax
import numpy as np
import pytest

from jspec.cpu import library
from jspec.models.adapters.low_rank import StackedFactors, TokenAdapters


@pytest.mark.parametrize("on_kernels", [False, True] if library.instruction_set() else [False])
def test_each_token_gets_the_layers_own_bias_and_its_adapters_update(on_kernels):
    rng, slots = np.random.default_rng(0), np.int32([1, -1, 0, 1])
    shapes = (2, 1, 3, 5), (2, 3, 6), (4, 5), 6
    downs, ups, x, bias = (rng.standard_normal(shape, np.float32) for shape in shapes)
    factors = StackedFactors(downs, ups, np.full((2, 1), 3, np.int32), (6,))
    adapters = TokenAdapters(factors, slots, None, on_kernels)
    found = jax.jit(TokenAdapters.biases)(adapters, x, None, bias, None)

    updates = np.einsum("ti,tri,tro->to", x, downs[slots, 0], ups[slots])
    np.testing.assert_allclose(found, bias + updates * (slots >= 0)[:, None], atol=1e-5)
