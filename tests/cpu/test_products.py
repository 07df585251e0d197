"""Packed matrices and their products, against NumPy in float64."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec.cli.check.kernel_cases import QUANTIZED_FORMS
from jspec.cpu import matrices, portable_products, products
from jspec.cpu.matrices import WeightFormat
from jspec.cpu.portable_products import Product, RmsNorm
from jspec.models.checkpoints.codes import Codes
from jspec.pallas.examples import random_quantized
from jspec.quantized import FP8, from_codes, quantize_matrix

# Rows, inputs and outputs, on both sides of each tile, group, block and panel.
SHAPES = [(1, 1, 1), (2, 33, 31), (5, 256, 64), (13, 290, 70), (97, 40, 34), (7, 700, 500)]
STORED = {
    "bfloat16": WeightFormat.BFLOAT16,
    "float16": WeightFormat.FLOAT16,
    "float32": WeightFormat.FLOAT32,
}


def normal(*shape, dtype="float32", seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape).astype(jnp.dtype(dtype))


def multiplied(backend, product):
    function = portable_products.multiply if backend == "jnp" else products.multiply
    assert ("jspec_multiply" in str(function.trace(product).jaxpr)) == (backend != "jnp")
    return np.asarray(function(product))


@pytest.mark.parametrize("given_as", ["itself", "float32"])
@pytest.mark.parametrize("stored", STORED)
def test_packing_keeps_every_bit_in_as_few_bytes_as_can(stored, given_as):
    values, limits = normal(3, 35, 41, dtype=stored), jnp.finfo(stored)
    values[0, 0, :5] = [np.inf, -0.0, limits.max, limits.smallest_subnormal, -limits.tiny]
    wide = values.astype(np.float32)
    matrix = matrices.pack(wide if given_as == "float32" else values, "float32")
    assert (matrix.format, matrix.nbytes) == (STORED[stored], values.nbytes)
    assert np.asarray(matrix.decoded()).tobytes() == wide.tobytes()
    picked = jax.jit(lambda m: m.of_expert(jnp.int32(2)).rows(jnp.array([[34, 0]])))(matrix)
    np.testing.assert_array_equal(picked, wide[2][[[34, 0]]])


def test_one_weight_that_needs_32_bits_keeps_them_and_the_structure_stays():
    values = normal(40, 40, dtype="bfloat16").astype(np.float32)
    narrow = matrices.pack(values, "float32")
    values[-1, -1] = np.nextafter(values[-1, -1], np.float32(9))
    wide = matrices.pack(values, "float32")
    np.testing.assert_array_equal(wide.decoded(), values)
    assert jax.tree.map(jax.typeof, jax.tree.leaves(wide)) == jax.tree.map(
        jax.typeof, jax.tree.leaves(narrow)
    )
    assert jax.tree.structure(wide) == jax.tree.structure(narrow)


@pytest.mark.parametrize("stored", STORED)
def test_an_exact_product_is_right_to_float32s_rounding(backend, stored):
    for rows, inputs, outputs in SHAPES:
        x, weights = normal(rows, inputs), normal(outputs, inputs, dtype=stored, seed=1)
        got = multiplied(backend, Product(x, matrices.pack(weights, "float32")))
        np.testing.assert_allclose(got, np.float64(x) @ np.float64(weights).T, atol=4e-7 * inputs)


def test_every_finite_float16_is_widened_exactly(backend):
    weights = np.arange(2**16, dtype=np.uint16).view(np.float16)
    weights = weights[np.isfinite(weights)].reshape(-1, 2)
    got = multiplied(backend, Product(np.eye(2, dtype="f"), matrices.pack(weights, "float32")))
    np.testing.assert_array_equal(got.T, weights.astype(np.float32))


@pytest.mark.parametrize("gate", [None, "silu", "gelu_pytorch_tanh"])
def test_the_norm_bias_gate_and_residual(backend, gate):
    for rows, inputs, outputs in [(3, 20, 6), (14, 300, 102)]:
        x, weights = 9 * normal(rows, inputs), normal(outputs, inputs, dtype="bfloat16", seed=1)
        scale, bias = normal(inputs), normal(outputs, seed=2)
        expected = x / np.sqrt(np.mean(np.float64(x) ** 2, 1, keepdims=True) + 3) * (scale + 1)
        expected = expected @ np.float64(weights).T + bias
        if gate:
            z = expected[:, ::2]
            slope = z / 2 if gate == "silu" else np.sqrt(2 / np.pi) * (z + 0.044715 * z**3)
            expected = z * (1 + np.tanh(slope)) / 2 * expected[:, 1::2]
        residual = normal(*expected.shape, seed=3)
        parts = RmsNorm(scale, 3.0, 1.0), bias, residual, gate
        got = multiplied(backend, Product(x, matrices.pack(weights, "float32"), *parts))
        np.testing.assert_allclose(got, expected + residual, atol=2e-6 * abs(expected).max())


def test_bfloat16_inputs_are_summed_in_float32(backend):
    for rows, inputs, outputs in SHAPES[1::2]:
        x, weights = (normal(n, inputs, dtype="bfloat16") for n in (rows, outputs))
        got = multiplied(backend, Product(x, matrices.pack(weights, "bfloat16")))
        assert got.dtype == jnp.bfloat16
        expected = np.float64(x) @ np.float64(weights).T
        np.testing.assert_allclose(np.float64(got), expected, rtol=2**-8, atol=1e-4)


@pytest.mark.parametrize("bits", [4, 8])
def test_quantizing_moves_a_weight_by_at_most_a_step(bits):
    weights = normal(2, 37, 96)
    weights[0, 3] = 0
    matrix = matrices.for_drafts(weights, bits)
    steps = abs(weights).reshape(2, 37, 3, 32).max(-1).repeat(32, -1) / 2 ** (bits - 1)
    errors = abs(np.asarray(matrix.decoded()) - weights)
    assert (errors <= 1.51 * steps).all() and errors.mean() < 0.27 * steps.mean()
    assert matrix.nbytes == 2 * 64 * 96 * (bits + 0.5) / 8


@functools.cache  # packing compiles, and is the same for every backend
def draft_product(rows, inputs, outputs, bits):
    """A product whose inputs round to known codes, and its result."""
    weights, highest = normal(outputs, inputs, seed=1), {4: 127, 8: 63}[bits]
    codes = np.random.default_rng(0).integers(-highest, highest, (rows, inputs))
    # The largest products that there are, which must not overflow.
    codes[:, ::32], codes[0], weights[0], weights[0, ::32] = highest, highest, 1, -1
    codes[-1, :32] = 0
    steps = 2.0 ** -(np.arange(inputs) // 32 % 3)
    noise = 0.3 * (abs(codes) < highest) * (codes != 0)
    matrix = matrices.for_drafts(weights, bits)
    expected = (codes * steps) @ np.float64(matrix.decoded()).T
    return Product(np.float32((codes + noise) * steps), matrix), expected


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_product_rounds_each_group_of_inputs(backend, bits):
    for shape in SHAPES[1:]:
        product, expected = draft_product(*shape, bits)
        got = multiplied(backend, product)
        np.testing.assert_allclose(got, expected, atol=1e-5 * abs(expected).max())


@functools.cache
def target_product(rows, inputs, outputs, form):
    kind, group, scales, has_zeros = form
    codes = random_quantized((outputs, inputs), kind, group or inputs, scales, has_zeros)
    x, matrix = normal(rows, inputs), matrices.pack_codes(codes)
    chex.assert_trees_all_equal(matrix.quantized(), codes)
    return Product(x, matrix), np.float64(x) @ np.float64(Codes.of(codes).values()).T


@pytest.mark.parametrize("form", QUANTIZED_FORMS, ids=str)
def test_a_product_with_a_quantised_target_is_exact(backend, form):
    for shape in SHAPES[1::2]:
        product, expected = target_product(*shape, form)
        np.testing.assert_allclose(multiplied(backend, product), expected, atol=5e-6)


def test_every_finite_fp8_is_widened_exactly(backend):
    codes = np.arange(256, dtype=np.uint8).view(FP8)
    codes = codes[np.isfinite(codes)].reshape(-1, 2)
    matrix = matrices.pack_codes(from_codes(codes, np.ones((len(codes), 1), "f"), None, "fp8", 2))
    got = multiplied(backend, Product(np.eye(2, dtype="f"), matrix))
    np.testing.assert_array_equal(got.T, codes.astype(np.float32))


def test_one_expert_of_a_stack(backend):
    x, stack = normal(3, 50), normal(4, 40, 50)
    for matrix in matrices.pack(stack, "float32"), matrices.for_drafts(stack, 8):
        got = multiplied(backend, Product(x, matrix.of_expert(jnp.int32(2))))
        np.testing.assert_allclose(got, x @ stack[2].T, atol=0.5)


@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_inputs_with_a_large_mean_and_outliers_cost_a_quantised_product_no_digits(backend, kind):
    # The kernel takes the codes' offset out of a group's sum, which could cancel.
    x, codes = normal(3, 512) + 100, quantize_matrix(normal(64, 512), kind, 32)
    x[:, 5::128] = 1e4
    weights = np.float64(Codes.of(codes).values())
    got = multiplied(backend, Product(x, matrices.pack_codes(codes)))
    assert (abs(got - x @ weights.T) < 2**-20 * (abs(x) @ abs(weights).T)).all()


@pytest.mark.parametrize("kind", [None, "int4", "int8", "fp8"])
def test_a_rows_bits_do_not_depend_on_the_other_rows(instruction_set, kind):
    x, weights = normal(100, 600), normal(300, 600, dtype="bfloat16")
    if kind:
        matrix = matrices.pack_codes(quantize_matrix(weights.astype(np.float32), kind, 32))
    else:
        matrix = matrices.pack(weights, "float32")
    x[50] = np.nan

    def product(rows):
        return multiplied("cpu", Product(rows, matrix, RmsNorm(x[0], 1e-5), gate="silu"))

    whole = product(x)
    assert np.isnan(whole).any(1).tolist() == [row == 50 for row in range(100)]
    for count in (1, 2, 3, 13) if kind else range(1, 14):
        np.testing.assert_array_equal(product(x[80 : 80 + count]), whole[80 : 80 + count])
