"""A quantised matrix in an intermediate form, between a checkpoint's and a model's."""

import dataclasses
from typing import Self

import numpy as np
from jax.typing import DTypeLike

from jspec.encoded import Adjusted, EncodedMatrix
from jspec.quantized import Kind, Quantized, from_codes


@dataclasses.dataclass(frozen=True)
class Codes:
    """Unpacked codes on the host, with scales for each row, so that rows can be reordered.

    Attributes:
        codes: [..., outputs, inputs] signed, in int8 or FP8.
        scales: [..., outputs, groups].
        zeros: likewise in int8, or None.
        order: as in `Adjusted`, as is `low_rank`.
    """

    codes: np.ndarray
    scales: np.ndarray
    zeros: np.ndarray | None
    kind: Kind
    group: int
    order: np.ndarray | None = None
    low_rank: tuple[np.ndarray, np.ndarray] | None = None

    @classmethod
    def of(cls, matrix: Quantized) -> Self:
        """`matrix` is on the host."""
        scales, zeros = np.asarray(matrix.scales).mT, matrix.zeros
        zeros_by_row = None if zeros is None else np.asarray(zeros).mT
        return cls(matrix.signed_codes(), scales, zeros_by_row, matrix.kind, matrix.group)

    @property
    def inputs(self) -> int:
        return self.codes.shape[-1]

    def as_matrix(self, dtype: DTypeLike) -> EncodedMatrix:
        base = from_codes(self.codes, self.scales, self.zeros, self.kind, self.group, dtype)
        if self.order is None and self.low_rank is None:
            return base
        low_rank = self.low_rank and tuple(factor.astype(dtype) for factor in self.low_rank)
        return Adjusted(base, self.order, low_rank)  # type: ignore[arg-type]

    def values(self) -> np.ndarray:
        """The weights, in float32."""
        each = self.regrouped(1)
        values = each.codes.astype(np.float32)
        if each.zeros is not None:
            values -= each.zeros
        values *= each.scales.astype(np.float32)
        if self.order is not None:
            values = np.take_along_axis(values, np.argsort(self.order)[..., None, :], axis=-1)
        return values if self.low_rank is None else values + self.low_rank[0] @ self.low_rank[1]

    def regrouped(self, group: int) -> Self:
        """The same weights in shorter groups, none of which lies across two of the present ones."""
        owners = np.arange(0, self.inputs, group) // self.group
        zeros = None if self.zeros is None else self.zeros[..., owners]
        return dataclasses.replace(self, scales=self.scales[..., owners], zeros=zeros, group=group)
