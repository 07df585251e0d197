"""Experts in jnp and in each accelerator's kernel, against a plain sum."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

from jspec._internal import _device
from jspec.encoded import Adjusted, as_array
from jspec.models.layers import experts
from jspec.models.layers.experts import RoutedTokens
from jspec.models.layers.routing import RoutingInputs
from jspec.models.products import grouped_product, portable_grouped_product
from jspec.pallas.examples import random_quantized
from tests import tiny

EXPERTS = 6


def stacks(width, dtype=np.float32, count=EXPERTS):
    rng = np.random.default_rng(0)
    return [rng.normal(0, width**-0.5, (count, n * width, width)).astype(dtype) for n in (2, 1)]


def routed(count, width, dtype=np.float32, seed=0, among=EXPERTS):
    rng = np.random.default_rng(seed)
    chosen = rng.random((count, among)).argsort(1)[:, :2].astype(np.int32)
    rows = rng.standard_normal((count, width)).astype(dtype)
    return RoutedTokens(rows, rng.random((count, 2), np.float32), chosen)


def mixed(tokens, up, down, backend="jnp"):
    return experts.mix(tokens, up, down, activation="silu", backend=backend)


@jax.jit
def plain_sum(tokens, up, down):
    rows, up, down = (as_array(one).astype(jnp.float32) for one in (tokens.rows, up, down))
    hidden = jnp.einsum("eoi,ni->neo", up, rows)
    outputs = jnp.einsum("eoi,nei->neo", down, jax.nn.silu(hidden[..., ::2]) * hidden[..., 1::2])
    weights = (jax.nn.one_hot(tokens.chosen, len(up)) * tokens.gates[..., None]).sum(1)
    return (outputs * weights[..., None]).sum(1)


@pytest.mark.parametrize("count", [1, 20, 140])
def test_each_token_meets_its_experts_however_they_are_loaded(count):
    tokens, weights = routed(count, 4), stacks(4)
    nobody = np.full_like(tokens.chosen, -1)
    some = np.where(np.arange(count)[:, None] % 3 == 1, nobody, tokens.chosen)
    for chosen in tokens.chosen, np.tile(np.int32([5, 2]), (count, 1)), some, nobody:
        given = tokens._replace(chosen=chosen)
        np.testing.assert_allclose(mixed(given, *weights), plain_sum(given, *weights), atol=1e-5)


def test_any_expert_can_be_forced_and_a_negative_one_leaves_the_choice_to_the_router():
    layer = tiny.mixture().blocks[1].mlp.experts
    x = np.random.default_rng(0).standard_normal((1, 9, 16), np.float32)
    logits = x @ np.asarray(layer.router.weight).T
    forced = np.int32([[*([first, (first + 1) % 8] for first in range(8)), [-1, -1]]])
    gates, chosen = jax.jit(type(layer).route)(layer, x, None, RoutingInputs(forced=forced))

    expected = np.where(forced < 0, np.argsort(-logits)[..., :2], forced)
    np.testing.assert_array_equal(chosen, expected)
    weights = np.exp(np.take_along_axis(logits, expected, axis=-1))
    np.testing.assert_allclose(gates, weights / weights.sum(-1, keepdims=True), atol=1e-5)


@pytest.mark.usefixtures("retraced")
def test_only_the_experts_of_live_tokens_are_read(monkeypatch):
    read, of_expert = [], portable_grouped_product._of_expert

    def watched(matrix, owner):
        jax.debug.callback(lambda index: read.append(int(index)), owner)
        return of_expert(matrix, owner)

    monkeypatch.setattr(portable_grouped_product, "_of_expert", watched)
    tokens = routed(4, 3)._replace(chosen=np.int32([[40, 3], [3, 17], [-1, -1], [17, 40]]))
    mixed(tokens, *stacks(3, count=64))
    jax.effects_barrier()
    assert read == [3, 17, 40] * 2


@pytest.mark.usefixtures("optimized")
def test_narrow_experts_are_not_all_widened():
    up, down = stacks(64, jnp.bfloat16, count=64)
    program = jax.jit(mixed).lower(routed(1, 64, jnp.bfloat16), up, down).compile()
    assert program.memory_analysis().temp_size_in_bytes < down.size


def adjusted(shape):
    rng, (count, outputs, inputs) = np.random.default_rng(2), shape
    order = rng.random((count, inputs)).argsort(1).astype(np.int32)
    factors = [rng.normal(0, 0.2, (count, *own)) for own in ((outputs, 2), (2, inputs))]
    base = random_quantized(shape, "int4", 4, "float32", True)
    return Adjusted(base, order, tuple(factor.astype(np.float32) for factor in factors))


def gradients(function, tokens, up, down):
    def loss(rows, gates, up, down):
        return jnp.sin(function(tokens._replace(rows=rows, gates=gates), up, down)).sum()

    grad = jax.jit(jax.grad(loss, (0, 1, 2, 3), allow_int=True))
    *of_tokens, of_up, of_down = grad(tokens.rows, tokens.gates, up, down)
    return jax.tree.leaves([of_tokens, *(getattr(x, "low_rank", x) for x in (of_up, of_down))])


@pytest.mark.parametrize("way", ["loop", "quantised", "ragged", "mesh"])
def test_gradients_are_those_of_the_plain_sum(way, monkeypatch, request):
    tokens, weights = routed(10 + 2 * (way == "ragged"), 8), stacks(8)
    tokens.chosen[3] = -1
    if way == "quantised":
        weights = [adjusted(one.shape) for one in weights]
    expected = gradients(plain_sum, tokens, *weights)
    if way == "ragged":
        request.getfixturevalue("retraced")
        monkeypatch.setattr(_device, "tpu_generation", lambda: 6)
        assert "ragged_dot" in str(jax.make_jaxpr(mixed)(tokens, *weights))
        one_device = jax.make_mesh((1,), ("model",), (jax.sharding.AxisType.Explicit,))
        weights = jax.device_put(weights, NamedSharding(one_device, PartitionSpec()))
    if way == "mesh":
        weights = jax.device_put(weights, NamedSharding(mesh(), PartitionSpec("model")))
    for got, wanted in zip(gradients(mixed, tokens, *weights), expected, strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-4)


def mesh():
    return jax.make_mesh((2, 2), ("data", "model"), (jax.sharding.AxisType.Auto,) * 2)


def test_on_a_mesh_only_one_sum_of_the_outputs_crosses():
    tokens, weights = routed(10, 8), stacks(8)
    placed = jax.device_put(weights, NamedSharding(mesh(), PartitionSpec("model")))
    program = jax.jit(mixed).lower(tokens, *placed).compile()
    np.testing.assert_allclose(program(tokens, *placed), plain_sum(tokens, *weights), atol=1e-5)
    kinds = " all-reduce(", " all-gather(", " all-to-all(", " collective-permute("
    crossing = [x for x in program.as_text().splitlines() if any(kind in x for kind in kinds)]
    assert len(crossing) == 1 and "= f32[5,8]" in crossing[0]


BACKENDS = {"hopper": "interpret-mosaic", "triton": "interpret", "tpu": "interpret-tpu"}
FORMS = {
    "int4": ("int4", 32, "float16", True),
    "int8": ("int8", 128, "bfloat16", False),
    "fp8": ("fp8", 128, "float32", False),
    "plain": None,
}


@pytest.mark.usefixtures("races", "rows_alike")
@pytest.mark.parametrize(
    ("kernel", "form"),
    [(kernel, form) for kernel in BACKENDS for form in FORMS if kernel != "tpu" or form == "plain"],
)
def test_a_kernel_gives_each_token_the_same_bits_beside_any_neighbours(kernel, form):
    backend, width = BACKENDS[kernel], 256 if form == "int4" else 128
    if not grouped_product.KERNELS[kernel].serves(backend):
        pytest.skip("this JAX can't interpret the kernel")
    weights = stacks(width, jnp.bfloat16, count=4)
    if FORMS[form]:
        weights = [random_quantized(one.shape, *FORMS[form]) for one in weights]
    run = functools.partial(mixed, up=weights[0], down=weights[1], backend=backend)
    # The first expert needs two tiles, and the last has none.
    crowd = routed(70 if form == "plain" else 4, width, jnp.bfloat16, among=3)
    crowd.chosen[:] = np.stack([0 * crowd.chosen[:, 0], 1 + crowd.chosen[:, 0] % 2], axis=1)
    traced = str(jax.make_jaxpr(run)(crowd))
    assert any(call in traced for call in ("pallas_call", "mpmd_map", "core_map"))
    together = run(crowd)
    np.testing.assert_allclose(together.astype("f"), plain_sum(crowd, *weights), 0.03, 0.03)

    alone = jax.tree.map(lambda leaf: leaf[::-1].copy(), crowd)
    alone.chosen[1:], alone.rows[1:] = -1, np.nan
    alone.chosen[1] = 0, 1
    np.testing.assert_array_equal(run(alone)[0], together[-1])
