"""Adapters that stay apart from the model: creating, training, saving and loading them."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.models import (
    CheckpointError,
    create_adapter,
    load,
    load_adapter,
    save_adapter,
    with_adapter,
    with_params,
)
from tests import tiny
from tests.tiny import trained

pytest.importorskip("peft")

from tests.models.adapters.test_adapters import IDS, PATTERNS, adapt, peft, torch
from tests.models.checkpoints.test_architectures import (
    assert_opens_as,
    logits_of,
    make,
    make_multimodal_gemma_3,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*pattern keys did not")

MODEL = tiny.decoder(layers=1)


def logprobs_of(reference):
    logits = reference(torch.tensor(IDS[None]), use_cache=False).logits[0, :-1]
    return logits.log_softmax(-1).gather(1, torch.tensor(IDS[1:, None]))[:, 0]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "targets"),
    [
        ("gpt2", None),
        ("qwen3.5", None),
        ("qwen3 moe", r".*\.[qv]_proj"),
        ("llama", ["k_proj", "v_proj", "up_proj", "lm_head"]),
    ],
)
def test_peft_opens_a_saved_one_with_the_same_logprobs_and_gradient(name, targets, tmp_path):
    base, model = make(name, tmp_path / "base"), load(tmp_path / "base")
    adapter = trained(model, scale=0.1, alpha=6, targets=targets)
    save_adapter(adapter, tmp_path / "adapter")
    chex.assert_trees_all_equal(load_adapter(tmp_path / "adapter", model), adapter)
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "adapter", is_trainable=True).eval()
    (expected := logprobs_of(reference)).sum().backward()

    def total(adapter):
        logprobs = with_adapter(model, adapter).logprobs(IDS[None])[0]
        return logprobs.sum(), logprobs

    gradient, logprobs = jax.jit(jax.grad(total, has_aux=True))(adapter)
    np.testing.assert_allclose(logprobs[1:], expected.detach(), atol=1e-4)
    for weight in reference.parameters():
        weight.data = weight.grad if weight.requires_grad else weight.data
    reference.save_pretrained(tmp_path / "gradient")
    wanted = load_adapter(tmp_path / "gradient", model)
    chex.assert_trees_all_close(gradient, wanted, rtol=1e-3, atol=2e-3)


def test_pefts_ranks_and_scales_survive_loading_saving_and_merging(tmp_path):
    base, model = make("llama", tmp_path / "base"), load(tmp_path / "base")
    reference = adapt(base, tmp_path / "first", use_rslora=True, **PATTERNS)
    adapter = load_adapter(tmp_path / "first", model)
    logits = tiny.forward(with_adapter(model, adapter), IDS)
    np.testing.assert_allclose(logits, logits_of(reference, IDS), atol=3e-4)
    save_adapter(adapter, tmp_path / "second")
    assert load_adapter(tmp_path / "second", model).settings.alpha_of == pytest.approx(
        adapter.settings.alpha_of
    )
    jspec.models.save(with_adapter(model, adapter), tmp_path / "merged")
    assert_opens_as(tmp_path / "merged", reference)
    merged = with_params(model, with_adapter(model, adapter))
    chex.assert_trees_all_close(merged, load(tmp_path / "merged"), atol=1e-6)

    adapt(make("llama", tmp_path / "base"), tmp_path / "dora", use_dora=True)
    with pytest.raises(CheckpointError, match=r"magnitude_vector.*give it as adapter="):
        load_adapter(tmp_path / "dora", model)
    with pytest.raises(CheckpointError, match="was it made for another model"):
        load_adapter(tmp_path / "second", tiny.decoder())
    with pytest.raises(ValueError, match="holds a model"):
        save_adapter(adapter, tmp_path / "base")


def test_peft_opens_one_for_a_multimodal_model_and_a_save_loses_no_vision_part(tmp_path):
    base = make_multimodal_gemma_3(tmp_path / "base")
    model = load(tmp_path / "base")
    adapter = trained(model, scale=0.1, targets=r".*language_model.*[qv]_proj")
    for _ in range(2):
        save_adapter(adapter, tmp_path / "text")
    reference = peft.PeftModel.from_pretrained(base, tmp_path / "text").eval()
    logprobs = with_adapter(model, adapter).logprobs(IDS[None])[0, 1:]
    np.testing.assert_allclose(logprobs, logprobs_of(reference).detach(), atol=1e-4)

    both = peft.get_peft_model(reference.unload(), peft.LoraConfig(target_modules=["q_proj"]))
    both.save_pretrained(tmp_path / "both")
    with pytest.raises(ValueError, match=r"parts that would be lost, such as .*vision_tower"):
        save_adapter(load_adapter(tmp_path / "both", model), tmp_path / "both")
    with pytest.raises(ValueError, match="is a file"):
        save_adapter(adapter, tmp_path / "base" / "config.json")


@pytest.mark.slow
def test_a_new_one_changes_nothing_and_learns_over_a_quantised_model():
    narrow, tokens = jspec.models.quantize(MODEL, "int4"), IDS[None, :16]
    adapter = create_adapter(tiny.KEY, narrow)
    assert sum(leaf.size for leaf in jax.tree.leaves(adapter)) == 8 * (2 * 80 + 2 * 48 + 3 * 56)

    @jax.jit
    @jax.value_and_grad
    def loss(adapter, model):
        return -with_adapter(model, adapter).logprobs(tokens).sum()

    value, gradient = loss(adapter, narrow)
    np.testing.assert_allclose(value, -narrow.logprobs(tokens).sum(), rtol=1e-6)
    chex.assert_trees_all_close(
        gradient, loss(adapter, jspec.models.dequantize(narrow))[1], atol=1e-4
    )
    assert loss(jax.tree.map(lambda x, g: x - 1e-3 * g, adapter, gradient), narrow)[0] < value


def test_a_second_one_adds_to_the_first():
    first, second = trained(MODEL, 1), trained(MODEL, 2, rank=2, targets=["q_proj", "up_proj"])
    merged = with_params(MODEL, with_adapter(MODEL, first))
    both, expected = with_adapter(with_adapter(MODEL, first), second), with_adapter(merged, second)
    np.testing.assert_allclose(tiny.forward(both, IDS), tiny.forward(expected, IDS), atol=1e-3)


def test_bad_arguments_are_refused():
    for arguments, message in [
        ({"rank": 0}, "rank must be at least 1"),
        ({"alpha": jnp.nan}, "alpha must be a number above 0"),
        ({"targets": ["q_proj", "experts"]}, "'experts' matches no linear layer.*down_proj, gate"),
        ({"targets": []}, "targets must be some names"),
    ]:
        with pytest.raises(ValueError, match=message):
            create_adapter(tiny.KEY, MODEL, **arguments)
    with pytest.raises(TypeError, match=r"only a model from jspec\.models\.load takes adapters"):
        create_adapter(tiny.KEY, tiny.DenseAttention(np.ones((24, 4))))
    with pytest.raises(ValueError, match=r"changes layers\.1.*no linear layer of this model"):
        with_adapter(MODEL, trained(tiny.decoder()))


def test_an_llm_saves_its_default_adapter_merged_and_says_so(checkpoint, tmp_path):
    llm = jspec.LLM(checkpoint)
    adapter = trained(llm.model)
    llm.set_adapter("policy", adapter, default=True)
    llm.save(tmp_path)
    saved, expected = load(tmp_path), with_adapter(llm.model, adapter)
    assert saved.config.has_adapter and not llm.model.config.has_adapter
    np.testing.assert_allclose(saved(IDS[None]), expected(IDS[None]), atol=1e-3)
