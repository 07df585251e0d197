"""Rounding a model's weights, and products with the result on every backend."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.cli import main
from jspec.cli.check.kernel_cases import QUANTIZED_FORMS
from jspec.models import dequantize, load, quantize, with_params
from jspec.models.checkpoints.codes import Codes
from jspec.models.products import quantized_product
from jspec.pallas.backends import runs_attention
from jspec.pallas.examples import random_quantized
from jspec.quantized import KINDS
from tests import backends, gpus, tiny

KERNELS = [backend for backend in backends.KERNELS if runs_attention(backend)]
MODEL = tiny.decoder()
PROMPT = tiny.prompts([9])[0][0].tolist()


@pytest.mark.parametrize(("kind", "error"), [("int4", 0.1), ("int8", 0.007), ("fp8", 0.03)])
def test_the_blocks_matrices_are_rounded_and_the_rest_is_shared(kind, error):
    copy = jax.jit(quantize, static_argnums=1)(MODEL, kind)
    chex.assert_trees_all_equal(copy, eager := quantize(MODEL, kind))
    assert eager.head[...] is MODEL.head[...] and eager.embedding[...] is MODEL.embedding[...]
    assert quantize(MODEL, kind, output_layer=True).head[...].kind == kind
    for old, new in zip(
        *map(jax.tree.leaves, (MODEL.blocks, dequantize(copy).blocks)), strict=True
    ):
        lost = np.linalg.norm(new - old) / np.linalg.norm(old)
        assert 0 < lost < error if old.ndim == 2 else lost == 0
    expected = tiny.forward(dequantize(copy), PROMPT)
    np.testing.assert_allclose(tiny.forward(copy, PROMPT), expected, atol=1e-4)


@pytest.mark.parametrize("kind", KINDS)
def test_rounding_while_loading_is_the_same_and_rounding_again_changes_nothing(checkpoint, kind):
    model = load(checkpoint, quantize=kind)
    chex.assert_trees_all_equal(model, quantize(load(checkpoint), kind), quantize(model, kind))


def test_a_bad_kind_or_model_is_named(checkpoint):
    for call in (load, jspec.LLM):
        with pytest.raises(ValueError, match=r'quantize must be "int4", .* got .nf4'):
            call(checkpoint, quantize="nf4")
    with pytest.raises(TypeError, match="can be quantised; got a DenseAttention"):
        quantize(tiny.DenseAttention(np.ones((tiny.VOCAB, 4))), "int8")


def test_plain_weights_for_a_quantised_model_are_quantised_likewise():
    other = tiny.perturbed(MODEL)
    chex.assert_trees_all_equal(
        with_params(quantize(MODEL, "int4"), other), quantize(other, "int4")
    )


def test_quantised_weights_never_change_a_models_format():
    narrow = quantize(other := tiny.perturbed(MODEL), "int4")
    chex.assert_trees_all_equal(with_params(MODEL, narrow), dequantize(narrow))
    chex.assert_trees_all_equal(with_params(quantize(MODEL, "int4"), narrow), narrow)
    with pytest.raises(ValueError, match=r"is int4 with .* but the given .* is int8"):
        with_params(narrow, quantize(other, "int8"))


@pytest.mark.slow
def test_speculation_gives_a_quantised_targets_own_tokens_also_after_new_weights(compilations):
    settings = {"tokenizer": tiny.Ids(), "draft_model_uri": MODEL, "k": 3, "scheduler": 0}
    llm, other = jspec.LLM(MODEL, quantize="int4", **settings), tiny.perturbed(MODEL, 0.1)
    first = llm.generate(PROMPT, 30)
    llm.set_params(MODEL)  # the first rounds with programs of its own
    compilations.clear()
    llm.set_params(other)
    second = llm.generate(PROMPT, 30)
    assert not compilations and first.stats.steps < 30
    assert first.token_ids == tiny.plain(dequantize(quantize(MODEL, "int4")), PROMPT, 30)
    assert second.token_ids == tiny.plain(dequantize(quantize(other, "int4")), PROMPT, 30)
    assert first.token_ids != tiny.plain(MODEL, PROMPT, 30)


def test_the_command_quantises_and_will_not_resume_results_of_other_weights(
    checkpoint, tmp_path, capsys
):
    command = ["generate", str(checkpoint), "Hi", "--plain", "--max-new-tokens", "12"]
    command += ["--output", str(tmp_path / "results.jsonl")]
    assert main([*command, "--quantize", "int4"]) == 0
    chat = [{"role": "user", "content": "Hi"}]
    expected = jspec.LLM(checkpoint, quantize="int4", drafter=None).generate(chat, 12)
    assert str(expected.token_ids) in (tmp_path / "results.jsonl").read_text()
    assert main(command) != 0 and "settings" in capsys.readouterr().err


def operands(form, tokens, inputs, dtype):
    kind, group, scales, has_zeros = form
    matrix = random_quantized((128, inputs), kind, group or inputs, scales, has_zeros)
    rows = np.random.default_rng(0).standard_normal((tokens, inputs)).astype(dtype)
    return rows, matrix, np.float64(rows) @ np.float64(Codes.of(matrix).values()).T


@pytest.mark.parametrize("form", QUANTIZED_FORMS, ids=str)
def test_a_product_in_jnp_is_exact_for_few_rows_and_for_many(form):
    for tokens in 3, 70:
        rows, matrix, expected = operands(form, tokens, 301, np.float32)
        got = jax.jit(quantized_product.multiply)(rows, matrix)
        np.testing.assert_allclose(got, expected, atol=5e-6)


@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize(
    ("form", "tokens", "inputs"),
    [
        (QUANTIZED_FORMS[0], 70, 512),  # two tiles of tokens
        (QUANTIZED_FORMS[2], 1, 1280),  # round the ring
        (QUANTIZED_FORMS[3], 9, 640),
        (QUANTIZED_FORMS[5], 3, 256),
        (QUANTIZED_FORMS[1], 3, 512),
    ],
    ids=str,
)
def test_the_kernel_multiplies_with_no_race(backend, form, tokens, inputs, races):
    rows, matrix, expected = operands(form, tokens, inputs, jnp.bfloat16)
    traced = jax.jit(quantized_product.multiply).trace(rows, matrix.replace(backend=backend))
    assert "jspec_quantized_product" in str(traced.jaxpr)
    got = traced.lower().compile()(rows, matrix.replace(backend=backend))
    np.testing.assert_allclose(np.float64(got), expected, atol=0.02)


@pytest.mark.skipif(not KERNELS, reason="this JAX is too old for the kernel")
def test_a_decoder_takes_the_kernel_on_hopper_alone_and_not_for_training():
    config = dataclasses.replace(MODEL.config, hidden_size=256)
    blank = jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), type(MODEL).blank(config))
    model, tokens = jax.eval_shape(lambda x: quantize(x, "int4"), blank), np.ones((1, 4), int)

    def generate(model):
        return jspec.generate(tiny.KEY, model, tokens, max_new_tokens=2)

    assert "jspec_quantized_product" in gpus.lowered("H100", generate, model)
    assert "jspec_quantized_product" not in gpus.lowered("A100", generate, model)
    assert "jspec_quantized_product" not in gpus.lowered("H100", lambda x: x(tokens), model)
