import csv
import gzip
import io
import json

import pytest

from jspec.cli.files import prompt_file
from jspec.cli.files.prompt_file import read_prompts

CHAT = [{"role": "user", "content": "hi"}]
PROMPTS = ["naïve\u2028line", "[not] json", "日本語"]
RECORDS = [{"prompt": PROMPTS[0], "id": 1}, {"turns": [PROMPTS[1], "later"]}, {"messages": CHAT}]
FILES = {
    "lines.txt": ("\n".join(PROMPTS), PROMPTS),
    "lines.jsonl": (
        "\n".join(json.dumps(r, ensure_ascii=False) for r in RECORDS),
        [*PROMPTS[:2], CHAT],
    ),
    "array.json": (json.dumps(RECORDS, indent=1), [*PROMPTS[:2], CHAT]),
    "table.csv": ("id,prompt\n" + "\n".join(f"1,{prompt}" for prompt in PROMPTS), PROMPTS),
    "table.TSV": ("prompt\tid\n" + "\n".join(f"{prompt}\t1" for prompt in PROMPTS), PROMPTS),
    "unnamed": (json.dumps(PROMPTS), PROMPTS),
}


@pytest.fixture
def read(tmp_path):
    def save_and_read(name, content, field=None):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(str(tmp_path / name), field)

    return save_and_read


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n", " \n"])
def test_however_it_was_saved_a_file_gives_the_same_prompts(name, encoding, newline, read):
    text, expected = FILES[name]
    if name == "table.csv":  # a space there would belong to the prompt
        newline = newline.lstrip(" ")
    for padded in (text, f"\n{text}\n"):
        content = padded.replace("\n", newline).encode(encoding)
        assert read(name, content) == read(f"{name}.gz", gzip.compress(content)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": \n', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\r\n{"text": "b"}', "line 2: a record needs"),
        (b'[\n"a",\n{"turns": []}]', 'record 2: "turns" must be'),
        (b'{"messages": [{"role": "user"}]}', 'line 1: "messages" must be'),
        (b'{"prompt": 5}', 'line 1: "prompt" must be'),
        (b'["a",\n"b"', "line 2, column 4: not valid JSON"),
        (b'["a"]\n["b"]', "line 2, column 1: not valid JSON"),
        (b'{\n"prompt": "a"\n}\n{\n"prompt": 5\n}', 'line 4: "prompt" must be'),
        pytest.param(b'["a", ' + b"[" * 100_000, "prompts: .* nested too deeply", id="deep array"),
        pytest.param(b'{"a": ' + b"[" * 100_000, "line 1: .* nested too deeply", id="deep line"),
        (b'["a",\n]', "not valid JSON: Illegal trailing comma"),
        (b'{"prompt": "a", }', "line 1: not valid JSON: Illegal trailing comma"),
        (b"ok\ncaf\xe9\n", "line 2: not valid utf-8"),
        (b" \n", "no prompts"),
    ],
)
def test_a_bad_record_is_reported_by_line(content, message, read):
    with pytest.raises(ValueError, match=message):
        read("prompts", content)


