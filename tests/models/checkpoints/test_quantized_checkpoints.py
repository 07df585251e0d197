"""Quantised checkpoints of each format, against transformers on their dequantised weights."""

import json
from pathlib import Path

import chex
import jax
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jspec
from jspec._internal._memory import size_of
from jspec.encoded import Adjusted, flatten, is_encoded
from jspec.models import CheckpointError, dequantize, load, quantize, with_params
from jspec.quantized import Quantized
from tests import hlo, tiny
from tests.models.checkpoints.quantized_files import awq, fp8, gptq, write
from tests.models.checkpoints.test_loading import configure

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from tests.models.adapters.test_adapters import adapt  # noqa: E402
from tests.models.checkpoints import test_architectures as made  # noqa: E402
from tests.models.test_families import mesh  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:.*(pattern keys|fan_in_fan_out|target_param)")

IDS = np.arange(3, 50)
SIZES = {"hidden_size": 64, "moe_intermediate_size": 32, "shared_expert_intermediate_size": 24}
BLOCKS = {"weight_block_size": [16, 32]}
FORMATS = {
    "fp8, blocks": (fp8, BLOCKS),
    "fp8, short blocks": (fp8, {"weight_block_size": [20, 40], "scale_dtype": "bfloat16"}),
    "fp8, powers of two": (fp8, BLOCKS | {"scale_dtype": "float8_e8m0fnu"}),
    "fp8, one scale": (fp8, {}),
    "awq": (awq, {}),
    "gptq": (gptq, {}),
    "gptq, GPTQModel 7.7": (gptq, {"meta": {"quantizer": ["gptqmodel:7.7.0"]}}),
    "gptq, later": (gptq, {"meta": {"quantizer": ["gptqmodel:7.10.0"]}, "stores": "each less 1"}),
    "gptq, version 2": (gptq, {"checkpoint_format": "gptq_v2", "bits": 8}),
    "gptq, version misstated": (gptq, {"stores": "gptq_v2", "sym": True}),
    "gptq, by row": (gptq, {"group_size": -1, "bits": 8}),
    "gptq, reordered": (gptq, {"desc_act": True}),
}


def written(tmp_path, name="llama", form="gptq", **options):
    made.make(name, tmp_path / "plain", **SIZES)
    method, usual = FORMATS[form]
    return write(tmp_path / "plain", method, **usual, **options)


def opened(folder, **settings):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(folder, attn_implementation="eager", dtype=torch.float32, **settings).eval()


def assert_same_logits(model, reference, tolerance=1e-4):
    expected = made.logits_of(reference, IDS)
    np.testing.assert_allclose(
        tiny.forward(model, IDS), expected, atol=tolerance * abs(expected).max()
    )


def narrow_ones(model):
    return list(filter(is_encoded, flatten(model)[0]))


@pytest.mark.parametrize("form", FORMATS)
def test_each_format_gives_its_exact_weights_and_stays_narrow(form, tmp_path):
    narrow, wide = written(tmp_path, form=form)
    model = load(narrow)
    chex.assert_trees_all_equal(dequantize(model), load(wide))
    assert len(narrow_ones(model)) == 8 and size_of(model.blocks) < 0.33 * size_of(
        load(wide).blocks
    )


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "form"),
    [
        *((name, "awq") for name in ("qwen2", "qwen3", "mistral", "gemma2", "gemma3", "smollm3")),
        ("gpt2", "gptq"),
        ("olmo3", "gptq"),
        ("ministral3", "fp8, one scale"),
        ("gemma4", "gptq"),
        ("gemma4 moe", "fp8, blocks"),
        ("qwen3.5 moe", "fp8, blocks"),
        ("qwen3 moe", "gptq, reordered"),
    ],
)
def test_each_architecture_gives_the_logits_of_its_dequantised_weights(name, form, tmp_path):
    narrow, wide = written(tmp_path, name, form)
    model = load(narrow)
    assert_same_logits(model, opened(wide))
    assert size_of(model.blocks) < 0.4 * size_of(load(wide).blocks)
    packed = jspec.LLM(narrow, tokenizer=tiny.Ids(), drafter=None)
    expected = jax.nn.log_softmax(made.logits_of(opened(wide), IDS))[np.arange(46), IDS[1:]]
    score = packed.score(IDS[:1], IDS[1:])
    np.testing.assert_allclose(score.logprobs, expected, atol=2e-3)


