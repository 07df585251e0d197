"""The kernels of an attention layer. Their jnp twins are in `jspec.models`, which each one names.

Arrays of any float type are computed in float32. A cache must be in float32 already.
"""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal._operands import AttentionSettings, Pass, Scoring
from jspec.cpu import library
from jspec.cpu.portable_products import RmsNorm


def split_heads(
    qkv: Array,
    query_norm: RmsNorm | None,
    key_norm: RmsNorm | None,
    rotation: tuple[Array, Array] | None,
    live: Array | None = None,
) -> tuple[Array, Array, Array]:
    """As `Attention.project`: queries [B, T, H * G, D], and keys and values [B, H, T, D].

    Args:
        qkv: [B, T, H, G + 2, D] each key head's queries, key and value.
        query_norm: of each query.
        key_norm: of each key. It differs from that only in its weight.
        rotation: the cosines and sines, [B, T, 1, at most D / 2].
        live: how many of the B * T tokens to compute. The others' results are left unwritten.
    """
    batch, length, heads, parts, size = qkv.shape
    no_angles = np.zeros((batch, length, 1, 0), np.float32)
    queries, keys, values = library.call(
        "jspec_split_heads",
        [(batch, length, heads * (parts - 2), size), *[(batch, heads, length, size)] * 2],
        qkv.astype(jnp.float32),
        *(library.floats(norm.weight if norm else None, 1) for norm in (query_norm, key_norm)),
        *(part[:, :, 0].astype(jnp.float32) for part in rotation or (no_angles, no_angles)),
        library.count(live, batch * length),
        epsilon=np.float32(query_norm.epsilon if query_norm else 0),
        offset=np.float32(query_norm.offset if query_norm else 0),
    )
    return queries.astype(qkv.dtype), keys.astype(qkv.dtype), values.astype(qkv.dtype)


def attend(
    queries: Array,
    new: tuple[Array, Array],
    visible: Array,
    cache: tuple[Array, Array],
    table: Array | None,
    first_slots: Array,
    lengths: Array,
    settings: AttentionSettings,
) -> Array:
    """As `tree_attention.attend`, reading the cache in place. No hidden value is touched.

    Args:
        queries: [B, T, N, D], as is the result.
        new: the keys and values that are in no cache, [B, H, M, D] each.
        visible: [B, T, E + M] which of the E slots after the prefix, and of those, a token sees.
        cache: pages, [N, H, P, D] each. Rows that share one read it together.
        table: [B, W] each row's pages. With None, row b is page b.
        first_slots: [B, T] where each token's window starts.
        lengths: [B] of the prefix.
    """
    (output,) = library.call(
        "jspec_attend",
        [queries.shape],
        *(array.astype(jnp.float32) for array in (queries, *new)),
        *cache,
        _table_or_own(table, len(queries)),
        lengths.astype(jnp.int32),
        first_slots.astype(jnp.int32),
        visible,
        scale=np.float32(settings.scale),
        cap=np.float32(settings.cap or 0),
    )
    return output.astype(queries.dtype)


def attend_packed(given: Pass, scoring: Scoring) -> Array:
    """As `packed_attention.attend`."""
    (output,) = library.call(
        "jspec_attend_packed",
        [given.queries.shape],
        given.queries.astype(jnp.float32),
        given.keys,
        given.values,
        *_integers(given.table, given.rows, given.positions, given.recent),
        scale=np.float32(scoring.scale),
        window=np.int64(scoring.window or 0),
        cap=np.float32(scoring.cap or 0),
    )
    return output.astype(given.queries.dtype)


def write_slots(pool: Array, table: Array, rows: Array, slots: Array, values: Array) -> Array:
    """As `portable_packed_attention.write_slots`."""
    operands = pool, *_integers(table, rows, slots), values.astype(jnp.float32)
    return library.call("jspec_write_slots", [pool.shape], *operands, aliases={0: 0})[0]


def move_slots(pool: Array, table: Array, rows: Array, sources: Array, targets: Array) -> Array:
    """As `packed_attention.move`."""
    operands = pool, *_integers(table, rows, sources, targets)
    return library.call("jspec_move_slots", [pool.shape], *operands, aliases={0: 0})[0]


def write_path(
    leaf: Array,
    table: Array | None,
    values: Array | None,
    start: Array,
    nodes: Array,
    lengths: Array,
) -> Array:
    """As `Path.write`, or with no `values` as `Path.move`, in place on pages as in `attend`."""
    batch, (_, heads, _, size) = len(start), leaf.shape
    values = jnp.zeros((batch, heads, 0, size)) if values is None else values
    path = _integers(start, nodes, lengths)
    operands = leaf, _table_or_own(table, batch), values.astype(jnp.float32), *path
    return library.call("jspec_write_path", [leaf.shape], *operands, aliases={0: 0})[0]


def allocate(shape: tuple[int, ...]) -> Array:
    """An uninitialised float32 array. The system commits its memory only as it is written."""
    return library.call("jspec_allocate", [shape])[0]


def _integers(*arrays: Array) -> list[Array]:
    return [array.astype(jnp.int32) for array in arrays]


def _table_or_own(table: Array | None, rows: int) -> Array | np.ndarray:
    return np.arange(rows, dtype=np.int32)[:, None] if table is None else table.astype(jnp.int32)
