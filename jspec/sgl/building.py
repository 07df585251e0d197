"""Trees from a draft's choices, or from their masks."""

import enum
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal import _checks
from jspec._internal._checks import Numbers
from jspec.pallas import trees
from jspec.pallas.backends import resolve
from jspec.sgl import arguments
from jspec.sgl.convert import flat_places
from jspec.tree import MAX_NODES


class TreeMaskMode(enum.IntEnum):
    """The layouts of the flat `tree_mask`."""

    FULL_MASK = 0  # for each request, N rows of verified_seq_len + N; the last N are written
    QLEN_ONLY = 1  # [B * N * N]
    QLEN_ONLY_BITPACKING = 2  # a word of 1, 2 or 4 bytes a node, or those bytes, lowest first


class TreeIndices(NamedTuple):
    """`positions` is [B * N], and the rest [B, N]."""

    positions: Array
    retrive_index: Array
    retrive_next_token: Array
    retrive_next_sibling: Array


class BuiltTree(NamedTuple):
    """The flat `tree_mask`, then the fields of `TreeIndices`."""

    tree_mask: Array
    positions: Array
    retrive_index: Array
    retrive_next_token: Array
    retrive_next_sibling: Array


def build_tree_kernel_efficient(
    parent_list: Numbers,
    selected_index: Numbers,
    verified_seq_len: Numbers,
    tree_mask: Numbers,
    positions: Numbers,
    retrive_index: Numbers,
    retrive_next_token: Numbers,
    retrive_next_sibling: Numbers,
    topk: int,
    depth: int,
    draft_token_num: int,
    tree_mask_mode: int,
    *,
    backend: str = "auto",
) -> BuiltTree:
    """Builds the trees of N = `draft_token_num` nodes that an EAGLE draft selected.

    `parent_list` is [B, topk * (depth - 1) + 1], or empty at depth 1; `selected_index` is
    [B, N - 1] and `verified_seq_len` [B]. The next five are the buffers of `BuiltTree`, with the
    links filled with -1; `tree_mask` may be longer than needed. A node whose parent wasn't
    selected is linked from nowhere, at depth 1.
    """
    topk, depth = _checks.count("topk", topk), _checks.count("depth", depth)
    size = _checks.count("draft_token_num", draft_token_num, 1, MAX_NODES)
    mode = TreeMaskMode(_checks.count("tree_mask_mode", tree_mask_mode, 0, 2))
    groups = topk * (depth - 1) + 1
    selected = arguments.indices(
        "selected_index", selected_index, (None, size - 1), 0, groups * topk - 1
    )
    batch = len(selected)
    if depth == 1 and np.size(parent_list) == 0:
        parent_list = np.zeros((batch, 1), np.int32)
    parent_list = arguments.indices("parent_list", parent_list, (batch, groups))
    lengths = arguments.indices("verified_seq_len", verified_seq_len, (batch,), 0)
    old = _buffers(batch, size, positions, retrive_index, retrive_next_token, retrive_next_sibling)

    backend = resolve(backend)
    parents, depths, ancestors = trees.trace_ancestors(selected, parent_list, topk, backend)
    new = _indices(old, lengths, parents, depths, backend)
    links = (jnp.where(link >= 0, link, kept) for link, kept in zip(new[2:], old[2:], strict=True))
    return BuiltTree(_write_mask(tree_mask, ancestors, lengths, mode), *new[:2], *links)


build_tree_kernel_efficient_cpu = arguments.on_jnp(build_tree_kernel_efficient)


def reconstruct_indices_from_tree_mask(
    tree_mask: Numbers,
    verified_seq_len: Numbers,
    positions: Numbers,
    retrive_index: Numbers,
    retrive_next_token: Numbers,
    retrive_next_sibling: Numbers,
    batch_size: int,
    draft_token_num: int,
    *,
    backend: str = "auto",
) -> TreeIndices:
    """Fills every entry of the four buffers from the first B * N * N entries of a flat mask.

    `verified_seq_len` is [B].
    A node's parent is the highest true column below its own, and its depth the number of them.
    """
    batch = _checks.count("batch_size", batch_size, 0)
    size = _checks.count("draft_token_num", draft_token_num, 1, MAX_NODES)
    entries = batch * size * size
    mask = _flat_mask(tree_mask, np.bool_, entries)[:entries]
    lengths = arguments.indices("verified_seq_len", verified_seq_len, (batch,), 0)
    old = _buffers(batch, size, positions, retrive_index, retrive_next_token, retrive_next_sibling)
    backend = resolve(backend)
    parents, depths = trees.read_mask(mask.reshape(batch, size, size), backend)
    return _indices(old, lengths, parents, depths, backend)


def _buffers(batch: int, size: int, *given: Numbers) -> TreeIndices:
    shapes = [(batch * size,), *[(batch, size)] * 3]
    return TreeIndices(*map(arguments.buffer, TreeIndices._fields, given, shapes))


def _indices(
    old: TreeIndices, lengths: Array, parents: Array, depths: Array, backend: str
) -> TreeIndices:
    positions = (lengths[:, None] + depths).ravel()
    new = (positions, flat_places(*parents.shape), *trees.link(parents, backend))
    return TreeIndices(
        *(value.astype(buffer.dtype) for value, buffer in zip(new, old, strict=True))
    )


def _write_mask(given: Numbers, ancestors: Array, lengths: Array, mode: TreeMaskMode) -> Array:
    if mode == TreeMaskMode.QLEN_ONLY_BITPACKING:
        return _packed_mask(given, ancestors)
    if mode == TreeMaskMode.QLEN_ONLY:
        return _write_front(given, np.bool_, ancestors.ravel())
    mask = jnp.asarray(arguments.typed("tree_mask", given, np.bool_, (None,)))
    size = ancestors.shape[1]
    # Under jit a wild length must not wrap around into another request's rows.
    widths = jnp.clip(lengths, 0, len(mask) // size)[:, None, None] + size
    arguments.at_most("the entries that tree_mask must hold", size * widths.sum(), len(mask))
    node = jnp.arange(size)
    row_ends = size * (widths.cumsum(0) - widths) + (node[None, :, None] + 1) * widths
    return arguments.write(mask, row_ends - size + node[None, None], ancestors)


def _packed_mask(given: Numbers, ancestors: Array) -> Array:
    size = ancestors.shape[1]
    if size > 32:
        raise ValueError(f"tree_mask_mode 2 takes a draft_token_num of at most 32, got {size}")
    word = np.dtype(np.uint8 if size <= 8 else np.uint16 if size <= 16 else np.uint32)
    dtype = arguments.typed("tree_mask", given, np.integer, (None,)).dtype
    if dtype != np.uint8 and dtype.itemsize != word.itemsize:
        raise TypeError(f"tree_mask must have dtype {word} or uint8 for {size} nodes, got {dtype}")
    bits = ancestors.astype(word) << jnp.arange(size, dtype=word)[None, None]
    words = lax.bitcast_convert_type(bits.sum(-1, dtype=word), dtype)
    return _write_front(given, np.integer, words.ravel())


def _write_front(given: Numbers, kind: type, entries: Array) -> Array:
    return _flat_mask(given, kind, len(entries)).at[: len(entries)].set(entries)


def _flat_mask(given: Numbers, kind: type, needed: int) -> Array:
    """Servers allocate one mask for their largest batch, so it may be longer than needed."""
    mask = arguments.typed("tree_mask", given, kind, (None,))
    if len(mask) < needed:
        raise ValueError(f"tree_mask must hold at least {needed} entries, got {len(mask)}")
    return jnp.asarray(mask)
