"""Finds the zeros that a download or copy leaves if it reserves a file's space, and then stops."""

import itertools
import math
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

_CHUNK = 2**20
_MOST_PADDING = 1 / 4  # of a matrix's rows
_MOST_CHANCE_BYTES = 16  # of zeros in a sound row, next to a row of zeros


class StoredTensor(NamedTuple):
    """A tensor in a file: safetensors' name for its type, its shape, and where its bytes lie."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    @property
    def rows(self) -> int:
        return math.prod(self.shape[:-1])

    @property
    def row_bytes(self) -> float:
        return (self.end - self.start) / self.rows


def first_unwritten(path: Path, tensors: Mapping[str, StoredTensor]) -> str | None:
    """The matrix in which such zeros begin. Biases, norms and zero points may well be all zeros."""
    matrices = {
        name: tensor
        for name, tensor in sorted(tensors.items(), key=lambda item: item[1].start)
        if len(tensor.shape) > 1 and tensor.end > tensor.start and not name.endswith("zero_point")
    }
    content = np.memmap(path, np.uint8, "r")
    return _blank_end(content, matrices) or _hole(content, matrices)


def _blank_end(content: np.ndarray, matrices: Mapping[str, StoredTensor]) -> str | None:
    """A sound file's last zeros lie in at most one matrix.

    That one is either all zeros, as a new adapter's B is, or is padded with whole rows of them.
    """
    written = len(content) - _leading_zeros(content[::-1])
    rows = {name: (x.end - max(written, x.start)) / x.row_bytes for name, x in matrices.items()}
    blank = [name for name in rows if rows[name] >= 1]
    if len(blank) == 1:
        count, total = rows[blank[0]], matrices[blank[0]].rows
        if count == total or (count.is_integer() and count <= _MOST_PADDING * total):
            return None
    return next(iter(blank), None)


def _hole(content: np.ndarray, matrices: Mapping[str, StoredTensor]) -> str | None:
    """Zeros that run from one matrix into the next, and begin or end in the middle of a row."""
    for (name, first), (_, second) in itertools.pairwise(matrices.items()):
        before = _leading_zeros(content[first.start : first.end][::-1])
        after = _leading_zeros(content[second.start : second.end])
        sides = divmod(before, first.row_bytes), divmod(after, second.row_bytes)
        if all(rows for rows, _ in sides) and any(rest > _MOST_CHANCE_BYTES for _, rest in sides):
            return name
    return None


def _leading_zeros(content: np.ndarray) -> int:
    """It reads more and more, so that a sound matrix costs one page."""
    start, size = 0, 64
    while start < len(content):
        if len(written := np.flatnonzero(content[start : start + size])):
            return start + int(written[0])
        start, size = start + size, min(2 * size, _CHUNK)
    return len(content)
