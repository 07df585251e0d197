"""The texts that a head learns from, on disk, so that memory doesn't grow with their number."""

import itertools
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
import safetensors.numpy

from jspec._internal import _device
from jspec._internal._files import write_atomically

_MOST_STATE_BYTES = 2**34
_PER_FOLDER = 1000


class Example(NamedTuple):
    tokens: np.ndarray  # [L] the prompt, then the answer
    first: int  # where the answer begins
    states: np.ndarray | None = None  # [L - 1, M, H] the target's, at all but the last token


class Examples:
    """A folder of examples, with the target's hidden states for as long as there is room.

    Reading a text again would cost a CPU more than learning from it does.
    """

    def __init__(self, folder: Path, keeps_states: bool = True) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        self._folder = folder
        self._count = next(n for n in itertools.count() if not self._path(n).exists())
        used = sum(self._path(n).stat().st_size for n in range(self._count))
        most = min(_MOST_STATE_BYTES, (shutil.disk_usage(folder).free + used) // 2)
        self.keeps_states = keeps_states and _device.plan().keeps_states
        self._room = most - used if self.keeps_states else 0

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: int) -> Example:
        try:
            stored = safetensors.numpy.load_file(self._path(index))
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self._path(index)} is damaged ({error}): remove it") from None
        return Example(stored["tokens"], stored["first"].item(), stored.get("states"))

    def __iter__(self) -> Iterator[Example]:
        return map(self.__getitem__, range(self._count))

    @property
    def has_room(self) -> bool:
        """Whether there is room for more hidden states."""
        return self._room > 0

    def append(self, example: Example) -> None:
        self.put(self._count, example)
        self._count += 1

    def put(self, index: int, example: Example) -> None:
        stored = {"tokens": example.tokens.astype(np.int32), "first": np.array([example.first])}
        if example.states is not None and self.has_room:
            stored["states"] = example.states.astype(jnp.bfloat16, order="C")
            self._room -= stored["states"].nbytes
        path = self._path(index)
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, safetensors.numpy.save(stored), syncs=False)  # there are thousands

    def _path(self, index: int) -> Path:
        return self._folder / str(index // _PER_FOLDER) / f"{index}.safetensors"
