"""The limits that Linux's control groups, of version 1 or 2, put on this process's memory.

Slurm's `--mem`, containers and systemd set them, often on a group above the process's own.
psutil sees only the whole machine.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple

_ROOT = Path("/")


class _Names(NamedTuple):
    """What a version calls the files of a group, and the entries of its `memory.stat`."""

    limits: tuple[str, ...]
    usage: str
    reclaimable: tuple[str, ...]  # not "cache" or "file", which count tmpfs and shared memory too


_BY_FILE_SYSTEM = {
    "cgroup": _Names(
        ("memory.limit_in_bytes",),
        "memory.usage_in_bytes",
        ("total_active_file", "total_inactive_file"),
    ),
    "cgroup2": _Names(
        ("memory.max", "memory.high"),
        "memory.current",
        ("active_file", "inactive_file", "slab_reclaimable"),
    ),
}


@dataclasses.dataclass(frozen=True)
class ControlGroup:
    """A control group, with its limit in bytes."""

    folder: Path
    names: _Names
    limit: float

    def bytes_in_use(self) -> int:
        """By all its processes, less what the system would free for them. 0 if that is unknown."""
        if not (counts := _counts(self.folder / "memory.stat")):
            return 0
        reclaimable = sum(counts.get(name, 0) for name in self.names.reclaimable)
        return max((_number(self.folder / self.names.usage) or 0) - reclaimable, 0)


@functools.cache
def limited_below(size: float) -> tuple[ControlGroup, ...]:
    """The process's own groups, and those above them, whose limit is less than `size`."""
    groups = (ControlGroup(folder, names, _limit(folder, names)) for folder, names in _folders())
    return tuple(group for group in groups if group.limit < size)


def _limit(folder: Path, names: _Names) -> float:
    limits = [_number(folder / name) for name in names.limits]
    # Version 1 also tells of the groups that a container can't see.
    limits.append(_counts(folder / "memory.stat").get("hierarchical_memory_limit"))
    return min((limit for limit in limits if limit is not None), default=math.inf)


def _folders() -> Iterator[tuple[Path, _Names]]:
    """From the process's own group up to the highest that is mounted."""
    paths = {}
    for line in _text(_ROOT / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            paths["cgroup" if controllers else "cgroup2"] = PurePosixPath(path)
    for line in _text(_ROOT / "proc/self/mountinfo").splitlines():
        mount, _, source = line.partition(" - ")
        kind, *_, options = source.split(" ")
        if kind in paths and (kind == "cgroup2" or "memory" in options.split(",")):
            top, mount_point = mount.split(" ")[3:5]
            # A container may have only its own group mounted, and be told the host's path for it.
            own = paths[kind].relative_to(top if paths[kind].is_relative_to(top) else paths[kind])
            for folder in (own, *own.parents):
                yield _ROOT / mount_point.lstrip("/") / folder, _BY_FILE_SYSTEM[kind]


def _counts(path: Path) -> dict[str, int]:
    """From lines of a name and a number."""
    rows = (line.split() for line in _text(path).splitlines())
    return {row[0]: int(row[1]) for row in rows if len(row) > 1 and row[1].isdecimal()}


def _number(path: Path) -> int | None:
    """None for "max"."""
    return int(text) if (text := _text(path).strip()).isdecimal() else None


def _text(path: Path) -> str:
    """Empty where the system has no such file, or won't show it."""
    try:
        return path.read_text(errors="surrogateescape")
    except OSError:
        return ""
