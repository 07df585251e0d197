import dataclasses
import json
import os
import pathlib
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy

import jspec
from jspec.heads import formats
from jspec.heads.settings import StoredSettings
from jspec.heads.targets import hidden_states
from jspec.models import CheckpointError
from tests import tiny
from tests.heads import made
from tests.models.checkpoints.test_loading import shard

TARGET = tiny.decoder()
STORED = pathlib.Path(__file__).with_name("version_1")


@pytest.fixture
def folder(tmp_path):
    jspec.heads.save(made.head("eagle3"), tmp_path)
    return tmp_path


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def retensor(folder, **changes):
    path = folder / "model.safetensors"
    tensors = safetensors.numpy.load_file(path) | changes
    safetensors.numpy.save_file({name: x for name, x in tensors.items() if x is not None}, path)


def holds(folder, head):
    loaded = jspec.heads.load(folder, TARGET)
    return loaded.config == head.config and made.same_weights(loaded, head)


@pytest.mark.parametrize("kind", made.KINDS)
@pytest.mark.parametrize("vocabulary", [made.VOCABULARY, None], ids=["few tokens", "all tokens"])
def test_a_saved_head_comes_back_whole(kind, vocabulary, tmp_path):
    head = made.head(kind, vocabulary)
    jspec.heads.save(head, tmp_path / "new" / "folder")
    assert holds(tmp_path / "new" / "folder", head)
    assert {path.name for path in (tmp_path / "new" / "folder").iterdir()} == {
        "config.json",
        "model.safetensors",
    }


@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_heads_saved_in_version_1_give_the_logits_that_they_gave(kind):
    head, tokens = jspec.heads.load(STORED / kind, TARGET), tiny.prompts([9])[0]
    taps = hidden_states(TARGET, tokens, taps=head.taps)
    chains = jax.jit(type(head).chains, static_argnums=5)(
        head, TARGET, tokens, taps, np.array([[5]]), 2
    )
    expected = json.loads((STORED / "logits.json").read_text())[kind]
    np.testing.assert_allclose(chains.logits[0, 0], expected, atol=1e-3)


def test_stored_copies_of_the_targets_weights_are_left_out(tmp_path):
    head = made.head("eagle3", None)
    jspec.heads.save(head, tmp_path)
    embedding, output = np.asarray(TARGET.embedding_matrix), np.asarray(TARGET.output_matrix)
    retensor(tmp_path, **{"embed_tokens.weight": embedding, "lm_head.weight": output})
    assert holds(tmp_path, head)
    retensor(tmp_path, **{"embed_tokens.weight": embedding + 1})
    assert np.array_equal(jspec.heads.load(tmp_path, TARGET).embedding[...], embedding + 1)


FAULTS = {
    "never unpickles.*save_file": lambda f: (f / "model.safetensors").rename(
        f / "pytorch_model.bin"
    ),
    "has no config.json": lambda f: (f / "config.json").unlink(),
    "cut short": lambda f: (f / "model.safetensors").write_bytes(b"\1" * 40),
    "unknown tensor g_proj.weight": lambda f: retensor(f, **{"g_proj.weight": np.ones(3, "f")}),
    "lacks tensor fc.weight": lambda f: retensor(f, **{"fc.weight": None}),
    "lm_head.weight .* implies": lambda f: retensor(f, d2t=None),
    "d2t must hold offsets": lambda f: retensor(f, d2t=np.array(made.VOCABULARY)),
    "option hidden_dim_adapter = True": lambda f: configure(f, hidden_dim_adapter=True),
    "option rope_is_neox_style = False": lambda f: configure(f, rope_is_neox_style=False),
    "option swap = 1": lambda f: configure(f, eagle_config={"swap": 1}),
    "norm_output must be of type bool": lambda f: configure(f, norm_output="yes"),
    "must be a JSON object": lambda f: configure(f, eagle_config=[1]),
    "hidden_size is missing": lambda f: configure(f, transformer_layer_config={}),
    "LlamaForCausalLMEagle4 is not": lambda f: configure(
        f, architectures=["LlamaForCausalLMEagle4"]
    ),
    "peagle is not supported": lambda f: configure(f, speculators_model_type="peagle"),
    "version 2, which needs a newer": lambda f: configure(f, jspec_format_version=2),
    "number of layers is 36, but the target's is 2": lambda f: configure(f, num_target_layers=36),
    "made for Big, whose hidden size is 64": lambda f: configure(
        f, target_hidden_size=64, speculators_config={"verifier": {"name_or_path": "Big"}}
    ),
    "taps layer 9": lambda f: configure(f, eagle_aux_hidden_state_layer_ids=[1, 9]),
}


