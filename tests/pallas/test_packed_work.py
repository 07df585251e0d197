"""The lists of work for a packed pass: what each implementation reads, and how evenly."""

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import counted_attention
from benchmarks.shapes import ROLLOUTS, Rows
from jspec.models.attention.portable_packed_attention import RoundShape, TokenTiles
from jspec.pallas import examples, packed_tpu_work
from jspec.pallas.packed_gpu_work import Piece, list_pieces, span_edges


def test_a_tile_takes_only_the_chunks_that_its_tokens_see():
    rows = np.array([2, 2, 0, 2, 2, 2, 1, 0])
    begins = np.array([0, 0, 0, 0, 0, 0, 250, 0])
    ends = np.array([98, 99, 0, 100, 101, 102, 420, 0])
    tiles = TokenTiles.cut(rows, begins, ends, RoundShape(pieces=1, tokens=4, slots=100))
    pieces = np.transpose(tiles.pieces(np.arange(tiles.last_pieces[-1])))
    assert pieces.tolist() == [[0, 0], [4, 0], [4, 1], [6, 2], [6, 3], [6, 4]]


def test_a_wider_table_moves_no_edge_and_adds_few_spans():
    narrow, wide = span_edges(100), span_edges(2048)
    np.testing.assert_array_equal(wide[: len(narrow)], narrow)
    assert narrow[-2] < 100 <= narrow[-1] and len(wide) < 50


def pieces_of(table, rows, starts, stops, tile_tokens):
    arrays = (jnp.asarray(array, jnp.int32) for array in (table, rows, starts, stops))
    pieces, count, _ = jax.jit(list_pieces, static_argnums=4)(*arrays, tile_tokens)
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


def tpu_work(given):
    return jax.device_get(jax.jit(packed_tpu_work.list_work, static_argnums=1)(given, None))


def test_a_tpu_fetches_a_block_once_for_the_neighbours_in_a_tile():
    """Sixteen rows, of which the first eight and the last eight have 1,100 slots in common."""
    reach = Rows(np.full(16, 1231), prompt=1100).reach(32, 24)
    pool, queries = np.zeros((1, 1, 64, 128), "f"), np.zeros((32, 4, 128), "f")
    work = tpu_work(examples.Pass(queries, pool, pool, *jax.tree.leaves(reach)))
    assert work.older.starts[:16].tolist() == [0, *[1024] * 7] * 2
    assert work.older.stops.tolist() == [1200] * 16 + [0] * 17
    assert work.recent.upcoming.tolist() == [*range(16), *[32] * 17]  # none of the padding


def test_the_counted_job_reads_little_more_than_it_uses_and_fills_a_gpu_evenly():
    counts = counted_attention.count(counted_attention.job(16))
    assert 1 <= counts["slots read in jnp"] < 1.5 and 1 <= counts["by the TPU kernel"] < 1.2
    assert 1 <= counts["by the GPU kernels"] < 1.2 and 1 <= counts["the busiest GPU block"] < 1.3
    assert 0 < counts["bytes that recent keys add"] <= counts["if no cache serves repeats"] < 0.05
    last_row = counted_attention.count([counted_attention.job_pass(ROLLOUTS.max() - 1)])
    assert last_row["by the TPU kernel"] < 1.02
    one_long = counted_attention.count([Rows(np.array([300] * 255 + [16_000]))])
    assert one_long["the busiest GPU block"] < 1.3 and one_long["bytes that recent keys add"] < 0.05


def test_the_trial_takes_every_path():
    given = examples.random_pass(1100, 1, 4, 64, jnp.bfloat16)
    pieces = pieces_of(given.table, given.rows, 0 * given.rows, given.positions - 31, 16)
    rows = [set(given.rows[piece.first_token : piece.end_token].tolist()) for piece in pieces]
    assert {0, 1} in rows and rows.count({3}) == 2 and max(piece.span for piece in pieces) > 1
    assert np.isnan(np.float32(given.values)).any() and (given.positions < 0).any()
    work = tpu_work(packed_tpu_work.whole_tiles(given))
    assert work.shared[1] == 1024 and work.older.stops[16] > 0  # in a second tile
