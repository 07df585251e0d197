"""Reads prompts from text lines, JSON Lines, a JSON array, CSV, TSV or Parquet, gzipped or not."""

import contextlib
import dataclasses
import gzip
import io
import json
import re
import sys
import warnings
import zlib
from pathlib import Path

from jspec._internal._types import Json, JsonObject
from jspec.cli.files.json_records import json_records, looks_like_json
from jspec.cli.files.record_settings import NAMES, PromptRecord, settings_in
from jspec.cli.files.table_column import DELIMITERS, read_column
from jspec.text.chat import is_message
from jspec.text.prompts import Prompt

_JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_DELIMITERS_BY_SUFFIX = {".csv": DELIMITERS, ".tsv": "\t" + DELIMITERS.replace("\t", "")}
_BINARY_SUFFIXES = (".arrow", ".ods", ".xls", ".xlsx", ".zip")
_PARQUET_START = b"PAR1\x15"
_GZIP_START = b"\x1f\x8b"
_MOST_UNZIPPED_BYTES = 2**29
_KEYS = ("prompt", "messages", "turns")
_EXPECTED = {
    "messages": 'a list of objects with "role" and "content"',
    "turns": "a list of strings",
}


def read_prompts(name: str, field: str | None = None) -> list[Prompt]:
    """Only the prompts, without their records' settings."""
    records = read_records(name, field)
    if unused := sorted({setting for record in records for setting in record.settings}):
        warnings.warn(f"the records' own {', '.join(unused)} in {name} go unused", stacklevel=1)
    return [record.prompt for record in records]


def read_records(
    name: str, field: str | None = None, all_columns: bool = False
) -> list[PromptRecord]:
    """Each prompt as text, token ids or chat messages, with its own settings and other fields.

    Args:
        name: the file, or "-" for standard input. Its suffix decides the format. With an unknown
            one it is JSON if it looks so, else a table if there is a `field`, else text.
        field: the key or column that holds the prompt.
        all_columns: whether to unpack those of a Parquet file that hold no prompt or setting.
    """
    suffix = Path(name.lower().removesuffix(".gz")).suffix
    if suffix in _BINARY_SUFFIXES:
        raise ValueError(f"{name} is not a text file: save it as CSV or JSON Lines")
    content = _read_bytes(name)
    if suffix == ".parquet" or content.startswith(_PARQUET_START):
        records = _from_parquet(content, name, field, all_columns)
    else:
        records = _from_text(_decoded(content, name), name, suffix, field)
    if not records:
        raise ValueError(f"{name} holds no prompts")
    return records


def _from_parquet(
    content: bytes, name: str, field: str | None, all_columns: bool
) -> list[PromptRecord]:
    from jspec.cli.files.parquet_rows import parquet_rows  # only now, since pyarrow is an extra

    wanted = _KEYS if field is None else (field,)
    columns, rows = parquet_rows(
        content, name, (*wanted, *NAMES), _MOST_UNZIPPED_BYTES, all_columns
    )
    if not {key.casefold() for key in wanted} & {one.strip().casefold() for one in columns}:
        _key(dict.fromkeys(columns, True), wanted, name)  # its error lists the fields
    records = []
    for number, row in enumerate(rows, 1):
        record = _record(row.written, field, f"{name}, row {number}")
        if row.stored != row.written:
            with contextlib.suppress(ValueError):  # messages that Arrow holds as pairs
                record = dataclasses.replace(record, stored=_record(row.stored, field, ""))
        records.append(record)
    return records


def _from_text(text: str, name: str, suffix: str, field: str | None) -> list[PromptRecord]:
    if suffix in (*_DELIMITERS_BY_SUFFIX, *_JSON_SUFFIXES):
        text = _without_fence(text)
    if not text.strip():
        return []
    if suffix in _DELIMITERS_BY_SUFFIX:
        return read_column(text, name, field or "prompt", _DELIMITERS_BY_SUFFIX[suffix])
    if suffix in _JSON_SUFFIXES or (suffix != ".txt" and looks_like_json(text)):
        return [_record(record, field, where) for where, record in json_records(text, name)]
    if field is not None and suffix != ".txt":
        return read_column(text, name, field, DELIMITERS)
    return list(map(PromptRecord, _lines(text, name, field)))


