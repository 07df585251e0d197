"""Adapters that PEFT made, against its own logits."""

import json
import shutil

import chex
import numpy as np
import pytest
import safetensors.numpy

import jspec
from jspec.cli import main
from jspec.models import CheckpointError, load
from jspec.models.checkpoints.digest import digest
from jspec.models.checkpoints.source import Source
from tests import tiny
from tests.models.checkpoints.test_architectures import assert_opens_as, logits_of, make
from tests.models.checkpoints.test_loading import zero_the_end

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
peft = pytest.importorskip("peft")

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore:.*pattern keys did not")

IDS = np.arange(3, 50)
TABLES = ["embed_tokens", "lm_head"]
PATTERNS = {
    "rank_pattern": {"q_proj": 2, "layers.1.mlp.up_proj": 6},
    "alpha_pattern": {r"^model\.layers\.0\..*v_proj": 3, "v_proj": 20, "proj": 99},
}
TIED, UNTIED = "llama", "llama, biases"
ADAPTERS = {
    "norms that span heads": (
        "olmo2",
        {"target_modules": "all-linear", "modules_to_save": ["q_norm"]},
    ),
    "plain": (TIED, {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
    "patterns": (TIED, PATTERNS),
    "rsLoRA": (TIED, PATTERNS | {"use_rslora": True}),
    "DoRA": (UNTIED, {"use_dora": True, "target_modules": ["k_proj", "down_proj", *TABLES]}),
    "biases": (UNTIED, {"bias": "all", "target_modules": ["q_proj"]}),
    "fan in, fan out": ("gpt2", {"fan_in_fan_out": True, "target_modules": ["c_attn", "c_proj"]}),
    "GPT-2's tables": ("gpt2", {"use_dora": True, "target_modules": ["c_fc", "wte", "lm_head"]}),
    "a tied embedding": (TIED, {"target_modules": ["embed_tokens"]}),
    "a tied head": (TIED, {"target_modules": ["lm_head"]}),
    "a scaled embedding": ("gemma2", {"target_modules": ["embed_tokens"]}),
    "whole modules": (TIED, {"modules_to_save": ["embed_tokens", "norm"]}),
    "a whole head": (TIED, {"modules_to_save": ["lm_head"]}),
    "kept tied": (TIED, {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
    "whole, kept tied": (TIED, {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
}


def adapt(model, folder, **settings):
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 6, "target_modules": "all-linear"} | settings)
    adapted = peft.get_peft_model(model, config)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(folder)
    return adapted.eval()


def assert_same_logits(model, reference):
    np.testing.assert_allclose(tiny.forward(model, IDS), logits_of(reference, IDS), atol=3e-4)


@pytest.mark.parametrize("name", ADAPTERS)
def test_logits_match_and_the_merged_model_can_be_saved(name, tmp_path):
    architecture, settings = ADAPTERS[name]
    base = make(architecture, tmp_path / "base")
    before = logits_of(base, IDS)
    reference = adapt(base, tmp_path / "adapter", **settings)
    assert np.abs(logits_of(reference, IDS) - before).max() > 0.01
    model = load(tmp_path / "base", adapter=tmp_path / "adapter")
    assert_same_logits(model, reference)
    jspec.models.save(model, tmp_path / "merged")
    assert_opens_as(tmp_path / "merged", reference)


@pytest.mark.parametrize("settings", [{"modules_to_save": TABLES}, {"target_modules": TABLES[:1]}])
def test_an_adapter_with_more_tokens(settings, tmp_path):
    make(TIED, tmp_path / "base")
    base = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    base.resize_token_embeddings(56, mean_resizing=False)
    reference = adapt(base, tmp_path / "adapter", **settings)
    model = load(tmp_path / "base", adapter=tmp_path / "adapter")
    assert_same_logits(model, reference)
    jspec.models.save(model, tmp_path / "merged")
    assert load(tmp_path / "merged").vocab_size == 56


@pytest.fixture(scope="module")
def made(checkpoint, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    adapt(transformers.AutoModelForCausalLM.from_pretrained(checkpoint), folder)
    return folder


@pytest.fixture
def adapter(made, tmp_path):
    return shutil.copytree(made, tmp_path / "adapter")


def test_an_llm_and_the_command_take_an_adapter_and_its_tokenizer(checkpoint, adapter, capsys):
    model, llm = load(checkpoint, adapter=adapter), jspec.LLM(checkpoint, adapter=adapter)
    chex.assert_trees_all_equal(llm.model, model)
    with pytest.raises(ValueError, match="give the model's name or folder"):
        jspec.LLM(model, tokenizer=llm.tokenizer, adapter=adapter)

    tiny.save_tokenizer(adapter, reverse=True)
    flags = ["--adapter", str(adapter), "--plain", "--json", "--no-chat-template"]
    assert main(["generate", str(checkpoint), "Hi", "--max-new-tokens", "6", *flags]) == 0
    prompt = jspec.LLM(model, tokenizer=adapter).tokenizer.encode("Hi")
    assert prompt != llm.tokenizer.encode("Hi")
    expected = tiny.plain(model, prompt, 6)
    assert expected != tiny.plain(load(checkpoint), prompt, 6)
    assert json.loads(capsys.readouterr().out)["token_ids"] == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type = 'IA3'"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights = 'pissa'"),
        ({"lora_bias": True}, "lora_bias = True"),
        ({"layer_replication": [[0, 1], [0, 1]]}, "layer_replication"),
        ({"alora_invocation_tokens": [4]}, "alora_invocation_tokens"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"use_next_years_variant": True}, "use_next_years_variant"),
        ({"r": 8}, r"has \{'A': \(4, 24\).* imply \{'A': \(8, 24\)"),
        ({"use_dora": True}, "imply .*magnitude"),
        ({"lora_alpha": "16"}, "lora_alpha .* must be a number"),
        ({"rank_pattern": {"(": 2}}, "rank_pattern .* is damaged"),
    ],
)
def test_other_options_are_refused_by_name(changes, message, checkpoint, adapter):
    path = adapter / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(CheckpointError, match=message):
        load(checkpoint, adapter=adapter)


def test_wrong_and_missing_files_are_named(checkpoint, adapter, tmp_path):
    make("gpt2", tmp_path / "other")
    with pytest.raises(CheckpointError, match=r"changes layers\.0\.mlp.* another model"):
        load(tmp_path / "other", adapter=adapter)
    with pytest.raises(CheckpointError, match=r"has no adapter_config\.json"):
        load(checkpoint, adapter=checkpoint)
    (adapter / "adapter_model.safetensors").write_bytes(b"\1" * 40)
    with pytest.raises(CheckpointError, match="damaged or cut short"):
        load(checkpoint, adapter=adapter)
    (adapter / "adapter_model.safetensors").rename(adapter / "adapter_model.bin")
    with pytest.raises(CheckpointError, match="never unpickles"):
        load(checkpoint, adapter=adapter)


@pytest.mark.parametrize("stacked", [False, True])
@pytest.mark.parametrize("targets", ["q k v o gate up down", "down"])
def test_the_usual_targets_on_a_mixture_of_experts(targets, stacked, tmp_path):
    base = make("qwen3 moe", tmp_path / "base")
    base.save_pretrained(tmp_path / "base", save_original_format=not stacked)
    names = [f"{name}_proj" for name in targets.split()]
    reference = adapt(base, tmp_path / "adapter", target_modules=names)
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["target_parameters"]
    assert_same_logits(load(tmp_path / "base", adapter=tmp_path / "adapter"), reference)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("base_model.", "module.base_model."),
        ("base_model.", "_orig_mod.base_model."),
        ("base_model.model.", "base_model.model._orig_mod."),
        ("base_model.model.", "base_model.model.policy."),
        (".self_attn", "._fsdp_wrapped_module.self_attn"),
        ("lora_A.", "lora_A.default."),
    ],
)
def test_a_wrappers_prefix_changes_nothing(old, new, checkpoint, made, adapter):
    tensors = safetensors.numpy.load_file(path := adapter / "adapter_model.safetensors")
    safetensors.numpy.save_file({name.replace(old, new): x for name, x in tensors.items()}, path)
    chex.assert_trees_all_equal(load(checkpoint, adapter=adapter), load(checkpoint, adapter=made))


