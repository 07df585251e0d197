"""The tensors of a checkpoint, read one at a time from safetensors files."""

import re
from pathlib import Path, PurePath
from typing import Any

import jax.numpy as jnp
import numpy as np
import safetensors

from jspec.models.checkpoints.source import CheckpointError, Source

_FLOATS = {"F64": jnp.float32, "F32": jnp.float32, "F16": jnp.float16, "BF16": jnp.bfloat16}
_PREFIX = re.compile(r"^((transformer|model|language_model)\.)+")
# Buffers that older exporters saved, and the image side of Gemma 3.
_UNUSED = re.compile(
    r"\.attn\.(masked_)?bias$|rotary_emb\.inv_freq$|^(vision_tower|multi_modal_projector)\."
)


class Tensors:
    """Names are given without the prefixes that differ between exporters."""

    def __init__(self, source: Source) -> None:
        self.source = source
        self._stored: dict[str, tuple[Path, str]] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        self.dtypes: dict[str, Any] = {}
        for path in _weight_files(source):
            with self._open(path) as file:
                for stored in file.keys():  # noqa: SIM118, since it is no dict
                    self._index(path, stored, file.get_slice(stored))

    def _index(self, path: Path, stored: str, header: Any) -> None:
        name = _PREFIX.sub("", stored)
        if _UNUSED.search(name):
            return
        if header.get_dtype() not in _FLOATS:
            raise CheckpointError(
                f"{self.source} is quantised ({stored} is {header.get_dtype()}): "
                "use a float32, bfloat16 or float16 checkpoint"
            )
        self._stored[name] = path, stored
        self.shapes[name] = tuple(header.get_shape())
        self.dtypes[name] = _FLOATS[header.get_dtype()]

    def _open(self, path: Path) -> Any:
        try:
            return safetensors.safe_open(path, framework="numpy")
        except (safetensors.SafetensorError, OSError) as error:
            raise CheckpointError(
                f"{path.name} of {self.source} is damaged or cut short ({error}): download it again"
            ) from None

    def read(self, name: str) -> np.ndarray:
        path, stored = self._stored[name]
        with self._open(path) as file:
            return file.get_tensor(stored)


def _weight_files(source: Source) -> list[Path]:
    if single := source.find("model.safetensors"):
        return [single]
    if index := source.read_json("model.safetensors.index.json"):
        if not isinstance(index.get("weight_map"), dict):
            raise CheckpointError(f"model.safetensors.index.json of {source} has no weight_map")
        return [_shard(source, name) for name in sorted(set(index["weight_map"].values()))]
    pickled = source.folder is None or any(source.folder.glob("*.bin"))
    advice = ". jspec never unpickles pytorch_model.bin: convert it to safetensors" * pickled
    raise CheckpointError(f"{source} has no model.safetensors, or it could not be fetched{advice}")


def _shard(source: Source, name: str) -> Path:
    if PurePath(name).is_absolute() or ".." in PurePath(name).parts:
        raise CheckpointError(f"the index of {source} names a shard outside it: {name}")
    if (path := source.find(name)) is None:
        raise CheckpointError(f"{source} is missing the shard {name}")
    return path
