"""`logprobs` and `hidden_states`, against transformers and PyTorch's gradients."""

import dataclasses

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jspec
from jspec._internal import _device
from jspec.models.decoder import Decoder
from tests import tiny

pytest.importorskip("torch")

from tests.models.checkpoints.test_architectures import make, torch

MODEL = tiny.decoder(layers=1)
# Two rows of two texts each, with padding before, between, inside and after them.
SEGMENTS = np.array([[0] * 24 + [7] * 13, [3] * 5 + [0] * 32])
MASK = np.ones_like(SEGMENTS)
MASK[0, :3] = MASK[0, 22:25] = MASK[1, 11] = MASK[1, -2:] = 0
TOKENS = np.where(MASK, np.random.default_rng(0).integers(3, tiny.VOCAB, MASK.shape), -100)
WEIGHTS = np.random.default_rng(1).standard_normal(MASK.shape).astype(np.float32)
TEMPERATURES = np.array([0.7, 1.3], np.float32)


@pytest.fixture
def small_blocks(use_plan):
    use_plan(dataclasses.replace(_device.CPU, text_block=8, logit_rows=16))


def loss(model, tokens=TOKENS, mask=MASK, ids=SEGMENTS, weights=WEIGHTS, heat=TEMPERATURES):
    logprobs = model.logprobs(tokens, mask, segment_ids=ids, temperature=heat)
    return (logprobs * weights).sum(), logprobs


gradient = jax.jit(jax.grad(loss, has_aux=True))


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ["qwen3.5 moe", "gemma4", "gemma2"])
def test_packed_texts_and_their_gradient_match_each_text_in_pytorch(name, tmp_path, small_blocks):
    reference, model = make(name, tmp_path / "model"), jspec.models.load(tmp_path / "model")
    expected = np.zeros(MASK.shape, np.float32)
    for row, segment in (0, 0), (0, 7), (1, 3), (1, 0):
        places = np.flatnonzero((SEGMENTS[row] == segment) & (MASK[row] == 1))
        ids = torch.tensor(TOKENS[row, places])
        logits = reference(ids[None], use_cache=False).logits[0, :-1] / float(TEMPERATURES[row])
        logprobs = logits.log_softmax(-1).gather(1, ids[1:, None])[:, 0]
        (logprobs * torch.tensor(WEIGHTS[row, places[1:]])).sum().backward()
        expected[row, places[1:]] = logprobs.detach()
    for weight in reference.parameters():
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    reference.save_pretrained(tmp_path / "gradient")

    found, logprobs = gradient(model)
    np.testing.assert_allclose(logprobs, expected, atol=1e-4)
    wanted = jax.tree.leaves_with_path(jspec.models.load(tmp_path / "gradient"))
    for (path, theirs), ours in zip(wanted, jax.tree.leaves(found), strict=True):
        if ".scale." not in (label := jax.tree_util.keystr(path)):  # a buffer in PyTorch
            np.testing.assert_allclose(ours, theirs, 1e-3, 2e-4 * abs(theirs).max(), err_msg=label)


def test_hidden_states_give_the_logits_and_are_zero_at_padding():
    states = MODEL.hidden_states(TOKENS, MASK)
    logits = tiny.forward(MODEL, TOKENS[0, MASK[0] == 1])
    np.testing.assert_allclose(states[0, MASK[0] == 1] @ MODEL.output_matrix.T, logits, atol=1e-5)
    assert not np.asarray(states)[MASK == 0].any()


@pytest.mark.slow
def test_a_gradient_needs_memory_in_line_with_the_length(optimized):
    config = tiny.decoder(max_length=2**14).config
    config = dataclasses.replace(config, vocab_size=4096, mlp_size=512, layers=config.layers * 2)
    step = jax.jit(jax.grad(lambda model, tokens: model.logprobs(tokens).sum()))
    compiled = step.lower(Decoder.blank(config), np.zeros((1, 2**14), np.int32)).compile()
    # For each token, whole logits would add 16 kB, and the other blocks' activations 30 kB.
    assert compiled.memory_analysis().temp_size_in_bytes / 2**14 < 24_000


@pytest.mark.slow
def test_weights_split_over_a_data_axis_and_shard_map_give_the_same_gradient(small_blocks):
    expected = gradient(MODEL)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    split = jax.tree.map(lambda w: NamedSharding(mesh, P(*("model", "data")[: w.ndim])), MODEL)
    chex.assert_trees_all_close(gradient(jax.device_put(MODEL, split)), expected, atol=1e-4)

    by_row = jax.shard_map(
        jax.grad(loss, has_aux=True),
        mesh=mesh,
        in_specs=(P(), *[P("data")] * 5),
        out_specs=(P(), P("data")),
    )
    found = jax.jit(by_row)(MODEL, TOKENS, MASK, SEGMENTS, WEIGHTS, TEMPERATURES)
    chex.assert_trees_all_close(found, expected, atol=1e-4)


@pytest.mark.slow
def test_a_bfloat16_output_layer_sums_its_gradient_in_float32(use_plan):
    use_plan(dataclasses.replace(_device.CPU, logit_rows=1))
    narrow = jax.tree.map(lambda weight: weight.astype(jnp.bfloat16), MODEL)
    pairs = np.tile([3, 4], (1, 1024)), None, np.arange(2048)[None] // 2

    def of_head(*given):
        return np.float32(gradient(narrow, *given, 1.0, 1.0)[0].head[...])

    once = of_head(pairs[0][:, :2], None, None)
    np.testing.assert_allclose(of_head(*pairs), 1024 * once, rtol=0.03)


def test_bad_input_is_refused_or_under_jit_gives_nan():
    for settings, message in [
        ({}, "or have 0 in attention_mask, got -100"),
        ({"attention_mask": MASK, "segment_ids": SEGMENTS[:1]}, r"segment_ids must be \(2, 37\)"),
        ({"attention_mask": MASK, "temperature": -1}, "temperature must be finite and at least 0"),
        ({"attention_mask": MASK, "temperature": np.ones(3)}, "temperature must be a scalar or"),
    ]:
        with pytest.raises(ValueError, match=message):
            MODEL.logprobs(TOKENS, **settings)
    short, tokens = tiny.decoder(layers=1, max_length=4), np.array([[1, 2, 99, 1, 2, 3, 4, 5]])
    ids = np.array([[0, 0, 0, 1, 1, 1, 1, 1]])
    with pytest.raises(ValueError, match="a text has 5 tokens, and the model's context is 4"):
        short.logprobs(tokens % 9, segment_ids=ids)
    logprobs = jax.jit(lambda tokens, ids: short.logprobs(tokens, segment_ids=ids))(tokens, ids)
    assert np.flatnonzero(np.isnan(logprobs)).tolist() == [2, 7]
