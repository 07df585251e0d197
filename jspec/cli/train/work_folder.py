"""The state of an unfinished training, kept in the head's folder so that it can resume."""

import dataclasses
import json
import shutil
import time
from pathlib import Path

from jspec._internal._files import write_atomically
from jspec._internal._types import JsonObject
from jspec.heads.saving import prepare
from jspec.heads.training.examples import Examples

_NAME, _VERSION = "unfinished", 1
_CHECKPOINT = "trainer_2"  # renamed when heads change shape, so that only the answers are reused


@dataclasses.dataclass
class TrainingRecord:
    """How far a training has come."""

    identity: JsonObject  # must be unchanged to resume
    version: int = _VERSION
    seconds: float = 0.0  # spent so far, by every process that has worked on it
    writing_began: float | None = None  # at these seconds
    training_began: float | None = None  # once the answers were written
    free_tokens_per_step: float | None = None


class WorkFolder:
    def __init__(self, output: Path, identity: JsonObject, began: float) -> None:
        """`began` is when this process set to work, by `time.monotonic`."""
        self._path, self.record = output / _NAME, read_record(output, identity)
        self._origin = began - self.record.seconds
        self._path.mkdir(exist_ok=True)
        self.save()
        self.examples, self.checkpoint = Examples(self._path / "answers"), self._path / _CHECKPOINT

    @property
    def seconds(self) -> float:
        return time.monotonic() - self._origin

    def save(self) -> None:
        self.record.seconds = self.seconds
        content = json.dumps(dataclasses.asdict(self.record)).encode()
        write_atomically(self._path / "record.json", content)

    def remove(self) -> None:
        # The record goes first, so that an interruption leaves none that names missing files.
        (self._path / "record.json").unlink()
        shutil.rmtree(self._path)


def read_record(output: Path, identity: JsonObject) -> TrainingRecord:
    """The record of an interrupted training in `output`, or a new one if the folder is free."""
    prepare(output)
    path = output / _NAME / "record.json"
    if not path.exists():
        if (output / "config.json").exists():
            raise ValueError(f"{output} already holds a finished head: choose another folder")
        if any(one.name != "record.partial" for one in path.parent.glob("*")):
            raise ValueError(f"{path.parent} holds other files: choose another folder")
        return TrainingRecord(identity)
    try:
        record = TrainingRecord(**json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged ({error}): choose another folder") from None
    if record.version > _VERSION:
        raise ValueError(f"the training in {output} was begun by a newer jspec")
    # What an earlier jspec didn't record can't be compared.
    record.identity = identity | record.identity
    if changed := [name for name in identity if record.identity[name] != identity[name]]:
        raise ValueError(
            f"{output} holds an unfinished training with another {changed[0]}: "
            "repeat the first command, or choose another folder"
        )
    return record
