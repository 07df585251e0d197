"""Records with settings of their own, Parquet files, and resuming with other weights."""

import json
import shutil

import pandas as pd
import pytest
from safetensors.numpy import load_file, save_file

import jspec
from jspec.cli.prompt_file import read_prompts

FLAGS = ["--plain", "--no-chat-template", "--max-new-tokens", 6, "--temperature", 1]
RECORDS = [
    {"prompt": "a", "max_tokens": 2},
    {"prompt": "b"},
    {"prompt": "c", "seed": 5, "top_k": 3},
    {"prompt": "d", "temperature": 0, "regex": "1[ab]"},
]


def ids_in(text):
    records = sorted(map(json.loads, text.splitlines()), key=lambda record: record["index"])
    return [record["token_ids"] for record in records]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_records_own_settings_come_before_the_flags(suffix, command, checkpoint, tmp_path):
    table, path = pd.DataFrame(RECORDS), tmp_path / f"prompts.{suffix}"
    if suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, RECORDS)))
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    llm = jspec.LLM(checkpoint, drafter=None)
    usual = llm.complete(list("abcd"), 6, temperature=1, seed=0)
    own = [llm.complete("c", 6, temperature=1, top_k=3, seed=5), llm.complete("d", regex="1[ab]")]

    arguments = "generate", checkpoint, "--prompts", path, "--json", *FLAGS
    status, out, err = command(*arguments)
    assert (status, ids_in(out)) == (0, [usual[0][:2], usual[1], *own])
    assert "max_new_tokens, regex, seed, temperature, top_k" in err
    assert ids_in(command(*arguments, "--ignore-record-settings")[1]) == usual


def test_a_value_that_is_no_setting_is_named_and_ignored(command, checkpoint, tmp_path):
    (path := tmp_path / "prompts.jsonl").write_text('{"prompt": "a", "seed": "seed_task_1"}')
    with pytest.warns(match="line 1: seed must be an integer"):
        assert command("generate", checkpoint, "--prompts", path, *FLAGS)[0] == 0


def test_a_parquet_file_of_chats(tmp_path):
    chats = [[{"role": "user", "content": text}] for text in ("é", "b")]
    table = pd.DataFrame({"prompt": chats, "image": [b"\xff"] * 2, "q": ["x", None]})
    table.to_parquet(path := tmp_path / "train.parquet")
    assert (
        read_prompts(str(path)) == read_prompts(str(shutil.copy(path, tmp_path / "bare"))) == chats
    )
    with pytest.raises(ValueError, match='row 2: "q" is null'):
        read_prompts(str(path), "q")
    with pytest.raises(ValueError, match=r'needs "text", but this one has "prompt", "image", "q"'):
        read_prompts(str(path), "text")
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match="damaged"):
        read_prompts(str(path))


@pytest.mark.parametrize("changed", ["weights", "template", "record"])
def test_a_job_does_not_resume_once_its_results_would_differ(
    changed, command, checkpoint, tmp_path
):
    model, prompts = shutil.copytree(checkpoint, tmp_path / "model"), tmp_path / "prompts.jsonl"
    prompts.write_text('{"prompt": "a", "max_tokens": 2}\n"b"')
    output = model / "results.jsonl"
    arguments = "generate", model, "--prompts", prompts, "--output", output, *FLAGS
    command(*arguments)
    output.write_text(half := output.read_text().splitlines(keepends=True)[0])
    assert command(*arguments)[0] == 0
    output.write_text(half)

    if changed == "weights":
        tensors = load_file(model / "model.safetensors")
        tensors["lm_head.weight"][100, 7] += 1e-3
        save_file(tensors, model / "model.safetensors")
    elif changed == "template":
        path = model / "tokenizer_config.json"
        path.write_text(path.read_text().replace("<assistant>", "<bot>"))
    else:
        prompts.write_text(prompts.read_text().replace("2", "3"))
    status, _, err = command(*arguments)
    assert status == 2 and "choose another --output" in err and output.read_text() == half