@pytest.mark.parametrize("message", FAULTS)
def test_a_fault_is_refused_by_name(message, folder):
    FAULTS[message](folder)
    with pytest.raises(CheckpointError, match=message):
        jspec.heads.load(folder, TARGET)


def test_the_caller_can_overrule_the_config(folder):
    configure(folder, colour="red")
    head = jspec.heads.load(folder, TARGET, ignore=["colour"], taps=[0, 2], dtype="bfloat16")
    assert head.taps == (0, 2) and head.fc.weight.dtype == "bfloat16"


def test_a_model_is_neither_taken_for_a_head_nor_overwritten(checkpoint, tmp_path):
    model = shutil.copytree(checkpoint, tmp_path / "model")
    with pytest.raises(CheckpointError, match="is no draft head"):
        jspec.heads.load(model, TARGET)
    with pytest.raises(ValueError, match="holds a model"):
        jspec.heads.save(made.head("eagle3"), model)
    assert jspec.models.load(model).vocab_size == 260


def test_a_head_replaces_an_earlier_ones_shards_but_no_other_format(folder):
    shard(folder)
    jspec.heads.save(made.head("dspark"), folder)
    assert holds(folder, made.head("dspark")) and len(list(folder.iterdir())) == 2
    (folder / "config.json").write_text('{"dflash_config": {}}')
    with pytest.raises(ValueError, match="a head in another format"):
        jspec.heads.save(made.head("dspark"), folder)


def test_a_full_disk_leaves_the_earlier_head(folder, monkeypatch):
    def fail(descriptor):
        raise OSError("no space left")

    with monkeypatch.context() as patches, pytest.raises(OSError, match="no space"):
        patches.setattr(os, "fsync", fail)
        jspec.heads.save(made.head("dspark"), folder)
    assert holds(folder, made.head("eagle3")) and len(list(folder.iterdir())) == 2


def test_an_export_that_does_not_state_its_slots_drafts_in_place(tmp_path):
    jspec.heads.save(made.head("dspark"), tmp_path)
    configure(tmp_path, sample_from_anchor=None)
    assert not jspec.heads.load(tmp_path, TARGET).options.shifted
    assert jspec.heads.load(
        tmp_path, TARGET, overrides={"sample_from_anchor": True}
    ).options.shifted
    with pytest.raises(CheckpointError, match="option sample_from_ancor"):
        jspec.heads.load(tmp_path, TARGET, overrides={"sample_from_ancor": True})


def test_a_block_head_scales_embeddings_as_its_target_does(tmp_path):
    gemma = jax.tree.map(lambda leaf: leaf, TARGET)
    gemma.config = dataclasses.replace(TARGET.config, embedding_scale=4.0)

    def scale(**options):
        return jspec.heads.load(
            tmp_path, gemma, taps=made.head("dspark").taps, **options
        ).config.layer.embedding_scale

    jspec.heads.save(made.head("dspark"), tmp_path)
    assert scale() == 1  # speculators copies the table as it is
    configure(tmp_path, speculators_model_type=None)
    assert (scale(), scale(overrides={"input_embedding_scale": 1.0})) == (4, 1)


@pytest.mark.parametrize(
    ("stated", "taps"),
    [
        ([1, 15, 28], (2, 16, 29)),
        ([2, 16, 29], (2, 16, 29)),
        ([3, 9, 32], (3, 9, 32)),
        ([3, 9, 20], (4, 10, 21)),
    ],
)
def test_eagles_layer_ids_with_and_without_their_offset(stated, taps):
    settings = StoredSettings({"eagle_config": {"eagle_aux_hidden_state_layer_ids": stated}})
    assert formats._eagle_taps(settings, 32) == taps


def test_an_inherited_partial_rotation_can_be_ignored_wherever_it_is_stated(folder):
    layer = json.loads((folder / "config.json").read_text())["transformer_layer_config"]
    layer["rope_parameters"]["partial_rotary_factor"] = layer["partial_rotary_factor"] = 0.25
    configure(folder, transformer_layer_config=layer)
    with pytest.raises(CheckpointError, match=r"ignore=\['partial_rotary_factor'\]"):
        jspec.heads.load(folder, TARGET)
    for options in (
        {"ignore": ["partial_rotary_factor"]},
        {"overrides": {"partial_rotary_factor": 1}},
    ):
        assert jspec.heads.load(folder, TARGET, **options).config == made.head("eagle3").config


@pytest.mark.parametrize("prefix", ["module.", "_orig_mod.", "module.draft_model."])
def test_a_wrappers_prefix_changes_nothing(prefix, folder):
    tensors = safetensors.numpy.load_file(path := folder / "model.safetensors")
    safetensors.numpy.save_file({prefix + name: x for name, x in tensors.items()}, path)
    assert holds(folder, made.head("eagle3"))
