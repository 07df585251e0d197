import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.cpu import experts, matrices
from jspec.models.config import Routing
from jspec.models.layers.basic import Norm
from jspec.models.layers.feed_forward import Mixture
from jspec.models.layers.routing import RoutingInputs
from jspec.models.weights import packing
from jspec.pallas.examples import random_quantized
from tests import tiny
from tests.models.layers.test_experts import plain_sum, routed, stacks

pytestmark = pytest.mark.usefixtures("instruction_set")

WIDTH = 136  # which fills no panel or vector, and is enough work for two threads


def mixed(tokens, up, down):
    given = experts.Mixing(tokens.rows, up, down, tokens.chosen, tokens.gates, None, None, "silu")
    return experts.mix(given)


@pytest.mark.parametrize("form", ["float32", "bfloat16", "int4", "fp8"])
def test_a_token_has_the_same_bits_alone_and_among_others(form):
    dtype, plain = jnp.bfloat16 if form == "bfloat16" else np.float32, stacks(WIDTH, count=12)
    packed = [matrices.pack(one, dtype) for one in plain]
    if form in ("int4", "fp8"):
        plain = [random_quantized(one.shape, form, 32, "float16", form == "int4") for one in plain]
        packed = list(map(matrices.pack_codes, plain))
    tokens = routed(200, WIDTH, dtype, among=11)
    tokens.chosen[:, 0], tokens.chosen[7], tokens.chosen[8, 0] = 11, -1, 12
    whole, tolerance = mixed(tokens, *packed), 0.03 if form == "bfloat16" else 1e-4
    np.testing.assert_allclose(whole.astype("f"), plain_sum(tokens, *plain), tolerance, tolerance)
    backwards = jax.tree.map(lambda leaf: leaf[::-1], tokens)
    for count in 1, 30:
        got = mixed(backwards, *packing.with_live_rows(packed, count))
        np.testing.assert_array_equal(got[:count], whole[::-1][:count])


def test_a_packed_layer_is_one_call_with_its_norm_and_residual():
    routing = Routing(experts=4, chosen=2, expert_size=8)
    config = dataclasses.replace(tiny.decoder().config, routing=routing, residual_scale=0.3)
    mixture, norm = tiny.perturbed((Mixture(config), Norm(16, config)), 0.3)
    x = np.random.default_rng(0).standard_normal((1, 9, 16), np.float32)

    def run(mixture):
        return mixture.routed(x, norm, x, RoutingInputs(real=np.arange(9)[None] != 4))

    expected = jax.jit(run)(mixture)
    mixture.experts = packing.pack(mixture.experts)
    text = jax.jit(run).lower(mixture).as_text()
    assert text.count("@jspec_mix_experts") == 1 and "while" not in text
    for got, wanted in zip(jax.jit(run)(mixture), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    np.testing.assert_array_equal(expected[0][0, 4], x[0, 4])
