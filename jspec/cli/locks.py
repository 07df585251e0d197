"""Keeps two jobs from writing to one `--output`."""

import os
import sys
import warnings


def lock(descriptor: int, output: object) -> None:
    """The system drops the lock when the process ends, however it ends."""
    try:
        _lock_without_waiting(descriptor)
    except (BlockingIOError, PermissionError):
        raise ValueError(
            f"another job is writing to {output}: wait for it, or choose another --output"
        ) from None
    except OSError as error:  # some network file systems have no locks
        warnings.warn(
            f"{output} can't be locked ({error.strerror}): run one job on it at a time",
            stacklevel=1,
        )


def _lock_without_waiting(descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
