"""Tiny random checkpoints of every architecture, against transformers."""

import copy
import json

import chex
import jax
import numpy as np
import pytest

import jspec
from jspec.models import passes
from jspec.models.checkpoints.configs import read_config
from jspec.models.checkpoints.source import Source
from tests import tiny

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

SMALL = {
    "vocab_size": 50,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
MIXED = {"sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
GEMMA = MIXED | {"head_dim": 16, "query_pre_attn_scalar": 12}


def scaled(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0, "factor": 4.0} | settings}


EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 12}
QWEN3_5 = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 16,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
}
GEMMA4 = MIXED | {"head_dim": 8, "global_head_dim": 16, "final_logit_softcapping": 3.0}
LAYER_INPUTS = {"hidden_size_per_layer_input": 6, "vocab_size_per_layer_input": 50}
BORROWING = {
    "num_hidden_layers": 5,
    "layer_types": ["sliding_attention", *MIXED["layer_types"] * 2],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
KEYS_AS_VALUES = {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
SIDE_EXPERTS = {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2}
GRANITE = {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.1,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.0,
}
SHORT = {"original_max_position_embeddings": 64}
ARCHITECTURES = {
    "gpt2": ("gpt2", {}),
    "llama": ("llama", {"tie_word_embeddings": True}),
    "llama, biases": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 16}),
    "linear": ("llama", scaled("linear")),
    "llama3": ("llama", scaled("llama3", low_freq_factor=1.0, high_freq_factor=4.0, **SHORT)),
    "yarn": ("qwen2", scaled("yarn", **SHORT)),
    "qwen2": ("qwen2", MIXED | {"use_sliding_window": True}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma3": ("gemma3_text", GEMMA | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}),
    "ministral": ("ministral", MIXED | {"head_dim": 16}),
    "ministral3": (
        "ministral3",
        scaled("yarn", llama_4_scaling_beta=0.3, **SHORT) | {"head_dim": 8},
    ),
    "smollm3": (
        "smollm3",
        {"no_rope_layer_interval": 2, "use_sliding_window": True, "sliding_window": 8},
    ),
    "olmo2": ("olmo2", {}),
    "olmo3": ("olmo3", MIXED | {"rope_scaling": {"rope_type": "yarn", "factor": 4.0} | SHORT}),
    "granite": ("granite", GRANITE),
    "granite moe": ("granitemoe", GRANITE | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3 moe": ("qwen3_moe", EXPERTS | {"mlp_only_layers": [0]}),
    "qwen3.5": ("qwen3_5_text", QWEN3_5),
    "qwen3.5 moe": (
        "qwen3_5_moe_text",
        QWEN3_5 | EXPERTS | {"shared_expert_intermediate_size": 10},
    ),
    "gemma4": ("gemma4_text", GEMMA4 | LAYER_INPUTS | BORROWING),
    "gemma4 moe": (
        "gemma4_text",
        GEMMA4
        | KEYS_AS_VALUES
        | SIDE_EXPERTS
        | {"moe_intermediate_size": 12, "hidden_size_per_layer_input": 0},
    ),
    "gemma4 unified": ("gemma4_unified_text", GEMMA4 | KEYS_AS_VALUES),
}


def randomized(model, folder):
    torch.manual_seed(0)
    for weight in model.parameters():
        weight.data.normal_(0, 0.3)
    for name, buffer in model.named_buffers():
        if name.endswith("layer_scalar"):
            buffer.uniform_(0.5, 1.5)
    model.save_pretrained(folder)
    return model.eval()


def require(kind):
    if kind not in transformers.CONFIG_MAPPING:
        pytest.skip(f"{kind} needs a newer transformers")


def config_of(name, **changes):
    kind, settings = ARCHITECTURES[name]
    settings = settings | {key: x for key, x in changes.items() if key in SMALL | settings}
    require(kind)
    config = transformers.AutoConfig.for_model(kind, **copy.deepcopy(SMALL | settings))
    if kind == "olmo3" and "full_attention" not in config.rope_parameters:
        pytest.skip("this transformers scales RoPE in OLMo 3's sliding layers too")
    return config


def make(name, folder, **changes):
    config = config_of(name, **changes)
    return randomized(
        transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager"), folder
    )


def logits_of(reference, ids):
    return reference(torch.tensor(np.array([ids]))).logits[0].detach().numpy()


def assert_same_logits(model, reference):
    ids = np.random.default_rng(0).integers(3, 50, 250)
    np.testing.assert_allclose(tiny.forward(model, ids), logits_of(reference, ids), atol=2e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_logits_match_on_text(name, tmp_path):
    reference = make(name, tmp_path)
    assert_same_logits(jspec.models.load(tmp_path), reference)


# Between them, these have every kind of position and of cache.
QUICK = ["gpt2", "gemma2", "qwen3.5", "gemma4"]


@pytest.mark.parametrize(
    "name",
    [pytest.param(name, marks=[pytest.mark.slow] * (name not in QUICK)) for name in ARCHITECTURES],
)
def test_logits_match_on_a_cached_tree(name, tmp_path):
    reference, model = make(name, tmp_path), jspec.models.load(tmp_path)
    ids = np.random.default_rng(0).integers(3, 50, 250)

    @jax.jit
    def score(model, tree, lengths):
        cache = passes.prefill(model, np.stack([ids, ids]), lengths, 256, "jnp")
        return passes.score(model, passes.tree_inputs(model, tree, lengths, 256), cache).logits

    # The long branch is deeper than the window.
    parents = [-1, 0, 0, 1, 2, *range(4, 12)]
    tree, lengths = jspec.Tree([ids[:13]] * 2, [parents] * 2), np.array([5, 200])
    logits = np.asarray(score(model, tree, lengths))
    for path in ([0, 1, 3], [0, 2, *range(4, 13)]):
        for row, length in enumerate(lengths):
            expected = logits_of(reference, [*ids[:length], *ids[path]])[length:]
            np.testing.assert_allclose(logits[row, path], expected, atol=2e-4)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_transformers_opens_a_saved_model_as_it_was(name, tmp_path):
    reference = make(name, tmp_path / "first")
    model = jspec.models.load(tmp_path / "first")
    jspec.models.save(model, tmp_path / "second", shard_bytes=20_000)
    assert_opens_as(tmp_path / "second", reference)
    chex.assert_trees_all_equal(jspec.models.load(tmp_path / "second"), model)


def assert_opens_as(folder, reference):
    opened, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, output_loading_info=True, attn_implementation="eager"
    )
    assert not any(report.values())
    assert json.loads((folder / "config.json").read_text())["architectures"] == [
        type(opened).__name__
    ]
    ids = np.arange(3, 50)
    np.testing.assert_allclose(logits_of(opened, ids), logits_of(reference, ids), atol=1e-4)
    assert opened.generation_config.eos_token_id in (2, [2])


def test_the_older_spelling_of_rope_settings(tmp_path):
    reference = make("llama3", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    scaling = config.pop("rope_parameters")
    scaling["type"] = scaling.pop("rope_type")
    config |= {"rope_theta": scaling.pop("rope_theta"), "rope_scaling": scaling}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert_same_logits(jspec.models.load(tmp_path), reference)


def test_olmo_3_has_one_rope_base_and_scales_only_full_layers_in_any_spelling(tmp_path):
    config = config_of("olmo3")
    for own in config.rope_parameters.values():
        own["rope_theta"] = 500.0
    config.save_pretrained(tmp_path)
    rest = json.loads((tmp_path / "config.json").read_text())
    expected = read_config(Source(tmp_path))[1].layers
    assert expected[0].rope.amplitude == 1 < expected[1].rope.amplitude
    del rest["rope_parameters"]
    scaling = {"factor": 4.0} | SHORT
    for spelling in (
        {"rope_theta": 500, "rope_scaling": scaling | {"rope_type": "yarn"}},
        {"rope_theta": 500, "rope_scaling": scaling | {"type": "yarn"}},
        {"rope_parameters": scaling | {"rope_type": "yarn", "rope_theta": 500}},
    ):
        (tmp_path / "config.json").write_text(json.dumps(rest | spelling))
        assert read_config(Source(tmp_path))[1].layers == expected


def make_multimodal_gemma_3(directory):
    vision = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "image_size": 32}
    config = transformers.Gemma3Config(
        text_config=SMALL | GEMMA,
        vision_config=vision | {"num_attention_heads": 1},
        mm_tokens_per_image=4,
    )
    return randomized(transformers.Gemma3ForConditionalGeneration(config), directory)


def test_the_text_side_of_multimodal_gemma_3(tmp_path):
    reference = make_multimodal_gemma_3(tmp_path)
    model = jspec.models.load(tmp_path)
    assert_same_logits(model, reference)
    with pytest.raises(ValueError, match="parts that would be lost"):
        jspec.models.save(model, tmp_path)
    jspec.models.save(model, tmp_path / "text")
    assert_opens_as(tmp_path / "text", reference)


@pytest.mark.slow
def test_stops_and_penalties_match_generate(tmp_path):
    make("llama, biases", tmp_path)
    prompt = np.array([[5, 6, 7, 5, 6]])

    def compare(generation_config, **settings):
        (tmp_path / "generation_config.json").unlink(missing_ok=True)
        if generation_config is not None:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation_config))
        reference = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
        expected = reference.generate(torch.tensor(prompt), max_new_tokens=20, **settings)[0, 5:]
        ends = jspec.models.load(tmp_path).eos_ids
        arguments = {"sampling": jspec.Sampling(**settings), "eos_ids": [*ends, -1, -1][:2]}
        drafter = jspec.drafters.DraftModel(model, 3, width=2)
        out = jspec.generate(
            tiny.KEY, model, prompt, max_new_tokens=20, drafter=drafter, **arguments
        )
        assert tiny.rows(out) == [expected.tolist()]
        return expected.tolist()

    model = jspec.models.load(tmp_path)
    free = compare({"eos_token_id": None}, repetition_penalty=1.5)
    config = json.loads((tmp_path / "config.json").read_text()) | {"eos_token_id": free[2]}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert len(compare(None, repetition_penalty=1.5)) <= 3
    assert len(compare(None, repetition_penalty=1.5, min_new_tokens=7)) > 7
    for eos in (None, free[8], [free[12], free[6]]):
        compare({"eos_token_id": eos}, repetition_penalty=1.5)
