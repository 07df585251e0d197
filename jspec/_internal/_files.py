"""Writing files so that neither a crash nor a second writer spoils them."""

import os
import warnings
from pathlib import Path

import filelock


def lock(descriptor: int, name: object, *, wait: bool = False) -> None:
    """The lock ends when the descriptor is closed, and so with the process, however that ends."""
    try:
        is_ours = filelock.lock_descriptor(descriptor, blocking=wait)
    except OSError as error:  # some network file systems have no locks
        warnings.warn(
            f"{name} can't be locked ({error.strerror}): let only one job write to it at a time",
            stacklevel=1,
        )
        return
    if not is_ours:
        raise ValueError(
            f"another job is writing to {name}: wait for it, or choose another --output"
        )


def write_atomically(path: Path, content: bytes, *, syncs: bool = True) -> None:
    """If the process is killed, `path` is as it was or whole, perhaps beside a `.partial` file.

    With `syncs`, the same holds if the machine loses power.
    """
    partial = path.with_suffix(".partial")
    partial.write_bytes(content)
    if syncs:
        flush(partial)
    partial.replace(path)


def flush(path: Path) -> None:
    """Calls fsync, so that a crash can't keep a later rename and lose the content."""
    with path.open("ab") as file:
        os.fsync(file.fileno())
