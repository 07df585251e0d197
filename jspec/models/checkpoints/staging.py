"""Replaces several files of a folder atomically, so that an interrupted save loses nothing.

New files are written to a hidden folder inside it. Renaming that folder is the one step from the
old contents to the new. The files are then moved out of it; if that is cut short too, whoever
next loads or saves there moves the rest.
"""

import contextlib
import filecmp
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from jspec._internal import _files

_WRITING, _WRITTEN = ".jspec-writing", ".jspec-written"
_NEW, _STALE = "new", "stale"  # in either: the files, and an empty one for each that is to go
_CONFIGS = "config.json", "adapter_config.json"


@contextlib.contextmanager
def replacing(folder: Path, earlier: Callable[[], Iterable[str]] = tuple) -> Iterator[Path]:
    """Gives an empty folder for the new files, one of `_CONFIGS` among them.

    Args:
        folder: made if need be. What is neither written nor named by `earlier` stays.
        earlier: the names of what the new files supersede. It is asked while no one else saves.
    """
    folder.mkdir(parents=True, exist_ok=True)
    stage = folder / _WRITING
    with _alone_in(folder):
        _move_in(folder)
        _remove(stage)
        try:
            (stage / _NEW).mkdir(parents=True)
            (stage / _STALE).mkdir()
            yield stage / _NEW
            for name in earlier():
                if os.path.lexists(folder / name) and not (stage / _NEW / name).exists():
                    (stage / _STALE / name).touch()
            for path in filter(Path.is_file, stage.rglob("*")):
                _files.flush(path)
            stage.replace(folder / _WRITTEN)
        except OSError as error:
            _name_the_file(error, stage / _NEW, folder)
            raise
        finally:
            shutil.rmtree(stage, ignore_errors=True)
        _move_in(folder)


def _name_the_file(error: OSError, new: Path, folder: Path) -> None:
    """Gives the error the file's final name. A failed write names none, and hit the newest file."""
    if error.errno is None:
        return
    newest = max(new.glob("*"), key=lambda path: path.stat().st_mtime_ns, default=new)
    if (path := Path(error.filename or newest)).is_relative_to(new):
        error.filename = str(folder / path.relative_to(new))


def finish(folder: Path) -> None:
    """Completes a save that was cut short after all of its files were written, if there is one."""
    if (folder / _WRITTEN).exists():
        with _alone_in(folder):
            _move_in(folder)


def _move_in(folder: Path) -> None:
    stage = folder / _WRITTEN
    if config := next(filter(Path.exists, (stage / _NEW / name for name in _CONFIGS)), None):
        stale = [folder / marker.name for marker in (stage / _STALE).iterdir()]
        changed = [new for new in config.parent.iterdir() if not _same(new, folder / new.name)]
        if len(changed) + len(stale) > 1:
            _remove(folder / config.name)  # so that other programs fail, rather than read a mixture
        for path in stale:
            _remove(path)
        for new in changed:
            if new.is_dir():
                _remove(folder / new.name)
            if new != config:
                new.replace(folder / new.name)
        config.replace(folder / config.name)
    _remove(stage)


def _same(new: Path, old: Path) -> bool:
    filecmp.clear_cache()  # it goes by sizes and times, which two quick saves may share
    return old.is_file() and filecmp.cmp(new, old, shallow=False)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    """Waits for any other save there. The folder itself is locked, so that no file is left."""
    with contextlib.ExitStack() as stack:
        if sys.platform != "win32":  # which can't open a folder
            descriptor = os.open(folder, os.O_RDONLY)
            stack.callback(os.close, descriptor)
            _files.lock(descriptor, folder, wait=True)
        yield
