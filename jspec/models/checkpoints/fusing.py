"""How one weight is made from stored tensors, and taken apart into them again."""

import dataclasses
import math
from typing import TypeVar

import numpy as np
from jax import Array

from jspec.models.config import Config, Layer

Tensor = TypeVar("Tensor", np.ndarray, Array)


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The independent parts of a weight, such as key heads, which a mesh may split.

    Attributes:
        axis: along which the groups lie.
        count: how many there are.
        shares: the relative sizes of the matrices that are fused into it. Each group holds its
            piece of every one of them.
        stacked: whether it is a stack of experts, which a mesh splits instead.
        parts: into how many a mesh may cut each group.
    """

    axis: int
    count: int
    shares: tuple[int, ...] = (1,)
    stacked: bool = False
    parts: int = 1


def grouping_of(module: str, config: Config, layer: Layer) -> Grouping | None:
    """`module` is a path within a block, such as "attention.qkv"."""
    config = config.sized_for(layer)
    routing, delta = config.routing, config.delta
    match module.split(".")[-2:]:
        case [*_, "embedding"] | ["head" | "output"]:
            return Grouping(0, config.vocab_size)
        case ["attention", "qkv"]:  # whose key heads `kv_copies` repeats where a mesh cuts them
            queries = config.heads // config.kv_heads
            return Grouping(0, config.kv_heads, config.qkv_shares(layer), parts=queries)
        case ["attention", "out"]:
            return Grouping(1, config.heads)
        case ["mlp", "up"]:
            return Grouping(0, config.mlp_size, (1, 1) if config.gated_mlp else (1,))
        case ["mlp", "down"]:
            return Grouping(1, config.mlp_size)
        case ["experts", "up"] if routing:
            return Grouping(1, routing.expert_size, (1, 1), stacked=True)
        case ["experts", "down"] if routing:
            return Grouping(2, routing.expert_size, stacked=True)
        case ["shared", "up"] if routing:
            return Grouping(0, routing.shared_size, (1, 1))
        case ["shared", "down"] if routing:
            return Grouping(1, routing.shared_size)
        case ["delta", "qkv" | "convolution"] if delta:
            return Grouping(0, delta.key_heads, delta.qkv_shares)
        case ["delta", "gates"] if delta:
            return Grouping(0, delta.key_heads, delta.gate_shares)
        case ["delta", "out"] if delta:
            return Grouping(1, delta.key_heads)
    return None


@dataclasses.dataclass(frozen=True)
class Weight:
    """One of a module's weights.

    Attributes:
        sources: a stored tensor for each fused matrix, or one that holds them end to end.
        shape: of the weight.
        grouping: None if it has no independent parts.
        transposed: whether its sources are stored [in, out].
        experts: if each expert has sources of its own, how many do; else 0. The sources then list
            one matrix of every expert before the next matrix.
    """

    sources: tuple[str, ...]
    shape: tuple[int, ...]
    grouping: Grouping | None
    transposed: bool
    experts: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self._matrix_shapes() if self._is_stored_apart else [self.shape]
        if self.experts:
            shapes = [shape[1:] for shape in shapes for _ in range(self.experts)]
        shapes = [shape[::-1] if self.transposed else shape for shape in shapes]
        return dict(zip(self.sources, shapes, strict=True))

    @property
    def is_fused(self) -> bool:
        return self._fusion is not None

    def joined(self, tensors: list[Tensor]) -> Tensor:
        """The weight, from the tensors at `sources`."""
        xp = tensors[0].__array_namespace__()
        parts = [tensor.T if self.transposed else tensor for tensor in tensors]
        if count := self.experts:
            parts = [
                xp.stack(parts[first : first + count]) for first in range(0, len(parts), count)
            ]
        if (grouping := self._fusion) is None:
            return parts[0]
        if not self._is_stored_apart:
            parts = _split(parts[0], grouping.shares, grouping.axis)
        grouped = [_by_group(part, grouping) for part in parts]
        return xp.concatenate(grouped, axis=-1).reshape(self.shape)

    def separated(self, weight: Tensor) -> list[Tensor]:
        """The inverse of `joined`."""
        parts, xp = [weight], weight.__array_namespace__()
        if grouping := self._fusion:
            grouped = _split(_by_group(weight, grouping), grouping.shares, axis=-1)
            parts = list(map(xp.reshape, grouped, self._matrix_shapes()))
            if not self._is_stored_apart:
                parts = [xp.concatenate(parts, grouping.axis)]
        if self.experts:
            parts = [matrix for part in parts for matrix in part]
        parts = [part.T if self.transposed else part for part in parts]
        return [np.ascontiguousarray(x) if isinstance(x, np.ndarray) else x for x in parts]

    @property
    def _is_stored_apart(self) -> bool:
        return len(self.sources) > (self.experts or 1)

    @property
    def _fusion(self) -> Grouping | None:
        return self.grouping if self.grouping and len(self.grouping.shares) > 1 else None

    def _matrix_shapes(self) -> list[tuple[int, ...]]:
        if (grouping := self._fusion) is None:
            return [self.shape]
        before, (rows, *after) = self.shape[: grouping.axis], self.shape[grouping.axis :]
        unit = rows // sum(grouping.shares)
        return [(*before, unit * share, *after) for share in grouping.shares]


def _by_group(array: Tensor, grouping: Grouping) -> Tensor:
    return array.reshape(*array.shape[: grouping.axis], grouping.count, -1)


def _split(array: Tensor, shares: tuple[int, ...], axis: int) -> list[Tensor]:
    ends = np.cumsum(shares[:-1]) * (array.shape[axis] // sum(shares))
    return array.__array_namespace__().split(array, ends, axis)
