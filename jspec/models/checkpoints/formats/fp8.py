"""FP8 with a scale for each block, as Qwen ships it, or with one for a matrix, as Mistral does."""

import jax.numpy as jnp
import numpy as np

from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.formats import base
from jspec.models.checkpoints.formats.base import QuantizationOptions, StoredParts
from jspec.quantized import FP8, Kind

# The tensors show which matrices are quantised, and jspec never rounds activations.
_HARMLESS = (
    *("act_per_tensor", "activation_scheme", "dequantize", "ignored_layers", "kv_cache_scheme"),
    *("modules_to_convert", "modules_to_not_convert", "weight_per_tensor"),
)


class Fp8:
    scale_parts: tuple[str, ...] = ("weight_scale_inv", "weight_scale")  # both multiply
    other_parts: tuple[str, ...] = ("weight", "activation_scale", "input_scale")

    def __init__(self, options: QuantizationOptions) -> None:
        options.one_of("fmt", "e4m3")
        options.one_of("scale_fmt", "float", "ue8m0")
        options.one_of("expert_dtype", "fp8")
        self._block = options.block("weight_block_size")
        options.refuse_others(_HARMLESS)

    def describe(self, parts: StoredParts) -> tuple[tuple[int, ...], Kind]:
        return base.require(parts, "weight", FP8, 2, 3), "fp8"

    def read(self, parts: StoredParts) -> Codes:
        shape = parts.shapes["weight"]
        part = next(name for name in self.scale_parts if name in parts.shapes)
        block = self._block or (shape[-2], shape[-1])
        if not base.is_shaped(parts.shapes[part], blocks := base.blocks_in(shape, block)):
            base.require_shape(parts, part, blocks)
        scales = parts.read(part)
        if scales.itemsize == 1:  # powers of two
            scales = scales.view(jnp.float8_e8m0fnu).astype(np.float32).astype(jnp.bfloat16)
        scales = base.for_each_row(scales, shape, block)
        return Codes(parts.read("weight"), scales, None, "fp8", min(block[1], shape[-1]))
