"""Small inputs on which each kernel is tried. Each returns the op's arguments that it replaces."""

from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jspec._internal._operands import AttentionSettings, Pass, Scoring, TreeOperands
from jspec._internal._types import PyTree
from jspec.encoded import Matrix
from jspec.pallas.attention import BLOCK
from jspec.pallas.delta_steps import HEAD_SIZE, Changes, Paths, Steps
from jspec.quantized import BITS, FP8, Kind, Quantized, from_codes

_ROWS, _NODES = 8, 7
# The tree 0 (1 (3, 4 (6)), 2 (5)).
_PARENTS = (-1, 0, 0, 1, 1, 2, 4)
_FIRST_CHILD = (1, 3, 5, -1, 6, -1, -1)
_NEXT_SIBLING = (-1, 2, -1, 4, -1, -1, -1)


def _rows(*values: int) -> np.ndarray:
    return np.tile(np.array(values, np.int32), (_ROWS, 1))


Arguments: TypeAlias = dict[str, Any]  # of an op, by name


def tree_attention(operands: TreeOperands, settings: AttentionSettings, **_: object) -> Arguments:
    """Rows that are split over blocks of threads, each long enough to reuse its buffers."""
    heads = 4 if operands.queries.shape[-1] <= 128 else 2
    return _attention(operands, settings, [0, 1, 64, 200, 511, 768] * 4, heads, count=10)


def unsplit_tree_attention(
    operands: TreeOperands, settings: AttentionSettings, **_: object
) -> Arguments:
    """Rows that one block takes whole, as in a large batch, with two tiles of queries and keys."""
    return _attention(operands, settings, [0, 70, 192], heads=1, count=70)


def paged_attention(operands: TreeOperands, settings: AttentionSettings, **_: object) -> Arguments:
    """Tiles of several rows, some with pages in common, that are split over blocks of threads."""
    return _in_pages(
        _attention(operands, settings, [0, 200, 511, 768, 1, 64, 129, 130], 2, count=10)
    )


def unsplit_paged_attention(
    operands: TreeOperands, settings: AttentionSettings, **_: object
) -> Arguments:
    """Tiles that one block takes whole, as in a large batch, and of two rows each."""
    return _in_pages(_attention(operands, settings, [70, 192, 0, 130], heads=1, count=30))


def wide_paged_attention(
    operands: TreeOperands, settings: AttentionSettings, **_: object
) -> Arguments:
    """Rows with two tiles of queries and keys, as in a prefill."""
    return _in_pages(unsplit_tree_attention(operands, settings))


