import json
import re
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

import jspec
from jspec._internal import _memory
from jspec.models import CheckpointError, load
from jspec.models.checkpoints.configs import read_config
from jspec.models.checkpoints.source import Source
from jspec.text.tokenizer import load_tokenizer


@pytest.fixture
def folder(checkpoint, tmp_path):
    return shutil.copytree(checkpoint, tmp_path / "model")


def configure(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def retensor(folder, change):
    save_file(change(load_file(folder / "model.safetensors")), folder / "model.safetensors")


def without(name):
    return lambda tensors: {key: value for key, value in tensors.items() if key != name}


def renamed(old, new):
    def rename(tensors):
        return {re.sub(old, new, name): value for name, value in tensors.items()}

    return lambda folder: retensor(folder, rename)


def as_adapter(folder):
    (folder / "adapter_config.json").write_text('{"base_model_name_or_path": "org/base"}')
    (folder / "model.safetensors").rename(folder / "adapter_model.safetensors")


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    files = {name: f"part{n % 2}.safetensors" for n, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    (folder / "model.safetensors").unlink()


def recode(encoding):
    def change(folder):
        text = json.dumps(json.loads((folder / "config.json").read_text()), indent=2)
        (folder / "config.json").write_text(text, encoding, newline="\r\n")

    return change


HARMLESS = {
    "shards": shard,
    "BOM": recode("utf-8-sig"),
    "UTF-16": recode("utf-16"),
    "no prefix": renamed("^model.", ""),
    "DistributedDataParallel": renamed("^", "module."),
    "any other wrapper": renamed("^", "policy.base_model.model."),
    "compiled layers": renamed("layers.0.", "layers.0._orig_mod."),
    "float64": lambda f: retensor(f, lambda t: {k: np.float64(v) for k, v in t.items()}),
    "old buffers": lambda f: retensor(f, lambda t: t | {"a.rotary_emb.inv_freq": np.ones(4)}),
    "tied, but another head is stored": lambda f: configure(f, tie_word_embeddings=True),
    "an index whose shards are gone": lambda f: (f / "model.safetensors.index.json").write_text(
        '{"weight_map": {"a": "part0.safetensors"}}'
    ),
    "a GGUF file too": lambda f: (f / "model.gguf").touch(),
    "remote code": lambda f: configure(f, auto_map={"AutoConfig": "missing.Config"}),
}


@pytest.mark.parametrize("change", HARMLESS)
def test_other_ways_to_save_give_the_same_model(change, folder, checkpoint):
    HARMLESS[change](folder)
    chex.assert_trees_all_equal(load(folder), load(checkpoint))
    assert load_tokenizer(folder).encode("naïve") == load_tokenizer(checkpoint).encode("naïve")


@pytest.mark.many_cases
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_checkpoints_load_as_float32_on_a_cpu_unless_asked(dtype, folder):
    retensor(folder, lambda tensors: {k: v.astype(dtype) for k, v in tensors.items()})
    with jax.default_device("cpu"):
        wide, narrow = load(folder), load(folder, dtype)
    assert {leaf.dtype for leaf in jax.tree.leaves(wide)} == {np.dtype("float32")}
    chex.assert_trees_all_equal(jax.tree.map(lambda w: w.astype(dtype), wide), narrow, strict=True)
    jspec.models.check(narrow)


@pytest.mark.parametrize("dropped", ["lm_head.weight", "model.embed_tokens.weight"])
def test_tied_embeddings_stored_under_either_name_or_both(dropped, folder):
    configure(folder, tie_word_embeddings=True)
    retensor(folder, lambda t: t | {"lm_head.weight": t["model.embed_tokens.weight"].copy()})
    stored = load(folder)
    retensor(folder, without(dropped))
    assert stored.head is None
    chex.assert_trees_all_equal(load(folder), stored)


def test_a_folder_under_the_home_directory(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder.parent))
    assert load("~/model").vocab_size == 260


def cut(path):
    path.write_bytes(path.read_bytes()[:-9])


def zero_the_end(path, share):
    content = path.read_bytes()
    path.write_bytes(content[: int(len(content) * (1 - share))].ljust(len(content), b"\0"))


def as_gguf(folder):
    (folder / "model.safetensors").rename(folder / "model-Q4_0.gguf")


NORM = "model.norm.weight"
HARMFUL = {
    "no config.json": lambda f: (f / "config.json").unlink(),
    "there is no folder": shutil.rmtree,
    "config.json .* damaged": lambda f: cut(f / "config.json"),
    "damaged or cut short": lambda f: cut(f / "model.safetensors"),
    "only zeros from model.embed": lambda f: zero_the_end(f / "model.safetensors", 0.5),
    "only zeros from .*v_proj": lambda f: zero_the_end(f / "model.safetensors", 0.004),
    "part1.* only zeros": lambda f: (shard(f), zero_the_end(f / "part1.safetensors", 0.5)),
    "two sets of weights": lambda f: (
        shard(f),
        shutil.copy(f / "part0.safetensors", f / "model.safetensors"),
    ),
    "holds GGUF": as_gguf,
    "holds GGUF, which": lambda f: (as_gguf(f), (f / "config.json").unlink()),
    "never unpickles": lambda f: (f / "model.safetensors").rename(f / "pytorch_model.bin"),
    "unsupported architecture 'bert'": lambda f: configure(f, model_type="bert"),
    "unsupported activation": lambda f: configure(f, hidden_act="mish"),
    "'dynamic' is not supported": lambda f: configure(
        f, rope_scaling={"type": "dynamic", "factor": 2.0}
    ),
    "rope_theta is nan": lambda f: configure(f, rope_theta=float("nan")),
    "rope_theta must be a positive number": lambda f: configure(f, rope_theta="1e6"),
    "version 2, which needs a newer": lambda f: configure(f, jspec_format_version=2),
    "has no model_type": lambda f: configure(f, model_type=None),
    "can't be used": lambda f: configure(f, hidden_size="wide"),
    "is quantised with an unnamed method": lambda f: configure(f, quantization_config={"bits": 4}),
    "is quantised .*I8": lambda f: retensor(f, lambda t: t | {NORM: np.ones(16, np.int8)}),
    "lacks tensor norm.weight": lambda f: retensor(f, without(NORM)),
    "lacks tensor lm_head": lambda f: retensor(f, without("lm_head.weight")),
    "unknown tensor score.weight": lambda f: retensor(
        f, lambda t: t | {"score.weight": np.ones(2)}
    ),
    "lacks tensor embed_tokens": lambda f: retensor(f, without("model.embed_tokens.weight")),
    "lacks tensor norm.weight, and has the unknown tensor ln.weight": renamed(r"\.norm", ".ln"),
    "two different tensors": lambda f: retensor(f, lambda t: t | {"norm.weight": t[NORM] + 1}),
    "is a draft head,": lambda f: configure(f, draft_vocab_size=32),
    "is a draft head, which": lambda f: configure(f, architectures=["DFlashDraftModel"]),
    "draft head.* trained for": lambda f: retensor(
        f, lambda t: {"a": np.int64([1]), "d2t": t[NORM]}
    ),
    "is a PEFT adapter": as_adapter,
    "give org/base as the model": lambda f: (as_adapter(f), (f / "config.json").unlink()),
    "must be token ids": lambda f: (f / "generation_config.json").write_text(
        '{"eos_token_id": "2"}'
    ),
    "link to a file that is gone": lambda f: (f / "generation_config.json").symlink_to("gone"),
    "config.json implies": lambda f: configure(f, intermediate_size=32),
    "a shard outside it": lambda f: (
        shard(f),
        (f / "model.safetensors.index.json").write_text('{"weight_map": {"a": "../part0"}}'),
    ),
    "missing the shard part1": lambda f: (shard(f), (f / "part1.safetensors").unlink()),
}


@pytest.mark.parametrize("message", HARMFUL)
def test_an_unusable_checkpoint_names_the_cause(message, folder):
    HARMFUL[message](folder)
    with pytest.raises(CheckpointError, match=message):
        load(folder)


@pytest.mark.parametrize("rows", [2, 16], ids=["padding", "a layer that starts at zero"])
def test_a_sound_file_may_end_in_zeros(rows, folder):
    tensors = load_file(path := folder / "model.safetensors")
    tensors["model.layers.0.self_attn.v_proj.weight"][-rows:] = tensors[NORM][:] = 0
    save_file(tensors, path)
    assert path.read_bytes().endswith(bytes(64 * (rows + 1)))
    assert not load(folder).norm.weight[...].any()


@pytest.mark.parametrize(("start", "end"), [(0.25, 0.75), (0.3, 0.5), (0.7, 0.9)])
def test_a_hole_of_zeros_is_refused_unless_it_is_of_whole_rows(start, end, folder):
    tensors, content = load_file(path := folder / "model.safetensors"), bytearray(path.read_bytes())
    first, last = (int(share * len(content)) for share in (start, end))
    path.write_bytes(content[:first] + bytes(last - first) + content[last:])
    with pytest.raises(CheckpointError, match="only zeros"):
        load(folder)

    tensors["lm_head.weight"][-9:] = tensors["model.embed_tokens.weight"][:3] = 0
    save_file(tensors, path)
    assert not load(folder).embedding[...][:3].any()


@pytest.mark.parametrize(("stated", "context"), [(128, 512), (160, 512), (512, 512), (600, 600)])
def test_yarn_stretches_the_context_even_if_the_stated_length_is_left_alone(
    stated, context, folder
):
    yarn = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    configure(folder, rope_scaling=yarn, max_position_embeddings=512)
    layers = load(folder).config.layers
    configure(folder, max_position_embeddings=stated)
    model = load(folder)
    assert (model.max_length, model.config.layers) == (context, layers)


def test_yarn_added_beside_rope_parameters_keeps_their_base(folder):
    yarn = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}
    configure(folder, rope_scaling=yarn)
    expected, path = load(folder).config, folder / "config.json"
    stored = json.loads(path.read_text())
    parameters = {"rope_type": "default", "rope_theta": stored.pop("rope_theta")}
    path.write_text(json.dumps(stored | {"rope_parameters": parameters}))
    assert load(folder).config == expected


