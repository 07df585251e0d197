"""Converts a model's weights to and from the layout that the CPU kernels read.

A layer names, in `matrices`, the weights that it reads only through `project` and `rows_of`. A
packed model is the same module with a `PackedMatrix` in place of each. It is for decoding alone.
"""

import concurrent.futures
import weakref
from typing import TYPE_CHECKING, Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from jspec._internal import _device, _memory
from jspec._internal._types import PyTree
from jspec.cpu import library, matrices
from jspec.cpu.matrices import Coded, PackedMatrix
from jspec.encoded import Adjusted, Matrix, flatten, is_encoded
from jspec.models.protocol import defines
from jspec.quantized import Quantized

if TYPE_CHECKING:
    from jspec.models.decoder import Decoder

M = TypeVar("M")

_THREADS = 4
_USABLE_MEMORY = 0.85


def has_kernels() -> bool:
    return _device.plan().packs_weights and _device.is_cpu() and bool(library.instruction_set())


def is_packed(model: PyTree) -> TypeGuard["Decoder"]:
    """Whether it is a decoder that runs on the CPU kernels."""
    return defines(model, "is_packed") and model.is_packed


def pack(model: M) -> M:
    """The same weights, exactly. A model that the kernels can't serve comes back as it is."""
    if not (has_kernels() and _is_packable(model)):
        return model
    leaves, structure = flatten(model)
    places = [
        place for place in matrix_places(model) if not isinstance(leaves[place], PackedMatrix)
    ]
    copies = sum(_packed_bytes(leaves[place]) for place in places)
    if _memory.size_of(model) + copies > _USABLE_MEMORY * _memory.device_bytes():
        return model
    with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
        packed = threads.map(pack_matrix, [leaves[place] for place in places])
        for place, matrix in zip(places, packed, strict=True):
            leaves[place] = matrix
    return structure.unflatten(leaves)


def pack_matrix(matrix: Any) -> Any:
    """Groups that the kernels can't serve stay as they are."""
    if isinstance(matrix, Adjusted):
        return matrix.replace(base=pack_matrix(matrix.base))
    if isinstance(matrix, Quantized) and matrices.can_pack_codes(matrix):
        return matrices.pack_codes(matrix)
    return matrix if is_encoded(matrix) else _twins.packed(matrix)


def unpack(tree: M) -> M:
    """With plain arrays and `Quantized` ones. If it has no others, it comes back as it is."""
    leaves, structure = jax.tree.flatten(tree, matrices.is_packed)
    if not any(map(matrices.is_packed, leaves)):
        return tree
    return jax.tree.unflatten(structure, map(_unpacked, leaves))


def with_live_rows(tree: M, count: jax.Array | int) -> M:
    """A model or a matrix, in which products with packed matrices compute only `count` rows.

    They are the leading rows, and have the same bits whatever the count, which may be traced. The
    others cost nothing, and hold anything afterwards.
    """
    live_rows = jnp.asarray(count, jnp.int32)
    return jax.tree.map(
        lambda node: node.replace(live_rows=live_rows) if matrices.is_packed(node) else node,
        tree,
        is_leaf=matrices.is_packed,
    )


def live_rows_of(matrix: Matrix) -> jax.Array | None:
    """The count that `with_live_rows` gave it."""
    matrix = matrix.base if isinstance(matrix, Adjusted) else matrix
    return matrix.live_rows if isinstance(matrix, PackedMatrix) else None


def for_drafts(model: M, bits: int) -> M:
    """A packed model's matrices in 4 or 8 bits. Its embeddings, which cost no time, stay exact."""
    from jspec._internal._flax import nnx

    copy: PyTree = jax.tree.map(lambda leaf: leaf, model)
    if is_packed(copy) and copy.head is None:
        copy.head = nnx.data(nnx.Param(copy.embedding[...]))
    for name, param in _matrix_params(copy):
        if name != "embedding":
            is_int4 = getattr(param[...], "kind", None) == "int4"
            param.set_value(matrices.for_drafts(param[...], 4 if is_int4 else bits))
    return copy


