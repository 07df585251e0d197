"""Compiled programs, kept on disk between processes.

JAX's own cache is a setting of the whole process, so turning it on would change the user's other
programs. Where the user has turned it on, it does this job instead. Whatever goes wrong here costs
only time, so no exception gets out.
"""

import contextlib
import hashlib
import os
import re
import tempfile
import zlib
from collections.abc import Sequence
from pathlib import Path

import jax
from jax.experimental import serialize_executable
from jax.stages import Compiled, Lowered

from jspec._internal import _private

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


def key_for(lowered: Lowered, devices: Sequence[jax.Device]) -> str | None:
    """None for a program that another process can't load, such as one with a host callback."""
    with contextlib.suppress(Exception):
        if jax.process_count() == 1 and not _CALLBACK.search(lowered.as_text()):
            # JAX's key leaves out what its own cache can change as it loads.
            parts = _private.compilation_key(lowered, devices), jax.__version__
            return hashlib.sha256(repr((parts, [one.id for one in devices])).encode()).hexdigest()
    return None


def load(
    folder: Path, key: str, lowered: Lowered, devices: Sequence[jax.Device]
) -> Compiled | None:
    """None if the program is absent or damaged, so that it is compiled and saved again."""
    path = folder / f"{key}{_SUFFIX}"
    try:
        payload = zlib.decompress(path.read_bytes())  # this verifies the checksum too
        compiled = serialize_executable.deserialize_and_load(
            payload, lowered.in_tree, lowered.out_tree, devices[0].client, devices
        )
    except Exception:
        return None
    with contextlib.suppress(OSError):
        path.touch()
    return compiled


def save(folder: Path, key: str, compiled: Compiled) -> None:
    """Never raises: if the program can't be stored, the next process compiles it again."""
    with contextlib.suppress(Exception):
        payload, _, _ = serialize_executable.serialize(compiled)
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # its files are code
        with tempfile.TemporaryDirectory(dir=folder) as scratch:
            whole = Path(scratch, key)
            whole.write_bytes(zlib.compress(payload, 1))
            whole.replace(folder / f"{key}{_SUFFIX}")
        _prune(folder)


def _prune(folder: Path) -> None:
    """Removes the programs that have gone unused the longest, down to `MOST_BYTES`."""
    files = {path: path.stat() for path in folder.glob(f"*{_SUFFIX}")}
    total = 0
    for path in sorted(files, key=lambda path: -files[path].st_mtime):
        total += files[path].st_size
        if total > MOST_BYTES:
            path.unlink(missing_ok=True)
