import json

import pytest

from jspec.cli.prompt_file import read_prompts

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
    "unnamed": (json.dumps(PROMPTS), PROMPTS),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r", "\n\n", " \n"])
def test_however_it_was_saved_a_file_gives_the_same_prompts(name, encoding, newline, tmp_path):
    text, expected = FILES[name]
    for padded in (text, f"\n{text}\n"):
        (tmp_path / name).write_bytes(padded.replace("\n", newline).encode(encoding))
        assert read_prompts(str(tmp_path / name)) == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"prompt": "a"}\n\n{"prompt": \n', "line 3: not valid JSON"),
        (b'{"prompt": "a"}\r\n{"text": "b"}', "line 2: a record needs"),
        (b'[\n"a",\n{"turns": []}]', 'line 3: "turns" must be'),
        (b'{"messages": [{"role": "user"}]}', 'line 1: "messages" must be'),
        (b'{"prompt": 5}', 'line 1: "prompt" must be'),
        (b'["a",\n"b"', "line 2: not valid JSON"),
        (b'["a"]\n["b"]', "line 2: not valid JSON"),
        (b"ok\ncaf\xe9\n", "line 2: not valid utf-8"),
        (b" \n", "no prompts"),
    ],
)
def test_a_bad_record_is_reported_by_line(content, message, tmp_path):
    (tmp_path / "prompts").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_prompts(str(tmp_path / "prompts"))
