"""Attention for packed tokens, against dense attention in float64 and against itself."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec import _device
from jspec.cpu import library
from jspec.models import packed_attention, portable_packed_attention
from jspec.models.attention import quarantine
from jspec.models.packed_attention import Reach
from tests import hlo

TOKENS, RECENT, ROWS, LENGTH, WIDTH = 48, 32, 4, 1150, 2048
PLANS = {"jnp": _device.CPU, "jnp in large rounds": _device.ACCELERATOR}
if library.instruction_set():
    PLANS[library.CPU_KERNELS] = _device.CPU


@pytest.fixture(params=PLANS)
def backend(request, use_plan):
    use_plan(PLANS[request.param])
    return request.param.split()[0]


def chain(row, start, count):
    """Tokens as (row, position, the slots of its path, whether it is the text's own)."""
    return [(row, at, [at], True) for at in range(start, start + count)]


def tree(row, start, depth):
    """The text's own path, with a wrong sibling before each of its nodes."""
    tokens, path = chain(row, start, 1), [start]
    for level in range(1, depth):
        slot = start + 2 * level
        tokens.append((row, start + level, [*path, slot - 1], False))
        path = [*path, slot]
        tokens.append((row, start + level, path, True))
    return tokens


def padding(row, count=1):
    return [(row, -1, [7], False)] * count


@dataclasses.dataclass
class Text:
    """One text, which each row holds up to its first token of a pass. All other slots hold NaN."""

    dtype: str = "float32"
    window: int | None = None
    cap: float | None = None
    heads: int = 2
    group: int = 3
    size: int = 16
    page_size: int = 64

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.queries, self.keys, self.values = (
            rng.standard_normal((LENGTH, heads, self.size), "f").astype(jnp.dtype(self.dtype))
            for heads in (self.heads * self.group, self.heads, self.heads)
        )

    def arguments(self, tokens, wrong=1.0):
        """Rows 0 and 1 share their full pages. Wrong nodes and padding hold `wrong`."""
        tokens = tokens + padding(0, TOKENS - len(tokens))
        rows, positions = np.array([token[:2] for token in tokens], np.int32).T
        recent = positions[:, None] - np.arange(RECENT, dtype=np.int32)
        for slots, (_, _, path, _) in zip(recent, tokens, strict=True):
            slots[: len(path)] = path[::-1]

        size, columns = self.page_size, -(-LENGTH // self.page_size)
        table = np.zeros((ROWS, WIDTH), np.int32)
        pages = 1 + np.random.default_rng(1).permutation(ROWS * columns)
        table[:, :columns] = pages.reshape(ROWS, columns)
        starts = [min(positions[(rows == r) & (positions >= 0)], default=0) for r in range(ROWS)]
        table[1, : min(starts[:2]) // size] = table[0, : min(starts[:2]) // size]
        pools = np.full((2, 1 + len(pages), self.heads, size, self.size), np.nan, "f")
        for row, start in enumerate(starts):
            slots = np.arange(start)
            for pool, text in zip(pools, (self.keys, self.values), strict=True):
                pool[table[row, slots // size], :, slots % size] = text[:start]
            table[row, : max(start + 1 - (self.window or LENGTH), 0) // size] = 0

        is_own = np.array([token[3] for token in tokens])[:, None, None]
        new = (
            np.where(is_own, text[positions], wrong).astype(text.dtype)
            for text in (self.queries, self.keys, self.values)
        )
        return tuple(pools), Reach(table, rows, positions, recent), *new

    def layer(self, backend):
        return functools.partial(_layer, window=self.window, cap=self.cap, backend=backend)

    def attended(self, backend, tokens, wrong=1.0):
        """The positions of the text's own tokens, and their results."""
        output, _ = self.layer(backend)(*self.arguments(tokens, wrong))
        own = [index for index, token in enumerate(tokens) if token[3]]
        return [tokens[index][1] for index in own], np.asarray(output, np.float32)[own]

    def expected(self, position):
        seen = slice(max(position + 1 - (self.window or LENGTH), 0), position + 1)
        keys, values = (np.float64(x[seen]).repeat(self.group, 1) for x in (self.keys, self.values))
        scores = 0.3 * np.einsum("hd,shd->hs", np.float64(self.queries[position]), keys)
        weights = np.exp(self.cap * np.tanh(scores / self.cap) if self.cap else scores)
        return np.einsum("hs,shd->hd", weights / weights.sum(1, keepdims=True), values)

    def check(self, positions, output):
        expected = [self.expected(position) for position in positions]
        np.testing.assert_allclose(output, expected, atol=2e-5 if self.dtype == "float32" else 0.03)


@functools.partial(jax.jit, static_argnames=("window", "cap", "backend"), donate_argnums=0)
def _layer(pools, reach, queries, keys, values, *, window, cap, backend):
    new = (keys, values) if backend == library.CPU_KERNELS else quarantine(keys, values)
    pools = tuple(
        packed_attention.write(pool, reach, part, backend)
        for pool, part in zip(pools, new, strict=True)
    )
    settings = {"scale": 0.3, "window": window, "cap": cap, "backend": backend}
    return packed_attention.attend(queries, pools, reach, **settings), pools


MIXED = [
    *padding(2),
    *chain(3, 0, 3),
    *tree(1, 1020, 6),
    *chain(0, 535, 9),
    *padding(2),
    *padding(0),
    *chain(0, 544, 12),
    *padding(1, 9),
    *chain(2, 32, 1),
]
TEXTS = {
    "plain": Text(),
    "bfloat16, a window, capped": Text("bfloat16", window=200, cap=3.0),
    "a window inside the tree": Text(window=3, group=1),
    "odd sizes": Text(window=40, heads=1, size=21, page_size=3),
}


@pytest.mark.parametrize("name", TEXTS)
def test_it_is_dense_attention_whatever_hidden_slots_hold(backend, name):
    text = TEXTS[name]
    program = str(jax.make_jaxpr(text.layer(backend))(*text.arguments(MIXED)))
    for kernel in "jspec_attend_packed", "jspec_write_slots":
        assert (kernel in program) == (backend == library.CPU_KERNELS)
    text.check(*text.attended(backend, MIXED, wrong=np.inf))


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(("dtype", "window"), [("float32", None), ("bfloat16", 600)])
def test_a_token_has_the_same_bits_in_a_step_a_tree_and_a_prefill(backend, dtype, window):
    text = Text(dtype, window)
    for start in 20, 1040:  # where the older keys begin, and where they enter a new chunk
        _, prefilled = text.attended(backend, chain(0, start, 24))
        _, in_tree = text.attended(backend, chain(0, 700, 1) + tree(1, start, 24))
        np.testing.assert_array_equal(in_tree[1:], prefilled)
        for step in range(0, 24, 3):
            others = padding(1, step) + chain(3, 40 * step, step + 1)
            _, alone = text.attended(backend, others + chain(2, start + step, 1))
            np.testing.assert_array_equal(alone[-1], prefilled[step])


def test_a_broken_token_spoils_only_those_after_it(backend):
    text = Text()
    _, sound = text.attended(backend, chain(0, 100, TOKENS))
    text.values[104, :, 5] = np.inf
    _, output = text.attended(backend, chain(0, 100, TOKENS))
    np.testing.assert_array_equal(output[:4], sound[:4])
    assert not np.isfinite(output[4:]).all((1, 2)).any()


def test_padding_writes_nothing(backend):
    pools, *rest = Text().arguments(chain(1, 90, 1))
    reach = rest[0].replace(positions=np.full(TOKENS, -1, np.int32))
    output, written = Text().layer(backend)(pools, reach, *rest[1:])
    np.testing.assert_array_equal(written, pools)
    assert backend == library.CPU_KERNELS or np.isfinite(output).all()


def test_a_path_moves_across_pages_and_over_its_own_sources(backend):
    pool = np.random.default_rng(0).random((6, 2, 4, 5), "f")
    table = np.array([[3, 1, 0], [2, 4, 5]], np.int32)
    moves = np.array([[1, 4, 3], [1, 5, 4], [1, 9, 5], [0, 99, -1], [0, 2, 2], [0, 6, 3]])
    expected = pool.copy()
    for row, source, target in moves[moves[:, 2] >= 0]:
        moved = pool[table[row, source // 4], :, source % 4]
        expected[table[row, target // 4], :, target % 4] = moved
    move = functools.partial(packed_attention.move, backend=backend)
    program = str(jax.make_jaxpr(move)(pool, table, *moves.T))
    assert ("jspec_move_slots" in program) == (backend == library.CPU_KERNELS)
    np.testing.assert_array_equal(move(pool, table, *moves.T), expected)


@pytest.mark.usefixtures("optimized")
def test_the_pool_is_never_copied(backend):
    pools, *rest = Text().arguments(MIXED)
    pools = (jax.ShapeDtypeStruct((5001, *pools[0].shape[1:]), np.float32),) * 2
    layer = jax.jit(Text().layer(backend), donate_argnums=0)
    reach = rest[0]
    path = reach.table, reach.rows, reach.recent[:, 0], reach.positions
    move = jax.jit(functools.partial(packed_attention.move, backend=backend), donate_argnums=0)
    for lowered in layer.lower(pools, *rest), move.lower(pools[0], *path):
        memory = lowered.compile().memory_analysis()
        assert memory.temp_size_in_bytes < 4 * pools[0].size / 2
        assert memory.alias_size_in_bytes >= 4 * pools[0].size


def test_a_tile_takes_only_the_chunks_that_its_tokens_see():
    rows = np.array([2, 2, 0, 2, 2, 2, 1, 0])
    begins = np.array([0, 0, 0, 0, 0, 0, 250, 0])
    ends = np.array([98, 99, 0, 100, 101, 102, 420, 0])
    tiles = portable_packed_attention._TokenTiles.cut(rows, begins, ends, size=4, chunk_size=100)
    pieces = np.transpose(tiles.pieces(np.arange(tiles.last_pieces[-1])))
    assert pieces.tolist() == [[0, 0], [4, 0], [4, 1], [6, 2], [6, 3], [6, 4]]


@pytest.mark.parametrize("plan", [_device.CPU, _device.ACCELERATOR], ids=["small", "large"])
def test_on_a_mesh_nothing_crosses_between_devices(use_plan, plan):
    use_plan(plan)
    text, mesh = Text(heads=4), Mesh(np.array(jax.devices()), ("model",))
    pools, reach, *new = text.arguments(chain(0, 600, 20))
    pools, new = jax.device_put((pools, new), NamedSharding(mesh, P(None, "model")))
    path = reach.table, reach.rows, reach.recent[:, 0], reach.positions
    layer = jax.jit(text.layer("jnp")).lower(pools, reach, *new).compile()
    for compiled in layer, packed_attention.move.lower(pools[0], *path, "jnp").compile():
        opcodes = {
            one.opcode for body in hlo.Program(compiled).computations.values() for one in body
        }
        assert not [name for name in opcodes if name.startswith(("all-", "collective"))]
    text.check(range(600, 620), layer(pools, reach, *new)[0][:20])


@pytest.mark.skipif(not library.instruction_set(), reason="there are no CPU kernels")
@pytest.mark.parametrize("field", ["table", "rows", "recent"])
def test_the_kernels_refuse_places_outside_the_pool(field):
    pools, reach, queries, keys, _ = Text().arguments(MIXED)
    reach = reach.replace(**{field: getattr(reach, field) + 10**6})
    settings = {"scale": 1.0, "window": None, "cap": None, "backend": library.CPU_KERNELS}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="don't fit"):
        packed_attention.attend(queries, pools, reach, **settings).block_until_ready()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="don't fit"):
        packed_attention.write(pools[0], reach, keys, library.CPU_KERNELS).block_until_ready()
