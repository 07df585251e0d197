"""Tells whether a checkpoint's files are still those that a job began with."""

import hashlib
import zlib
from pathlib import Path

from jspec.models.checkpoints.source import Source

_CHUNK = 2**24


def digest(*sources: Source) -> str:
    """A hash of the files that were loaded. For a local folder it reads all the weights again."""
    return hashlib.sha256(repr(list(map(_contents, sources))).encode()).hexdigest()[:16]


def _contents(source: Source) -> list[tuple[str, int | str]]:
    def mark(path: Path) -> int | str:
        is_named_by_hash = source.folder is None and path.is_symlink()  # as the hub's cache does
        return path.resolve().name if is_named_by_hash else _checksum(path)

    return sorted((name, mark(path)) for name, path in source.found.items())


def _checksum(path: Path) -> int:
    """It only has to notice a change, and is several times as fast as a cryptographic one."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
