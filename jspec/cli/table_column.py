"""Finds one column of a CSV or TSV file, however a spreadsheet saved it."""

import csv
import io
import itertools
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

from jspec.cli.record_settings import PromptRecord, settings_in

DELIMITERS = ",;\t|"
_ROWS_TO_SEARCH = 20  # for the header, which may be under a title and notes


class _TableRow(NamedTuple):
    line: int
    cells: list[str]

    def cell(self, column: int) -> str:
        return self.cells[column] if column < len(self.cells) else ""

    @property
    def titles(self) -> list[str]:
        return [cell.lstrip("\ufeff").strip() for cell in self.cells]

    @property
    def names(self) -> list[str]:
        return [title.casefold() for title in self.titles]

    @property
    def filled(self) -> int:
        return sum(bool(cell.strip()) for cell in self.cells)


def read_column(text: str, name: str, column: str, delimiters: str) -> list[PromptRecord]:
    """The prompts under the header `column`. `delimiters` are in order of preference."""
    csv.field_size_limit(max(len(text), csv.field_size_limit()))
    wanted = column.strip().casefold()
    tops = {
        delimiter: list(itertools.islice(_rows(text, delimiter), _ROWS_TO_SEARCH))
        for delimiter in delimiters
    }
    headers = [(mark, row) for mark, rows in tops.items() for row in rows if wanted in row.names]
    if not headers:
        widest = max((rows[:5] for rows in tops.values()), key=_most_filled, default=[])
        seen = next((row.cells for row in widest if row.filled == _most_filled(widest)), [])
        raise ValueError(
            f'{name} has no column "{column}", only {", ".join(map(repr, seen)):.200}: name one '
            "with --field, or end the file's name in .txt if it is just one prompt a line"
        )
    # A title may be the same word, so a row that names several columns comes first.
    headers.sort(key=lambda found: (found[1].filled == 1, found[1].line, -len(found[1].cells)))
    header = headers[0][1]
    # A header of one column shows no delimiter, so the rows have to.
    candidates = [delimiter for delimiter, row in headers if row == header]
    if len(header.cells) == 1:
        candidates.sort(key=lambda delimiter: _cuts_a_last_character(text, delimiter))
    problems = []
    for delimiter in candidates:
        try:
            rows = _body(text, name, delimiter, header)
        except ValueError as problem:
            problems.append(problem)
            continue
        _warn_of_rows_above(name, tops[delimiter], header)
        place = _place(name, header, column)
        keys = _keys(header, place, rows)
        return [_record(name, header, place, keys, row) for row in rows]
    raise problems[0]


def _record(
    name: str, header: _TableRow, place: int, keys: dict[int, str], row: _TableRow
) -> PromptRecord:
    others = dict(zip(header.names, row.cells, strict=False))
    others.pop(header.names[place], None)
    fields = {key: row.cell(column) for column, key in keys.items()}
    return PromptRecord(row.cell(place), settings_in(others), f"{name}, line {row.line}", fields)


def _keys(header: _TableRow, place: int, rows: list[_TableRow]) -> dict[int, str]:
    """A name for each column but the prompt's. One that is blank or taken gets its number."""
    keys: dict[int, str] = {}
    for column, title in enumerate(header.titles):
        if column != place and (title or any(row.cell(column).strip() for row in rows)):
            key = title
            while not key or key in keys.values() or (key != title and key in header.titles):
                key = f"{key or 'column'}_{column + 1}"
            keys[column] = key
    return keys


def _cuts_a_last_character(text: str, delimiter: str) -> bool:
    """Split at its comma, `Dear all,` would pass for a prompt and an empty cell."""
    lines = text + "\n"
    return f"{delimiter}\n" in lines and f'"{delimiter}\n' not in lines


def _most_filled(rows: list[_TableRow]) -> int:
    return max((row.filled for row in rows), default=0)


def _rows(text: str, delimiter: str, **dialect: Any) -> Iterator[_TableRow]:
    """The rows that aren't empty."""
    reader, line = csv.reader(io.StringIO(text), delimiter=delimiter, **dialect), 1
    try:
        for cells in reader:
            row, line = _TableRow(line, cells), reader.line_num + 1
            if row.filled:
                yield row
    except csv.Error:
        raise ValueError(
            f"line {line}: a cell starts with a quotation mark, but doesn't end with one"
        ) from None


def _body(text: str, name: str, delimiter: str, header: _TableRow) -> list[_TableRow]:
    def below_header(**dialect: Any) -> list[_TableRow]:
        # Blank lines keep the numbering, and a title's stray quotes out of the way.
        table = "\n" * (header.line - 1) + text.split("\n", header.line - 1)[-1]
        rows = _rows(table, delimiter, **dialect)
        return [row for row in rows if row.names != header.names]  # joined files repeat it

    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    try:
        rows = below_header(strict=True, skipinitialspace=spaced)
    except ValueError as problem:
        # Scripts write TSV with no quoting, so a quotation mark there may be the prompt's own.
        rows = below_header(quoting=csv.QUOTE_NONE)
        if delimiter != "\t" or any(len(row.cells) != len(header.cells) for row in rows):
            raise ValueError(f"{name}, {problem}") from None
    for row in rows:
        if any(row.names[len(header.cells) :]):
            raise ValueError(
                f"{name}, line {row.line} has more cells than the header: "
                f"put quotation marks around a cell that holds {delimiter!r}"
            )
    return rows


def _place(name: str, header: _TableRow, column: str) -> int:
    wanted = column.strip().casefold()
    places = [place for place, found in enumerate(header.names) if found == wanted]
    exact = [place for place in places if header.cells[place].strip() == column]
    if len(exact or places) > 1:
        raise ValueError(f'{name}, line {header.line}: several columns are named "{column}"')
    return (exact or places)[0]


def _warn_of_rows_above(name: str, rows: list[_TableRow], header: _TableRow) -> None:
    """Rows as full as the header may be data, with a cell that only looks like a header."""
    above = [row for row in rows if row.line < header.line]
    if _most_filled(above) >= header.filled:
        message = f"{name}: line {header.line} is taken as the header, and all above it is left out"
        warnings.warn(message, stacklevel=1)
