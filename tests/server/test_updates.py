"""New weights, from a folder or from the app's owner."""

import concurrent.futures
import json
import shutil

import chex
import numpy as np
import safetensors.numpy

from jspec import LLM
from jspec.models import dequantize, load, save, save_adapter, with_adapter
from tests import tiny
from tests.models.checkpoints.test_loading import zero_the_end
from tests.server.running import eventually, running
from tests.tiny import trained

ASK = {"prompt": "Hi", "max_tokens": 12, "temperature": 0, "return_token_ids": True}


def new_llm(folder):
    return LLM(folder, drafter=None, tune=False, batch_size=1)


def test_weights_change_only_when_an_update_is_sound(checkpoint, draft_checkpoint, tmp_path):
    root, weights = tmp_path / "run", "model.safetensors"
    for name in "good", "cut", "zeros", "nan", "rope":
        shutil.copytree(draft_checkpoint, root / name)
    (root / "cut" / weights).write_bytes((root / "good" / weights).read_bytes()[:-9])
    zero_the_end(root / "zeros" / weights, 0.5)
    tensors = safetensors.numpy.load_file(root / "good" / weights)
    tensors["model.norm.weight"][3] = np.nan
    safetensors.numpy.save_file(tensors, root / "nan" / weights)
    config = json.loads((root / "good/config.json").read_text())
    (root / "rope/config.json").write_text(json.dumps(config | {"rope_theta": 7.0}))
    (root / "link").symlink_to(draft_checkpoint)
    old, new = (new_llm(folder).complete("Hi", 12) for folder in (checkpoint, draft_checkpoint))
    assert old != new

    with new_llm(checkpoint) as llm, running(llm, allow_weight_updates=root) as server:

        def update(path):
            return server.send("/update_weights_from_disk", {"model_path": str(path)})

        def answer():
            (choice,) = server.send("/v1/completions", ASK)[1]["choices"]
            return choice["token_ids"], set(choice["weight_versions"])

        faults = {"cut": "safetensors", "nan": "NaN", "rope": "config differs", ".": "config.json"}
        faults |= dict.fromkeys([draft_checkpoint, "link", "..", "org/model"], "must be a folder")
        for path, words in (faults | {"a\0b": "null", "zeros": "only zeros"}).items():
            status, refusal = update(path)
            assert status == 400 and words in refusal["error"]["message"]
            assert (refusal["success"], refusal["message"]) == (False, refusal["error"]["message"])
        assert answer() == (old, {0})

        state = {"success": True, "paused": True, "weight_version": 0}
        assert server.send("/pause", b"") == (200, state | {"status": "paused"})
        with concurrent.futures.ThreadPoolExecutor() as threads:
            waiting = threads.submit(answer)
            eventually(lambda: llm.stats().waiting)
            status, outcome = update(root / "good")
            assert status == 200 and outcome.pop("message")
            assert outcome == state | {"weight_version": 1, "num_paused_requests": 1}
            assert not waiting.done() and not server.send("/resume", b"")[1]["paused"]
        assert waiting.result() == (new, {1})

        llm.set_params(new_llm(checkpoint).model)
        assert answer() == (old, {2})

        save(load(draft_checkpoint, quantize="int4"), root / "int4")
        for name in "int4", "good":  # the server's weights stay plain
            assert update(name)[0] == 200
            chex.assert_trees_all_equal(llm.model, dequantize(load(root / name)))

        named = {"model_path": "good", "weight_version": "70", "flush_cache": False}
        assert server.send("/update_weights_from_disk", named)[1]["weight_version"] == 70


def test_an_update_never_drops_an_adapter(checkpoint, draft_checkpoint, tmp_path):
    adapter, new = tmp_path / "adapter", shutil.copytree(draft_checkpoint, tmp_path / "new")
    adapter.mkdir()
    (adapter / "adapter_config.json").write_text('{"peft_type": "LORA", "r": 2}')
    module, factor = "base_model.model.model.layers.0.self_attn.o_proj", np.ones((2, 16), "f")
    factors = {f"{module}.lora_A.weight": factor, f"{module}.lora_B.weight": factor.reshape(16, 2)}
    safetensors.numpy.save_file(factors, adapter / "adapter_model.safetensors")

    llm = LLM(checkpoint, adapter=adapter, drafter=None)
    with llm, running(llm, allow_weight_updates=tmp_path) as server:
        status, refusal = server.send("/update_weights_from_disk", {"model_path": "new"})
        assert status == 400 and "came with none" in refusal["error"]["message"]
        chex.assert_trees_all_equal(llm.model, load(checkpoint, adapter=adapter))
        shutil.copytree(adapter, new, dirs_exist_ok=True)
        assert server.send("/update_weights_from_disk", {"model_path": "new"})[0] == 200
        chex.assert_trees_all_equal(llm.model, load(draft_checkpoint, adapter=adapter))
        save(load(checkpoint, adapter=adapter), tmp_path / "merged")
        assert server.send("/update_weights_from_disk", {"model_path": "merged"})[0] == 200
        chex.assert_trees_all_equal(llm.model, load(checkpoint, adapter=adapter))


def test_adapters_come_and_go_by_vllms_routes_and_a_request_names_one(checkpoint, tmp_path):
    model, prompt = load(checkpoint), [5, 6, 7]
    adapters = {name: trained(model, seed) for seed, name in enumerate("ab")}
    for name, adapter in adapters.items():
        save_adapter(adapter, tmp_path / name)

    with new_llm(checkpoint) as llm, running(llm, allow_weight_updates=tmp_path) as server:

        def load_from(path, name="tuned", **more):
            body = {"lora_name": name, "lora_path": str(path)} | more
            return server.send("/v1/load_lora_adapter", body)

        def assert_serves(adapter):
            ask = ASK | {"model": "tuned", "prompt": prompt, "max_tokens": 4}
            answer = server.send("/v1/completions", ask | {"echo": True, "logprobs": 0})[1]
            (choice,), adapted = answer["choices"], with_adapter(model, adapter)
            assert (answer["model"], choice["token_ids"]) == (
                "tuned",
                tiny.plain(adapted, prompt, 4),
            )
            expected = adapted.logprobs([prompt])[0, 1:]
            np.testing.assert_allclose(
                choice["logprobs"]["token_logprobs"][1:3], expected, atol=1e-4
            )

        assert load_from("a") == (200, {"adapters": ["tuned"]})
        base, tuned = server.send("/v1/models")[1]["data"]
        assert (tuned["id"], tuned["parent"]) == ("tuned", base["id"])
        for (status, refusal), words in [
            (load_from("b"), "give load_inplace"),
            (load_from("b", base["id"]), "the model's own name"),
            (load_from(checkpoint, "other"), "lora_path must be a folder inside"),
            (load_from(".", "other"), "no adapter_config.json"),
        ]:
            assert status == 400 and words in refusal["error"]["message"]
        assert_serves(adapters["a"])
        assert load_from("b", load_inplace=True)[0] == 200
        assert_serves(adapters["b"])
        for status in 200, 404:
            assert server.send("/v1/unload_lora_adapter", {"lora_name": "tuned"})[0] == status
        assert server.send("/v1/completions", ASK | {"model": "tuned"})[0] == 404
