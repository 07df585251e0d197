"""compressed-tensors: integers, packed or not, or FP8, scaled by tensor, row, group or block."""

import collections
import dataclasses
import math
import re
from collections.abc import Mapping
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jspec._internal._types import JsonObject
from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.formats import base
from jspec.models.checkpoints.formats.base import QuantizationOptions, StoredParts
from jspec.models.checkpoints.tensors import plain_name
from jspec.quantized import BITS, FP8, Kind, Quantized

_PACKED, _UNPACKED, _MIXED = "pack-quantized", "naive-quantized", "mixed-precision"
_STORAGE = _PACKED, _UNPACKED, "int-quantized", "float-quantized", _MIXED, "dense"
_CODES, _SCALES, _ZEROS, _SHAPE = (
    "weight_packed",
    "weight_scale",
    "weight_zero_point",
    "weight_shape",
)
SAVED_PARTS = "weight", _CODES, _SCALES, _ZEROS, _SHAPE
_ACTIVATION_OPTIONS = "input_activations", "output_activations"
_ACTIVATIONS = tuple(f"{x}_{y}" for x in ("input", "output") for y in ("scale", "zero_point"))


@dataclasses.dataclass(frozen=True)
class Scheme:
    """How some matrices are quantised. A scale is for `rows` by `group` weights; None is all."""

    kind: Kind
    rows: int | None
    group: int | None
    has_zeros: bool

    @classmethod
    def stated(cls, weights: QuantizationOptions) -> Self:
        is_float = weights.one_of("type", "int", "float") == "float"
        bits = weights.one_of("num_bits", *([8] if is_float else [8, 4]))
        group, block = weights.group("group_size"), weights.block("block_structure")
        implied = "group" if group else "channel" if weights.get("group_size") == -1 else "tensor"
        strategy = weights.one_of("strategy", implied, "tensor", "channel", "group", "block")
        has_zeros = not weights.get("symmetric", True)
        weights.one_of("dynamic", False)
        weights.refuse_others(
            ("actorder", "observer", "observer_kwargs", "scale_dtype", "zp_dtype")
        )
        if strategy == "block" and block is None:
            raise CheckpointError(f"{weights.where} lacks block_structure")
        sizes = {"tensor": (None, None), "channel": (1, None), "group": (1, group), "block": block}
        return cls("fp8" if is_float else base.INTEGERS[bits], *sizes[strategy], has_zeros)  # type: ignore[misc, call-arg]

    @classmethod
    def of(cls, matrix: Quantized) -> Self:
        """The format has no short last group."""
        group = None if matrix.group == matrix.inputs else math.gcd(matrix.group, matrix.inputs)
        return cls(matrix.kind, 1, group, matrix.zeros is not None)

    def block(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return self.rows or shape[-2], min(self.group or shape[-1], shape[-1])

    def fits(self, parts: StoredParts, shape: tuple[int, ...]) -> bool:
        if _CODES in parts.shapes:
            words = *shape[:-1], -(-shape[-1] * BITS[self.kind] // 32)
            holds_codes = self.kind != "fp8" and parts.shapes[_CODES] == words
        else:
            holds_codes = (self.kind == "fp8") == (parts.dtypes["weight"] == np.dtype(FP8))
        blocks = base.blocks_in(shape, self.block(shape))
        return holds_codes and base.is_shaped(parts.shapes[_SCALES], blocks)

    @property
    def storage(self) -> str:
        return _UNPACKED if self.kind == "fp8" else _PACKED

    def headers(
        self, shape: tuple[int, ...], scale_dtype: DTypeLike
    ) -> dict[str, jax.ShapeDtypeStruct]:
        """Of what `tensors` gives for a matrix of that shape."""
        (outputs, inputs), per_word = shape, 32 // BITS[self.kind]
        _, groups = base.blocks_in(shape, self.block(shape))
        parts = {_SCALES: ((outputs, groups), scale_dtype), "weight": (shape, FP8)}
        if self.storage == _PACKED:
            del parts["weight"]
            parts[_CODES] = (outputs, -(-inputs // per_word)), np.int32
            parts[_SHAPE] = (2,), np.int64
            if self.has_zeros:
                parts[_ZEROS] = (-(-outputs // per_word), groups), np.int32
        return {part: jax.ShapeDtypeStruct(*header) for part, header in parts.items()}

    def tensors(self, matrix: Codes) -> list[np.ndarray]:
        matrix, bits = matrix.regrouped(self.group or matrix.inputs), BITS[self.kind]
        if self.storage != _PACKED:
            return [matrix.scales, matrix.codes]
        zeros = [] if matrix.zeros is None else [base.packed(matrix.zeros.T, bits).T]
        shape = np.array(matrix.codes.shape, np.int64)
        return [matrix.scales, base.packed(matrix.codes, bits), shape, *zeros]


@dataclasses.dataclass(frozen=True)
class _ConfigGroup:
    """One of `config_groups`: a scheme, how its codes are stored, and the layers that have it."""

    scheme: Scheme
    storage: str
    names: frozenset[str]  # of layers and of classes
    patterns: tuple[re.Pattern[str], ...]

    @classmethod
    def stated(cls, options: QuantizationOptions, usual_storage: str) -> Self:
        storage = options.one_of("format", usual_storage, *_STORAGE)
        scheme, targets = Scheme.stated(options.inside("weights")), options.get("targets", [])
        options.refuse_others(_ACTIVATION_OPTIONS)
        if not (isinstance(targets, list) and all(isinstance(one, str) for one in targets)):
            raise options.refusal("targets")
        try:
            patterns = [re.compile(one[3:]) for one in targets if one.startswith("re:")]
        except re.error:
            raise options.refusal("targets") from None
        return cls(scheme, storage, frozenset(map(plain_name, targets)), tuple(patterns))

    def claim_to(self, parts: StoredParts) -> tuple[int, ...]:
        """Of the groups that fit a matrix's tensors, the one with the highest claim is its own."""
        by_name = plain_name(parts.module) in self.names
        by_pattern = any(pattern.match(parts.module) for pattern in self.patterns)
        by_class = ("Embedding" if "embed" in parts.module else "Linear") in self.names
        return (
            3 if by_name else 2 if by_pattern else by_class,
            # Targets may overlap, or name classes that only PyTorch knows. The tensors then decide.
            (self.storage == _PACKED) == (_CODES in parts.shapes),
            self.scheme.has_zeros == (_ZEROS in parts.shapes),
            BITS[self.scheme.kind],  # int8 holds any codes that aren't packed
        )


class CompressedTensors:
    scale_parts: tuple[str, ...] = (_SCALES,)
    other_parts: tuple[str, ...] = ("weight", _CODES, _ZEROS, _SHAPE, "weight_g_idx", *_ACTIVATIONS)

    def __init__(self, options: QuantizationOptions) -> None:
        storage = options.one_of("format", *_STORAGE)
        options.inside("sparsity_config").one_of("format", "dense")
        if options.inside("transform_config").get("config_groups"):
            raise CheckpointError(f"transform_config in {options.where} is not supported")
        groups = options.inside("config_groups").each()
        self._groups = [_ConfigGroup.stated(one, storage) for one in groups if one.get("weights")]
        options.refuse_others(
            (
                "global_compression_ratio",
                "ignore",
                "kv_cache_scheme",
                "quantization_status",  # which early releases left at any stage
                "run_compressed",
                "version",
                "dequantize",
                "use_optimized_inference",
            )
        )

    def describe(self, parts: StoredParts) -> tuple[tuple[int, ...], Kind]:
        shape, scheme = self._scheme_of(parts)
        return shape, scheme.kind

    def read(self, parts: StoredParts) -> Codes:
        shape, scheme = self._scheme_of(parts)
        bits, block = BITS[scheme.kind], scheme.block(shape)
        if _CODES in parts.shapes:
            codes = base.unpacked(parts.read(_CODES), bits)[..., : shape[-1]]
        else:
            codes = parts.read("weight")
            if scheme.kind == "int4" and not -8 <= codes.min() <= codes.max() < 8:
                raise CheckpointError(f"{parts} has codes of 8 bits, but its config group says 4")
        codes, order = base.sorted_by_group(parts, "weight_g_idx", codes, block[1])
        scales, zeros = base.for_each_row(parts.read(_SCALES), shape, block), None
        if scheme.has_zeros and scheme.kind != "fp8":
            zeros = base.for_each_row(_zeros(parts, bits, shape, block), shape, block)
        return Codes(codes, scales, zeros, scheme.kind, block[1], order)

    def _scheme_of(self, parts: StoredParts) -> tuple[tuple[int, ...], Scheme]:
        if not jnp.issubdtype(parts.dtypes[_SCALES], jnp.floating):
            raise CheckpointError(f"{_SCALES} of {parts} holds no floats, which is not supported")
        if _CODES in parts.shapes:
            base.require(parts, _CODES, np.int32, 2, 3)
            base.require(parts, _SHAPE, parts.dtypes.get(_SHAPE, np.int64), 1)
            shape = tuple(map(int, parts.read(_SHAPE)))
        else:
            is_float = parts.dtypes.get("weight") == np.dtype(FP8)
            shape = base.require(parts, "weight", FP8 if is_float else np.int8, 2, 3)
        fitting = [one for one in self._groups if len(shape) > 1 and one.scheme.fits(parts, shape)]
        if not fitting:
            raise CheckpointError(f"none of config_groups fits the tensors of {parts}")
        return shape, max(fitting, key=lambda group: group.claim_to(parts)).scheme


def _zeros(
    parts: StoredParts, bits: int, shape: tuple[int, ...], block: tuple[int, int]
) -> np.ndarray:
    *stack, rows, groups = blocks = base.blocks_in(shape, block)
    if parts.dtypes.get(_ZEROS) == np.dtype(np.int32):  # packed along the outputs
        base.require_shape(parts, _ZEROS, (*stack, -(-rows * bits // 32), groups))
        return base.unpacked(parts.read(_ZEROS).mT, bits).mT[..., :rows, :]
    if not base.is_shaped(base.require(parts, _ZEROS, np.int8, 0, 1, 2, 3), blocks):
        base.require_shape(parts, _ZEROS, blocks)
    return parts.read(_ZEROS)


def unsaved_option(stated: JsonObject) -> str | None:
    """An option of a `quantization_config` that matters to other engines, and is never saved."""
    if (method := stated.get("quant_method")) != "compressed-tensors":
        return f"quant_method {method}"
    groups = stated.get("config_groups")
    sections = [stated, *groups.values()] if isinstance(groups, dict) else [stated]
    options = *_ACTIVATION_OPTIONS, "kv_cache_scheme", "sparsity_config", "transform_config"
    is_set = (
        name for one in sections if isinstance(one, dict) for name in options if one.get(name)
    )
    return next(is_set, None)


def config_for(schemes: Mapping[str, Scheme | None]) -> JsonObject:
    """The `quantization_config` for these linear layers, by name. None stands for plain weights."""
    counts = collections.Counter(filter(None, schemes.values()))
    groups = {}
    for number, (scheme, _) in enumerate(counts.most_common()):
        names = [name for name, own in schemes.items() if own == scheme]
        groups[f"group_{number}"] = {
            "targets": names if number else ["Linear"],
            "format": scheme.storage,
            "weights": {
                "type": "float" if scheme.kind == "fp8" else "int",
                "num_bits": BITS[scheme.kind],
                "symmetric": not scheme.has_zeros,
                "strategy": "group" if scheme.group else "channel",
                "group_size": scheme.group,
            },
        }
    storage = {scheme.storage for scheme in counts}
    return {
        "quant_method": "compressed-tensors",
        "format": storage.pop() if len(storage) == 1 else _MIXED,
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [name for name, scheme in schemes.items() if scheme is None],
    }