def read_text(name: str) -> str:
    return _decoded(_read_bytes(name), name)


def _read_bytes(name: str) -> bytes:
    content = sys.stdin.buffer.read() if name == "-" else Path(name).expanduser().read_bytes()
    return _unzipped(content, name) if content.startswith(_GZIP_START) else content


def _decoded(content: bytes, name: str) -> str:
    encoding = json.detect_encoding(content)  # by BOM, or by the zero bytes of UTF-16 and UTF-32
    try:
        text = content.decode(encoding)
    except UnicodeDecodeError as error:
        line = content[: error.start].count(b"\n") + 1
        raise ValueError(f"{name}, line {line}: not valid {encoding}; save it as UTF-8") from None
    return re.sub(r"\r\n?", "\n", text)


def _unzipped(content: bytes, name: str) -> bytes:
    try:
        with gzip.open(io.BytesIO(content)) as file:
            # Seeking reads without keeping, so a file that is too large costs no memory.
            if file.seek(_MOST_UNZIPPED_BYTES + 1) > _MOST_UNZIPPED_BYTES:
                limit = f"{_MOST_UNZIPPED_BYTES // 2**20} MiB"
                raise ValueError(f"{name} unzips to more than {limit}: split it, or unzip it first")
        return gzip.decompress(content)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"{name} is damaged or cut short: {error}") from None


def _without_fence(text: str) -> str:
    """A table or JSON that was copied from a chat may still have its Markdown fence."""
    fenced = re.fullmatch(r"\s*```\w*(\n.*\n)```\s*", text, re.DOTALL)
    return fenced[1] if fenced else text


def _lines(text: str, name: str, field: str | None) -> list[str]:
    advice = "end its name in .jsonl or .csv if it holds records"
    if field is not None:
        raise ValueError(f"{name} is read as one prompt a line, so --field has no use: {advice}")
    lines = [prompt for line in text.split("\n") if (prompt := line.strip().lstrip("\ufeff"))]
    if looks_like_json(text) and all(line.startswith(tuple('{["]}')) for line in lines):
        raise ValueError(
            f"{name} is named as text, but holds JSON: end its name in .jsonl. If each line is "
            "itself a prompt, also write it as a JSON string, as `jq -R` does"
        )
    return lines


def _record(record: Json, field: str | None, where: str) -> PromptRecord:
    if isinstance(record, str) and field is None:
        return PromptRecord(record)
    fields = record if isinstance(record, dict) else {}
    key = _key(fields, _KEYS if field is None else (field,), where)
    others = {name: value for name, value in fields.items() if name != key}
    settings = settings_in(others.items())
    has_later_turns = key.casefold() == "turns"
    return PromptRecord(
        _prompt(fields[key], key, field, where),
        settings,
        where,
        fields if has_later_turns else others,
    )


def _prompt(value: Json, key: str, field: str | None, where: str) -> Prompt:
    kind = key.casefold()
    items = value if isinstance(value, list) else []
    types = {type(item) for item in items}
    if kind == "turns" and types == {str}:
        return value[0]  # later turns answer a reply that doesn't exist yet
    if kind != "turns" and items and all(map(is_message, items)):
        return value
    if (field or kind == "prompt") and (isinstance(value, str) or types == {int}):
        return value
    expected = _EXPECTED.get(kind, "text, token ids or chat messages")
    raise ValueError(f'{where}: "{key}" must be {expected}')


def _key(fields: JsonObject, wanted: tuple[str, ...], where: str) -> str:
    """The one key of a record that is wanted, in another case only if there is no exact one."""
    filled = [key for key, value in fields.items() if value is not None]
    folded = [key.casefold() for key in wanted]
    found = [key for key in filled if key in wanted]
    found = found or [key for key in filled if key.strip().casefold() in folded]
    if not found and (nulls := [key for key in wanted if key in fields]):
        raise ValueError(f'{where}: "{nulls[0]}" is null: fill it in, or remove the record')
    if len(found) != 1:
        needed = ", ".join(map(json.dumps, wanted))
        seen = ", ".join(json.dumps(key, ensure_ascii=False) for key in filled) or "no keys"
        raise ValueError(
            f"{where}: a record needs {'one of ' * (len(wanted) > 1)}{needed}, but this one has "
            f"{seen:.200}: name the key of the prompt with --field"
        )
    return found[0]
