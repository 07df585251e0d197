"""The families whose caches or layers are unlike Llama's: whole jobs, meshes and other files."""

import json

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jspec
from jspec.drafters import Combined, DraftModel, Ngram
from jspec.models import CheckpointError, load
from tests import tiny
from tests.models.checkpoints.test_loading import configure

pytest.importorskip("torch")

from tests.models.checkpoints import test_architectures as made
from tests.models.checkpoints.test_architectures import logits_of, make, torch, transformers

IDS = np.arange(3, 50)


def assert_same_logits(model, reference):
    np.testing.assert_allclose(tiny.forward(model, IDS), logits_of(reference, IDS), atol=2e-4)


def greedy(reference, prompt, count):
    settings = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None}
    return reference.generate(torch.tensor(prompt[None]), **settings)[0, len(prompt) :].tolist()


def mesh():
    automatic = (jax.sharding.AxisType.Auto,) * 2
    return jax.make_mesh((2, 2), ("data", "model"), automatic, devices=jax.devices("cpu"))


@pytest.mark.slow
@pytest.mark.many_cases
@pytest.mark.parametrize("name", ["qwen3.5 moe", "gemma4"])
def test_drafts_and_refilled_rows_give_the_greedy_tokens_of_transformers(name, tmp_path):
    reference, model = make(name, tmp_path), load(tmp_path)
    drafter = Combined(Ngram(3), DraftModel(tiny.perturbed(model, 0.01), 3, width=2), nodes=9)
    llm = jspec.LLM(model, tokenizer=tiny.Ids(), drafter=drafter, tune=False, batch_size=2)
    text = np.random.default_rng(0).integers(3, 12, 80)
    prompts, budgets = [text[:1], text[:70], text[5:12], text], [30, 3, 17, 20]
    results = llm.generate(prompts, budgets, eos_ids=[])
    for prompt, budget, result in zip(prompts, budgets, results, strict=True):
        assert result.token_ids == greedy(reference, prompt, budget)
    assert sum(result.stats.steps for result in results) < 0.6 * sum(budgets)
    assert results[3].stats.cached_tokens > 0  # a recurrent state too, at an earlier prompt's end


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen3.5 moe", "gemma4 moe"])
def test_a_model_on_a_mesh_splits_its_large_weights_and_gathers_none(name, tmp_path):
    reference, model = make(name, tmp_path), load(tmp_path, mesh=mesh())
    block = model.blocks[0]
    experts = (block.side or block.mlp).experts
    weights = [experts.up, experts.down, block.cache_owner.qkv.weight, block.cache_owner.out.weight]
    assert all(2 * one[...].addressable_shards[0].data.size == one.size for one in weights)

    def generate(model):
        prompts = np.stack([IDS[:9], IDS[9:18]])
        return jspec.generate(
            tiny.KEY, model, prompts, max_new_tokens=9, drafter=Ngram(), eos_ids=[]
        )

    program = jax.jit(generate).lower(model).compile()
    assert tiny.rows(program(model)) == [greedy(reference, IDS[n : n + 9], 9) for n in (0, 9)]
    gathers = [line for line in program.as_text().splitlines() if " all-gather(" in line]
    shapes = [f"f32[{','.join(map(str, one.shape))}]" for one in weights]
    assert not [line for line in gathers for shape in shapes if f"= {shape}" in line]


@pytest.mark.slow
def test_norms_that_span_heads_hold_where_a_mesh_splits_the_heads(tmp_path):
    reference = make("olmo3", tmp_path)
    llm = jspec.LLM(tmp_path, tokenizer=tiny.Ids(), mesh=mesh(), drafter=None)
    assert llm.generate(IDS[:20], 9, eos_ids=[]).token_ids == greedy(reference, IDS[:20], 9)


