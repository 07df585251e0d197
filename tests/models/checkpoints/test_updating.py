"""New weights under a checkpoint's own names."""

import json
import shutil

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jspec
from jspec.models import load, with_params
from tests import tiny

pytest.importorskip("torch")

from tests.models.checkpoints.test_architectures import make

Q, K, V = (f"model.layers.0.self_attn.{part}_proj.weight" for part in "qkv")


def tensors_in(folder):
    return safetensors.numpy.load_file(folder / "model.safetensors")


@pytest.mark.many_cases
@pytest.mark.parametrize("name", ["gpt2", "qwen3.5 moe", "qwen3 moe"])
def test_tensors_may_come_in_any_portions_from_numpy_or_a_trace(name, tmp_path):
    reference = make(name, tmp_path)
    model, stored = load(tmp_path), tensors_in(tmp_path)
    zeros = jax.tree.map(lambda weight: jnp.asarray(np.zeros_like(weight)), model)
    first, second = (dict(sorted(stored.items())[start::2]) for start in (0, 1))
    chex.assert_trees_all_equal(jax.jit(with_params)(with_params(zeros, first), second), model)
    # In memory, experts are stacked and a tied head has a name.
    live = {name: tensor.numpy() for name, tensor in reference.state_dict().items()}
    chex.assert_trees_all_equal(with_params(zeros, live), model)


def test_tensors_from_a_trainers_mesh_take_the_models_sharding(checkpoint, draft_checkpoint):
    model = load(checkpoint, mesh=Mesh(jax.devices()[:2], "model"))
    split = NamedSharding(jax.make_mesh((4,), ("fsdp",)), P("fsdp"))
    new = with_params(model, {K: jax.device_put(tensors_in(draft_checkpoint)[K], split)})
    expected = with_params(load(checkpoint), {K: tensors_in(draft_checkpoint)[K]})
    chex.assert_trees_all_equal(jax.device_get(new), jax.device_get(expected))
    assert jax.tree.all(jax.tree.map(lambda a, b: a.sharding == b.sharding, new, model))


def test_what_does_not_fit_is_refused_by_name(checkpoint, tmp_path):
    model, stored = load(checkpoint), tensors_in(checkpoint)
    for params, message in [
        ({Q: stored[Q], "model.layers.1.mlp.up_proj.weight": stored[Q]}, "unknown tensor layers.1"),
        ({Q: stored[Q][:8]}, r"q_proj.weight must be floats of shape \[16, 16\], got float32\[8"),
        ({Q: stored[Q].tolist()}, "must be a JAX or NumPy array, got a list"),
        ({Q: stored[Q], Q.removeprefix("model."): stored[K]}, "two different tensors"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            with_params(model, params)
    narrow = jspec.models.quantize(model, "int8")
    with pytest.raises(ValueError, match="quantised as one matrix: give them in one call"):
        with_params(narrow, {Q: stored[Q]})
    chex.assert_trees_all_equal(with_params(narrow, {x: stored[x] for x in (Q, K, V)}), narrow)


def test_an_llm_takes_folders_and_versions_and_may_keep_its_kv_cache(
    checkpoint, draft_checkpoint, tmp_path, compilations
):
    llm, prompt = jspec.LLM(checkpoint, tune=False), [5, 6, 7]
    before = llm.generate(prompt, 8).token_ids
    compilations.clear()
    llm.set_params(tensors_in(draft_checkpoint), 41)
    after = llm.generate(prompt, 8)
    assert not compilations and after.weight_versions == [41] * 8
    assert after.token_ids == tiny.plain(load(draft_checkpoint), prompt, 8) != before
    llm.set_params(checkpoint)
    assert llm.generate(prompt, 8).token_ids == before and llm.stats().weight_version == 42

    # The output layer writes no keys, so here the kept cache gives the new weights' tokens.
    head = {"lm_head.weight": tensors_in(draft_checkpoint)["lm_head.weight"][::-1].copy()}
    safetensors.numpy.save_file(head, tmp_path / "model.safetensors")

    def update_once(request):
        if not vars(update_once):
            client.weights.set_params(read, None, None, True)
            update_once.done = client.engine.set_params(client.weights.current())
        listener(request)

    client, read = llm._client, jspec.llm.llm.read_params(tmp_path, llm._target)
    llm.pause()
    handle = llm.submit(prompt, 40, eos_ids=[])
    (request,) = llm._client.engine.engines[0]._unfinished
    listener, request.listener = request.listener, update_once
    llm.resume()
    result = handle.result()
    change = result.weight_versions.index(43)
    rest = tiny.plain(llm.model, prompt + result.token_ids[:change], 40 - change)
    assert change > 0 and result.token_ids[change:] == rest and not llm.stats().preemptions

    shutil.copytree(checkpoint, tmp_path / "other")
    config = json.loads((checkpoint / "config.json").read_text()) | {"rope_theta": 7.0}
    (tmp_path / "other" / "config.json").write_text(json.dumps(config))
    with pytest.raises(ValueError, match="config differs in its layers"):
        llm.set_params(tmp_path / "other")
