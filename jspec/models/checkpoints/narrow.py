"""How one quantised weight is made from stored matrices, and taken apart into them again."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.fusing import Weight
from jspec.models.checkpoints.tensors import Readable

_MOST_PLAIN_ROWS = 1 / 8  # of a fused matrix that stays narrow


def read_narrow(weight: Weight, tensors: Readable) -> Codes | None:
    """None unless its sources are quantised, and alike enough to share one matrix."""
    if not is_stored_narrow(weight, tensors):
        return None
    quantized = {name: tensors.read_codes(name) for name in weight.sources if name in tensors.kinds}
    like = next(iter(quantized.values()))
    parts = [
        quantized.get(name) or _as_low_rank(tensors.read(name), like) for name in weight.sources
    ]
    inputs = np.arange(like.inputs, dtype=np.int32)
    orders = np.stack([inputs if part.order is None else part.order for part in parts])
    orders = orders.reshape(-1, weight.experts or 1, like.inputs)
    if (orders != orders[:1]).any():
        return None

    group = math.gcd(*(part.group for part in parts if part.group < like.inputs)) or like.inputs
    parts = [part.regrouped(group) for part in parts]
    scales, zeros = [part.scales for part in parts], None
    if len({one.dtype for one in scales}) > 1:
        scales = [one.astype(np.float32) for one in scales]
    if any(part.zeros is not None for part in parts):
        zeros = _joined(weight, [_zeros_of(part) for part in parts])
    order = orders[0].reshape(*weight.shape[:-2], -1) if (orders != inputs).any() else None
    kind = max(part.kind for part in parts)  # int8 holds int4
    codes = _joined(weight, [part.codes for part in parts])
    return Codes(
        codes, _joined(weight, scales), zeros, kind, group, order, _low_rank(weight, parts)
    )


def is_stored_narrow(weight: Weight, tensors: Readable) -> bool:
    """Makers leave small matrices plain that jspec fuses with a large one, as Qwen3.5's gates."""
    are_floats = {tensors.kinds[name] == "fp8" for name in weight.sources if name in tensors.kinds}
    plain = [tensors.shapes[name] for name in weight.sources if name not in tensors.kinds]
    is_little = sum(map(math.prod, plain)) <= _MOST_PLAIN_ROWS * weight.size
    return len(are_floats) == 1 and (not plain or (is_little and not weight.experts))


def separated(weight: Weight, matrix: Codes) -> list[Codes]:
    """A matrix for each of its sources. `matrix` has no order and no low rank."""

    def apart(rows: np.ndarray) -> list[np.ndarray]:
        return _with_width(weight, rows).separated(rows)

    zeros = [None] * len(weight.sources) if matrix.zeros is None else apart(matrix.zeros)
    parts = zip(apart(matrix.codes), apart(matrix.scales), zeros, strict=True)
    return [Codes(*part, matrix.kind, matrix.group) for part in parts]


def _with_width(weight: Weight, rows: np.ndarray) -> Weight:
    return dataclasses.replace(weight, shape=(*weight.shape[:-1], rows.shape[-1]), transposed=False)


def _joined(weight: Weight, rows: list[np.ndarray]) -> np.ndarray:
    """Fusing only reorders rows, so it applies to codes, scales and zero points alike."""
    return _with_width(weight, rows[0]).joined(rows)


def _zeros_of(part: Codes) -> np.ndarray:
    return np.zeros(part.scales.shape, np.int8) if part.zeros is None else part.zeros


def _as_low_rank(plain: np.ndarray, like: Codes) -> Codes:
    scales = np.zeros((len(plain), like.scales.shape[-1]), like.scales.dtype)
    low_rank = np.eye(len(plain), dtype=np.float32), plain.astype(np.float32)
    codes = np.zeros(plain.shape, like.codes.dtype)
    return Codes(codes, scales, None, like.kind, like.group, like.order, low_rank)


def _low_rank(weight: Weight, parts: Sequence[Codes]) -> tuple[np.ndarray, np.ndarray] | None:
    """Each of the fused matrices gets ranks of its own."""
    experts = weight.experts or 1
    ranks = np.array([part.low_rank[1].shape[-2] if part.low_rank else 0 for part in parts])
    firsts = np.append(0, ranks.reshape(-1, experts).max(1).cumsum())
    if not (rank := firsts[-1]):
        return None
    ups = [np.zeros((*part.codes.shape[:-1], rank), np.float32) for part in parts]
    down = np.zeros((*weight.shape[:-2], rank, weight.shape[-1]), np.float32)
    for place, part in enumerate(parts):
        if part.low_rank:
            own = slice(first := firsts[place // experts], first + ranks[place])
            of_expert = down[place % experts] if weight.experts else down
            ups[place][..., own], of_expert[..., own, :] = part.low_rank
    return _joined(weight, ups), down
