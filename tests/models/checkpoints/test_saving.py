import json
import os
import pathlib
import shutil
import socket
import subprocess
import sys
import threading
import tracemalloc

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.models import load, save
from jspec.models.checkpoints import shards, staging
from tests import tiny
from tests.models.checkpoints.test_loading import configure, retensor

STORED = pathlib.Path(__file__).with_name("version_1")
SHARDED = {"shard_bytes": 20_000}


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


@pytest.fixture(scope="module")
def old(checkpoint):
    return load(checkpoint)


@pytest.fixture(scope="module")
def new(old):
    return tiny.perturbed(old)


def contents(folder):
    return {path.name: path.is_file() and path.read_bytes() for path in folder.iterdir()}


def test_a_model_saved_in_version_1_gives_the_logits_that_it_gave():
    model = load(STORED)
    expected = json.loads((STORED / "logits.json").read_text())
    np.testing.assert_allclose(tiny.forward(model, [3, 1, 4, 1, 5])[-1], expected, atol=1e-4)
    assert model.eos_ids == (2, 7)


def test_saving_again_leaves_no_stale_weights_and_keeps_other_files(folder, new, tmp_path):
    (folder / "optimizer.safetensors").write_text("mine")
    (folder / "model.safetensors").rename(folder / "part.safetensors")
    (folder / shards.INDEX).write_text('{"weight_map": {"a": "part.safetensors"}}')
    own = {"optimizer.safetensors", "tokenizer.json", "tokenizer_config.json"}
    before = contents(folder)
    for number, size in enumerate([10_000, 20_000, 20_000, 10**9, 20_000]):
        save(new, folder, shard_bytes=size)
        save(new, tmp_path / str(number), shard_bytes=size)
        assert contents(folder) == contents(tmp_path / str(number)) | {n: before[n] for n in own}
        assert (folder / "model.safetensors").exists() == (size == 10**9)
        loaded = load(folder)
        chex.assert_trees_all_equal(loaded, new)
        new = tiny.perturbed(loaded)


def test_an_llm_saves_its_present_weights_its_ends_and_its_tokenizer(folder, new, tmp_path):
    generation = {"eos_token_id": [5, 256], "temperature": 0.6, "do_sample": True}
    (folder / "generation_config.json").write_text(json.dumps(generation))
    llm = jspec.LLM(folder)
    llm.set_params(jax.tree.leaves(new))
    llm.tokenizer.chat_template = None
    output = tmp_path / "output"
    output.mkdir()
    (output / "chat_template.jinja").write_text("of an earlier model")
    llm.save(output)
    again = jspec.LLM(output)
    chex.assert_trees_all_equal(again.model, llm.model)
    assert json.loads((output / "generation_config.json").read_text()) == generation
    assert again.tokenizer.encode("né") == llm.tokenizer.encode("né")
    assert again.tokenizer.chat_template is None


def test_the_type_of_the_stored_weights(old, folder):
    save(old, folder, dtype="bfloat16")
    assert json.loads((folder / "config.json").read_text())["dtype"] == "bfloat16"
    rounded = jax.tree.map(lambda w: np.asarray(w).astype(jnp.bfloat16).astype("f"), old)
    chex.assert_trees_all_equal(load(folder), rounded)
    size = (folder / "model.safetensors").stat().st_size
    save(load(folder, "bfloat16"), folder)
    assert (folder / "model.safetensors").stat().st_size == size


@pytest.mark.parametrize("axes", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_a_model_on_a_mesh_keeps_no_copy_on_the_host(axes, folder, old):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axes, axes), devices=jax.devices("cpu"))
    model = load(folder, mesh=mesh)
    tracemalloc.start()
    save(model, folder)
    arrays = tracemalloc.DomainFilter(True, np.lib.tracemalloc_domain)
    kept = tracemalloc.take_snapshot().filter_traces([arrays]).traces
    tracemalloc.stop()
    assert sum(trace.size for trace in kept) < 1000
    chex.assert_trees_all_equal(load(folder), old)


WORKER = """
import sys, jax, jspec
jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(sys.argv[1], 2, int(sys.argv[3]))
folder = sys.argv[2]
model = jspec.models.load(folder, mesh=jax.sharding.Mesh(jax.devices(), ("model",)))
try:
    jspec.models.save(model, folder + "/config.json")
except (ValueError, OSError) as error:
    jspec.models.save(model, folder + "/saved")
    print(type(error).__name__)
"""


