"""The kernels for recurrent layers pass the same checks as their twin in jnp."""

import functools

import jax
import numpy as np
import pytest

from jspec.models.attention import delta_packed
from jspec.pallas import delta_on_tpu, examples
from tests import backends, gpus
from tests.models.attention import test_delta_packed as checks

# Mosaic GPU's comes last, so that it is the quick case where the newest JAX can interpret it.
KERNELS = list(filter(delta_packed.has_kernels, ["interpret-tpu", *backends.KERNELS]))
pytestmark = pytest.mark.usefixtures("races")


@pytest.mark.many_cases
@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("backend", KERNELS)
def test_they_are_the_recurrence_with_the_same_bits_in_any_pass(backend):
    checks.assert_recurrence_with_the_same_bits(checks.Reader(backend))
    checks.assert_keeping_rounds_each_product(backend)


@pytest.mark.skipif("interpret" not in KERNELS, reason="only Triton's runs on several devices")
def test_on_a_mesh_each_device_takes_its_own_heads():
    checks.assert_each_device_takes_its_own_heads("interpret")


@pytest.mark.slow
def test_a_tpu_takes_the_heads_in_blocks(monkeypatch):
    monkeypatch.setattr(delta_on_tpu, "_MOST_HEADS", 2)
    given = examples.random_delta_pass(heads=4, steps=1, text=4)
    run = jax.jit(checks.read_and_keep, static_argnums=1)
    for got, expected in zip(run(given, "interpret-tpu"), run(given, "jnp"), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_both_lower_for_a_tpu():
    given = examples.random_delta_pass(heads=32, steps=2, text=246)
    run = functools.partial(checks.read_and_keep, backend="auto")
    text = gpus.lowered("TPU v6 lite", run, given)
    assert text.count("@tpu_custom_call") == 2 and "stablehlo.while" not in text
