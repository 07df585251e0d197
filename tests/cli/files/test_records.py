"""Records with settings of their own, Parquet files, and resuming with other weights."""

import json
import shutil

import pandas as pd
import pyarrow
import pytest
from pyarrow import parquet
from safetensors.numpy import load_file, save_file

import jspec
from jspec.cli.files.prompt_file import read_prompts, read_records
from jspec.cli.files.record_settings import checked

FLAGS = ["--plain", "--no-chat-template", "--max-new-tokens", 6, "--temperature", 1, "--seed", 0]
PREFER = "--prefer-record-settings"
RECORDS = [
    {"prompt": "a", "max_tokens": 2},
    {"prompt": "b"},
    {"prompt": "c", "seed": 5, "top_k": 3},
    {"prompt": "d", "temperature": 0, "regex": "1[ab]"},
]


def in_order(text):
    return sorted(map(json.loads, text.splitlines()), key=lambda record: record["index"])


def ids_in(text):
    return [record["token_ids"] for record in in_order(text)]


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_a_records_own_settings_may_come_before_the_flags(suffix, command, checkpoint, tmp_path):
    table, path = pd.DataFrame(RECORDS), tmp_path / f"prompts.{suffix}"
    if suffix == "jsonl":
        path.write_text("\n".join(map(json.dumps, RECORDS)))
    else:
        getattr(table, f"to_{suffix}")(path, index=False)
    llm = jspec.LLM(checkpoint, drafter=None)
    usual = llm.complete(list("abcd"), 6, temperature=1, seed=0)
    own = [llm.complete("c", 6, temperature=1, top_k=3, seed=5), llm.complete("d", regex="1[ab]")]

    arguments = "generate", checkpoint, "--prompts", path, "--json", *FLAGS
    status, out, err = command(*arguments, PREFER)
    assert (status, ids_in(out)) == (0, [usual[0][:2], usual[1], *own])
    assert "max_new_tokens, regex, seed, temperature, top_k" in err
    assert ids_in(command(*arguments, "--ignore-record-settings")[1]) == usual


@pytest.mark.parametrize(
    ("field", "flags", "message"),
    [
        ({"temperature": 21}, [], "temperature of 21 is above 2"),
        ({"Temperature": 21}, ["--temperature", 0], "temperature of 21 clashes with --temperature"),
        ({"max_tokens": 2}, ["--max-new-tokens", 128], "clashes with --max-new-tokens 128"),
        ({"seed": 1}, ["--seed", 0], "clashes with --seed 0"),
        ({"stop": "Main St"}, ["--stop", "."], "clashes with --stop"),
        ({"tools": [{}]}, ["--chat-template-kwargs", '{"tools": []}'], "clashes with --chat"),
        ({"seed": "seed_task_1"}, [], "No record's seed can be a setting"),
        # These get as far as the model.
        ({"max_tokens": 2, "stop": "."}, [], "model not found"),
        ({"temperature": 1, "stop": "."}, ["--temperature", 1, "--stop", "."], "model not found"),
        ({"tools": [{}]}, ["--chat-template-kwargs", '{"other": 1}'], "model not found"),
    ],
)
def test_a_field_that_may_be_data_is_refused(field, flags, message, command, tmp_path):
    pd.DataFrame([{"prompt": "a", **field}]).to_csv(path := tmp_path / "prompts.csv")
    status, _, err = command("generate", "./missing", "--prompts", path, *flags)
    assert status == 2 and message in err


@pytest.mark.parametrize(
    ("cells", "settings"),
    [
        ("NA, ,", {}),
        (
            """.5,"{65: -1}","['a', 'b']\"""",
            {"top_p": 0.5, "logit_bias": {65: -1}, "stop": ["a", "b"]},
        ),
        ('"0,25",,1', {"top_p": 0.25, "stop": "1"}),
    ],
)
def test_settings_as_tables_hold_them(cells, settings, tmp_path):
    (path := tmp_path / "a.csv").write_text(f"prompt,Top-p,Logit bias,stop\na,{cells}")
    assert read_records(str(path))[0].settings == settings