def test_small_plain_matrices_leave_the_large_one_that_they_are_fused_with_narrow(tmp_path):
    sizes = SIZES | {"linear_value_head_dim": 32}
    made.make("qwen3.5", tmp_path / "plain", **sizes)
    narrow, wide = write(tmp_path / "plain", fp8, skip=("in_proj_a", "in_proj_b"), **BLOCKS)
    model = load(narrow)
    assert isinstance(model.blocks[0].delta.gates.weight[...], Adjusted)
    chex.assert_trees_all_equal(dequantize(model), load(wide))


def test_a_fused_matrix_of_which_much_is_plain_is_dequantised(tmp_path):
    narrow, wide = written(tmp_path, skip=("v_proj",))
    model = load(narrow)
    assert len(narrow_ones(model)) == 6
    chex.assert_trees_all_equal(dequantize(model), load(wide))


def test_gptqs_biases_of_zeros_are_left_out_and_others_are_refused(tmp_path):
    narrow, wide = written(tmp_path)
    path, name = narrow / "model.safetensors", "model.layers.0.mlp.up_proj.bias"
    save_file(load_file(path) | {name: np.zeros(48, np.float16)}, path)
    chex.assert_trees_all_equal(dequantize(load(narrow)), load(wide))
    save_file(load_file(path) | {name: np.ones(48, np.float16)}, path)
    with pytest.raises(CheckpointError, match=r"unknown tensor layers\.0\.mlp\.up_proj\.bias"):
        load(narrow)


@pytest.mark.parametrize("method", ["gptq", "awq"])
def test_files_that_auto_round_wrote(method):
    folder = Path(__file__).parent / "auto_round" / method
    model, expected = load(folder), np.load(folder / "logits.npy")
    assert [one.kind for one in narrow_ones(model)] == ["int4"] * 4
    np.testing.assert_allclose(tiny.forward(model, np.arange(20)), expected, atol=0.01)


@pytest.mark.slow
def test_transformers_reads_the_fp8_blocks_of_these_tests_as_jspec_does(tmp_path):
    made.make("llama", tmp_path / "plain", hidden_size=64, intermediate_size=64)
    narrow, _ = write(tmp_path / "plain", fp8, **BLOCKS)
    settings = transformers.FineGrainedFP8Config(dequantize=True, **BLOCKS)
    assert_same_logits(load(narrow), opened(narrow, quantization_config=settings))


INT4 = {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 16}
SCHEMES = {
    "pack-quantized": [INT4, INT4 | {"symmetric": False}, {"num_bits": 8, "strategy": "channel"}],
    "int-quantized": [{"strategy": "channel"}, {"strategy": "tensor", "symmetric": False}],
    "float-quantized": [
        {"type": "float", "strategy": "tensor"},
        {"type": "float", "strategy": "channel"},
        {"type": "float", "strategy": "block", "block_structure": [16, 16]},
    ],
}


def compressed(model, folder, storage, **groups):
    """Quantises `model` to the nearest codes with the format's own package."""
    package = pytest.importorskip("compressed_tensors")
    quantization = package.quantization
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for module in model.modules():
        if scheme := getattr(module, "quantization_scheme", None):
            highest = module.weight.abs().max() * (1 + torch.rand(module.weight_scale.shape))
            scales, zeros = quantization.utils.calculate_qparams(
                -highest / 2, highest, scheme.weights
            )
            module.weight_scale.data.copy_(scales)
            if not scheme.weights.symmetric:
                module.weight_zero_point.data.copy_(zeros)
    compressor = package.ModelCompressor.from_pretrained_model(model, quantization_format=storage)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize(
    ("storage", "weights"), [(name, one) for name in SCHEMES for one in SCHEMES[name]], ids=str
)
def test_files_that_compressed_tensors_wrote(storage, weights, tmp_path):
    model = made.make("llama", tmp_path / "plain", **SIZES)
    compressed(model, tmp_path, storage, group_0={"targets": ["Linear"], "weights": weights})
    model = load(tmp_path)
    assert len(narrow_ones(model)) == 8
    assert_same_logits(model, opened(tmp_path))