def _packed_bytes(matrix: Matrix) -> int:
    return (
        _memory.size_of(matrix) if is_encoded(matrix) else matrices.likely_bytes(np.asarray(matrix))
    )


def _unpacked(leaf: object) -> object:
    if isinstance(leaf, Coded):
        with jax.ensure_compile_time_eval():  # the first to ask may be a traced function
            return leaf.quantized()
    return _twins.unpacked(leaf) if isinstance(leaf, PackedMatrix) else leaf


def matrix_places(model: PyTree) -> list[int]:
    """The indices of the matrices among the leaves that `flatten` gives."""
    leaves, structure = flatten(model)
    numbered = structure.unflatten(range(len(leaves)))
    return [param.get_value() for _, param in _matrix_params(numbered)]


def _matrix_params(model: PyTree) -> list[tuple[str, Any]]:
    named = [(name, one) for one in _modules(model) for name in getattr(one, "matrices", ())]
    return [(name, param) for name, one in named if (param := getattr(one, name)) is not None]


def _modules(model: PyTree) -> list[Any]:
    from jspec._internal._flax import nnx

    return [module for _, module in nnx.iter_modules(model) if not isinstance(module, nnx.List)]


def has_only_own_layers(model: PyTree) -> bool:
    return all(type(module).__module__.startswith("jspec.") for module in _modules(model))


def _is_packable(model: PyTree) -> bool:
    """A user's own layers may read weights in any way, and NumPy's arrays may change unseen."""
    if not defines(model, "matrices"):
        return False
    leaves = jax.tree.leaves(model)
    if not all(isinstance(x, jax.Array) and not isinstance(x, jax.core.Tracer) for x in leaves):
        return False
    devices = {device for leaf in leaves for device in leaf.sharding.device_set}
    return has_only_own_layers(model) and [device.platform for device in devices] == ["cpu"]


def _placement(array: jax.Array) -> Sharding | None:
    """Where the array lies, for arrays of any rank. A mesh has but one device here."""
    if isinstance(array.sharding, NamedSharding):
        return array.sharding.update(spec=PartitionSpec())
    return array.sharding if array.committed else None


class _Twins:
    """Finds an array's packed form, or the other way round, for as long as anyone else holds it.

    So the `LLM`s of one model share one copy, and only matrices that have changed are packed again.
    """

    def __init__(self) -> None:
        self._by_id: dict[int, tuple[jax.tree_util.PyTreeDef, list[weakref.ref[jax.Array]]]] = {}

    def packed(self, array: jax.Array) -> PackedMatrix:
        if (matrix := self._twin_of(array)) is None:
            with jax.default_device(next(iter(array.devices()))):
                matrix = matrices.pack(np.asarray(array), array.dtype, _placement(array))
            self._pair(array, matrix)
        return matrix

    def unpacked(self, matrix: PackedMatrix) -> jax.Array:
        if (array := self._twin_of(matrix.words)) is None:
            with jax.ensure_compile_time_eval():  # the first to ask may be a traced function
                self._pair(array := matrix.decoded(), matrix)
        return array

    def _twin_of(self, array: jax.Array) -> Any:
        structure, references = self._by_id.get(id(array), (None, []))
        leaves = [reference() for reference in references]
        is_whole = leaves and all(leaf is not None and not leaf.is_deleted() for leaf in leaves)
        return structure.unflatten(leaves) if is_whole else None

    def _pair(self, array: jax.Array, matrix: PackedMatrix) -> None:
        for key, twin in (array, matrix), (matrix.words, array):
            if id(key) not in self._by_id:
                weakref.finalize(key, self._by_id.pop, id(key), None)
            leaves, structure = jax.tree.flatten(twin)
            self._by_id[id(key)] = structure, list(map(weakref.ref, leaves))


_twins = _Twins()
