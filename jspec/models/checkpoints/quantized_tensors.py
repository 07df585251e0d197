"""The tensors of a quantised checkpoint, under the names and shapes of the matrices they make."""

import dataclasses
import functools
import re
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np

from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.formats import format_of
from jspec.models.checkpoints.formats.base import QuantizationFormat
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.tensors import MTP, Tensors, unwrapped

# For a quantised KV cache, which jspec doesn't keep.
_CACHE_SCALES = re.compile(r"\.(q|k|v|kv|prob)_(scale|zero_point)$")


@dataclasses.dataclass
class _PartsOnDisk:
    label: str
    module: str
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, Any]
    readers: dict[str, Callable[[], np.ndarray]]

    def __str__(self) -> str:
        return self.label

    def read(self, part: str) -> np.ndarray:
        return self.readers[part]()


class QuantizedTensors(Tensors):
    """`read` gives a quantised matrix's values, and `read_codes` leaves it narrow.

    Args:
        transposed: whether a plain checkpoint has the blocks' matrices as [in, out].
    """

    def __init__(
        self, source: Source, form: QuantizationFormat, part: str, transposed: bool
    ) -> None:
        self._format, self._transposed, self._parts = form, transposed, dict[str, _PartsOnDisk]()
        super().__init__(source, part=part)

    def rename(self, name: str, new_name: str) -> None:
        if name in self._parts:
            self._parts[new_name], self.kinds[new_name] = (
                self._parts.pop(name),
                self.kinds.pop(name),
            )
        super().rename(name, new_name)

    def read(self, name: str) -> np.ndarray:
        if name not in self._parts:
            return super().read(name)
        values = self.read_codes(name).values()
        return values.T if self._is_transposed(name) else values

    def read_codes(self, name: str) -> Codes:
        return self._format.read(self._parts[name])

    def _gather_matrices(self) -> None:
        for name in list(filter(_CACHE_SCALES.search, self.shapes)):
            self._remove(name)
        for name in list(filter(None, map(self._matrix_scaled_by, self.shapes))):
            parts, places = _PartsOnDisk(f"{name} of {self.source}", "", {}, {}, {}), []
            for part in (*self._format.scale_parts, *self._format.other_parts):
                if (stored := _stored_name(name, part)) in self.shapes:
                    parts.shapes[part], parts.dtypes[part] = (
                        self.shapes[stored],
                        self.dtypes[stored],
                    )
                    places.append(self._remove(stored))
                    parts.readers[part] = functools.partial(self._read, *places[-1])
            parts.module = unwrapped(places[0][1]).rpartition(".")[0]
            shape, self.kinds[name] = self._format.describe(parts)
            self._parts[name], self._stored[name] = parts, places[0]
            self.shapes[name] = shape[::-1] if self._is_transposed(name) else shape
            scale_dtype = np.dtype(next(iter(parts.dtypes.values())))
            self.dtypes[name] = scale_dtype if scale_dtype.itemsize > 1 else jnp.bfloat16

    def _matrix_scaled_by(self, stored: str) -> str | None:
        for part in self._format.scale_parts:
            if stored.endswith(f".{part}"):
                return stored.removesuffix(part) + "weight"
            stack = stored.removesuffix(part.removeprefix("weight"))
            if stack != stored and stack in self.shapes:
                return stack
        return None

    def _is_transposed(self, name: str) -> bool:
        return self._transposed and any(piece.isdigit() for piece in name.split("."))

    def _remove(self, name: str) -> Any:
        del self.shapes[name], self.dtypes[name]
        return self._stored.pop(name)


def _stored_name(matrix: str, part: str) -> str:
    """A stack of experts is no module with a weight, so its parts have names like `up_scale`."""
    if matrix.endswith(".weight"):
        return matrix.removesuffix("weight") + part
    return matrix + f"_{part}".removeprefix("_weight")


def tensors_of(source: Source, part: str = "", transposed: bool = False) -> Tensors:
    """A model's tensors, in the format that its config states."""
    if form := format_of(source, source.read_json("config.json") or {}):
        return QuantizedTensors(source, form, part, transposed)
    return Tensors(source, part=part)


def holds_mtp(source: Source) -> bool:
    """Fine-tuning often drops the layer and leaves its count in the config, so tensors decide."""
    model_type = str((source.read_json("config.json") or {}).get("model_type"))
    return model_type.startswith("qwen3_5") and bool(tensors_of(source, part=MTP).shapes)