def test_matrices_of_different_widths_and_groups_are_fused(tmp_path):
    compressed(
        made.make("llama", tmp_path / "plain", **SIZES),
        tmp_path,
        "pack-quantized",
        group_0={"targets": ["Linear"], "weights": INT4 | {"symmetric": False}},
        group_1={"targets": ["re:.*v_proj"], "weights": {"num_bits": 8, "strategy": "channel"}},
    )
    model = load(tmp_path)
    assert [one.kind for one in narrow_ones(model)].count("int8") == 2
    assert_same_logits(model, opened(tmp_path))


W4, W8 = ({"num_bits": bits, "strategy": "channel"} for bits in (4, 8))
A8 = {"input_activations": {"strategy": "token", "dynamic": True}}


def requantize_config(folder, change):
    stated = json.loads((folder / "config.json").read_text())["quantization_config"]
    configure(folder, **{"quantization_config": None} | change(stated))


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"targets": ["re:.*self_attn"]}, {"targets": ["re:.*mlp"]}),
        ({"targets": ["Linear"]}, {"targets": ["model.layers.1.mlp.down_proj"]}),
        ({"targets": ["re:.*down_proj"], **A8}, {"targets": ["Linear"]}),
    ],
    ids=["W4A16 by pattern", "W8A8 by name", "W4A8 by pattern"],
)
def test_each_matrix_follows_its_own_group(first, second, tmp_path):
    groups = {"group_0": first | {"weights": W4}, "group_1": second | A8 | {"weights": W8}}
    compressed(made.make("llama", tmp_path / "plain", **SIZES), tmp_path, None, **groups)
    model = load(tmp_path)
    assert {one.kind for one in narrow_ones(model)} == {"int4", "int8"}

    def change_groups(**changes):
        def change(stated):
            groups = {name: one | changes for name, one in stated["config_groups"].items()}
            return {"quantization_config": stated | {"config_groups": groups}}

        requantize_config(tmp_path, change)

    change_groups(input_activations=None)  # which jspec never rounds
    assert_same_logits(model, opened(tmp_path))
    change_groups(targets=["UnknownClass"])
    chex.assert_trees_all_equal(dequantize(load(tmp_path)), dequantize(model))


def test_codes_wider_than_their_group_says_are_refused(tmp_path):
    group = {"targets": ["Linear"], "weights": W8}
    compressed(made.make("llama", tmp_path / "plain", **SIZES), tmp_path, "int-quantized", a=group)
    changes = {"config_groups": {"a": group | {"weights": W4}}}
    requantize_config(tmp_path, lambda stated: {"quantization_config": stated | changes})
    with pytest.raises(CheckpointError, match="has codes of 8 bits, but its config group says 4"):
        load(tmp_path)


@pytest.mark.parametrize(
    ("storage", "weights", "spelling"),
    [
        ("int-quantized", W8, {"group_size": -1}),
        (
            "float-quantized",
            SCHEMES["float-quantized"][2],
            {"type": "float", "strategy": "block", "block_structure": "16x16"},
        ),
    ],
)
def test_configs_that_early_releases_wrote(storage, weights, spelling, tmp_path):
    group = {"targets": ["Linear"], "weights": weights}
    compressed(made.make("llama", tmp_path / "plain", **SIZES), tmp_path, storage, a=group)
    expected = load(tmp_path)
    early = {
        "config_groups": {"a": group | {"weights": spelling}},
        "format": "naive-quantized",
        "quantization_status": "calibration",
    }
    requantize_config(tmp_path, lambda _: {"compression_config": early})
    chex.assert_trees_all_equal(jax.tree.leaves(load(tmp_path)), jax.tree.leaves(expected))
    jspec.models.save(dequantize(load(tmp_path)), tmp_path)
    assert "compression_config" not in json.loads((tmp_path / "config.json").read_text())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "form"),
    [
        ("llama", "awq"),
        ("llama, biases", "fp8, blocks"),
        ("qwen3 moe", "int4"),
        ("qwen3.5 moe", "int8"),
        ("gemma4", "fp8"),
    ],
)
@pytest.mark.many_cases
def test_a_quantised_model_is_saved_as_compressed_tensors(name, form, tmp_path):
    pytest.importorskip("compressed_tensors")
    narrow, wide = written(tmp_path, name, form if form in FORMATS else "gptq")
    model = load(narrow) if form in FORMATS else load(wide, quantize=form)
    jspec.models.save(model, tmp_path / "saved", shard_bytes=20_000)
    again = load(tmp_path / "saved")
    assert len(narrow_ones(again)) == len(narrow_ones(model))
    chex.assert_trees_all_equal(dequantize(again), dequantize(model))
    # transformers rounds experts' weights to the type of their scales.
    assert_same_logits(model, opened(tmp_path / "saved"), 0.03 if "moe" in name else 1e-4)


