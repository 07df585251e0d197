"""AWQ: codes and zeros of 4 bits, both packed along the outputs, even ones first in each word."""

import numpy as np

from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.formats import base
from jspec.models.checkpoints.formats.base import QuantizationOptions, StoredParts
from jspec.models.checkpoints.formats.gptq import CALIBRATION
from jspec.quantized import Kind

_NIBBLE_OF_OUTPUT = [0, 4, 1, 5, 2, 6, 3, 7]


class Awq:
    scale_parts: tuple[str, ...] = ("scales",)
    other_parts: tuple[str, ...] = ("qweight", "qzeros")

    def __init__(self, options: QuantizationOptions) -> None:
        for name in "version", "format", "checkpoint_format":
            options.one_of(name, "gemm")
        options.one_of("bits", 4)
        options.one_of("pack_dtype", "int32")
        self._group = options.group("group_size", 128)
        options.refuse_others((*CALIBRATION, "sym", "zero_point"))  # the zeros are always stored

    def describe(self, parts: StoredParts) -> tuple[tuple[int, ...], Kind]:
        inputs, words = base.require(parts, "qweight", np.int32, 2)
        base.require(parts, "qzeros", np.int32, 2)
        return (8 * words, inputs), "int4"

    def read(self, parts: StoredParts) -> Codes:
        (outputs, inputs), kind = self.describe(parts)
        group = min(self._group or inputs, inputs)
        base.require_shape(parts, "scales", (-(-inputs // group), outputs))
        base.require_shape(parts, "qzeros", (-(-inputs // group), outputs // 8))
        codes, zeros = (_by_output(parts.read(part)) for part in self.other_parts)
        return Codes(codes, parts.read("scales").T, zeros, kind, group)


def _by_output(words: np.ndarray) -> np.ndarray:
    nibbles = base.unpacked(words, 4).reshape(len(words), -1, 8)
    return nibbles[..., _NIBBLE_OF_OUTPUT].reshape(len(words), -1).T