def test_a_count_that_may_be_in_thousands_is_not_guessed(tmp_path):
    (path := tmp_path / "a.csv").write_text("prompt;max_tokens;top_p\na;2.000;1.000\nb;2000.0;")
    ambiguous, from_pandas = checked(read_records(str(path)))
    assert ambiguous.settings == {"top_p": 1} and "'2.000'" in ambiguous.faults["max_new_tokens"]
    assert from_pandas.settings == {"max_new_tokens": 2000}


def test_a_record_with_a_bad_setting_fails_alone(command, checkpoint, tmp_path):
    faults = [
        ({"regex": "("}, "regex can't be used"),
        ({"json_schema": {"type": 1}}, "json_schema can't be used"),
        ({"json_schema": "{"}, "not valid JSON"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "min_tokens": 2}, "drop min_new_tokens"),
        ({"logit_bias": {"999": 1}}, "vocabulary"),
        ({"temperature": "hot"}, "temperature"),
        ({"seed": -1}, "seed must be"),
        ({"max_tokens": 1, "max_new_tokens": 2}, "one value"),
    ]
    records = [{"prompt": "a"} | fields for fields, _ in [*faults, ({"regex": "1"}, None)]]
    (prompts := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, records)))
    output = tmp_path / "out"
    arguments = ["generate", checkpoint, "--prompts", prompts, "--output", output, *FLAGS[:-2]]
    assert command(*arguments)[0] == 1
    *failed, last = in_order(output.read_text())
    assert (last["text"], last["error"]) == ("1", None)
    for number, (result, (_, cause)) in enumerate(zip(failed, faults, strict=True), 1):
        assert (result["finish_reason"], result["token_ids"]) == ("error", [])
        assert f"line {number}: " in result["error"] and cause in result["error"]
    status, _, err = command(*arguments)
    assert status == 1 and "10 of 10 results" in err


def test_parquet_gives_each_record_as_it_was_written(tmp_path):
    def record(name, properties):
        schema = {"type": "object", "properties": properties}
        call = {"function": {"name": name, "arguments": dict.fromkeys(properties, "x")}}
        chat = [{"role": "user", "content": "hi"}, {"role": "assistant", "tool_calls": [call]}]
        return {"messages": chat, "tools": [{"name": name, **schema}], "json_schema": schema}

    records = [
        record("weather", {"city": {"type": "string"}, "unit": {"default": None}}),
        record("search", {"words": {"type": "string", "maxLength": 9}}),
        record("time", {}),
    ]
    biases = pyarrow.array([[(65, -1.0)], [], None], pyarrow.map_(pyarrow.int64(), "float64"))
    table = pyarrow.Table.from_pylist(records).append_column("logit_bias", biases)
    parquet.write_table(table, path := tmp_path / "a.parquet")
    read = read_records(str(path))
    assert [one.settings.pop("logit_bias", None) for one in read] == [{65: -1}, {}, None]
    for got, written, stored in zip(read, records, table.to_pylist(), strict=True):
        assert (got.prompt, got.fields["tools"]) == (written["messages"], written["tools"])
        template = {"tools": written["tools"]}
        assert got.settings == {
            "json_schema": written["json_schema"],
            "chat_template_kwargs": template,
        }
        assert got.stored_prompt == stored["messages"]  # which keeps its fingerprint


def test_parquet_messages_may_be_maps(tmp_path):
    chat = [{"role": "user", "content": "hi"}]
    column = pyarrow.array([chat], pyarrow.list_(pyarrow.map_("string", "string")))
    parquet.write_table(pyarrow.table({"messages": column}), path := tmp_path / "a.parquet")
    assert read_prompts(str(path)) == [chat]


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
    arguments = "generate", model, "--prompts", prompts, "--output", output, *FLAGS, PREFER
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
