"""Finds the records in JSON Lines or a JSON array, with the place of each."""

import json
import re
from collections.abc import Iterator

from jspec._internal._types import Json

_DECODER = json.JSONDecoder()
_NEXT_VALUE = re.compile(r"[^\s\ufeff]")  # files that were joined keep their byte order marks
_FIRST_RECORD = re.compile(r'\s*(\[\s*)?\{\s*"|\s*\[\s*"')


def looks_like_json(text: str) -> bool:
    """Broken JSON counts too, so that it is reported. A sentence that starts with JSON doesn't."""
    if not _FIRST_RECORD.match(text):
        return False
    try:
        _, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip()))
    except (ValueError, RecursionError):
        return True
    rest_of_line = text[end:].partition("\n")[0].strip()
    return rest_of_line in ("", ",") or rest_of_line.startswith(("{", "[", '"', ",{", ", {"))


def json_records(text: str, name: str) -> Iterator[tuple[str, Json]]:
    """The JSON values in `text`, or in the array that it holds, each after where it is."""
    return _in_array(text, name) if text.lstrip().startswith("[") else _in_lines(text, name)


def _in_array(text: str, name: str) -> Iterator[tuple[str, Json]]:
    try:
        records = json.loads(text)
    except json.JSONDecodeError as error:
        raise _not_json(f"{name}, line {error.lineno}, column {error.colno}", error) from None
    except RecursionError as error:
        raise _not_json(name, error) from None
    return ((f"{name}, record {number}", record) for number, record in enumerate(records, 1))


def _in_lines(text: str, name: str) -> Iterator[tuple[str, Json]]:
    """A record may take several lines, as those that `jq` prints do."""
    line, start, end = 1, 0, 0
    while found := _NEXT_VALUE.search(text, end):
        line, start = line + text.count("\n", start, found.start()), found.start()
        where = f"{name}, line {line}"
        try:
            record, end = _DECODER.raw_decode(text, start)
        except (json.JSONDecodeError, RecursionError) as error:
            raise _not_json(where, error) from None
        yield where, record


def _not_json(where: str, error: json.JSONDecodeError | RecursionError) -> ValueError:
    if isinstance(error, RecursionError):
        return ValueError(f"{where}: not valid JSON: nested too deeply")
    before, after = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    has_last_comma = before.endswith(",") and after.startswith(("]", "}"))  # Python 3.13 says so
    cause = "Illegal trailing comma" if has_last_comma else error.msg
    return ValueError(f"{where}: not valid JSON: {cause}")
