"""The GPU kernels for a packed pass, against dense attention in float64 and against themselves."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec.models import packed_attention
from jspec.pallas import examples, packed_work
from jspec.pallas.backends import paged_attention_compiler
from jspec.pallas.packed_work import Piece, list_pieces, span_edges
from tests import backends
from tests.models.test_packed_attention import MIXED, Text, chain, padding, tree

KERNELS = [backend for backend in backends.KERNELS if paged_attention_compiler(backend)]
every_kernel = pytest.mark.parametrize("backend", KERNELS)
pytestmark = pytest.mark.usefixtures("races")


@dataclasses.dataclass
class NarrowText(Text):
    """With the types and sizes that the kernels take."""

    dtype: str = "bfloat16"
    size: int = 64

    def __post_init__(self):
        super().__post_init__()
        self.queries = (self.queries * (16 / self.size) ** 0.5).astype(self.queries.dtype)

    def arguments(self, tokens, wrong=1.0):
        pools, *rest = super().arguments(tokens, wrong)
        return tuple(pool.astype(self.queries.dtype) for pool in pools), *rest

    def attended(self, backend, tokens, wrong=1.0):
        program = str(jax.make_jaxpr(self.layer(backend))(*self.arguments(tokens)))
        assert "jspec_packed_attention_older" in program
        return super().attended(backend, tokens, wrong)


SHARING = [*chain(0, 1100, 1), *tree(1, 1090, 3), *chain(2, 600, 24)]
CASES = {
    "mixed": (NarrowText(), MIXED),
    "shared spans, and a run longer than a tile": (NarrowText(heads=1, group=4), SHARING),
    "a window that starts in a later span": (NarrowText("float16", 300, heads=1, group=9), SHARING),
    "a window inside the tree": (NarrowText(window=3, heads=3, group=1), MIXED[:16]),
    "recent keys that go round the ring": (NarrowText(heads=8, group=1, size=128), tree(1, 40, 2)),
    "capped, the widest heads": (NarrowText(cap=3.0, heads=1, group=2, size=256), MIXED[:16]),
}


@every_kernel
@pytest.mark.parametrize("name", CASES)
def test_they_are_dense_attention_whatever_hidden_slots_hold(name, backend):
    text, tokens = CASES[name]
    text.check(*text.attended(backend, tokens, wrong=np.inf))


@every_kernel
def test_padding_comes_out_as_zeros(backend):
    text = NarrowText(heads=1)
    output, _ = text.layer(backend)(*text.arguments(padding(1), wrong=np.inf))
    np.testing.assert_array_equal(np.float32(output), 0)


@every_kernel
@pytest.mark.parametrize(("start", "window"), [(28, None), (1050, None), (1050, 541)])
def test_a_token_has_the_same_bits_in_a_step_a_tree_and_a_prefill(start, window, backend):
    """The older keys begin, they enter a new span, and the window leaves one."""
    text = NarrowText(window=window, heads=1)
    _, prefilled = text.attended(backend, chain(0, start, 9))
    _, in_tree = text.attended(backend, chain(0, 700, 1) + tree(1, start, 9))
    np.testing.assert_array_equal(in_tree[1:], prefilled)
    steps = [token for row in range(4) for token in chain(row, start + 2 * row + 1, 1)]
    np.testing.assert_array_equal(text.attended(backend, padding(0, 5) + steps)[1], prefilled[1::2])


@pytest.mark.skipif("interpret" not in KERNELS, reason="this JAX has no Triton")
def test_many_spans_of_growing_length_merge(monkeypatch):
    monkeypatch.setattr(packed_work, "_SHORTEST_SPAN", 1)
    monkeypatch.setattr(packed_work, "_SPANS_IN_A_DOUBLING", 4)
    text = NarrowText(heads=1, group=5)  # no other test's, so it is traced anew
    text.check(*text.attended("interpret", SHARING))


def test_a_wider_table_moves_no_edge_and_adds_few_spans():
    narrow, wide = span_edges(100), span_edges(2048)
    np.testing.assert_array_equal(wide[: len(narrow)], narrow)
    assert narrow[-2] < 100 <= narrow[-1] and len(wide) < 50


def pieces_of(table, rows, starts, stops, tile_tokens):
    arrays = (jnp.asarray(array, jnp.int32) for array in (table, rows, starts, stops))
    pieces, count, _ = list_pieces(*arrays, tile_tokens)
    pieces = np.asarray(pieces)
    return [Piece(*map(int, Piece.at(pieces, place))) for place in range(count[0])]


def test_a_span_is_read_once_for_the_neighbours_that_see_all_of_it():
    table = np.tile(1 + np.arange(24), (4, 1))
    table[2, 15] = 99
    rows, stops = [0, 1, 2, 0, 3, 3, 3, 3], [1100, 1030, 1024, -32, 600, 601, 602, 603]
    assert pieces_of(table, rows, [0] * 8, stops, tile_tokens=3) == [
        (2, 0, 1, 0, 1024, 1100),
        (2, 1, 2, 1, 1024, 1030),
        (1, 0, 2, 1, 512, 1024),
        (1, 2, 3, 2, 512, 1024),
        (1, 4, 7, 3, 512, 602),
        (1, 7, 8, 3, 512, 603),
        (0, 0, 3, 2, 0, 512),
        (0, 4, 7, 3, 0, 512),
        (0, 7, 8, 3, 0, 512),
    ]


@pytest.mark.parametrize(
    "lengths",
    [1000 * 16 ** np.random.default_rng(0).random(256), [300] * 255 + [16_000]],
    ids=["rollouts", "one long row"],
)
def test_the_blocks_of_threads_get_even_work(lengths):
    table = np.arange(256 * 256).reshape(256, 256)
    pieces = pieces_of(table, range(256), [0] * 256, np.int32(lengths), tile_tokens=16)
    pages = np.repeat([-(-piece.stop // 64) - piece.start // 64 for piece in pieces], 8)
    by_block = np.bincount(np.arange(len(pages)) % 264, pages)
    assert by_block.max() < 1.3 * by_block.mean()
    assert 64 * pages.sum() < 1.2 * 8 * np.sum(lengths)


def test_the_trial_takes_every_path():
    given = examples.random_pass(1100, 1, 4, 64, jnp.bfloat16)
    pieces = pieces_of(given.table, given.rows, 0 * given.rows, given.positions - 31, 16)
    rows = [set(given.rows[piece.first_token : piece.end_token].tolist()) for piece in pieces]
    assert {0, 1} in rows and rows.count({3}) == 2 and max(piece.span for piece in pieces) > 1
    assert np.isnan(np.float32(given.values)).any() and (given.positions < 0).any()


@pytest.mark.skipif("interpret" not in KERNELS, reason="only Triton's runs on several devices")
def test_on_a_mesh_each_device_takes_its_own_heads():
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))
    given = examples.random_pass(600, 2, 3, 64, jnp.bfloat16)
    queries, *pools = jax.device_put(given[:3], NamedSharding(mesh, P(None, "model")))
    arguments = queries, tuple(pools), packed_attention.Reach(*given[3:])
    attend = functools.partial(packed_attention.attend, scale=0.1, window=None, cap=None)
    lowered = jax.jit(functools.partial(attend, backend="interpret")).lower(*arguments)
    compiled = lowered.compile()
    assert "manual_computation" in lowered.as_text() and "all-gather" not in compiled.as_text()
    expected = attend(*arguments, backend="jnp")
    np.testing.assert_allclose(np.float32(compiled(*arguments)), np.float32(expected), atol=0.02)
