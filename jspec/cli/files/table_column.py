"""Finds one column of a CSV or TSV file, however a spreadsheet saved it."""

import csv
import io
import itertools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jspec.cli.files.record_settings import PromptRecord, settings_in

DELIMITERS = ",;\t|"
_ROWS_TO_SEARCH = 20  # for the header, which may be under a title and notes
_NOTE = re.compile(r"# |sep=")  # a comment, or Excel's hint at the delimiter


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

    @property
    def width(self) -> int:
        """Up to its last cell that is filled."""
        return max(place for place, cell in enumerate(self.cells, 1) if cell.strip())

    @property
    def last_line(self) -> int:
        return self.line + sum(cell.count("\n") for cell in self.cells)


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
    header = _header(name, headers, tops)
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
        _refuse_data_above(name, header, delimiter, tops)
        rows = _without_repeated_headers(name, header, rows)
        place = _place(name, header, column)
        keys = _keys(header, place, rows)
        return [_record(name, header, place, keys, row) for row in rows]
    raise problems[0]


def _header(
    name: str, found: list[tuple[str, _TableRow]], tops: dict[str, list[_TableRow]]
) -> _TableRow:
    """The first row that names the column, unless that is a title made of the same word."""
    found = sorted(found, key=lambda one: (one[1].line, -len(one[1].cells)))
    first = found[0][1]
    for delimiter, later in found if first.filled == 1 else ():
        below = [row for row in tops[delimiter] if row.line > later.line]
        if later.filled == 1 or not below or any(len(row.cells) == 1 for row in below):
            continue  # it heads no table of several columns
        above = [row for row in tops[delimiter] if row.line < later.line]
        if above == [first] and (len(first.cells) > 1 or later.line > first.line + 1):
            return later
        raise ValueError(
            f"{name}: line {first.line} or line {later.line} could be the header. Delete all above "
            f"the header, and put quotation marks around a cell that holds {delimiter!r}"
        )
    return first


def _refuse_data_above(
    name: str, header: _TableRow, chosen: str, tops: dict[str, list[_TableRow]]
) -> None:
    """A row that is as wide as the header may be the real one, above a cell that looks like it."""
    for delimiter, rows in tops.items():
        above = [row for row in rows if row.line < header.line and not _NOTE.match(row.cells[0])]
        rest = [row for row in rows if row.line >= header.line]
        if not (above and rest):
            continue
        own, *below = rest
        is_set_apart = own.line > above[-1].last_line + 1 and (
            not below or below[0].line == own.last_line + 1
        )
        if is_set_apart or (delimiter != chosen and own.filled == 1):
            continue
        if wide := [row for row in above if row.filled >= own.filled or row.width >= own.width]:
            raise ValueError(
                f"{name}: line {header.line} has the column's name, but line {wide[0].line} could "
                f"be the header, with {', '.join(map(repr, wide[0].cells)):.200}. Name one of "
                "those with --field, or delete all above the header"
            )


def _without_repeated_headers(
    name: str, header: _TableRow, rows: list[_TableRow]
) -> list[_TableRow]:
    """Joined files repeat their header. With a single column, that could be a prompt too."""
    for row in rows if header.filled == 1 else ():
        if row.titles == header.titles and not row.cells[0].startswith("\ufeff"):
            raise ValueError(
                f"{name}, line {row.line} is the same as the header: delete it if files were "
                "joined there. If it is a prompt, give the table a second column, such as an id"
            )
    return [row for row in rows if row.titles != header.titles]


def _record(
    name: str, header: _TableRow, place: int, keys: dict[int, str], row: _TableRow
) -> PromptRecord:
    others = [(header.titles[column], row.cell(column)) for column in keys]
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
        return [row for row in _rows(table, delimiter, **dialect) if row.line > header.line]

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