CELLS = ['Say "hi", then; stop', "two\nlines\n", "  indented\tand 007", "=1+1", "x" * 200_000]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("quoting", [csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
@pytest.mark.parametrize(
    "top",
    [
        [["id", "prompt"]],
        [["", " PROMPT ", ""]],
        [["Prompt", ""], ["", ""], ["id", "Prompt"]],
        [["Exported; on Monday, at 9"], [], ["id", "prompt"]],
    ],
)
def test_a_spreadsheet_gives_its_prompt_column(top, quoting, delimiter, read):
    rows = [[n, cell] for n, cell in enumerate(CELLS)]
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
    joined = top[-1:] if "id" in top[-1] else []
    writer.writerows([*top, *rows[:2], ["", ""], [], *joined, *rows[2:], ["", " "]])
    assert read("sheet.csv", file.getvalue()) == CELLS


@pytest.mark.parametrize(
    ("name", "content", "field", "expected"),
    [
        ("one.csv", 'prompt\n"a, b"\nc; d', None, ["a, b", "c; d"]),
        ("one.csv", 'prompt\na, b\n"c; d"', None, ["a, b", "c; d"]),
        ("one.csv", 'prompt\nDear all,\n"c; d"', None, ["Dear all,", "c; d"]),
        ("one.csv", 'prompt\na,\n"b, c",', None, ["a", "b, c"]),
        ("one.csv", "prompt\na\nPrompt\nsay, prompt\nb", None, ["a", "Prompt", "say, prompt", "b"]),
        ("joined.csv", "\ufeffprompt\na\n\ufeffprompt\nb", None, ["a", "b"]),
        ("cell.csv", "id,prompt\n1,prompt\nprompt,b", None, ["prompt", "b"]),
        ("cell.csv", ",prompt\n0,a\n1,prompt", None, ["a", "prompt"]),
        ("title.csv", "My prompts\n\nprompt\na", None, ["a"]),
        ("note.csv", "# made today, by me\nid,prompt\n1,a", None, ["a"]),
        ("typed.csv", 'id, prompt\n1, "a, b"\n2, c', None, ["a, b", "c"]),
        ("excel.csv", "sep=;\nid;prompt\n1;a, b", None, ["a, b"]),
        ("pasted.csv", "```csv\nprompt,id\na,1\n```\n", None, ["a"]),
        ("pasted.json", '```json\n["a"]\n```', None, ["a"]),
        ("gaps.csv", "id,prompt\n1,\n2\n3,a", None, ["", "", "a"]),
        ("raw.tsv", 'id\tprompt\n1\t"Hi", she said', None, ['"Hi", she said']),
        ("two.csv", "Text,text\na,b", "text", ["b"]),
        ("piped", "id,question\n1,a", "question", ["a"]),
        ("gsm.jsonl", '{"question": "a", "answer": "b"}', "question", ["a"]),
        (
            "code.jsonl",
            '{"task_id": "0", "prompt": "def f():\\n", "test": ""}',
            None,
            ["def f():\n"],
        ),
        ("both.jsonl", json.dumps({"prompt": "a", "messages": CHAT}), "messages", [CHAT]),
        ("case.json", '[{"Prompt": "a"}]', None, ["a"]),
        (
            "sort.txt",
            '["a", "b"] is a list. Sort it.\nc',
            None,
            ['["a", "b"] is a list. Sort it.', "c"],
        ),
        ("piped", '{"a": 1} is JSON', None, ['{"a": 1} is JSON']),
        ("joined.jsonl", '\ufeff{"prompt": "a"}\n\ufeff{"prompt": "b"}', None, ["a", "b"]),
        ("jq.json", '{\n  "prompt": "a"\n}\n{\n  "prompt": "b"\n}\n', None, ["a", "b"]),
        ("control.txt", "a\x1a", None, ["a\x1a"]),
        ("records.log", '{"prompt": "a"}', None, ["a"]),
    ],
)
def test_the_prompts_of_a_file(name, content, field, expected, read):
    assert read(name, content, field) == expected


@pytest.mark.parametrize(
    ("name", "content", "field", "message"),
    [
        ("a.jsonl", '{"question": "a", "answer": "b"}', None, '"question", "answer".*--field'),
        ("a.jsonl", '{"q": "a"}\n{"r": "b"}', "q", 'line 2: a record needs "q", but .* "r"'),
        ("a.jsonl", '{"id": 1, "prompt": null}', None, 'line 1: "prompt" is null'),
        ("a.jsonl", '{"q": ["a"]}', "q", '"q" must be text'),
        ("a.csv", "Title\nid;question\n1;a", None, "no column .* 'id', 'question'.*--field"),
        ("a.csv", "id,prompt\n1,a\n2,b, c", None, "line 3 has more cells"),
        ("a.csv", 'id,prompt\n1,"a\n2,b', None, "line 2: a cell starts with a quotation mark"),
        ("a.csv", "prompt,prompt\na,b", None, "several columns"),
        ("a.csv", "id,prompt\n", None, "no prompts"),
        ("a.csv", "prompt\na\nprompt\nb", None, "line 3 is the same as the header"),
        ("a.csv", "word\na\nprompt\nb", None, "line 1 could be the header, with 'word'"),
        ("a.csv", "id,word\n\n1,prompt\n\n2,b", None, "line 1 could be the header"),
        ("a.csv", ",word\n0,prompt\n1,b", None, "line 1 could be the header"),
        ("a.csv", "id;word\n1;a, prompt\n2;b, c", None, "line 1 could be the header"),
        ("a.csv", "prompt\na\nsay, prompt\nb, c", None, "line 1 or line 3 could be the header"),
        ("a.txt", '{"prompt": "a"}\n{"prompt": "b"}', None, "holds JSON: end its name in .jsonl"),
        ("a.txt", "a", "q", "--field has no use"),
        ("a.xlsx", "PK", None, "save it as CSV"),
        ("a.txt.gz", gzip.compress(b"a", mtime=0)[:-3], None, "damaged or cut short"),
    ],
)
def test_a_refusal_names_the_cause(name, content, field, message, read):
    with pytest.raises(ValueError, match=message):
        read(name, content, field)


def test_a_file_may_unzip_only_up_to_the_limit(read, monkeypatch):
    monkeypatch.setattr(prompt_file, "_MOST_UNZIPPED_BYTES", 2**20)
    assert read("a.gz", gzip.compress(b"a" * 2**20)) == ["a" * 2**20]
    with pytest.raises(ValueError, match="more than 1 MiB"):
        read("a.gz", gzip.compress(b"a" * (2**20 + 1)))
