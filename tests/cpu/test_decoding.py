"""An `LLM` on the kernels: what it runs, what it holds, and what its user sees."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import nnx

import jspec
from jspec import rules
from jspec._internal import _memory
from jspec.cpu import library
from jspec.cpu.matrices import Coded, Exact, WeightFormat
from jspec.drafters import DraftModel
from jspec.encoded import flatten
from jspec.engine.compile import Program
from jspec.llm import engine_forms
from jspec.models.layers.basic import Linear
from jspec.models.weights import packing
from tests import tiny
from tests.heads import made

pytestmark = pytest.mark.skipif(not library.instruction_set(), reason="no CPU kernels")

PROMPT = [3, 1, 4, 1, 5, 9, 2, 6]
KEY = jax.random.fold_in(tiny.KEY, 0)  # of the first prompt, with the default seed
SAMPLED = {"temperature": 1.0, "eos_ids": [], "seed": 0}


def published(model, dtype=jnp.bfloat16):
    return jax.tree.map(lambda leaf: leaf.astype(dtype).astype(jnp.float32), model)


TARGET = published(tiny.decoder())
DRAFT = tiny.perturbed(TARGET, 0.05)


def new_llm(model=TARGET, **settings):
    return jspec.LLM(model, tokenizer=tiny.Ids(), tune=False, **settings)


def formats(tree):
    return {WeightFormat(int(one.format)) for one in flatten(tree)[0] if hasattr(one, "words")}


def same(one, other):
    return jax.tree.structure(one) == jax.tree.structure(other) and made.same_weights(one, other)


@pytest.fixture(scope="module")
def narrow_checkpoint(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("bfloat16")
    jspec.LLM(checkpoint).save(folder, dtype="bfloat16")
    return folder


@pytest.fixture
def programs(monkeypatch, retraced):
    """The text of each program that is compiled."""
    texts, start = [], Program.__init__

    def watched(self, name, lowered, *arguments):
        if name != "learn":  # whose only products are the calibration's
            texts.append(lowered.as_text())
        start(self, name, lowered, *arguments)

    monkeypatch.setattr(Program, "__init__", watched)
    return texts


@pytest.mark.many_cases
@pytest.mark.parametrize("draft", [made.head("eagle3"), made.head("dspark"), DRAFT], ids=type)
def test_every_product_is_a_kernel_and_the_tokens_are_float32s(draft, programs):
    result = new_llm(draft_model_uri=draft).generate(PROMPT, 24, **SAMPLED)
    assert result.token_ids == tiny.plain(TARGET, PROMPT, 24, KEY, temperature=1.0)
    text = "".join(programs)
    in_a_pass = "multiply", "split_heads", "write_slots", "attend_packed", "move_slots", "pick"
    assert all(f"@jspec_{handler}(" in text for handler in (*in_a_pass, "attend", "top_tokens"))
    assert "dot_general" not in text


def test_no_drafter_batch_or_kept_prefix_changes_a_bit_of_the_logits():
    def logits(llm, prompts):
        settings = SAMPLED | {"seed": [7] * len(prompts), "top_logprobs": 3}
        results = llm.generate(prompts, 20, **settings)
        return [np.diff(list(top.values())) for top in results[0].top_logprobs]

    prompt, drafted = PROMPT * 9, new_llm(draft_model_uri=DRAFT)
    alone = logits(new_llm(drafter=None), [prompt])
    np.testing.assert_array_equal(logits(drafted, [prompt, [1, 2]]), alone)
    np.testing.assert_array_equal(logits(drafted, [prompt, [1, 2]]), alone)


def test_a_checkpoint_is_never_widened_until_its_user_asks(narrow_checkpoint, tmp_path):
    def wide_matrices():
        gc.collect()
        return [x for x in jax.live_arrays() if x.dtype == np.float32 and x.shape == (260, 16)]

    before = len(wide_matrices())
    llm = jspec.LLM(narrow_checkpoint, drafter=None)
    tokens = llm.complete("hello", 8)
    llm.score("he", "llo")
    llm.save(tmp_path)
    assert len(wide_matrices()) == before and formats(llm._target) == {WeightFormat.BFLOAT16}

    loaded = jspec.models.load(narrow_checkpoint)
    assert _memory.size_of(llm._target) < 0.51 * _memory.size_of(loaded)
    assert llm.model is llm.model and same(llm.model, loaded)
    assert made.same_weights(jspec.models.load(tmp_path), loaded)
    assert tokens == tiny.plain(loaded, llm.tokenizer.encode("hello"), 8, eos_ids=[tiny.END])


def test_llms_of_one_model_share_its_packed_copy_and_do_not_hold_the_wide_one():
    model = published(tiny.perturbed(TARGET), jnp.float16)
    first, second = new_llm(model), new_llm(model, drafter=None)
    assert formats(first._target) == {WeightFormat.FLOAT16}
    assert first._target.head[...].words is second._target.head[...].words
    assert first.model.head[...] is model.head[...]

    expected, count = jax.tree.map(np.array, model), len(jax.live_arrays())
    del model, first
    gc.collect()
    assert len(jax.live_arrays()) < count and made.same_weights(second.model, expected)


def test_the_smallest_update_is_kept_and_compiles_nothing(compilations):
    llm = new_llm(drafter=None)
    before = llm.generate(PROMPT, 6, **SAMPLED)
    nudged = jax.tree.map(lambda leaf: jax.device_put(np.asarray(leaf) * 1.0005), TARGET)
    assert same(published(nudged), TARGET)
    compilations.clear()
    llm.set_params(nudged)
    after = llm.generate(PROMPT, 6, **SAMPLED)
    llm.set_params(TARGET)
    assert llm.generate(PROMPT, 6, **SAMPLED).logprobs == before.logprobs != after.logprobs
    assert not compilations and formats(llm._target) == {WeightFormat.BFLOAT16}
    logits = jax.nn.log_softmax(tiny.forward(nudged, PROMPT + after.token_ids))[len(PROMPT) - 1 :]
    np.testing.assert_allclose(after.logprobs, logits[np.arange(6), after.token_ids], atol=2e-5)


def test_the_model_can_be_trained_in_place():
    llm = new_llm(drafter=None)
    before, model = llm.complete(PROMPT, 8), llm.model
    gradients = nnx.grad(lambda model: -model(np.array([PROMPT]))[0, -1, 7])(model)
    nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param).update(model, gradients)
    assert before != llm.complete(PROMPT, 8) == tiny.plain(model, PROMPT, 8)


class OwnLinear(Linear):
    def __call__(self, x, **fused):
        return x @ self.weight[...].T + fused["residual"]


def test_what_the_kernels_cannot_serve_stays_as_it_is(monkeypatch):
    own = jax.tree.map(lambda leaf: leaf, TARGET)
    own.blocks[0].mlp.down = OwnLinear(40, 16)
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("data",))
    on_mesh = jax.device_put(TARGET, jax.NamedSharding(mesh, jax.P()))
    llms = [new_llm(one) for one in (own, on_mesh, jax.tree.map(np.asarray, TARGET))]
    llms.append(new_llm(backend="jnp", draft_model_uri=DRAFT))
    monkeypatch.setattr(_memory, "device_bytes", lambda: 1.6 * _memory.size_of(TARGET))
    llms.append(new_llm())
    assert not any(formats((llm._target, llm._client.models().speculation.drafter)) for llm in llms)


def test_a_model_stays_on_its_device():
    device = jax.devices("cpu")[1]
    llm = new_llm(jax.device_put(TARGET, device), drafter=None, compile_cache=False)
    llm.set_params(jax.tree.map(np.asarray, DRAFT))
    assert packing.is_packed(llm._target)
    assert llm.complete(PROMPT, 4) == tiny.plain(DRAFT, PROMPT, 4)
    assert {one for leaf in jax.tree.leaves(llm.model) for one in leaf.devices()} == {device}


def test_a_draft_is_quantized_only_where_that_changes_no_token(monkeypatch):
    def drafts_with(rule=None, **settings):
        llm = new_llm(**{"draft_model_uri": DRAFT} | settings)
        drafter = llm._client.models().speculation_for(rule or rules.Coupled()).drafter
        assert not formats(llm.speculative_sampling.drafter)
        return formats(drafter) - {WeightFormat.FLOAT32}

    assert not drafts_with()  # it is too small to gain
    monkeypatch.setattr(engine_forms, "_WORTH_QUANTIZING", 0)
    usual = drafts_with()
    assert usual and usual == drafts_with(draft_model_uri=None, drafter=DraftModel(DRAFT))
    assert not drafts_with(rules.Rejection()) and not drafts_with(quantize_draft=False)
    assert drafts_with(model=jax.tree.map(lambda x: x.astype("bfloat16"), TARGET)) == usual
    assert drafts_with(rules.Rejection(), quantize_draft=True) == usual
    assert drafts_with(quantize_draft="int4") == {WeightFormat.INT4}
    assert drafts_with(quantize_draft="int8") == {WeightFormat.INT8}


@pytest.mark.slow
@pytest.mark.many_cases
@pytest.mark.parametrize("bits", ["int8", "int4"])
def test_a_quantized_draft_guesses_well_and_changes_nothing(bits):
    llm = new_llm(drafter=DraftModel(TARGET, 4, width=2), quantize_draft=bits)
    draft = llm._client.models().speculation.drafter.model
    assert (type(draft.embedding[...]), type(draft.head[...])) == (Exact, Coded)
    result = llm.generate(PROMPT, 60, **SAMPLED)
    assert result.token_ids == tiny.plain(TARGET, PROMPT, 60, KEY, temperature=1.0)
    assert result.stats.steps < 25


def test_quantize_draft_says_when_it_cannot_apply():
    with pytest.raises(ValueError, match="quantize_draft must be"):
        new_llm(quantize_draft=4)
    with pytest.raises(ValueError, match="needs a draft model"):
        new_llm(quantize_draft=True)
    with pytest.warns(UserWarning, match="no effect"):
        new_llm(draft_model_uri=DRAFT, quantize_draft=True, backend="jnp")


@pytest.mark.slow
def test_a_model_on_a_mesh_of_one_device_is_packed():
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:1]), ("model",))

    def placed(leaf):
        return jax.device_put(
            leaf, jax.NamedSharding(mesh, jax.P(*[None] * (leaf.ndim - 1), "model"))
        )

    model = jax.tree.map(placed, TARGET)
    assert formats(packing.pack(model)) == {WeightFormat.BFLOAT16}
    result = new_llm(model).generate(PROMPT, 12, **SAMPLED)
    assert result.token_ids == tiny.plain(TARGET, PROMPT, 12, KEY, temperature=1.0)