def test_an_llm_saves_its_packed_codes_and_a_plain_model_replaces_them(checkpoint, tmp_path):
    jspec.LLM(checkpoint, quantize="int4").save(tmp_path)
    chex.assert_trees_all_equal(load(tmp_path), quantize(load(checkpoint), "int4"))
    jspec.models.save(dequantize(load(tmp_path)), tmp_path)
    assert "quantization_config" not in json.loads((tmp_path / "config.json").read_text())


def test_what_compressed_tensors_cannot_hold_is_saved_dequantised(tmp_path):
    narrow, wide = written(tmp_path, form="gptq, reordered")
    with pytest.warns(UserWarning, match="13 more matrices are saved dequantised"):
        jspec.models.save(load(narrow), tmp_path / "saved")
    chex.assert_trees_all_equal(load(tmp_path / "saved"), load(wide))


def test_experts_that_are_only_stored_as_stacks_are_saved_dequantised(tmp_path):
    made.make("granite moe", tmp_path / "plain", hidden_size=64)
    model = load(tmp_path / "plain", quantize="int8")
    with pytest.warns(UserWarning, match="3 more matrices are saved dequantised"):
        jspec.models.save(model, tmp_path / "saved")
    again = load(tmp_path / "saved")
    assert len(narrow_ones(again)) == len(narrow_ones(model)) / 2  # attention's
    chex.assert_trees_all_equal(dequantize(again), dequantize(model))
    pytest.importorskip("compressed_tensors")
    assert_same_logits(model, opened(tmp_path / "saved"))


def test_codes_are_not_replaced_by_a_dequantised_save(checkpoint, tmp_path):
    jspec.models.save(load(checkpoint, quantize="int8"), tmp_path)
    adapt(opened(checkpoint), tmp_path / "adapter", target_modules=["o_proj"])
    with pytest.raises(ValueError, match=r"quantised .*o_proj.* could only be saved dequantised"):
        jspec.models.save(load(tmp_path, adapter=tmp_path / "adapter"), tmp_path)


def test_new_weights_keep_the_order_and_the_adapter_beside_the_codes(tmp_path):
    narrow, wide = written(tmp_path, form="gptq, reordered", bits=8)
    adapt(opened(wide), tmp_path / "adapter")
    model = load(narrow, adapter=tmp_path / "adapter")
    trained = tiny.perturbed(dequantize(model), 0.1)
    swapped = jax.jit(with_params)(model, trained)
    assert jax.tree.structure(swapped) == jax.tree.structure(model)
    chex.assert_trees_all_close(dequantize(swapped), trained, atol=0.02)
    with pytest.raises(ValueError, match=r"with an adapter of rank \d+, but the given"):
        with_params(model, load(narrow))


@pytest.mark.many_cases
@pytest.mark.parametrize(
    ("name", "form", "settings"),
    [
        ("qwen3 moe", "fp8, blocks", {"target_parameters": ["experts.gate_up_proj"]}),
        ("gpt2", "gptq", {"target_modules": ["c_attn", "wte"]}),
        ("llama", "awq", {"use_dora": True, "target_modules": ["v_proj", "down_proj"]}),
        ("llama", "gptq, reordered", {"rank_pattern": {"q_proj": 2}}),
    ],
    ids=str,
)
def test_an_adapter_applies_over_a_base_that_stays_narrow(name, form, settings, tmp_path):
    narrow, wide = written(tmp_path, name, form)
    settings = {"target_modules": ["q_proj"]} | settings if "moe" in name else settings
    reference = adapt(opened(wide), tmp_path / "adapter", **settings)
    model = load(narrow, adapter=tmp_path / "adapter")
    assert len(narrow_ones(model)) == len(narrow_ones(load(narrow)))
    assert_same_logits(model, reference)
    llm = jspec.LLM(narrow, adapter=tmp_path / "adapter", tokenizer=tiny.Ids(), drafter=None)
    assert llm.generate(IDS, 5, eos_ids=[]).token_ids == tiny.plain(model, IDS, 5)


