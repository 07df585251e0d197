"""The tensors of a checkpoint, read one at a time from safetensors files."""

import json
import math
import re
import warnings
from pathlib import Path, PurePath
from typing import Any, Protocol

import jax.numpy as jnp
import numpy as np
import safetensors

from jspec.models.checkpoints import companions
from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source
from jspec.quantized import Kind

_FLOATS = {"F64": jnp.float32, "F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
_EIGHT_BIT_FLOATS = {"F8_E4M3": jnp.float8_e4m3fn, "F8_E8M0": jnp.float8_e8m0fnu}
TYPES = (
    _FLOATS | _EIGHT_BIT_FLOATS | {"U8": np.uint8, "I8": np.int8, "I32": np.int32, "I64": np.int64}
)
WEIGHT_FILES = SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
_CONVERSION = (
    ". jspec never unpickles pytorch_model.bin: convert it to safetensors, with "
    "safetensors.torch.save_file(torch.load('pytorch_model.bin', weights_only=True), "
    "'model.safetensors')"
)
_PREFIX = re.compile(r"^((transformer|model|language_model|module)\.)+")
# PyTorch's compiler, FSDP and activation checkpointing wrap modules at any depth.
_INNER_WRAPPER = re.compile(r"\b(_orig_mod|_fsdp_wrapped_module|_checkpoint_wrapped_module)\.")
TOKEN_ORDERING = "masked_embedding.token_ordering"
VOCABULARY_MAPS = ("d2t", "t2d", TOKEN_ORDERING)  # a head's, and no floats
_DRAFT_HEAD_TENSORS = {"fc.weight", "d2t"}
_OLD_BUFFERS = re.compile(r"\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$")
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

    Attributes:
        other_parts: the tensors that were left out as no part of the text model.
    """

    def __init__(self, source: Source, is_head: bool = False, part: str = "") -> None:
        self.source = source
        self._offsets: dict[Path, dict[str, int]] = {}
        headers = {}
        for path in _weight_files(source):
            with open_file(self.source, path) as file:
                for stored in file.keys():  # noqa: SIM118, since it is no dict
                    view = file.get_slice(stored)
                    headers[stored] = path, view.get_dtype(), tuple(view.get_shape())
        names = _plain_names(list(headers))
        if _DRAFT_HEAD_TENSORS & set(names) and not is_head:
            raise companions.draft_head_error(source)
        self._stored: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, Any] = {}
        self.kinds: dict[str, Kind] = {}
        self.other_parts = set(filter(is_other_part, names))
        for name, (stored, header) in zip(names, headers.items(), strict=True):
            is_wanted = name.startswith(part) if part else name not in self.other_parts
            if is_wanted and not _OLD_BUFFERS.search(name):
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
        with open_file(self.source, path) as file:
            view = file.get_slice(stored)
            if (dtype := _EIGHT_BIT_FLOATS.get(view.get_dtype())) is None:
                return file.get_tensor(stored)
            shape = view.get_shape()
        # safetensors gives these types only to PyTorch.
        if path not in self._offsets:
            self._offsets[path] = _offsets_in(path)
        values = np.fromfile(path, np.uint8, math.prod(shape), offset=self._offsets[path][stored])
        return values.view(dtype).reshape(shape)


def _offsets_in(path: Path) -> dict[str, int]:
    with path.open("rb") as file:
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        header.pop("__metadata__", None)
        return {name: file.tell() + entry["data_offsets"][0] for name, entry in header.items()}


def open_file(source: Source, path: Path) -> Any:
    try:
        return safetensors.safe_open(path, framework="numpy")
    except (safetensors.SafetensorError, OSError) as error:
        raise CheckpointError(
            f"{path.name} of {source} is damaged or cut short ({error}): download it again"
        ) from None


def is_other_part(name: str) -> bool:
    return name.startswith(_OTHER_PARTS)


def unwrapped(stored: str) -> str:
    return _INNER_WRAPPER.sub("", stored)


def plain_name(stored: str) -> str:
    return _PREFIX.sub("", unwrapped(stored))


def _plain_names(stored: list[str]) -> list[str]:
    """Whatever all the names start with is a wrapper's prefix, since a model has several parts."""
    names = list(map(unwrapped, stored))
    while len({name.partition(".")[0] for name in names}) == 1 and all("." in n for n in names):
        names = [name.partition(".")[2] for name in names]
    return list(map(plain_name, names))


def _weight_files(source: Source) -> list[Path]:
    found = source.find_any(*WEIGHT_FILES)
    if found is None:
        companions.refuse_adapter(source)
        if outage := source.outage_hiding(SINGLE):
            raise outage
        pickled = source.folder is None or any(source.folder.glob("*.bin"))
        raise CheckpointError(f"{source} has no {SINGLE}{_CONVERSION * pickled}")
    if found.name == SINGLE:
        if (
            source.folder
            and source.find(INDEX)
            and len(list(source.folder.glob("*.safetensors"))) > 1
        ):
            warnings.warn(f"{source} holds shards too, but {SINGLE} was read", stacklevel=1)
        return [found]
    shards = (source.read_json(INDEX) or {}).get("weight_map")
    if not (isinstance(shards, dict) and all(isinstance(name, str) for name in shards.values())):
        raise CheckpointError(f"{INDEX} of {source} has no weight_map of file names")
    return [_shard(source, name) for name in sorted(set(shards.values()))]


def _shard(source: Source, name: str) -> Path:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise CheckpointError(f"the index of {source} names a shard outside it: {name}")
    if (path := source.find(name)) is None:
        missing = CheckpointError(f"{source} is missing the shard {name}")
        raise source.outage_hiding(name) or missing
    return path
