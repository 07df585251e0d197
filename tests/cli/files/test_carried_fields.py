"""A record's other fields, on their way into its result."""

import datetime
import decimal
import json

import pyarrow
import pytest
from pyarrow import parquet

from jspec.cli.files import prompt_file
from jspec.cli.files.prompt_file import read_records
from jspec.cli.files.result_fields import carried_fields


def carried(path):
    return [carried_fields(one.fields) for one in read_records(str(path), all_columns=True)]


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.jsonl", '{"Id": "007", "prompt": "a", "n": [1]}', {"Id": "007", "n": [1]}),
        ("a.json", '[{"prompt": "a", "x": [NaN, -Infinity]}]', {"x": [None, "-Infinity"]}),
        ("a.json", '[{"turns": ["a", "b"]}]', {"turns": ["a", "b"]}),
        ("a.csv", "\ufeff Id ,prompt,x,y\n007,a,1.50", {"Id": "007", "x": "1.50", "y": ""}),
        ("a.tsv", "\tprompt\tx\tx\t\n0\ta\tb\tc\t", {"column_1": "0", "x": "b", "x_4": "c"}),
        ("a.csv", "x,x,x_2,prompt\na,b,c,d", {"x": "a", "x_2_2": "b", "x_2": "c"}),
    ],
)
def test_the_fields_of_a_record(name, content, expected, tmp_path):
    (tmp_path / name).write_text(content)
    assert carried(tmp_path / name) == [expected]


def test_parquet_values_that_json_lacks(tmp_path):
    row = {
        "prompt": "a",
        "image": {"bytes": b"\xff"},
        "at": datetime.datetime(2024, 1, 2, 3),
        "price": decimal.Decimal("1.50"),
        "score": float("nan"),
    }
    parquet.write_table(pyarrow.Table.from_pylist([row]), path := tmp_path / "a.parquet")
    assert carried(path) == [
        {"image": {"bytes": "/w=="}, "at": "2024-01-02T03:00:00", "price": "1.50", "score": None}
    ]


@pytest.mark.parametrize(
    "column", [[bytes(2**20)], pyarrow.array([2**30], pyarrow.date32())], ids=["large", "year"]
)
def test_a_parquet_column_that_cannot_be_carried_is_refused_by_name(column, tmp_path, monkeypatch):
    monkeypatch.setattr(prompt_file, "_MOST_UNZIPPED_BYTES", 2**20)
    table = pyarrow.table({"odd": column, "prompt": ["a"], "id": [1]})
    parquet.write_table(table, path := tmp_path / "a.parquet")
    with pytest.raises(ValueError, match='the column "odd"'):
        carried(path)
    assert prompt_file.read_prompts(str(path)) == ["a"]


def test_a_field_named_as_a_results_own_is_kept_beside_it(command, checkpoint, tmp_path):
    prompts, output = tmp_path / "prompts.jsonl", tmp_path / "out"
    arguments = ["generate", checkpoint, "--prompts", prompts, "--output", output, "--field", "q"]
    arguments += ["--n", 1, "--shard", "0/2", "--ignore-record-settings", "--plain"]

    def result(fields):
        prompts.write_text(json.dumps({"q": "", **fields}))  # fails, and so compiles nothing
        output.write_text("")
        command(*arguments)
        return json.loads(output.read_text())

    own = result({})
    theirs = {name: f"my {name}" for name in own}
    renamed = {f"record_{name}": value for name, value in theirs.items()}
    renamed |= {"record_text": "taken", "record_record_text": "my text"}
    assert result(theirs | {"record_text": "taken"}) == own | renamed
