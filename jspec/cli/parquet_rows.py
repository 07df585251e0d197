"""Reads a Parquet file, as `datasets` and verl publish them."""

from collections.abc import Collection
from typing import Any


def parquet_rows(
    content: bytes, name: str, wanted: Collection[str], most_bytes: int
) -> tuple[list[str], list[dict[str, Any]]]:
    """The names of all its columns, and the rows of those that are `wanted`, in any case."""
    try:
        import pyarrow
        from pyarrow import parquet
    except ImportError:
        raise ImportError(f'{name} needs pyarrow: install jspec with the extra "parquet"') from None
    try:
        file = parquet.ParquetFile(pyarrow.BufferReader(content))
        names, folded = file.schema_arrow.names, {one.casefold() for one in wanted}
        columns = [one for one in names if one.strip().casefold() in folded]
        rows, size = [], 0
        for batch in file.iter_batches(256, columns=columns):
            if (size := size + batch.nbytes) > most_bytes:
                raise MemoryError(
                    f"{name} holds over {most_bytes // 2**20} MiB of prompts: split it"
                )
            rows += batch.to_pylist()
    except (pyarrow.ArrowException, OSError) as error:
        raise ValueError(f"{name} is damaged, or is no Parquet file: {error}") from None
    return names, rows