@pytest.mark.slow
def test_two_processes_fail_together_and_save_together(folder, old):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        command = [sys.executable, "-c", WORKER, f"127.0.0.1:{probe.getsockname()[1]}", str(folder)]
    options = {"stdout": subprocess.PIPE, "text": True, "cwd": STORED.parents[3]}
    workers = [subprocess.Popen([*command, rank], **options) for rank in "01"]
    try:
        outputs = [worker.communicate(timeout=300)[0].split()[-1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert outputs == ["ValueError", "OSError"]
    chex.assert_trees_all_equal(load(folder / "saved"), old)


def test_a_full_disk_leaves_the_folder_as_it_was(folder, new):
    resource = pytest.importorskip("resource")
    before, limits = contents(folder), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, limits[1]))
    try:
        with pytest.raises(OSError):
            save(new, folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(folder) == before


@pytest.mark.many_cases
@pytest.mark.parametrize("first", [{}, SHARDED], ids=["from one file", "from shards"])
@pytest.mark.parametrize("second", [{}, SHARDED], ids=["to one file", "to shards"])
def test_a_kill_at_any_moment_leaves_one_whole_model(
    first, second, old, new, tmp_path, monkeypatch
):
    folder, moments = tmp_path / "model", []
    save(old, folder, **first)

    def copying(operation):
        def run(*arguments, **options):
            moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
            return operation(*arguments, **options)

        return run

    with monkeypatch.context() as patches:
        for module, name in [(os, "replace"), (os, "unlink"), (os, "rmdir"), (shards, "on_host")]:
            patches.setattr(module, name, copying(getattr(module, name)))
        save(new, folder, **second)

    def which(folder):
        leaves = jax.tree.leaves(load(folder))
        both = [jax.tree.leaves(model) for model in (old, new)]
        return [all(map(np.array_equal, leaves, other)) for other in both].index(True)

    outcomes = []
    for moment in moments:
        # Other programs know nothing of the hidden folders. They may fail, but never get a mixture.
        seen = shutil.copytree(moment, f"{moment}-seen", ignore=shutil.ignore_patterns(".*"))
        if (moment / "config.json").exists() or first == second == {}:
            which(seen)
        outcomes.append(which(moment))
        save(new, moment, **second)
        assert contents(moment) == contents(folder)
    assert outcomes == sorted(outcomes) and set(outcomes) == {0, 1}


def test_two_saves_at_once_take_turns(old, new, folder, monkeypatch):
    other, fetch = threading.Thread(target=save, args=(new, folder)), shards.on_host

    def interrupted(leaf):
        if other.ident is None:
            other.start()
            other.join(0.3)
        return fetch(leaf)

    monkeypatch.setattr(shards, "on_host", interrupted)
    save(old, folder, **SHARDED)
    other.join()
    chex.assert_trees_all_equal(load(folder), new)
    assert not list(folder.glob("model-*"))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("adapter_config.json", "{}", "a PEFT adapter"),
        ("config.json", '{"draft_vocab_size": 8}', "a draft head"),
        ("config.json", '{"learning_rate": 0.1}', "a config.json that is no model's"),
    ],
)
def test_a_folder_that_holds_something_else_is_refused(name, content, message, old, tmp_path):
    (tmp_path / name).write_text(content)
    with pytest.raises(ValueError, match=message):
        save(old, tmp_path)
    assert contents(tmp_path) == {name: content.encode()}


WEIGHTS_ONLY = {"quant_method": "compressed-tensors"}


@pytest.mark.parametrize(
    "name",
    [
        "model.layers.0.self_attn.k_scale",
        "model.layers.0.mlp.up_proj.input_scale",
        "model.layers.0.mlp.up_proj.weight_g_idx",
        "model.layers.0.mlp.up_proj.weight.absmax",
        "v_head.summary.weight",
    ],
)
def test_tensors_that_would_be_lost_are_not_overwritten(name, old, folder):
    retensor(folder, lambda tensors: tensors | {name: np.ones(1, np.float32)})
    before = contents(folder)
    with pytest.raises(ValueError, match=f"would be lost, such as {name.removeprefix('model.')}"):
        save(old, folder)
    assert contents(folder) == before


@pytest.mark.parametrize(
    ("stated", "option"),
    [
        ({"quant_method": "fp8", "activation_scheme": "dynamic"}, "quant_method fp8"),
        (WEIGHTS_ONLY | {"kv_cache_scheme": {"num_bits": 8}}, "kv_cache_scheme"),
        (
            WEIGHTS_ONLY | {"config_groups": {"a": {"input_activations": {"dynamic": True}}}},
            "input_activations",
        ),
    ],
)
def test_settings_that_would_be_lost_are_not_overwritten(stated, option, old, folder):
    configure(folder, quantization_config=stated)
    with pytest.raises(ValueError, match=f"whose {option} would be lost"):
        save(old, folder)


def test_a_save_in_place_keeps_the_bans_and_the_code_that_config_json_names(folder, tmp_path):
    code = {"AutoConfig": "own.Config"}
    configure(folder, auto_map=code, suppress_tokens=[3], bad_words_ids=[[4], [5, 6]])
    model = load(folder)
    for output, expected in (folder, code), (tmp_path / "other", None):
        save(model, output)
        assert load(output).bans == model.bans is not None
        assert json.loads((output / "config.json").read_text()).get("auto_map") == expected


def test_what_cannot_be_saved_is_refused_before_anything_is_written(old, folder):
    output = folder / "output"
    with pytest.raises(TypeError, match=r"came from jspec\.models\.load"):
        save(tiny.decoder(), output)
    with pytest.raises(TypeError, match="Ids has no save_pretrained"):
        jspec.LLM(old, tokenizer=tiny.Ids()).save(output)
    with pytest.raises(ValueError, match=r"lacks weight head\[260, 16\].*head\[3, 16\]"):
        save(tiny.edited(old, head=np.ones((3, 16))), output)
    with pytest.raises(ValueError, match="dtype must be one of"):
        save(old, output, dtype="int8")
    with pytest.raises(ValueError, match="is a file"):
        save(old, folder / "config.json")
    assert not output.exists()


def test_a_save_first_completes_one_that_was_cut_short(tmp_path, monkeypatch):
    def write(text, *names):
        with staging.replacing(tmp_path) as new:
            for name in names:
                (new / name).write_text(text)

    with monkeypatch.context() as killed:
        killed.setattr(staging, "_move_in", lambda folder: None)
        write("first", "config.json", "tokenizer.json")
    write("second", "config.json")
    contents = {path.name: path.read_text() for path in tmp_path.iterdir()}
    assert contents == {"config.json": "second", "tokenizer.json": "first"}
