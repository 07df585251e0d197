"""Counts what attention reads and how evenly it works, on an accelerator, with no accelerator.

    python -m benchmarks.counted_attention [--passes 64]

The job is 32 prompts of 500 tokens with 8 samples each, of 1,000 to 16,000 tokens, which all begin
together. The model has Llama-3-8B's shape. Each count is taken from the list of work that an
implementation makes for a pass, and summed over passes at even intervals. Nothing is timed.
"""

import argparse
import collections
from collections.abc import Iterable
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import common, shapes
from benchmarks.shapes import LLAMA_3_8B, PAGE, ROLLOUTS, Rows
from jspec._internal import _device
from jspec._internal._operands import Pass
from jspec.models.attention.portable_packed_attention import RoundShape, TokenTiles
from jspec.pallas import packed_on_gpu, packed_tpu_work
from jspec.pallas.launch import RESIDENT_BLOCKS
from jspec.pallas.online_softmax import BLOCK
from jspec.pallas.packed_gpu_work import Piece

PROMPT, SAMPLES, TOKENS, WIDTH, LAYERS = 500, 8, 256, 260, 32
HEADS, KEY_HEADS, SIZE = (LLAMA_3_8B[name] for name in ("heads", "kv_heads", "head_size"))
SLOT_BYTES = 2 * 2 * KEY_HEADS * SIZE  # of keys and values, in one layer


def job_pass(written: int) -> Rows:
    """The samples that go on after that many tokens."""
    (running,) = np.nonzero(written < ROLLOUTS)
    return Rows(np.full(len(running), PROMPT + written), prompt=PROMPT, groups=running // SAMPLES)


@jax.jit
def lists_of_work(reach: shapes.Reach) -> tuple:
    pool = jnp.zeros((1, KEY_HEADS, PAGE, SIZE), jnp.bfloat16)
    queries = jnp.zeros((TOKENS, HEADS, SIZE), jnp.bfloat16)
    given = Pass(queries, pool, pool, reach.table, reach.rows, reach.positions, reach.recent)
    with mock.patch.object(_device, "plan", lambda: _device.ACCELERATOR):
        shape = RoundShape.of(given)
    rounds = TokenTiles.cut(given.rows, *given.older_slots(None), shape).rounds(shape)
    older, _ = packed_on_gpu.older_operands(given, None)
    on_gpu = older.pieces, older.piece_count[0]
    return (rounds, shape), packed_tpu_work.list_work(given, None), on_gpu


def pages_between(starts: np.ndarray, stops: np.ndarray) -> np.ndarray:
    return np.where(starts < stops, -(-stops // PAGE) - starts // PAGE, 0)


def count_pass(rows: Rows, weight_bytes: float) -> dict[str, float]:
    """For one layer."""
    reach = rows.reach(TOKENS, WIDTH)
    (rounds, shape), on_tpu, (pieces, piece_count) = jax.device_get(lists_of_work(reach))
    older_in_jnp = int(rounds) * int(shape.pieces * shape.slots)
    tpu_pages = sum(pages_between(x.starts, x.stops).sum() for x in (on_tpu.recent, on_tpu.older))
    pieces = Piece.at(pieces, slice(piece_count))
    jobs = pages_between(pieces.start, pieces.stop).repeat(KEY_HEADS)
    by_block = np.bincount(np.arange(len(jobs)) % RESIDENT_BLOCKS, jobs, RESIDENT_BLOCKS)
    older_on_gpu, recent = PAGE * jobs.sum() / KEY_HEADS, int(on_tpu.recent_counts.sum())

    # On Hopper a token loads a whole tile of queries and stores a whole tile of float32 results.
    # The merge loads only those of its own heads.
    live = len(rows.lengths) * rows.nodes
    partials = live * (BLOCK * SIZE * 2 + (BLOCK + HEADS) * (SIZE + 1) * 4)
    is_seen = np.arange(shapes.RECENT)[None] < on_tpu.recent_counts[:, None]
    distinct_recent = len(np.unique((reach.rows[:, None] * WIDTH * PAGE + reach.recent)[is_seen]))
    return {
        "in use": rows.distinct_slots(),
        "jnp": older_in_jnp + reach.recent.size,
        "TPU": PAGE * int(tpu_pages),
        "GPU": older_on_gpu + recent,
        "scores in use": int((reach.positions + 1).sum()),
        "scores in jnp": older_in_jnp * int(shape.tokens) + reach.recent.size,
        "busiest block": by_block.max(),
        "mean block": by_block.mean(),
        "least bytes": weight_bytes + rows.distinct_slots() * SLOT_BYTES,
        "partials": partials,
        "partials and repeats": partials + (recent - distinct_recent) * SLOT_BYTES,
    }


RATIOS = {
    "slots read in jnp": ("jnp", "in use"),
    "by the TPU kernel": ("TPU", "in use"),
    "by the GPU kernels": ("GPU", "in use"),
    "scores computed in jnp": ("scores in jnp", "scores in use"),
    "the busiest GPU block": ("busiest block", "mean block"),
    "bytes that recent keys add": ("partials", "least bytes"),
    "if no cache serves repeats": ("partials and repeats", "least bytes"),
}


def count(passes: Iterable[Rows]) -> dict[str, float]:
    """Each of `RATIOS`, between sums over the passes."""
    weight_bytes = shapes.weight_bytes(shapes.abstract_llama(LAYERS)) / LAYERS
    sums = collections.Counter()
    for rows in passes:
        sums.update(count_pass(rows, weight_bytes))
    return {
        name: sums[part] / sums[whole] if sums[whole] else np.nan
        for name, (part, whole) in RATIOS.items()
    }


def job(passes: int, first: int = 0, end: int = ROLLOUTS.max()) -> list[Rows]:
    """From the middles of equal stretches of its steps."""
    return [job_pass(int(first + (end - first) * (n + 0.5) / passes)) for n in range(passes)]


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--passes", type=int, default=64, help="of each stretch of the job")
    passes, ends = parser.parse_args(argv).passes, np.sort(ROLLOUTS)
    stretches = {
        "the whole job": job(passes),
        "its first 500 steps": job(passes, end=500),
        "its last 16 rows": job(passes, first=ends[-17]),
        "its last 4 rows": job(passes, first=ends[-5]),
        "its last row": job(passes, first=ends[-2]),
        "255 rows of 300 and one of 16,000": [Rows(np.array([300] * 255 + [16_000]))],
        "a prefill of 256 from the start": [Rows(np.array([0]), nodes=256)],
        "a prefill of 256 after 4,096": [Rows(np.array([4096]), nodes=256)],
    }
    rows = [[name, *(f"{x:.3f}" for x in count(own).values())] for name, own in stretches.items()]
    common.print_table(["counted over", *RATIOS], rows)


if __name__ == "__main__":
    main()
