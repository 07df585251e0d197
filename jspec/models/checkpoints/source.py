"""Where a checkpoint's files are: a folder, or a repository on the Hugging Face hub."""

import json
import os
import re
from pathlib import Path

from jspec._internal._types import JsonObject
from jspec.models.checkpoints import staging
from jspec.models.checkpoints.errors import CheckpointError

_GGUF = (
    "GGUF, which jspec doesn't read: give the safetensors checkpoint that it was made from, with "
    'quantize="int4" (--quantize) if it must be small'
)


class Source:
    """Finds files by name, downloading each only when it is asked for."""

    def __init__(self, uri: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(uri, str | os.PathLike):
            raise TypeError(f"a model is named by a hub name or a folder, got {type(uri).__name__}")
        self.name = os.fspath(uri)
        self.found: dict[str, Path] = {}  # the files that have been asked for, and exist
        path = Path(self.name).expanduser()
        self.folder = path if self.name and path.is_dir() else None
        if self.folder is not None:
            try:
                staging.finish(self.folder)
            except OSError as error:
                raise CheckpointError(
                    f"a save in {self.name} was cut short, and can't be completed: {error}"
                ) from error
            return
        if re.search(r"\.gguf$|gguf:\w+$", self.name, re.IGNORECASE):  # or llama.cpp's NAME:Q4_0
            raise CheckpointError(f"{self.name} is {_GGUF}")
        if path.is_file():
            raise CheckpointError(f"{self.name} is a file: give the folder that holds config.json")
        if isinstance(uri, os.PathLike) or self.name.startswith((".", "/", "~")):
            raise CheckpointError(f"model not found: there is no folder {self.name}")

        from jspec.models.checkpoints.hub import Repository  # slow to import

        self.name, _, pinned = self.name.partition("@")
        self._hub = Repository(self.name, revision or pinned or None)

    def __str__(self) -> str:
        return self.name

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the checkpoint has no such file."""
        path = (
            self._hub.find(filename) if self.folder is None else self._local(self.folder, filename)
        )
        if path is not None:
            self.found[filename] = path
        return path

    def _local(self, folder: Path, filename: str) -> Path | None:
        path = folder / filename
        if path.is_symlink() and not path.exists():
            raise CheckpointError(f"{filename} of {self} is a link to a file that is gone")
        return path if path.is_file() else None

    def find_any(self, *filenames: str) -> Path | None:
        """The first of some alternatives, preferring those that need no download."""
        if self.folder is None:
            filenames = tuple(sorted(filenames, key=self._hub.is_cached, reverse=True))
        return next(filter(None, map(self.find, filenames)), None)

    def outage_hiding(self, filename: str) -> CheckpointError | None:
        """If the hub is out of reach and may have a file that the cache lacks, the cause."""
        return None if self.folder or self._hub.knows(filename) else self._hub.outage

    def refuse_if_hidden(self, filename: str) -> None:
        """For a file that is optional, but would change the results if it existed."""
        if outage := self.outage_hiding(filename):
            raise CheckpointError(
                f"{filename} of {self} is not in the cache, and the hub can't be asked whether it "
                f"exists ({outage}). Load it once with the hub in reach, or if it has no such "
                "file, give the folder of its snapshot in the cache"
            )

    def why_missing(self, filename: str, otherwise: str) -> CheckpointError:
        """The error for a file that is needed and wasn't found."""
        if outage := self.outage_hiding(filename):
            return outage
        return CheckpointError(f"{self} holds {_GGUF}" if self._holds_only_gguf() else otherwise)

    def _holds_only_gguf(self) -> bool:
        if self.folder is None:
            return "gguf" in self.name.lower()  # by the hub's custom
        return any(self.folder.glob("*.gguf")) and not any(self.folder.glob("*.safetensors"))

    def read_json(self, filename: str) -> JsonObject | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())  # from bytes, so a BOM or UTF-16 is read too
        except (ValueError, RecursionError) as error:
            raise CheckpointError(f"{filename} of {self} is damaged: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{filename} of {self} is damaged: it is not a JSON object")
        return content


def as_source(uri: str | os.PathLike[str] | Source, revision: str | None = None) -> Source:
    """A model and its tokenizer share one `Source`, so that they come from one commit."""
    return uri if isinstance(uri, Source) else Source(uri, revision)
