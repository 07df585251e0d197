"""What else is done with a quantised target: heads, MTP layers, and new weights in a server."""

import shutil

import numpy as np
import pytest

import jspec
from jspec.cli import main
from jspec.engine.drafts.speculation import drafter_names
from jspec.models import dequantize, load
from tests import tiny
from tests.models.checkpoints.quantized_files import fp8, write
from tests.server.running import running
from tests.server.test_updates import ASK

pytestmark = pytest.mark.slow

PROMPT = [5, 9, 11, 7]


def test_a_quantised_mtp_layer_drafts(tmp_path):
    pytest.importorskip("torch")
    from tests.heads.test_built_in import with_mtp

    with_mtp("qwen3.5", tmp_path / "plain")
    narrow, wide = write(tmp_path / "plain", fp8, weight_block_size=[16, 16])
    llm = jspec.LLM(narrow, tokenizer=tiny.Ids(), tune=False)
    assert drafter_names(llm.speculative_sampling.drafter)[-1] == "DraftHead"
    assert llm.complete(PROMPT, 12, eos_ids=[]) == tiny.plain(load(wide), PROMPT, 12)


def test_a_head_learns_from_a_quantised_target_and_drafts_for_it(checkpoint):
    target, text = load(checkpoint, quantize="int4"), np.arange(3, 23)[None]
    head = jspec.heads.create(tiny.KEY, target)
    narrow, wide = (
        jspec.heads.loss(head, x, text, text > 8)[0] for x in (target, dequantize(target))
    )
    np.testing.assert_allclose(narrow, wide, rtol=1e-4)
    head = jspec.heads.train(head, target, list(text), steps=1)
    llm = jspec.LLM(target, tokenizer=tiny.Ids(), draft_model_uri=head, tune=False)
    assert llm.complete(PROMPT, 12, eos_ids=[]) == tiny.plain(target, PROMPT, 12)


@pytest.mark.parametrize("served", ["int4", None])
def test_a_server_takes_plain_and_quantised_weights(served, checkpoint, draft_checkpoint, tmp_path):
    def new_llm(folder, quantize):
        return jspec.LLM(folder, quantize=quantize, drafter=None, tune=False, batch_size=1)

    shutil.copytree(draft_checkpoint, tmp_path / "plain")
    new_llm(checkpoint, "int8").save(tmp_path / "int8")
    with new_llm(checkpoint, served) as llm, running(llm, allow_weight_updates=tmp_path) as server:
        for name, quantize in ("plain", served), ("int8", None):
            status, body = server.send("/update_weights_from_disk", {"model_path": name})
            if served and name == "int8":  # rounding twice would give neither model
                assert status == 400 and "the old weights stay" in body["error"]["message"]
                name, quantize = "plain", served
            else:
                assert status == 200, body
            (choice,) = server.send("/v1/completions", ASK)[1]["choices"]
            assert choice["token_ids"] == new_llm(tmp_path / name, quantize).complete("Hi", 12)


def test_bench_compares_drafting_for_itself(checkpoint, tmp_path, capsys):
    (tmp_path / "prompts.txt").write_text("Hi\n")
    flags = ["--draft", "self", "--quantize", "int8", "--repeats", "1", "--max-new-tokens", "8"]
    assert main(["bench", str(checkpoint), "--prompts", str(tmp_path / "prompts.txt"), *flags]) == 0
    speeds = capsys.readouterr().out.partition("Decoding only")[0]  # the first of its tables
    (row,) = (line for line in speeds.splitlines() if line.startswith("SelfDraft"))
    assert row.endswith("1 of 1")
