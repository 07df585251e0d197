"""Rounding a model's weights, and getting plain ones back."""

from typing import TypeVar

import jax

from jspec._internal._types import PyTree
from jspec.encoded import Adjusted, Matrix, as_array, flatten, is_encoded
from jspec.models.protocol import defines
from jspec.models.weights import packing
from jspec.quantized import KINDS, Kind, quantize_matrix

M = TypeVar("M")

_INT4_GROUP = 32
# Routers and gates are small, and a slight error in one can change a token's experts.
_KEPT_EXACT = ("router", "shared_gate", "gates")


def quantize(model: M, kind: Kind, *, output_layer: bool = False) -> M:
    """A copy with narrow weights, which is a `Model` too. It is pure, and works under `jit`.

    The blocks' matrices are rounded to the nearest code. Embeddings, norms, biases and routers
    stay as they are, and are shared with `model`.

    Args:
        model: from `load`, with any weights.
        kind: "int4", with a scale for each 32 inputs; or "int8" or "fp8", with one for each row.
        output_layer: whether to round that too, as suits a draft.
    """
    from jspec._internal._flax import nnx

    check_kind("kind", kind)
    require_quantizable(model, "be quantised")
    copy: PyTree = jax.tree.map(lambda leaf: leaf, model)
    if output_layer and copy.head is None:
        copy.head = nnx.data(nnx.Param(copy.embedding[...]))
    leaves, structure = flatten(copy)
    for place in places_to_round(copy, output_layer):
        leaves[place] = rounded(leaves[place], kind)
    return structure.unflatten(leaves)


def dequantize(model: M) -> M:
    """A copy whose quantised matrices are plain arrays of the same values."""
    return jax.tree.map(as_array, model, is_leaf=is_encoded)


def check_kind(argument: str, kind: object) -> None:
    if kind not in KINDS:
        raise ValueError(f'{argument} must be "int4", "int8" or "fp8", got {kind!r}')


def is_quantizable(model: PyTree) -> bool:
    return defines(model, "matrices") and packing.has_only_own_layers(model)


def require_quantizable(model: PyTree, purpose: str) -> None:
    if not is_quantizable(model):
        raise TypeError(
            f"only a model from jspec.models.load, with jspec's own layers, can {purpose}; got a "
            f"{type(model).__name__}"
        )


def places_to_round(model: PyTree, output_layer: bool = False) -> list[int]:
    """The indices of the matrices to quantise, among the leaves that `flatten` gives."""
    paths = [path for path, _ in jax.tree.leaves_with_path(model, is_encoded)]

    def is_rounded(place: int) -> bool:
        parts = jax.tree_util.keystr(paths[place], simple=True, separator=".").split(".")
        if parts[0] != "blocks":
            return output_layer and parts[0] == "head"
        return not set(parts) & set(_KEPT_EXACT)

    return list(filter(is_rounded, packing.matrix_places(model)))


def rounded(matrix: Matrix, kind: Kind) -> Matrix:
    """The quantised matrix. One that is already of that kind is returned unchanged."""
    if getattr(matrix.base if isinstance(matrix, Adjusted) else matrix, "kind", None) == kind:
        return matrix
    return quantize_matrix(matrix, kind, _INT4_GROUP if kind == "int4" else matrix.shape[-1])
