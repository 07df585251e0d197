"""Tells whether a checkpoint's files are still those that a job began with."""

import hashlib
import zlib
from pathlib import Path

from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.weight_files import INDEX, SINGLE

_CHUNK = 2**24


def digest(*sources: Source) -> str:
    """A hash of the files that were loaded. For a local folder it reads all the weights again."""
    return hashlib.sha256(repr(list(map(_contents, sources))).encode()).hexdigest()[:16]


def _contents(source: Source) -> list[tuple[str, int | str]]:
    def mark(path: Path) -> int | str:
        is_named_by_hash = source.folder is None and path.is_symlink()  # as the hub's cache does
        return path.resolve().name if is_named_by_hash else _checksum(path)

    # Stored digests leave out an index that a repository has beside its one file of weights.
    unused = INDEX if source.folder is None and SINGLE in source.found else None
    return sorted((name, mark(path)) for name, path in source.found.items() if name != unused)


def _checksum(path: Path) -> int:
    """It only has to notice a change, and is several times as fast as a cryptographic one."""
    checksum = 0
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            checksum = zlib.crc32(chunk, checksum)
    return checksum