@pytest.mark.parametrize("name", ["tokenizer_config.json", "tokenizer.json"])
def test_a_damaged_file_of_the_tokenizer_is_named(name, folder):
    cut(folder / name)
    with pytest.raises(CheckpointError, match=f"^{name} of .* is damaged"):
        load_tokenizer(folder)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_of_the_tokenizer_that_transformers_cannot_decode_is_named(encoding, folder):
    path = folder / "tokenizer_config.json"
    path.write_text(path.read_text(), encoding)
    with pytest.raises(CheckpointError, match=f"^{path.name} of .* is in {encoding}.* as UTF-8"):
        load_tokenizer(folder)


def test_a_tokenizers_length_in_quotation_marks_is_named(folder):
    path = folder / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": "64"}))
    with pytest.raises(CheckpointError, match=r"model_max_length of .* must be a number, got '64'"):
        load_tokenizer(folder)


def test_a_chat_template_from_notepad_writes_the_same_text(folder):
    (folder / "chat_template.jinja").write_text("a\n{{ 1 + 1 }}", "utf-8-sig", newline="\r\n")
    chat = [{"role": "user", "content": ""}]
    assert load_tokenizer(folder).apply_chat_template(chat, tokenize=False) == "a\n2"


def test_a_float_that_was_written_as_a_whole_number_is_read(folder):
    configure(folder, model_type="granitemoe", router_aux_loss_coef=0, embedding_multiplier=12)
    assert read_config(Source(folder))[1].embedding_scale == 12
    assert load_tokenizer(folder).decode(load_tokenizer(folder).encode("a")) == "a"


@pytest.mark.parametrize("changes", [{"model_type": "my_own"}, {"hidden_size": "wide"}], ids=str)
def test_a_tokenizer_loads_beside_a_config_that_transformers_cannot_read(changes, folder):
    expected, path = load_tokenizer(folder).encode("a b"), folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes), "utf-8-sig")
    assert load_tokenizer(folder).encode("a b") == expected


def test_bad_arguments_and_weights_that_cannot_fit(checkpoint, monkeypatch):
    with pytest.raises(ValueError, match="dtype must be one of"):
        load(checkpoint, "int8")
    with pytest.raises(CheckpointError, match="is a file"):
        load(checkpoint / "config.json")
    for name in checkpoint / "model.gguf", "org/model-GGUF:Q4_K_M":
        with pytest.raises(CheckpointError, match="is GGUF, which jspec doesn't read"):
            load(name)
    monkeypatch.setattr(_memory, "device_bytes", lambda: 1000)
    with pytest.raises(MemoryError, match="use a smaller model"):
        load(checkpoint)
