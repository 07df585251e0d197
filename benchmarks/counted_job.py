"""Counts what the engine does for an RL job on an accelerator, with no accelerator.

    python -m benchmarks.counted_job [--prompts 32] [--samples 8] [--gigabytes 38] [--chips 8]

The scheduler, the pages and all the host's bookkeeping are the real ones, under an accelerator's
`DevicePlan`. The model has the KV cache of Qwen3-8B, and NumPy stands in for every compiled
program. So these are counts, and the only time among them is the host's own.

With `--chips`, the model is Qwen3-30B-A3B, split over that many chips of 32 GB, and the engine
sizes its KV cache by itself.
"""

import argparse
import collections
import contextlib
import dataclasses
import math
import time
from collections.abc import Iterator
from types import SimpleNamespace
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh

import jspec
from benchmarks import common, shapes
from benchmarks.gpu_checks import Ids
from jspec._internal import _device, _memory
from jspec.decode import Finish
from jspec.engine.compile import ProgramCache
from jspec.engine.engine import Engine
from jspec.engine.passes.scorer import KVCache
from jspec.engine.passes.segments import Segments
from jspec.engine.passes.verify import PassReport
from jspec.engine.runner import Runner
from jspec.models.checkpoints.placing import shardings_of
from jspec.models.decoder import Decoder

# Only the KV cache has its real size.
SIZES = {"vocab_size": 64, "hidden_size": 8, "mlp_size": 8, "heads": 8, "kv_heads": 8}
LAYERS, HEAD_SIZE, CONTEXT = 36, 128, 40_960
PROMPT_TOKENS, SHORTEST, LONGEST = 500, 1000, 16_000
QWEN3_30B_LAYERS, CHIP_BYTES = 48, 32 * 10**9


class StandIn:
    """The device. Each request writes as many tokens as its random key decides."""

    def __init__(self, rows: int, shortest: int, longest: int) -> None:
        self.counts, self.programs = collections.Counter(), set()
        self.seconds = 0.0  # its own, which are not the host's
        self._lengths, self._is_running = np.zeros(rows, int), np.zeros(rows, bool)
        self._shortest, self._longest = shortest, longest

    def run(self, function, variant, *arguments, **static):
        began = time.perf_counter()
        self.programs.add((function.__name__, variant))
        unchanged = lambda first, *_, **__: first  # noqa: E731
        results = getattr(self, function.__name__, unchanged)(*arguments, **static)
        self.seconds += time.perf_counter() - began
        return results

    def allocate(self, *_, layout, size):
        rows = SimpleNamespace(tables=(), earlier=np.zeros((1, 2048)))
        rows.replace = lambda **_: rows
        self.counts["pages"] = size.pages[0]
        return KVCache([], []), [], [], rows, []

    def join(self, rows, row, tokens, length, earlier):
        self._lengths[row], self._is_running[row] = length, True
        self.counts["bytes uploaded"] += tokens.nbytes + earlier.nbytes
        return rows

    def set_tables(self, tables, rows, pages):
        self.counts["bytes uploaded"] += pages.nbytes
        return tables

    def lay_out(self, rows, trees, table, *, size, **_):
        segments = Segments(*table)
        live = segments.counts * self._is_running[segments.rows]
        self.counts.update(passes=1, computed=size, live=live.sum())
        self.counts.update(prefilled=live[~segments.are_trees].sum())
        return size

    def forward(self, model, cache, laid, **_):
        return cache, np.zeros((laid.inputs, 0)), None, None

    def verify(self, rows, settings, trees, table, *_, **__):
        segments, settings = Segments(*table), jax.device_get(settings)
        own = segments.rows
        emitted = segments.are_trees & self._is_running[own]
        self._lengths[own[emitted]] += 1
        uniform = settings.keys[own, 0] / 2**32
        wanted = self._shortest * (self._longest / self._shortest) ** uniform
        has_ended = emitted & (self._lengths[own] - settings.prompt_lengths[own] >= wanted)
        self._is_running[own[has_ended]] = False
        finish = np.where(self._is_running[own], Finish.RUNNING, Finish.EOS)
        tokens, zeros = (settings.keys[own, 1:] + self._lengths[own, None]) % 64, 0 * own
        counts = np.stack([emitted, zeros, zeros, finish])
        one = np.zeros(tokens.shape, np.float32)
        tree = {"drafts": tokens, "parents": one - 1, "sources": one - 1, "path_probs": one}
        report = PassReport(
            tokens, one, zeros[:, None], **tree, counts=counts, top=None, kept_tokens=None
        )
        return rows, None, report, None


@dataclasses.dataclass
class HostStep:
    rows: int
    seconds: float  # all of the host's work
    exposed: float  # the part of it during which the device had nothing queued


@contextlib.contextmanager
def timing_the_host(device: StandIn) -> Iterator[list[HostStep]]:
    steps, step, launch = [], Engine.step, Runner.launch
    seen = SimpleNamespace(rows=0, launched_at=0.0)

    def clock() -> float:
        return time.perf_counter() - device.seconds

    def timed_launch(runner, plan, drain):
        launched = launch(runner, plan, drain)
        seen.rows, seen.launched_at = len(plan.decoding), clock()
        return launched

    def timed_step(engine):
        began, was_idle, seen.rows = clock(), engine._in_flight is None, 0
        step(engine)
        if seen.rows:
            steps.append(
                HostStep(seen.rows, clock() - began, was_idle * (seen.launched_at - began))
            )

    with (
        mock.patch.object(Engine, "step", timed_step),
        mock.patch.object(Runner, "launch", timed_launch),
    ):
        yield steps


