"""Repeats key heads where a mesh has more devices than heads, so that query heads still split.

Each copy serves its own part of the queries, so the model computes what it did. Only decoding uses
such a model: what a user holds, trains and saves has each head once.
"""

import dataclasses
import functools
import math
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec._internal import _mesh
from jspec.encoded import Adjusted, Matrix
from jspec.models.protocol import defines
from jspec.models.weights import packing
from jspec.quantized import Quantized

T = TypeVar("T")


def is_own_decoder(model: Any) -> bool:
    """Whether all that it does with its weights and its mesh is known."""
    return defines(model, "score_packed") and packing.has_only_own_layers(model)


def with_kv_copies(models: T) -> T:
    """For each of jspec's decoders in a pytree. Only the matrices that make keys are new arrays."""
    return jax.tree.map(_decoder, models, is_leaf=lambda node: hasattr(node, "score_packed"))


def _decoder(model: Any) -> Any:
    if not hasattr(model, "score_packed") or (mesh := _mesh.mesh_of(model)) is None:
        return model
    if mesh.explicit_axes or not is_own_decoder(model) or model.is_packed:
        return model
    model = jax.tree.map(lambda leaf: leaf, model)
    for attention in filter(None, (block.attention for block in model.blocks)):
        _repeat_heads(attention, mesh)
    return model


def _repeat_heads(attention: Any, mesh: AbstractMesh) -> None:
    config = attention.config
    axis = _mesh.split(mesh, _mesh.MODEL, config.heads)
    kv_heads = math.lcm(config.kv_heads, _mesh.shards(mesh, axis))
    if kv_heads == config.kv_heads:
        return
    attention.config = dataclasses.replace(config, kv_heads=kv_heads)

    def repeat(param: Any, shared: int) -> None:
        value = param.get_value()
        rows = _rows(len(value), config.kv_heads, shared, kv_heads // config.kv_heads)
        # CPU devices deadlock behind a long queue of collectives.
        param.set_value(jax.block_until_ready(_take_rows(value, rows, mesh=mesh, axis=axis)))

    repeat(attention.qkv.weight, attention.kv_matrices * config.head_size)
    if attention.qkv.bias is not None:
        repeat(attention.qkv.bias, attention.kv_matrices * config.head_size)
    if config.qk_norm_spans_heads and attention.k_norm:
        repeat(attention.k_norm.weight, config.head_size)


def repeated_rows(model: Any, block: int) -> np.ndarray | None:
    """For each output of a block's q, k and v, which it was before. None if it has no copies."""
    layer, attention = model.config.layers[block], model.blocks[block].attention
    config = model.config.sized_for(layer)
    if (copies := attention.config.kv_heads // config.kv_heads) == 1:
        return None
    count = config.kv_heads * sum(config.qkv_shares(layer)) * config.head_size
    return _rows(count, config.kv_heads, layer.kv_matrices * config.head_size, copies)


def _rows(count: int, heads: int, shared: int, copies: int) -> np.ndarray:
    """Each head's last `shared` rows go to all its copies, which share out the rest."""
    by_head = np.arange(count, dtype=np.int32).reshape(heads, -1)
    queries, keys = np.split(by_head, [count // heads - shared], axis=1)
    parts = (
        queries.reshape(heads, copies, queries.shape[1] // copies),
        keys[:, None].repeat(copies, axis=1),
    )
    return np.concatenate(parts, axis=2).ravel()


@functools.partial(jax.jit, static_argnames=["mesh", "axis"])
def _take_rows(matrix: Any, rows: Array, *, mesh: AbstractMesh, axis: _mesh.Axis) -> Matrix:
    def taken(array: Array, along: int = 0) -> Array:
        sharding = NamedSharding(mesh, P(*[None] * along, axis))
        return jax.lax.with_sharding_constraint(array.take(rows, along, mode="clip"), sharding)

    if isinstance(matrix, Adjusted):
        low_rank = matrix.low_rank and (taken(matrix.low_rank[0]), matrix.low_rank[1])
        base = _take_rows(matrix.base, rows, mesh=mesh, axis=axis)
        return matrix.replace(base=base, low_rank=low_rank)
    if isinstance(matrix, Quantized):
        scales, zeros = jax.tree.map(lambda x: taken(x, 1), (matrix.scales, matrix.zeros))
        return matrix.replace(codes=taken(matrix.codes), scales=scales, zeros=zeros)
    return taken(matrix)