def test_an_adapter_beside_the_weights_applies_as_in_transformers(checkpoint, made, adapter):
    shutil.copytree(checkpoint, adapter, dirs_exist_ok=True)
    model = load(source := Source(adapter))
    assert_same_logits(model, transformers.AutoModelForCausalLM.from_pretrained(adapter))
    chex.assert_trees_all_equal(model, load(checkpoint, adapter=made), load(adapter, adapter=made))
    jspec.models.save(model, adapter / "merged")
    chex.assert_trees_all_equal(load(adapter / "merged"), model)

    before, path = digest(source), adapter / "adapter_model.safetensors"
    tensors = safetensors.numpy.load_file(path)
    safetensors.numpy.save_file({name: 2 * x for name, x in tensors.items()}, path)
    assert digest(source) != before
    chex.assert_trees_all_equal(load(adapter, adapter=made), model)  # in place of its own


def test_an_adapter_that_was_never_trained_is_not_taken_for_a_damaged_one(checkpoint, tmp_path):
    base = transformers.AutoModelForCausalLM.from_pretrained(checkpoint)
    peft.get_peft_model(base, peft.LoraConfig(target_modules="all-linear")).save_pretrained(
        tmp_path
    )
    chex.assert_trees_all_equal(load(checkpoint, adapter=tmp_path), load(checkpoint))
    zero_the_end(tmp_path / "adapter_model.safetensors", 0.5)
    with pytest.raises(CheckpointError, match="only zeros from"):
        load(checkpoint, adapter=tmp_path)
