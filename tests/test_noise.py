import chex
import jax
import numpy as np
import pytest
import scipy.stats
from jax.extend.random import threefry_2x32

import jspec
from jspec import noise


def test_noise_is_jaxs_threefry_of_the_key_the_position_and_the_token():
    key = jax.random.key(1234567)
    counters = np.concatenate([np.full(50, 9), np.arange(50)]).astype(np.uint32)
    bits = np.asarray(threefry_2x32(jax.random.key_data(key), counters))[:50]
    expected = -np.log(-np.log(((bits >> 9) + 0.5) / 2**23))
    np.testing.assert_allclose(jspec.gumbel_noise(key, 9, 50), expected, atol=1e-5)


def test_one_key_is_folded_with_each_row_in_either_key_style():
    key = jax.random.key(3)
    rows = [jspec.gumbel_noise(jax.random.fold_in(key, row), 5, 8) for row in range(2)]
    chex.assert_trees_all_equal(jspec.gumbel_noise(key, np.array([5, 5]), 8), np.stack(rows))
    chex.assert_trees_all_equal(
        jspec.gumbel_noise(jax.random.PRNGKey(3), 5, 8), jspec.gumbel_noise(key, 5, 8)
    )


def test_noise_is_gumbel_for_any_kind_of_key():
    for impl in ("threefry2x32", "rbg"):
        values = jspec.gumbel_noise(
            jax.random.key(0, impl=impl), np.arange(200).reshape(2, 100), 100
        )
        assert scipy.stats.kstest(np.ravel(values), "gumbel_r").pvalue > 0.001


@pytest.mark.parametrize("impl", ["rbg", "unsafe_rbg"])
def test_each_row_follows_its_own_key_of_any_kind(impl):
    @jax.jit
    def drawn(keys):
        positions = np.full(len(keys), 5)
        step_keys = noise.step_keys(noise.row_keys(keys, len(keys)), positions, noise.COINS)
        return jspec.gumbel_noise(keys, positions, 4), jax.vmap(jax.random.uniform)(step_keys)

    keys = jax.random.split(jax.random.key(0, impl=impl), 3)
    together = jax.device_get(drawn(keys))
    backwards = jax.device_get(drawn(keys[::-1]))
    chex.assert_trees_all_equal(together, jax.tree.map(lambda rows: rows[::-1], backwards))
    assert len(set(together[1])) == 3
