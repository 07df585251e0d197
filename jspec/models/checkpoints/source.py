"""Where a checkpoint's files are: a folder, or a repository on the Hugging Face hub."""

import json
import os
from pathlib import Path
from typing import Any


class CheckpointError(ValueError, OSError):
    """A checkpoint can't be found, read or used. The message names the cause."""


class Source:
    """Finds files by name, downloading each only when it is asked for."""

    def __init__(self, uri: str | os.PathLike[str], revision: str | None = None) -> None:
        if not isinstance(uri, str | os.PathLike):
            raise TypeError(f"a model is named by a hub name or a folder, got {type(uri).__name__}")
        self.name, self.revision = os.fspath(uri), revision
        path = Path(self.name).expanduser()
        self.folder = path if self.name and path.is_dir() else None
        if self.folder is not None:
            return
        if path.is_file():
            raise CheckpointError(f"{self.name} is a file: give the folder that holds config.json")
        if isinstance(uri, os.PathLike) or self.name.startswith((".", "/", "~")):
            raise CheckpointError(f"model not found: there is no folder {self.name}")
        self.name, _, pinned = self.name.partition("@")
        self.revision = revision or pinned or None

    def __str__(self) -> str:
        return self.name

    def find(self, filename: str) -> Path | None:
        """The file's path on this machine, or None if the checkpoint has no such file."""
        if self.folder is not None:
            return self.folder / filename if (self.folder / filename).is_file() else None
        from huggingface_hub import errors, hf_hub_download

        try:
            return Path(hf_hub_download(self.name, filename, revision=self.revision))
        except errors.GatedRepoError:
            raise CheckpointError(
                f"{self} is gated: accept its terms on huggingface.co, then run `hf auth login`"
            ) from None
        except errors.RevisionNotFoundError:
            raise CheckpointError(f"{self} has no revision {self.revision!r}") from None
        except errors.EntryNotFoundError:  # also when offline and not cached
            return None
        except (errors.HfHubHTTPError, errors.HFValidationError) as error:
            raise self._not_found() from error

    def read_json(self, filename: str) -> dict[str, Any] | None:
        if (path := self.find(filename)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())  # from bytes, so a BOM or UTF-16 is read too
        except ValueError as error:
            raise CheckpointError(f"{filename} of {self} is damaged: {error}") from None
        if not isinstance(content, dict):
            raise CheckpointError(f"{filename} of {self} is damaged: it is not a JSON object")
        return content

    def read_config(self) -> dict[str, Any]:
        if (config := self.read_json("config.json")) is not None:
            return config
        if self.folder is not None:
            raise CheckpointError(f"model not found: the folder {self} has no config.json")
        raise self._not_found()

    def _not_found(self) -> CheckpointError:
        return CheckpointError(
            f"model not found: {self.name!r} is no folder, and no config.json could be had for it "
            "from the hub or its cache. Check the name and the connection, or log in with "
            "`hf auth login` if it is private"
        )
