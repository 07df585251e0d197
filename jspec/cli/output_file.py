"""A file of results, one line of JSON each, that an interrupted run can continue."""

import hashlib
import json
from pathlib import Path
from typing import Any

_FAILED = ("error", "bad_logits")
_RECORD_START = b'{"index": '


def fingerprint(prompt: Any, settings: dict[str, Any]) -> str:
    """Changes with anything that changes a prompt's result."""
    return hashlib.sha256(json.dumps([prompt, settings], sort_keys=True).encode()).hexdigest()[:16]


class OutputFile:
    """Nothing is changed until the first `append`, and no whole record is ever lost."""

    def __init__(self, name: str, fingerprints: list[str]) -> None:
        self.path = Path(name).expanduser()
        self.done: set[int] = set()
        self.failures = 0
        self.path.touch()
        content = self.path.read_bytes()
        self._sound_bytes: int | None = len(content)
        lines = content.split(b"\n")
        for number, line in enumerate(lines, 1):
            if not line.strip():
                continue
            try:
                record = json.loads(line)
                index, saved = record["index"], record["fingerprint"]
                matches = 0 <= index < len(fingerprints) and saved == fingerprints[index]
            except (ValueError, KeyError, TypeError):
                if number == len(lines) and _RECORD_START.startswith(line[: len(_RECORD_START)]):
                    self._sound_bytes = len(content) - len(line)  # a write that was cut short
                    continue
                matches = False
            if not matches:
                raise ValueError(
                    f"{name}, line {number} is no result of these prompts, model and settings: "
                    "choose another --output, or remove the file"
                )
            self.done.add(index)
            self.failures += record.get("finish_reason") in _FAILED
        sound = content[: self._sound_bytes]
        self._missing_newline = bool(sound) and not sound.endswith(b"\n")

    def append(self, line: str) -> None:
        with self.path.open("ab") as file:
            if self._sound_bytes is not None:
                file.truncate(self._sound_bytes)
                file.write(b"\n" * self._missing_newline)
                self._sound_bytes = None
            file.write(f"{line}\n".encode())
