"""A file of results, one line of JSON each, that an interrupted run can continue."""

import contextlib
import json
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Self

from jspec._internal import _files
from jspec._internal._types import JsonObject
from jspec.cli.files.job import Job, ResultId
from jspec.cli.files.seeds import UNDRAWN, EarlierSeed

_FAILED = ("error", "bad_logits")  # the second is in files of versions 1 and 2
# Opened by name, a stream that goes to a log would be read as results, and its place in it lost.
_STREAMS = {"-": 1, "/dev/stdout": 1, "/dev/stderr": 2}
_RECORD_START = b'{"index": '
_RECORD_END = re.compile(rb'"fingerprint": "[0-9a-f]{16}"}')


def as_line(fields: JsonObject, fingerprint: str) -> str:
    """The index comes first and the fingerprint last, so that a truncated line can be told."""
    # A user's object may have a "fingerprint" too. Without the space, it can't pass for the end.
    text = json.dumps(fields, default=str).replace('"fingerprint": ', '"fingerprint":')
    return f'{text[:-1]}, "fingerprint": "{fingerprint}"}}'


class OutputFile:
    """A job's results. Nothing changes before the first `append`, and no record is lost.

    It is locked until its `with` ends. A device, a pipe or standard output is only written to.

    Attributes:
        done: the results that it had when it was opened.
        failures: how many of those failed.
        seeds: by the prompt's index, the one that their fingerprints cover.
        has_version_1: whether version 1, which recorded no seed, wrote any of them.
    """

    def __init__(self, name: str, job: Job) -> None:
        self.name, self._job = name, job
        self.done: set[ResultId] = set()
        self.failures = 0
        self.seeds: dict[int, EarlierSeed] = {}
        self.has_version_1 = False
        self._origins: set[tuple[int, str]] = set()  # with the index
        self._size = self._sound_size = 0
        self._missing_newline = False
        path = Path(name).expanduser()
        self._is_resumable = name not in _STREAMS and (path.is_file() or not path.exists())
        with self._naming_the_file(), contextlib.ExitStack() as on_failure:
            place = os.dup(_STREAMS[name]) if name in _STREAMS else path
            mode = "a+b" if self._is_resumable else "ab"
            self._file = on_failure.enter_context(open(place, mode, 0))
            if self._is_resumable:
                _files.lock(self._file.fileno(), name)
                self._file.seek(0)
                self._read(self._file.read())
            on_failure.pop_all()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._file.close()

    @property
    def has_origins(self) -> bool:
        """Version 1 wrote none, and `--json` prints none."""
        return bool(self._origins)

    def require_origins(self, *readings: Sequence[str]) -> None:
        """Each has, for each prompt, a `fingerprint` of its own settings and the model's files."""
        changed = [i for i, saved in self._origins if all(saved != one[i] for one in readings)]
        if changed:
            raise ValueError(
                f"result {min(changed)} in {self.name} is from other weights or model files than "
                "those that now bear that name, or from other settings in its record: "
                "choose another --output, or delete that result"
            )

    def append(self, line: str) -> None:
        unwritten = b"\n" * self._missing_newline + f"{line}\n".encode()
        with self._naming_the_file():
            if self._is_resumable:
                self._require_no_other_writer()
                if self._sound_size < self._size:
                    self._file.truncate(self._sound_size)
            self._size = self._sound_size = self._sound_size + len(unwritten)
            self._missing_newline = False
            while unwritten:
                unwritten = unwritten[self._file.write(unwritten) :]

    def _require_no_other_writer(self) -> None:
        """Where the file system has no locks, a second job would write the same results again."""
        if os.fstat(self._file.fileno()).st_size != self._size:
            raise ValueError(
                f"something else has written to {self.name} meanwhile: "
                "let that finish, and run this again for what is missing"
            )

    @contextlib.contextmanager
    def _naming_the_file(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            raise OSError(f"can't write results to {self.name}: {error.strerror}") from error

    def _read(self, content: bytes) -> None:
        sound = content.rstrip(b"\0")  # after a crash, blocks that were never written read as zeros
        *lines, last = sound.split(b"\n")
        if _was_cut_short(last):
            sound = sound.removesuffix(last)
        else:
            lines.append(last)
            self._missing_newline = True
        self._count({number: line for number, line in enumerate(lines, 1) if line.strip()})
        self._size, self._sound_size = len(content), len(sound)

    def _count(self, lines: dict[int, bytes]) -> None:
        shards = set()
        for number, line in lines.items():
            where = f"{self.name}, line {number}"
            record, seed = self._own_record(line, where)
            self._require_same_samples_and_shard(record, where)
            if (which := (record["index"], record.get("sample"))) in self.done:
                raise ValueError(
                    f"{where} repeats an earlier result, as if a file was joined twice: delete "
                    "such lines, or they will count twice in what reads the file"
                )
            self.done.add(which)
            self.seeds[record["index"]] = seed
            self.failures += record.get("finish_reason") in _FAILED
            self.has_version_1 |= "seed" not in record
            if "origin" in record:
                self._origins.add((record["index"], str(record["origin"])))
            if record.get("shard") != self._job.shard_name:
                shards.add(str(record.get("shard")))
        if shards and len(self.done) < len(self._job):
            warnings.warn(
                f"{self.name} has results of --shard {', '.join(sorted(shards)):.200}. Without "
                "that flag, this run adds all that the file lacks, from every shard",
                stacklevel=1,
            )

    def _own_record(self, line: bytes, where: str) -> tuple[JsonObject, EarlierSeed]:
        """The record on that line, if it is one of this job's, and its seed."""
        job = self._job
        try:
            record = json.loads(line)
            index, saved = record["index"], record["fingerprint"]
            shards = max(int(record.get("shard", "0/1").partition("/")[2]), 1)
            shown = record.get("seed") or UNDRAWN
            # One that shows a seed, although none was drawn for it, has its record's own.
            seeds = [shown if job.seed is None else job.seed, *([UNDRAWN] if shown else [])]
            for seed in seeds:
                if 0 <= index < len(job.prompts) and saved == job.fingerprint(index, seed):
                    return record, EarlierSeed(seed, shards)
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            raise ValueError(
                f"{where} is damaged, or is no result of jspec: "
                "choose another --output, or delete that line"
            ) from None
        raise ValueError(
            f"{where} is no result of these prompts, model and settings: choose another --output"
        )

    def _require_same_samples_and_shard(self, record: JsonObject, where: str) -> None:
        job = self._job
        if (sample := record.get("sample")) not in job.samples:
            run = "no --n" if sample is None else "a larger --n" if job.n else "--n"
            raise ValueError(
                f"{where} is from a run with {run}: match it, or choose another --output"
            )
        # Another split gives some of this shard's prompts to files that this run can't see.
        if job.shard_name and (shard := record.get("shard")) != job.shard_name:
            run = f"--shard {shard}" if shard else "no --shard"
            raise ValueError(
                f"{where} is from a run with {run}, not {job.shard_name}: give each shard its own "
                "--output, or join the files and resume without --shard"
            )


def _was_cut_short(line: bytes) -> bool:
    """Whether `line` is the start of a record, and holds no whole one."""
    if not _RECORD_START.startswith(line[: len(_RECORD_START)]):
        return False
    try:
        json.JSONDecoder().raw_decode(line.decode(errors="replace"))
    except (ValueError, RecursionError):
        return not _RECORD_END.search(line)  # which a later record on the same line would have
    return False