@pytest.mark.slow
def test_gradients_through_experts_and_a_long_padded_recurrence(tmp_path):
    reference, model = make("qwen3.5 moe", tmp_path), load(tmp_path)
    ids = np.random.default_rng(0).integers(3, 50, 70)
    reference(torch.tensor(ids[None])).logits.square().mean().backward()
    for weight in reference.parameters():
        weight.data = weight.grad
    reference.save_pretrained(tmp_path)

    def loss(model):
        tokens = np.pad(ids, (5, 0))[None]
        return (model(tokens, tokens > 0)[:, 5:] ** 2).mean()

    chex.assert_trees_all_close(
        jax.jit(jax.grad(loss))(model), load(tmp_path), atol=1e-5, rtol=1e-3
    )


VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "head_dim": 8}
MULTIMODAL = {
    "qwen3_5": ("qwen3.5", {"hidden_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 32}),
    "gemma4": ("gemma4", VISION | {"num_attention_heads": 1, "num_key_value_heads": 1}),
    "mistral3": ("ministral3", VISION | {"num_attention_heads": 1, "model_type": "pixtral"}),
}


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", MULTIMODAL)
def test_a_multimodal_checkpoint_gives_its_text_model(kind, tmp_path):
    made.require(kind)
    name, vision = MULTIMODAL[kind]
    text = made.config_of(name).to_dict()
    config = transformers.AutoConfig.for_model(kind, text_config=text, vision_config=dict(vision))
    whole = transformers.AutoModelForImageTextToText.from_config(config)
    reference, model = made.randomized(whole, tmp_path), load(tmp_path)
    assert_same_logits(model, reference)
    jspec.models.save(model, tmp_path / "text")
    made.assert_opens_as(tmp_path / "text", reference)


def test_experts_load_whether_stored_apart_or_stacked(tmp_path):
    reference = make("qwen3 moe", tmp_path)
    apart, path = load(tmp_path), tmp_path / "model.safetensors"
    stacked = {name: tensor.numpy() for name, tensor in reference.state_dict().items()}
    assert stacked.keys() != load_file(path).keys()
    save_file(stacked, path)
    chex.assert_trees_all_equal(load(tmp_path), apart)


def test_gemma_4_as_it_was_published(tmp_path):
    """With `global_head_dim`, and with matrices that no layer reads."""
    make("gemma4", tmp_path)
    expected, path = load(tmp_path), tmp_path / "model.safetensors"
    unread = {f"model.layers.4.self_attn.{x}.weight": np.ones(2) for x in ("k_proj", "k_norm")}
    save_file(load_file(path) | unread, path)
    settings = json.loads((tmp_path / "config.json").read_text()) | {"global_head_dim": 16}
    del settings["per_layer_config"]
    (tmp_path / "config.json").write_text(json.dumps(settings))
    chex.assert_trees_all_equal(load(tmp_path), expected)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3.5", {"attn_output_gate": False}, "attn_output_gate = False"),
        ("qwen3.5", {"output_gate_type": "sigmoid"}, "output_gate_type"),
        ("qwen3.5", {"layer_types": ["sliding_attention"] * 2}, "'sliding_attention' in layer_t"),
        ("qwen3.5", {"linear_num_value_heads": 3}, "2 key heads can't serve 3"),
        ("qwen3.5 moe", {"norm_topk_prob": False}, "norm_topk_prob"),
        ("qwen3 moe", {"num_experts_per_tok": 7}, "7 of 6 experts"),
        ("gemma4", {"use_bidirectional_attention": "all"}, "use_bidirectional_attention"),
        ("gemma4", {"vocab_size_per_layer_input": 40}, "vocab_size_per_layer_input"),
        ("gemma4", {"num_kv_shared_layers": 3}, "no full_attention layer with its own"),
        ("gemma4", {"per_layer_config": {"1": {"sliding_window": 2}}}, "sliding_window in per_l"),
        ("smollm3", {"is_causal": False}, "is_causal"),
        ("ministral", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
    ],
)
def test_an_option_that_is_not_implemented_is_named(name, changes, message, tmp_path):
    made.config_of(name).save_pretrained(tmp_path)
    configure(tmp_path, **changes)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)