def _in_pages(dense: Arguments) -> Arguments:
    """Each row with two full pages or more begins with those of the longest."""
    operands = dense["operands"]
    batch, heads, capacity, size = operands.keys.shape
    table = np.arange(batch * capacity // BLOCK, dtype=np.int32).reshape(batch, -1)
    table[operands.lengths >= 2 * BLOCK, :2] = table[operands.lengths.argmax(), :2]
    keys, values = (
        leaf.reshape(batch, heads, -1, BLOCK, size).swapaxes(1, 2).reshape(-1, heads, BLOCK, size)
        for leaf in (operands.keys, operands.values)
    )
    return {"operands": operands._replace(keys=keys, values=values), "table": table}


def _attention(
    operands: TreeOperands, settings: AttentionSettings, filled: list[int], heads: int, count: int
) -> Arguments:
    """Ragged rows with windows and stale NaN."""
    rng, size = np.random.default_rng(0), operands.queries.shape[-1]
    lengths = np.array(filled, np.int32)
    batch, capacity = len(lengths), lengths.max()

    def normal(length: int, scale: Any = 1.0) -> Any:
        values = scale * rng.standard_normal((batch, heads, length, size), np.float32)
        return values.astype(operands.queries.dtype)

    def cached() -> Any:
        filled = np.arange(capacity)[:, None] < lengths[:, None, None, None]
        return normal(capacity, np.where(filled, 1, np.nan)).swapaxes(settings.slot_axis, 2)

    small: Any = {
        "queries": normal(count, size**-0.5 / settings.scale),
        "tree_keys": normal(count),
        "tree_values": normal(count),
        "visible": np.tril(rng.random((batch, count, count)) < 0.5) | np.eye(count, dtype=bool),
        "keys": cached(),
        "values": cached(),
        "first_slots": (lengths[:, None] // 9 + np.arange(count)).astype(np.int32),
        "lengths": lengths,
    }
    return {"operands": TreeOperands(**small)}


def packed_attention(given: Pass, scoring: Scoring, **_: object) -> Arguments:
    """The caller's heads and types, and its width of table, which must fit a TPU's memory."""
    heads, size, recent = given.keys.shape[1], given.keys.shape[3], given.recent.shape[1]
    small = random_pass(1100, heads, given.group, size, given.queries.dtype, recent)
    queries = small.queries * (size**-0.5 / scoring.scale)
    table = np.pad(small.table, ((0, 0), (0, max(given.table.shape[1] - small.table.shape[1], 0))))
    changes: Any = {"queries": queries.astype(small.queries.dtype), "table": table}
    return {"given": small._replace(**changes)}


def random_pass(
    length: int, heads: int, group: int, size: int, dtype: DTypeLike, recent: int = 32
) -> Pass:
    """Two steps that share pages, a tree, a prefill, a text's start and padding, on the host.

    The longest row has about `length` slots. Those that no token sees hold NaN.
    """
    rng, paths = np.random.default_rng(0), [[0]]
    for node, parent in enumerate(_PARENTS[1:], 1):
        paths.append([node, *paths[parent]])
    filled = [length, length - 40, length // 2, length // 4, 0]  # before the pass
    tokens = [(0, [0]), (1, [0]), (1, []), *((2, path) for path in paths)]
    tokens += [(3, list(range(last, -1, -1))) for last in range(20)] + [(4, [0]), (4, [1, 0])]

    rows = np.array([row for row, _ in tokens], np.int32)
    positions = np.array([filled[row] + len(path) - 1 if path else -1 for row, path in tokens])
    slots = positions[:, None] - np.arange(recent)
    for own, (row, path) in zip(slots, tokens, strict=True):
        own[: len(path)] = filled[row] + np.array(path[:recent])

    width = length // BLOCK + 2
    table = 1 + rng.permutation(len(filled) * width).reshape(-1, width)
    table[1, : filled[1] // BLOCK] = table[0, : filled[1] // BLOCK]
    pools = np.full((2, 1 + table.size, heads, BLOCK, size), np.nan, dtype)
    for row, pages in enumerate(table):
        used = np.arange(slots[rows == row, 0].max() + 1)
        text = rng.standard_normal((len(used), 2, heads, size), np.float32)
        pools[:, pages[used // BLOCK], :, used % BLOCK] = text
    queries = rng.standard_normal((len(tokens), heads * group, size), np.float32).astype(dtype)
    places = (array.astype(np.int32) for array in (table, rows, positions, slots))
    return Pass(queries, *pools, *places)  # type: ignore[arg-type]


def delta_rule(**_: object) -> Arguments:
    """More heads than a TPU takes at once."""
    return random_delta_pass(heads=16, steps=2, text=9)[0]


def delta_rule_keep(**_: object) -> Arguments:
    return random_delta_pass(heads=16, steps=2, text=9)[1]


def random_delta_pass(heads: int, steps: int, text: int) -> tuple[Arguments, Arguments]:
    """To read and to keep: a tree, padding that holds NaN, plain steps and a chunk of text."""
    rng, first_step = np.random.default_rng(0), _NODES + 1
    tokens, rows = first_step + steps + text, steps + 2
    queries, keys, values = rng.standard_normal((3, tokens, heads, HEAD_SIZE), np.float32)
    queries, keys = queries * HEAD_SIZE**-0.5, keys * HEAD_SIZE**-0.5
    rates, decays = rng.random((2, tokens, heads), np.float32)
    real = np.arange(tokens) != _NODES
    keys[~real] = np.nan
    states = rng.standard_normal((rows + 1, heads, HEAD_SIZE, HEAD_SIZE), np.float32)

    def listed(paths: list[tuple[int, int, int, list[int]]]) -> Paths:
        fields = (np.array(field, np.int32).T for field in zip(*paths, strict=True))
        return Paths(np.array([len(paths)], np.int32), *fields)  # type: ignore[arg-type]

    # A row, a length, the tokens that it shares, and its first ones.
    tree = [(rows, 4, 0, [0, 1, 4, 6]), (rows, 3, 2, [0, 1, 3, 0]), (rows, 3, 1, [0, 2, 5, 0])]
    others = [(row, 1, 0, [first_step + row, 0, 0, 0]) for row in range(steps)]
    others.append((steps, text, 0, list(range(tokens - text, tokens - text + 4))))
    read = Steps(queries, keys, values, rates, decays, (queries * keys).sum(-1))
    kept = Changes(keys, values, decays)
    return (
        {"steps": read, "states": states, "paths": listed(tree + others), "real": real},
        {"states": states, "changes": kept, "paths": listed(tree[:1] + others)},
    )


def sweep_slice(arrays: list[Array], params: PyTree, **_: object) -> Arguments:
    """The caller's terms and types, on rows that end inside their third slice."""
    rng, nodes = np.random.default_rng(0), np.array([[2, 0, 1], [1, 1, 0]], np.int32)

    def scalars(like: Array) -> np.ndarray:
        floating = jnp.issubdtype(like.dtype, jnp.floating)
        whole = np.array([[-1, -1, -1], [0, 2**26, 2**27]])
        return (rng.uniform(0.5, 1, nodes.shape) if floating else whole).astype(like.dtype)

    rows = [rng.standard_normal((*nodes.shape, 5000)).astype(array.dtype) for array in arrays]
    return {"arrays": rows, "nodes": nodes, "params": jax.tree.map(scalars, params)}


def _walk() -> Arguments:
    links = {"first_child": _rows(*_FIRST_CHILD), "next_sibling": _rows(*_NEXT_SIBLING)}
    return links | {"tokens": _rows(0, 0, 1, 0, 1, 0, 1), "length": 4}


def walk_picks(**_: object) -> Arguments:
    return _walk() | {"picks": np.random.default_rng(0).integers(0, 2, (_ROWS, _NODES), np.int32)}


def walk_coins(probs: Array, **_: object) -> Arguments:
    rng = np.random.default_rng(0)
    return _walk() | {
        "coins": rng.random((_ROWS, _NODES), np.float32),
        "probs": rng.dirichlet([4, 4, 1], (_ROWS, _NODES)).astype(probs.dtype),
        "thresholds": np.ones((_ROWS, 2), np.float32),
    }


def build_node(**_: object) -> Arguments:
    return {"selected": _rows(0, 1, 2, 3, 4, 6), "parent_list": _rows(-1, 0, 1, 3, 2), "topk": 2}


def read_mask_row(**_: object) -> Arguments:
    return {"mask": np.tril(np.random.default_rng(0).random((_ROWS, _NODES, _NODES)) < 0.5)}


def link_node(**_: object) -> Arguments:
    return {"parents": _rows(*_PARENTS)}


def pack_words(**_: object) -> Arguments:
    return {"booleans": np.random.default_rng(0).random(5000) < 0.5}


def quantized_product(rows: Array, matrix: Quantized, **_: object) -> Arguments:
    return _quantized_product(rows, matrix, tiles=8)


def unsplit_quantized_product(rows: Array, matrix: Quantized, **_: object) -> Arguments:
    """An odd number of tiles can't be shared out, and five go round the ring."""
    return _quantized_product(rows, matrix, tiles=5)


def _quantized_product(rows: Array, matrix: Quantized, tiles: int) -> Arguments:
    """The caller's types and tile of tokens."""
    small = _like_in_form(matrix, (128,), tiles)
    x = np.random.default_rng(0).standard_normal((min(len(rows), 70), small.inputs))
    return {"rows": x.astype(rows.dtype), "matrix": small}


def _like_in_form(matrix: Quantized, leading: tuple[int, ...], tiles: int) -> Quantized:
    """With its groups, unless they are longer than a tile."""
    span = 64 * matrix.inputs // matrix.codes.shape[-1]
    group = matrix.group if matrix.group <= span else tiles * span
    like = matrix.kind, group, matrix.scales.dtype, matrix.zeros is not None
    return random_quantized((*leading, tiles * span), *like)


def grouped_product(rows: Array, matrix: Matrix, loads: Array, **_: object) -> Arguments:
    """The caller's types and tile. One expert has two tiles, one has none, and a tile is spare."""
    tile, rng = len(rows) // len(loads), np.random.default_rng(0)
    if isinstance(matrix, Quantized):
        small: Any = _like_in_form(matrix, (3, 128), tiles=5)
    else:
        small = (rng.standard_normal((3, 128, 384)) / 20).astype(matrix.dtype)
    return {
        "rows": rng.standard_normal((4 * tile, small.shape[-1])).astype(rows.dtype),
        "matrix": small,
        "owners": np.array([0, 0, 2, 2], np.int32),
        "loads": np.array([tile, 1, 3, 0], np.int32),
    }


def random_quantized(
    shape: tuple[int, ...], kind: Kind, group: int, scale_dtype: DTypeLike, has_zeros: bool
) -> Quantized:
    """On the host. Its products with unit inputs are of about unit size."""
    rng, half = np.random.default_rng(1), 2 ** (BITS[kind] - 1)
    codes = rng.integers(-half, half, shape).astype(FP8 if kind == "fp8" else np.int8)
    by_group = *shape[:-1], -(-shape[-1] // group)
    scales = (rng.uniform(-1, 1, by_group) / half / shape[-1] ** 0.5).astype(jnp.dtype(scale_dtype))
    zeros = rng.integers(-half, half, by_group) if has_zeros else None
    return from_codes(codes, scales, zeros, kind, group)
