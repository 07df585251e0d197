"""Keeps two jobs from writing to one `--output`."""

import os
import sys


def lock(descriptor: int, output: object) -> bool:
    """False if the file system has no locks. The lock ends with the process, however that ends."""
    try:
        _lock_without_waiting(descriptor)
    except (BlockingIOError, PermissionError):
        raise ValueError(
            f"another job is writing to {output}: wait for it, or choose another --output"
        ) from None
    except OSError:
        return False
    return True


def _lock_without_waiting(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
