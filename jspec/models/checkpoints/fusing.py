"""How one weight is made from stored tensors, and taken apart into them again."""

import dataclasses

import numpy as np

from jspec.models.config import Config


@dataclasses.dataclass(frozen=True)
class Grouping:
    """The independent parts of a weight, such as key heads, which a mesh may split.

    Attributes:
        axis: along which the groups lie.
        count: how many there are.
        shares: the relative sizes of the matrices that are fused into it. Each group holds its
            piece of every one of them.
    """

    axis: int
    count: int
    shares: tuple[int, ...] = (1,)


def grouping_of(module: str, config: Config) -> Grouping | None:
    match module:
        case "attention.qkv":
            return Grouping(0, config.kv_heads, (config.heads // config.kv_heads, 1, 1))
        case "attention.out":
            return Grouping(1, config.kv_heads)
        case "mlp.up":
            return Grouping(0, config.mlp_size, (1, 1) if config.gated_mlp else (1,))
        case "mlp.down":
            return Grouping(1, config.mlp_size)
    return None


@dataclasses.dataclass(frozen=True)
class Weight:
    """One of a module's weights.

    Attributes:
        sources: a stored tensor for each fused matrix, or one that holds them end to end.
        shape: of the weight.
        grouping: None if it has no independent parts.
        transposed: whether its sources are stored [in, out].
    """

    sources: tuple[str, ...]
    shape: tuple[int, ...]
    grouping: Grouping | None
    transposed: bool

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        shapes = self._matrix_shapes() if len(self.sources) > 1 else [self.shape]
        shapes = [shape[::-1] if self.transposed else shape for shape in shapes]
        return dict(zip(self.sources, shapes, strict=True))

    def joined(self, tensors: list[np.ndarray]) -> np.ndarray:
        """The weight, from the tensors at `sources`."""
        parts = [tensor.T if self.transposed else tensor for tensor in tensors]
        if (grouping := self._fusion) is None:
            return parts[0]
        if len(parts) == 1:
            parts = _split(parts[0], grouping.shares, grouping.axis)
        grouped = [_by_group(part, grouping) for part in parts]
        return np.concatenate(grouped, axis=-1).reshape(self.shape)

    def separated(self, weight: np.ndarray) -> list[np.ndarray]:
        """The inverse of `joined`."""
        parts = [weight]
        if grouping := self._fusion:
            grouped = _split(_by_group(weight, grouping), grouping.shares, axis=-1)
            parts = list(map(np.reshape, grouped, self._matrix_shapes()))
            if len(self.sources) == 1:
                parts = [np.concatenate(parts, grouping.axis)]
        return [np.ascontiguousarray(part.T if self.transposed else part) for part in parts]

    @property
    def _fusion(self) -> Grouping | None:
        return self.grouping if self.grouping and len(self.grouping.shares) > 1 else None

    def _matrix_shapes(self) -> list[tuple[int, ...]]:
        if (grouping := self._fusion) is None:
            return [self.shape]
        before, (rows, *after) = self.shape[: grouping.axis], self.shape[grouping.axis :]
        unit = rows // sum(grouping.shares)
        return [(*before, unit * share, *after) for share in grouping.shares]


def _by_group(array: np.ndarray, grouping: Grouping) -> np.ndarray:
    return array.reshape(*array.shape[: grouping.axis], grouping.count, -1)


def _split(array: np.ndarray, shares: tuple[int, ...], axis: int) -> list[np.ndarray]:
    return np.split(array, np.cumsum(shares[:-1]) * (array.shape[axis] // sum(shares)), axis)