def small_model(layers: int, sizes: dict) -> Decoder:
    abstract = shapes.abstract_llama(layers, sizes | {"head_size": HEAD_SIZE})
    abstract.config = dataclasses.replace(abstract.config, max_length=CONTEXT)
    return jax.tree.map(lambda leaf: jax.device_put(np.zeros(leaf.shape, leaf.dtype)), abstract)


def weights_on_a_chip(mesh: Mesh) -> int:
    """The 30B's bytes as `load` places them, and those of the engine's copies of key heads."""
    sizes = shapes.QWEN3_30B_A3B
    model = shapes.abstract_llama(QWEN3_30B_LAYERS, sizes)
    pairs = zip(jax.tree.leaves(model), shapes.layout_of(model).weights, strict=True)
    placed = [leaf.update(sharding=shardings_of(leaf, weight, mesh)) for leaf, weight in pairs]
    rows = (sizes["heads"] + 2 * mesh.size) * HEAD_SIZE // mesh.size
    copies = QWEN3_30B_LAYERS * rows * sizes["hidden_size"] * 2 * (mesh.size > sizes["kv_heads"])
    return _memory.size_on_a_device(placed) + copies


def count_on_chips(chips: int, prompts: int, samples: int, shortest: int, longest: int) -> dict:
    mesh = Mesh(jax.devices()[:chips], "model")
    model = small_model(QWEN3_30B_LAYERS, SIZES | {"heads": 32, "kv_heads": 4})
    model, weights = shapes.layout_of(model).sharded(model, mesh), weights_on_a_chip(mesh)
    with (
        mock.patch.object(_device, "is_cpu", lambda: False),
        mock.patch.object(_memory, "bytes_in_use", lambda: weights),
    ):
        counts = count(prompts, samples, None, shortest, longest, model, CHIP_BYTES)
    own_heads = -(-shapes.QWEN3_30B_A3B["kv_heads"] // chips)
    pages = counts["tokens that the KV cache holds"] * QWEN3_30B_LAYERS * own_heads * HEAD_SIZE * 4
    return counts | {
        "GB of weights on a chip": round(weights / 1e9, 2),
        "GB of pages on a chip": round(pages / 1e9, 2),
        "the pages' share of the free memory": round(pages / (CHIP_BYTES - weights), 3),
    }


def count(
    prompts: int,
    samples: int,
    kv_cache_bytes: int | None,
    shortest: int,
    longest: int,
    model: Decoder | None = None,
    device_bytes: float = math.inf,
) -> dict:
    rows, rng = prompts * samples, np.random.default_rng(0)
    model = model or small_model(LAYERS, SIZES)
    device = StandIn(rows, shortest, longest)
    with (
        mock.patch.object(_device, "plan", lambda: _device.ACCELERATOR),
        mock.patch.object(_memory, "device_bytes", lambda: device_bytes),
        mock.patch.object(
            ProgramCache, "run", lambda _, *call, **static: device.run(*call, **static)
        ),
        mock.patch.object(Runner, "_compile_ahead", lambda *_: None),
        timing_the_host(device) as steps,
    ):
        settings = {"batch_size": rows, "kv_cache_bytes": kv_cache_bytes, "drafter": None}
        with jspec.LLM(model, tokenizer=Ids(), **settings) as llm:
            texts = rng.integers(0, SIZES["vocab_size"], (prompts, PROMPT_TOKENS)).tolist()
            llm.generate(texts, longest + 1, n=samples, temperature=1.0, seed=0, progress=False)
            stats = llm.stats()

    counts, most = device.counts, max(step.rows for step in steps)
    fullest = [step for step in steps if step.rows >= 0.95 * most]
    again = counts["prefilled"] - (stats.prompt_tokens - stats.cached_tokens - rows)
    return {
        "tokens written": stats.generated_tokens,
        "tokens that the KV cache holds": counts["pages"] * _device.ACCELERATOR.page_size,
        "preemptions": stats.preemptions,
        "tokens prefilled again, for each one written": round(again / stats.generated_tokens, 3),
        "passes": counts["passes"],
        "tokens computed for each live one": round(counts["computed"] / counts["live"], 2),
        "programs": len(device.programs),
        "programs that hold the layers": sum(name == "forward" for name, _ in device.programs),
        "kB uploaded for a step": round(counts["bytes uploaded"] / len(steps) / 1e3, 1),
        "the most rows in a step": most,
        "the host's ms for such a step": round(1e3 * np.median([x.seconds for x in fullest]), 2),
        "of those, with nothing queued": round(1e3 * np.mean([x.exposed for x in fullest]), 3),
    }


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--prompts", type=int, default=32)
    parser.add_argument("--samples", type=int, default=8)
    # 80% of what JAX's share of an H100 leaves beside 16.4 GB of weights.
    parser.add_argument("--gigabytes", type=float, default=38, help="of KV cache")
    parser.add_argument("--tokens", type=int, nargs=2, default=(SHORTEST, LONGEST))
    parser.add_argument("--chips", type=int, help="for the 30B, in place of --gigabytes")
    args = parser.parse_args(argv)
    if args.chips:
        jax.config.update("jax_num_cpu_devices", args.chips)
    print(common.machine(), end="\n\n")
    if args.chips:
        counts = count_on_chips(args.chips, args.prompts, args.samples, *args.tokens)
    else:
        counts = count(args.prompts, args.samples, int(args.gigabytes * 1e9), *args.tokens)
    common.print_table(["what", "count"], [list(row) for row in counts.items()])


if __name__ == "__main__":
    main()
