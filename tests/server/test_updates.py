"""New weights, from a folder or from the app's owner."""

import concurrent.futures
import json
import shutil

import numpy as np
import safetensors.numpy

from jspec import LLM
from tests.server.running import eventually, running

ASK = {"prompt": "Hi", "max_tokens": 12, "temperature": 0, "return_token_ids": True}


def new_llm(folder):
    return LLM(folder, drafter=None, tune=False, batch_size=1)


def test_weights_change_only_when_an_update_is_sound(checkpoint, draft_checkpoint, tmp_path):
    root, weights = tmp_path / "run", "model.safetensors"
    for name in "good", "cut", "nan", "rope":
        shutil.copytree(draft_checkpoint, root / name)
    (root / "cut" / weights).write_bytes((root / "good" / weights).read_bytes()[:-9])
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
        for path, words in (faults | {"a\0b": "null"}).items():
            status, refusal = update(path)
            assert status == 400 and words in refusal["error"]["message"]
        assert answer() == (old, {0})

        assert server.send("/pause?mode=abort", b"")[0] == 400
        assert server.send("/pause", b"") == (200, {"paused": True, "weight_version": 0})
        with concurrent.futures.ThreadPoolExecutor() as threads:
            waiting = threads.submit(answer)
            eventually(lambda: llm.stats().waiting)
            assert update(root / "good") == (200, {"paused": True, "weight_version": 1})
            assert not waiting.done() and not server.send("/resume", b"")[1]["paused"]
        assert waiting.result() == (new, {1})

        llm.set_params(new_llm(checkpoint).model)
        assert answer() == (old, {2})