@pytest.mark.many_cases
@pytest.mark.parametrize(("name", "form"), [("qwen3 moe", "fp8, blocks"), ("llama", "awq")])
def test_codes_and_scales_are_split_over_a_mesh(name, form, tmp_path):
    made.make(name, tmp_path / "plain", **SIZES | {"intermediate_size": 64, "head_dim": 16})
    narrow, wide = write(tmp_path / "plain", FORMATS[form][0], **FORMATS[form][1])
    model = load(narrow, mesh=mesh())
    for matrix in narrow_ones(model):
        assert 2 * matrix.codes.addressable_shards[0].data.size == matrix.codes.size
    down = model.blocks[0].mlp.down.weight[...]
    assert isinstance(down, Quantized) and down.scales.addressable_shards[0].data.shape == (1, 64)
    assert_same_logits(model, opened(wide))
    program = hlo.Program(jax.jit(lambda model: model(IDS[None, :4])).lower(model).compile())
    assert max(one.largest_result for one in program.collectives()) <= 4 * 64  # the activations


@pytest.mark.slow
def test_weights_that_are_dequantised_for_a_model_on_a_mesh_are_split_as_its_own(tmp_path):
    narrow, wide = written(tmp_path, form="gptq, reordered")
    model = load(wide, mesh=mesh())
    swapped = with_params(model, load(narrow, mesh=mesh()))
    chex.assert_trees_all_equal(swapped, model)
    for new, old in zip(jax.tree.leaves(swapped), jax.tree.leaves(model), strict=True):
        assert new.sharding == old.sharding


GROUP = {"targets": ["Linear"], "weights": INT4}
COMPRESSED = {"quant_method": "compressed-tensors", "config_groups": {"group_0": GROUP}}


@pytest.mark.parametrize(
    ("stated", "message"),
    [
        *(({"quant_method": x}, f"with {x}, which is not") for x in ("bitsandbytes", "mxfp4")),
        ({"load_in_4bit": True}, "with bitsandbytes"),
        ("gptq", "must be a JSON object"),
        ({"quant_method": "gptq", "bits": 3}, "bits = 3"),
        ({"quant_method": "gptq", "checkpoint_format": "marlin"}, "checkpoint_format = 'marlin'"),
        ({"quant_method": "gptq", "rotation": "hadamard"}, "unknown option rotation"),
        ({"quant_method": "gptq", "group_size": "128"}, "group_size = '128'"),
        ({"quant_method": "gptq", "dynamic": {"+:.*": {"sym": True}}}, "sym = True"),
        ({"quant_method": "awq", "version": "gemv"}, "version = 'gemv'"),
        ({"quant_method": "fp8", "fmt": "e5m2"}, "fmt = 'e5m2'"),
        ({"quant_method": "fp8", "weight_block_size": [128]}, r"weight_block_size = \[128\]"),
        (COMPRESSED | {"format": "nvfp4-pack-quantized"}, "nvfp4-pack-quantized"),
        (COMPRESSED | {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
        (COMPRESSED | {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (COMPRESSED | {"config_groups": {"a": GROUP | {"targets": ["re:("]}}}, "targets = "),
        (COMPRESSED | {"config_groups": {"a": {"weights": {"num_bits": 2}}}}, "num_bits = 2"),
    ],
    ids=str,
)
def test_other_formats_and_options_are_refused_before_any_weight_is_read(stated, message, tmp_path):
    made.config_of("llama").save_pretrained(tmp_path)
    configure(tmp_path, quantization_config=stated)
    with pytest.raises(CheckpointError, match=message):
        load(tmp_path)


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("qzeros", None, "up_proj.weight of .* has no qzeros"),
        ("scales", None, "up_proj.(qweight|qzeros|g_idx) is I32"),
        ("scales", lambda x: x[:1], r"scales of .* is \(1, 48\), but config.json implies"),
        ("qweight", lambda x: x.view(np.float32), "qweight of .* must be int32"),
        ("g_idx", np.zeros_like, "doesn't make groups of 32"),
    ],
)
def test_a_damaged_matrix_is_named(part, change, message, tmp_path):
    narrow, _ = written(tmp_path)
    tensors, name = load_file(narrow / "model.safetensors"), f"model.layers.1.mlp.up_proj.{part}"
    old = tensors.pop(name)
    save_file(tensors | ({name: change(old)} if change else {}), narrow / "model.safetensors")
    with pytest.raises(CheckpointError, match=message):
        load(narrow)
