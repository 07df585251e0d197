"""Compiled programs, kept on disk between processes.

JAX's own cache can't do this for a library. A process has one, which stays in the folder where it
was first used, even if that was under a setting for one thread. So the user's other programs would
be written to jspec's folder, and a second `compile_cache`, or a `jax_compilation_cache_dir` that is
set later, would be ignored. Where the user has turned JAX's on, it does this job instead.

A failure here costs only time, so it is logged and not raised.
"""

import contextlib
import functools
import hashlib
import logging
import os
import re
import tempfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from jspec._internal import _private

logger = logging.getLogger("jspec")

MOST_BYTES = 2**30
_SUFFIX = ".program"
_CALLBACK = re.compile(r"@xla_(ffi_)?(partitioned_)?python|host_transfer")


def folder_for(setting: bool | str | os.PathLike[str]) -> Path | None:
    """Where `LLM(compile_cache=setting)` keeps its programs, if anywhere."""
    if not isinstance(setting, bool | str | os.PathLike):
        raise TypeError(f"compile_cache must be True, False or a folder, got {setting!r}")
    if not isinstance(setting, bool):
        return Path(setting).expanduser()
    config = jax.config.values
    if (
        setting
        and config["jax_enable_compilation_cache"]
        and not config["jax_compilation_cache_dir"]
    ):
        caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        return Path(caches) / "jspec" / "programs"
    return None


def path_for(folder: Path, lowered: Lowered, devices: Sequence[jax.Device]) -> Path | None:
    """None for a program that another process can't load, such as one with a host callback."""
    with _logging_failure(f"name a program for {folder}, so each process compiles it"):
        if jax.process_count() == 1 and not _CALLBACK.search(lowered.as_text()):
            # JAX's key leaves out what its own cache can change as it loads.
            parts = _private.compilation_key(lowered, devices), jax.__version__
            key = hashlib.sha256(repr((parts, [one.id for one in devices])).encode()).hexdigest()
            return folder / f"{key}{_SUFFIX}"
    return None


def load(path: Path, lowered: Lowered, devices: Sequence[jax.Device]) -> Compiled | None:
    """None if the program is absent or damaged, so that it is compiled and saved again."""
    with _logging_failure(f"load a program from {path.parent}, so it is compiled again"):
        if path.exists():
            payload = zlib.decompress(path.read_bytes())  # this verifies the checksum too
            compiled = serialize_executable.deserialize_and_load(
                payload, lowered.in_tree, lowered.out_tree, devices[0].client, devices
            )
            with _logging_failure(f"mark a program in {path.parent} as recently used"):
                os.utime(path)
            return compiled
    return None


def save(path: Path, compiled: Compiled) -> None:
    folder = path.parent
    with _logging_failure(f"save a program in {folder}, so the next process compiles it again"):
        payload, _, _ = serialize_executable.serialize(compiled)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # its files are code
        # Other processes may be saving the same program.
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            whole = Path(scratch, path.name)
            whole.write_bytes(zlib.compress(payload, 1))
            whole.replace(path)
    with _logging_failure(f"remove old programs from {folder}"):
        _prune(folder)


def _prune(folder: Path) -> None:
    """Removes the programs that have gone unused the longest, down to `MOST_BYTES`."""
    files = {}
    for path in folder.glob(f"*{_SUFFIX}"):
        with contextlib.suppress(FileNotFoundError):  # another process has just removed it
            files[path] = path.stat()
    total = 0
    for path in sorted(files, key=lambda path: -files[path].st_mtime):
        total += files[path].st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def _logging_failure(action: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # zlib, pickle and XLA each raise their own
        logger.debug("can't %s", action, exc_info=True)
        _warn_once(action, getattr(error, "strerror", None) or f"{type(error).__name__}: {error}")


@functools.cache  # a full disk would otherwise be reported for each program
def _warn_once(action: str, cause: str) -> None:
    logger.warning("jspec can't %s: %s", action, cause)
