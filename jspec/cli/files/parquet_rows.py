"""Reads a Parquet file, as `datasets` and verl publish them."""

import collections
from collections.abc import Collection
from typing import Any, NamedTuple

from jspec._internal._types import Json, JsonObject
from jspec.cli.files.record_settings import setting_name

try:
    import pyarrow
    from pyarrow import parquet
except ImportError:
    raise ImportError('Parquet needs pyarrow: install jspec with the extra "parquet"') from None

_ROWS_AT_ONCE = 256


class ParquetRow(NamedTuple):
    """A row as it was written, and as Arrow holds it."""

    written: JsonObject
    stored: JsonObject


def parquet_rows(
    content: bytes, name: str, wanted: Collection[str], most_bytes: int, others: bool
) -> tuple[list[str], list[ParquetRow]]:
    """The names of all its columns, and the rows of those that are `wanted`, in any case.

    With `others`, the rows have the other columns too.
    """
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        names = file.schema_arrow.names
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{name} is damaged, or is no Parquet file: {error}") from None
    folded = set(map(setting_name, wanted))
    inputs = [one for one in names if setting_name(one) in folded]
    columns = [*inputs, *(one for one in names if others and one not in inputs)]
    if repeated := [one for one, count in collections.Counter(columns).items() if count > 1]:
        raise ValueError(f'{name}: several columns are named "{repeated[0]}"')

    written, stored, room = {}, {}, most_bytes
    for column in columns:
        try:
            stored[column], size = _cells(file, column, room)
            kind = file.schema_arrow.field(column).type
            written[column] = [_as_written(cell, kind, column in inputs) for cell in stored[column]]
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
            raise ValueError(f'{name}: the column "{column}" can\'t be read: {error}') from None
        if (room := room - size) < 0:
            raise ValueError(
                f'{name} unpacks to more than {most_bytes // 2**20} MiB with the column "{column}":'
                " split the file, or save it without the columns that the results don't need"
            )
    return names, list(map(ParquetRow, _rows(written), _rows(stored)))


def _cells(file: Any, column: str, most_bytes: int) -> tuple[list[Json], int]:
    """With their size, unpacked. It stops once that is over `most_bytes`."""
    cells, size = [], 0
    for batch in file.iter_batches(_ROWS_AT_ONCE, columns=[column]):
        if (size := size + batch.nbytes) > most_bytes:
            break
        cells += batch.column(column).to_pylist()
    return cells, size


def _rows(columns: dict[str, list[Json]]) -> list[JsonObject]:
    return [dict(zip(columns, cells, strict=True)) for cells in zip(*columns.values(), strict=True)]


def _as_written(value: Json, kind: Any, drops_nulls: bool) -> Json:
    """Arrow holds a map as pairs, and gives each object the keys of all the others, as nulls."""
    if value is None or not pyarrow.types.is_nested(kind):
        return value
    if pyarrow.types.is_map(kind):
        entries = {
            key if isinstance(key, int) else str(key): _as_written(x, kind.item_type, drops_nulls)
            for key, x in value
        }
        if len(entries) < len(value):
            raise ValueError("a map has the same key twice")
        return entries
    if pyarrow.types.is_struct(kind):
        # A key that never has a value can't have come from another object, so it was written.
        return {
            field.name: _as_written(value[field.name], field.type, drops_nulls)
            for field in kind
            if value[field.name] is not None or pyarrow.types.is_null(field.type) or not drops_nulls
        }
    return [_as_written(item, kind.value_type, drops_nulls) for item in value]
