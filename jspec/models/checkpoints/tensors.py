"""The tensors of a checkpoint, read one at a time from safetensors files."""

import math
import re
from pathlib import Path
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np

from jspec.models.checkpoints import companions
from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.weight_files import entries_of, open_file, weight_files
from jspec.quantized import Kind

_FLOATS = {"F64": jnp.float32, "F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
_EIGHT_BIT_FLOATS = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu}
TYPES = (
    _FLOATS | _EIGHT_BIT_FLOATS | {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}
)
_PREFIX = re.compile(r"^((transformer|model|language_model|module)\.)+")
# PyTorch's compiler, FSDP and activation checkpointing wrap modules at any depth.
_INNER_WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
TOKEN_ORDERING = "masked_embedding.token_ordering"
VOCABULARY_MAPS = ("d2t", "t2d", TOKEN_ORDERING)  # a head's, and no floats
_DRAFT_HEAD_TENSORS = {"fc.weight", "d2t"}
OLD_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$")
MTP = "mtp."
# What a checkpoint may hold besides its text model.
_OTHER_PARTS = (
    "audio_embedder.",
    "audio_tower.",
    "embed_audio.",
    "embed_vision.",
    MTP,
    "multi_modal_projector.",
    "vision_embedder.",
    "vision_tower.",
    "visual.",
)


class Readable(Protocol):
    """Tensors by name. As a string, it says where they come from.

    Attributes:
        kinds: of those that are stored quantised.
    """

    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, Any]
    kinds: dict[str, Kind]

    def read(self, name: str) -> np.ndarray: ...

    def read_codes(self, name: str) -> Codes: ...


class Tensors:
    """Names are given without the prefixes that differ between exporters.

    Args:
        source: the checkpoint.
        is_head: whether a draft head is expected.
        part: gives only the tensors under this prefix, without it, in place of the text model's.
        is_partial: whether they may be just some of a model's, and so all begin alike.
    """

    def __init__(
        self, source: Source, is_head: bool = False, part: str = "", is_partial: bool = False
    ) -> None:
        self.source = source
        self._entries = {path: entries_of(source, path) for path in weight_files(source)}
        headers = {
            stored: (path, entry.dtype, entry.shape)
            for path, entries in self._entries.items()
            for stored, entry in entries.items()
        }
        names = list(map(plain_name, headers)) if is_partial else plain_names(list(headers))
        if _DRAFT_HEAD_TENSORS & set(names) and not is_head:
            raise companions.draft_head_error(source)
        self._stored: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, Any] = {}
        self.kinds: dict[str, Kind] = {}
        for name, (stored, header) in zip(names, headers.items(), strict=True):
            is_wanted = name.startswith(part) if part else not is_other_part(name)
            if is_wanted and not OLD_BUFFERS.search(name):
                self._index(name.removeprefix(part), stored, *header)
        self._gather_matrices()
        for name in self.shapes.keys() - set(VOCABULARY_MAPS):
            if self.dtypes[name] not in _FLOATS.values():
                stored = self._stored[name][1]
                raise CheckpointError(
                    f"{source} is quantised ({stored} is {headers[stored][1]}), but not in a way "
                    "that a quantization_config in config.json explains"
                )

    def __str__(self) -> str:
        return str(self.source)

    def rename(self, name: str, new_name: str) -> None:
        self._stored[new_name] = self._stored.pop(name)
        self.shapes[new_name], self.dtypes[new_name] = self.shapes.pop(name), self.dtypes.pop(name)

    def read(self, name: str) -> np.ndarray:
        return self._read(*self._stored[name])

    def read_codes(self, name: str) -> Codes:
        raise KeyError(f"{name} of {self} is not quantised")

    def _gather_matrices(self) -> None:
        """Where several tensors make one matrix, lists that in their place."""

    def _index(
        self, name: str, stored: str, path: Path, dtype: str, shape: tuple[int, ...]
    ) -> None:
        if name in self._stored and not np.array_equal(self.read(name), self._read(path, stored)):
            raise CheckpointError(
                f"{self.source} has two different tensors for one weight: "
                f"{self._stored[name][1]} and {stored}"
            )
        self._stored[name] = path, stored
        self.shapes[name], self.dtypes[name] = shape, TYPES.get(dtype)

    def _read(self, path: Path, stored: str) -> np.ndarray:
        entry = self._entries[path][stored]
        if dtype := _EIGHT_BIT_FLOATS.get(entry.dtype):  # which safetensors gives only to PyTorch
            values = np.fromfile(path, np.uint8, math.prod(entry.shape), offset=entry.start)
            return values.view(dtype).reshape(entry.shape)
        with open_file(self.source, path) as file:
            return file.get_tensor(stored)


def is_other_part(name: str) -> bool:
    return name.startswith(_OTHER_PARTS)


def unwrapped(stored: str) -> str:
    return _INNER_WRAPPER.sub("", stored)


def plain_name(stored: str) -> str:
    return _PREFIX.sub("", unwrapped(stored))


def plain_names(stored: list[str]) -> list[str]:
    """Whatever all the names start with is a wrapper's prefix, since a model has several parts."""
    names = list(map(unwrapped, stored))
    while len({name.partition(".")[0] for name in names}) == 1 and all("." in n for n in names):
        names = [name.partition(".")[2] for name in names]
    return list(map(plain_name, names))
