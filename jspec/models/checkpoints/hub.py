"""The files of one commit of a repository on the Hugging Face hub."""

import contextlib
from pathlib import Path, PurePosixPath

import huggingface_hub
from huggingface_hub import errors

from jspec.models.checkpoints.errors import CheckpointError

# A model, a tokenizer or an adapter has one of them.
_SMALL_FILES = ("config.json", "tokenizer_config.json", "adapter_config.json")
_PASSING_STATUSES = (408, 429, 500, 502, 503, 504)


class Repository:
    """A file is absent only if the hub has said so; a failure to fetch it is an error.

    Attributes:
        revision: as given until the first file is found, and then that file's commit.
        outage: why the hub is out of reach, if it was at the start and an earlier download is in
            the cache. The cache then stands in for the hub. If the failure was of a kind that
            passes, the first file that the cache lacks is asked for, and may end the outage.
    """

    def __init__(self, name: str, revision: str | None) -> None:
        self.name, self.revision = name, revision
        self.outage: CheckpointError | None = None
        self._pinned = self._may_retry = False
        try:
            cached = next(filter(self.is_cached, _SMALL_FILES), None)
            if cached is not None:
                url = huggingface_hub.hf_hub_url(name, cached, revision=revision)
                huggingface_hub.get_hf_file_metadata(url)
        except (errors.HFValidationError, errors.RevisionNotFoundError) as error:
            raise self._explained(error, "its files") from error
        except Exception as error:  # the HTTP client's own types come through too
            if not _means_no_such_file(error):
                self.outage = self._explained(error, "its files")
                self._may_retry = _status(error) in _PASSING_STATUSES

    def find(self, filename: str) -> Path | None:
        """The file's path in the cache, or None if the repository has no such file."""
        # A branch may have moved since it was cached; a commit can't have.
        is_known = (self.outage or self._pinned) and self.knows(filename)
        if is_known or (self.outage and not self._may_retry):
            is_there = self.is_cached(filename)
            return self._pin(Path(str(self._cache_entry(filename))), filename) if is_there else None
        try:  # the client retries what may pass
            path = huggingface_hub.hf_hub_download(self.name, filename, revision=self.revision)
        except Exception as error:
            if _means_no_such_file(error):
                self.outage = None
            elif not self.outage:
                raise self._explained(error, filename) from error
            self._may_retry = False
            return None
        self.outage = None
        return self._pin(Path(path), filename)

    def _pin(self, path: Path, filename: str) -> Path:
        """The cache keeps a file at snapshots/COMMIT/FILENAME."""
        self.revision, self._pinned = path.parts[-len(PurePosixPath(filename).parts) - 1], True
        return path

    def is_cached(self, filename: str) -> bool:
        return isinstance(self._cache_entry(filename), str)

    def knows(self, filename: str) -> bool:
        """Whether the cache has the file, or shows that the repository lacks it."""
        return self._cache_entry(filename) is not None or self._is_unlisted(filename)

    def _is_unlisted(self, filename: str) -> bool:
        """`hf download` notes no absent files, but newer clients keep the commit's listing."""
        if hasattr(huggingface_hub, "get_cached_repo_tree"):
            with contextlib.suppress(errors.CachedRepoTreeNotFoundError):
                listing = huggingface_hub.get_cached_repo_tree(self.name, revision=self.revision)
                return all(entry.path != filename for entry in listing)
        return False

    def _cache_entry(self, filename: str) -> object:
        return huggingface_hub.try_to_load_from_cache(self.name, filename, revision=self.revision)

    def _explained(self, error: BaseException, what: str) -> CheckpointError:
        error = _cause(error)
        if isinstance(error, errors.GatedRepoError):
            return CheckpointError(
                f"{self.name} is gated: accept its terms on its page, then run `hf auth login`"
            )
        if isinstance(error, errors.RevisionNotFoundError):
            return CheckpointError(f"{self.name} has no revision {self.revision!r}")
        if isinstance(error, errors.RepositoryNotFoundError | errors.HFValidationError):
            return CheckpointError(
                f"model not found: {self.name!r} is no folder, and the hub shows no such model. "
                "Check the name, or log in with `hf auth login` if it is private"
            )
        if isinstance(error, errors.HfHubHTTPError):
            response = error.response
            cause = f"the hub answered {response.status_code} {response.reason_phrase}"
            if error.server_message:
                cause += f" ({error.server_message})"
        elif isinstance(error, errors.OfflineModeIsEnabled):
            cause = "not in the cache, and HF_HUB_OFFLINE is set"
        else:
            cause = f"{type(error).__name__}: {' '.join(str(error).split())}"
        return CheckpointError(f"could not fetch {what} for the model {self.name}: {cause}")


def _cause(error: BaseException) -> BaseException:
    """The client reports most failures as a file that is not in the cache."""
    is_wrapper = isinstance(error, errors.LocalEntryNotFoundError)
    return error.__cause__ if is_wrapper and error.__cause__ else error


def _means_no_such_file(error: BaseException) -> bool:
    """Goes by the status, since mirrors may leave out the hub's own error codes."""
    error = _cause(error)
    if isinstance(error, errors.RepositoryNotFoundError | errors.RevisionNotFoundError):
        return False
    return _status(error) == 404


def _status(error: BaseException) -> int | None:
    return error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
