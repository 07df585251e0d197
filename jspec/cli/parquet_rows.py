"""Reads a Parquet file, as `datasets` and verl publish them."""

import warnings
from collections.abc import Collection
from typing import Any

from jspec._types import Json


def parquet_rows(
    content: bytes, name: str, wanted: Collection[str], most_bytes: int, others: bool
) -> tuple[list[str], list[dict[str, Json]]]:
    """The names of all its columns, and the rows of those that are `wanted`, in any case.

    With `others`, the rows have the other columns too, but for any that is too large or unreadable.
    """
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ImportError(f'{name} needs pyarrow: install jspec with the extra "parquet"') from None
    limit = f"{most_bytes // 2**20} MiB"
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        names, folded = file.schema_arrow.names, {one.casefold() for one in wanted}
        columns = [one for one in names if one.strip().casefold() in folded]
        rows, size = _rows(file, columns, most_bytes)
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{name} is damaged, or is no Parquet file: {error}") from None
    except MemoryError:
        raise MemoryError(f"{name} holds over {limit} of prompts: split it") from None
    for column in (one for one in names if others and one not in columns):
        try:
            cells, more = _rows(file, [column], most_bytes - size)
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError, MemoryError) as error:
            reason = str(error) or f"the file unpacks to over {limit} with it"
            warnings.warn(f'{name}: the results leave out "{column}": {reason}', stacklevel=1)
            continue
        size += more
        for row, cell in zip(rows, cells, strict=False):
            row |= cell
    return names, rows


def _rows(file: Any, columns: list[str], most_bytes: int) -> tuple[list[dict[str, Any]], int]:
    """With their size, unpacked."""
    rows, size = [], 0
    for batch in file.iter_batches(256, columns=columns):
        if (size := size + batch.nbytes) > most_bytes:
            raise MemoryError
        rows += batch.to_pylist()
    return rows, size
