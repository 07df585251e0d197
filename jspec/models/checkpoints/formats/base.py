"""What jspec must know of a format, and the steps that several formats share."""

import math
import re
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np
from jax.typing import DTypeLike

from jspec._internal._types import Json
from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.errors import CheckpointError
from jspec.quantized import Kind

INTEGERS: dict[int, Kind] = {4: "int4", 8: "int8"}  # by bits


class StoredParts(Protocol):
    """The stored tensors of one matrix, by the ends of their names. As a string, it names it.

    Attributes:
        module: the name of its layer in the file, such as "model.layers.0.mlp.up_proj".
    """

    module: str
    shapes: dict[str, tuple[int, ...]]
    dtypes: dict[str, Any]

    def read(self, part: str) -> np.ndarray: ...


class QuantizationFormat(Protocol):
    """One `quant_method`: which tensors hold a matrix, and how they give its codes.

    Attributes:
        scale_parts: a matrix is quantised if it has one of these.
        other_parts: all else that it may have, read or not.
    """

    scale_parts: tuple[str, ...]
    other_parts: tuple[str, ...]

    def describe(self, parts: StoredParts) -> tuple[tuple[int, ...], Kind]:
        """The matrix's shape and kind, without reading its codes."""

    def read(self, parts: StoredParts) -> Codes: ...


class QuantizationOptions:
    """A `quantization_config`, or an object inside one. It remembers which keys were asked for."""

    def __init__(self, stated: object, where: str) -> None:
        if not isinstance(stated, Mapping):
            raise CheckpointError(f"{where} must be a JSON object, got {stated!r}")
        self.where, self._stated, self._known = where, stated, set[str]()

    def get(self, name: str, default: Json = None) -> Json:
        self._known.add(name)
        return default if self._stated.get(name) is None else self._stated[name]

    def inside(self, name: str) -> "QuantizationOptions":
        return QuantizationOptions(self.get(name, {}), f"{name} in {self.where}")

    def each(self) -> list["QuantizationOptions"]:
        return [self.inside(name) for name in self._stated]

    def one_of(self, name: str, *supported: Json) -> Json:
        """The option's value, among the allowed ones. The first of those is the default."""
        value = self.get(name, supported[0])
        if (value := value.lower() if isinstance(value, str) else value) not in supported:
            raise self.refusal(name)
        return value

    def group(self, name: str, default: int | None = None) -> int | None:
        """None stands for a whole row."""
        if (size := self.get(name, default)) in (None, -1):
            return None
        if type(size) is not int or size < 1:
            raise self.refusal(name)
        return size

    def block(self, name: str) -> tuple[int, int] | None:
        size = self.get(name)
        if isinstance(size, str) and (sides := re.fullmatch(r"(\d+)x(\d+)", size)):
            size = list(map(int, sides.groups()))
        match size:
            case None:
                return None
            case [int(rows), int(columns)] if min(rows, columns) > 0:
                return rows, columns
        raise self.refusal(name)

    def refuse_others(self, harmless: Collection[str]) -> None:
        """An option that is null, false or empty is off, whatever it means."""
        for name, value in self._stated.items():
            if value and name not in self._known and name not in harmless:
                raise CheckpointError(f"{self.where} has the unknown option {name} = {value!r}")

    def refusal(self, name: str) -> CheckpointError:
        return CheckpointError(f"{name} = {self._stated[name]!r} in {self.where} is not supported")


def require(parts: StoredParts, part: str, dtype: DTypeLike, *ranks: int) -> tuple[int, ...]:
    """The shape of a part that the format calls for."""
    if part not in parts.shapes:
        raise CheckpointError(f"{parts} is quantised, but has no {part}")
    if parts.dtypes[part] != np.dtype(dtype) or len(parts.shapes[part]) not in ranks:
        found = f"{np.dtype(parts.dtypes[part])}{list(parts.shapes[part])}"
        raise CheckpointError(f"{part} of {parts} is {found}, but must be {np.dtype(dtype)}")
    return parts.shapes[part]


def require_shape(parts: StoredParts, part: str, shape: tuple[int, ...]) -> None:
    if parts.shapes[part] != shape:
        raise CheckpointError(
            f"{part} of {parts} is {parts.shapes[part]}, but config.json implies {shape}"
        )


def unpacked(words: np.ndarray, bits: int) -> np.ndarray:
    """The int32 `words` along the last axis as int8 codes, each less half its range."""
    codes = np.ascontiguousarray(words).view(np.uint8)
    if bits == 4:
        codes = np.stack([codes & 15, codes >> 4], axis=-1).reshape(*words.shape[:-1], -1)
    return (codes - np.uint8(2 ** (bits - 1))).view(np.int8)


def packed(codes: np.ndarray, bits: int) -> np.ndarray:
    """The inverse of `unpacked`."""
    stored = codes.view(np.uint8) + np.uint8(2 ** (bits - 1))
    stored = np.pad(stored, [(0, 0), (0, -codes.shape[1] % (32 // bits))])
    if bits == 4:
        stored = (stored[:, ::2] | stored[:, 1::2] << 4).astype(np.uint8)
    return np.ascontiguousarray(stored).view(np.int32)


def blocks_in(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, ...]:
    return *shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])


def is_shaped(stored: tuple[int, ...], blocks: tuple[int, ...]) -> bool:
    """Writers may leave out axes of one element."""
    return stored == blocks or (
        len(stored) < len(blocks) and math.prod(stored) == math.prod(blocks)
    )


def for_each_row(values: np.ndarray, shape: tuple[int, ...], block: tuple[int, int]) -> np.ndarray:
    """[..., outputs, groups] from a value for each `block` of a matrix of that `shape`."""
    return values.reshape(blocks_in(shape, block))[..., np.arange(shape[-2]) // block[0], :]


def sorted_by_group(
    parts: StoredParts, part: str, codes: np.ndarray, group: int
) -> tuple[np.ndarray, np.ndarray | None]:
    """The codes with each group's inputs side by side, and their order if that is another.

    `part` gives the group of each input, if it is there.
    """
    if part not in parts.shapes:
        return codes, None
    owners, usual = parts.read(part), np.arange(codes.shape[-1]) // group
    if np.array_equal(owners, usual) or (owners == -1).all():  # which means unset
        return codes, None
    order = np.argsort(owners, kind="stable").astype(np.int32)
    if not np.array_equal(np.sort(owners), usual):
        raise CheckpointError(f"{part} of {parts} doesn't make groups of {group} inputs")
    return codes[..., order], order
