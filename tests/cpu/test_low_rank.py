"""The kernel for adapters, against its twin."""

import jax
import numpy as np
import pytest

from jspec.cpu.low_rank import add_low_rank
from jspec.cpu.portable_products import RmsNorm
from jspec.models.adapters.low_rank import StackedFactors, updates_in_jnp


@pytest.mark.parametrize(("shares", "groups"), [((70,), 1), ((1, 1), 41), ((18, 6, 6), 3)])
def test_it_matches_its_twin_and_a_row_has_the_same_bits_alone(instruction_set, shares, groups):
    rng, outputs = np.random.default_rng(0), sum(shares) * groups
    ranks = np.array([[5, 5, 5], [2, 0, 3], [0, 0, 0]], np.int32)[:, : len(shares)]
    downs = rng.standard_normal((3, len(shares), 5, 37), np.float32)
    downs *= np.arange(5)[:, None] < ranks[..., None, None]
    factors = downs, rng.standard_normal((3, 5, outputs), np.float32), ranks
    x, bias = rng.standard_normal((12, 37), np.float32), rng.standard_normal(outputs, np.float32)
    norm = RmsNorm(rng.standard_normal(37, np.float32), 1e-5, 1.0)
    slots = np.array([0, 1, -1, 0, 0, 2, 1, 0, 0, 0, 0, 1], np.int32)

    kernel = jax.jit(add_low_rank, static_argnums=5)
    twin = jax.jit(lambda x, factors: updates_in_jnp(norm(x), slots, factors))
    together = kernel(x, norm, None, slots, factors, shares, bias)
    expected = np.asarray(twin(x, StackedFactors(*factors, shares))) + bias
    np.testing.assert_allclose(together, expected, atol=1e-4)
    alone = kernel(x, norm, np.int32(1), slots, factors, shares, bias)
    np.testing.assert_array_equal(np.asarray(alone)[0], np.asarray(together)[0])
