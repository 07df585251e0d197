"""Checkpoints that could be read or written in more than one way."""

import errno
import json
import resource
import shutil
import signal

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jspec
from jspec.models import load, save
from jspec.text.tokenizer import load_tokenizer
from tests import tiny
from tests.models.checkpoints.test_loading import configure


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def test_float32_tensors_among_16_bit_ones_are_not_rounded(folder):
    tensors = load_file(folder / "model.safetensors")
    wide = [name for name in tensors if "norm" in name or "k_proj" in name]
    mixed = {name: x if name in wide else x.astype(jnp.bfloat16) for name, x in tensors.items()}
    save_file(mixed, folder / "model.safetensors")
    ids, types = np.arange(30), {"dtype": "bfloat16", "compute_dtype": "float32"}
    expected = tiny.forward(load(folder), ids)
    for model in load(folder, **types), jspec.LLM(folder, **types).model:
        assert model.head.dtype == jnp.bfloat16
        np.testing.assert_allclose(tiny.forward(model, ids), expected, atol=1e-4)


@pytest.mark.filterwarnings("error")
def test_of_two_chat_templates_the_file_wins_as_in_transformers(folder):
    (folder / "chat_template.jinja").write_text("other")
    assert load_tokenizer(folder).chat_template == "other"


def test_a_saved_chat_model_stops_where_the_llm_did(folder, tmp_path):
    configure(folder, eos_token_id=7)
    jspec.LLM(folder).save(tmp_path / "saved")
    stored = json.loads((tmp_path / "saved/generation_config.json").read_text())
    assert stored["eos_token_id"] == [7, tiny.END]


@pytest.mark.parametrize("name", ["config.json", "generation_config.json"])
def test_a_model_that_went_through_jit_saves_its_own_files(name, folder, tmp_path):
    halve = jax.jit(lambda model: jax.tree.map(lambda weight: weight / 2, model))
    for token in 3, 4:
        stored = json.loads(path.read_text()) if (path := folder / name).exists() else {}
        path.write_text(json.dumps(stored | {"pad_token_id": token}))
        save(halve(load(folder)), tmp_path / "saved")
        assert json.loads((tmp_path / "saved" / name).read_text())["pad_token_id"] == token


def test_files_that_differ_only_in_how_they_were_written_give_one_structure(checkpoint, tmp_path):
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("torch")
    transformers.AutoModelForCausalLM.from_pretrained(checkpoint).save_pretrained(tmp_path)
    assert jax.tree.structure(load(tmp_path)) == jax.tree.structure(load(checkpoint))


@pytest.mark.parametrize(
    ("size", "name"), [(2000, "tokenizer.json"), (20_000, "model.safetensors")]
)
def test_a_write_that_fails_names_its_file(size, name, checkpoint, tmp_path):
    llm, limits = jspec.LLM(checkpoint), resource.getrlimit(resource.RLIMIT_FSIZE)
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            llm.save(tmp_path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (caught.value.errno, caught.value.filename) == (errno.EFBIG, str(tmp_path / name))
