"""Checks every kernel and the tokens on a GPU, and times steps and their parts against XLA's own.

    python -m benchmarks.gpu [--tiny] [--minutes 7] [--output FILE] [PART ...]

The weights are random, of Llama-3-8B's shape, so it needs no network. Each line is printed and
saved when it is measured. Compiling is most of the time, so each part has a share of `--minutes`.
What would start later is put off until all parts have had their turn, or skipped, and says so.
"""

import argparse
import dataclasses
import functools
import itertools
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

import jspec
from benchmarks import common, gpu_checks, shapes
from benchmarks.shapes import normal
from jspec import _memory
from jspec.drafters import Combined, Draft, Ngram, Recycle, Request
from jspec.models import passes, tree_attention
from jspec.models.layers import project
from jspec.models.quantized_product import with_backend
from jspec.pallas.backends import resolve
from jspec.quantized import quantize_matrix

KEY = jax.random.key(0)
SAMPLING, FILTERED = jspec.Sampling(0.7), jspec.Sampling(0.7, top_k=50, top_p=0.9)
QUANTIZED = ("int4", 32), ("fp8", 128), ("int8", None)  # the inputs that share a scale
AIMS = {1: "aim: 1.3", 16: "aim: 1.2"}  # at one row and a short context


@dataclasses.dataclass(frozen=True)
class Scale:
    sizes: dict
    layers: int
    rows: tuple[int, ...]
    contexts: tuple[int, ...]  # short and long, in one cache
    nodes: tuple[int, ...]
    repeats: int
    kernel_size: tuple[int, int, int]  # B, N and V of the kernels' checks

    @property
    def drafter(self) -> Combined:
        return Combined(Ngram(min(31, max(self.nodes) - 1)), Recycle(), nodes=max(self.nodes))


FULL = Scale(shapes.LLAMA_3_8B, 32, (1, 32), (256, 4096), (16, 4, 8, 32, 64), 20, (1, 32, 128_256))
TINY = Scale(gpu_checks.SMALLEST, 1, (2,), (8, 40), (4,), 1, (2, 4, 300))

# A measurement's name, and what takes it: milliseconds, and a remark.
Measurement = tuple[str, Callable[[], tuple[float, str]]]


def milliseconds(call: Callable[[], object], repeats: int) -> float:
    """The mean of calls that are queued back to back, at the best of three tries."""
    jax.block_until_ready(call())
    tries = []
    for _ in range(min(repeats, 3)):
        began = time.perf_counter()
        for _ in range(repeats):
            result = call()
        jax.block_until_ready(result)
        tries.append(time.perf_counter() - began)
    return 1e3 * min(tries) / repeats


class Benchmark:
    def __init__(self, scale: Scale, backend: str) -> None:
        self.scale, self.backend, self.plain_times = scale, backend, {}

    def time(self, function: Callable, *arguments: object) -> float:
        compiled = functools.partial(jax.jit(function), *jax.device_put(arguments))
        return milliseconds(compiled, self.scale.repeats)

    @functools.cached_property
    def model(self) -> jspec.models.Model:
        return shapes.random_llama(self.scale.layers, self.scale.sizes)

    @functools.cached_property
    def read_time(self) -> float:
        """Of the weights that a step reads, at the speed of a sum over one large array."""
        size = _memory.size_of(self.model) - self.model.embedding[...].nbytes
        block = jnp.ones(min(size, 2**32) // 4, jnp.float32)
        return self.time(jnp.sum, block) * size / block.nbytes

    def state(self, rows: int, length: int) -> jspec.State:
        """A state in the middle of a random text. No prefill is run, since only times matter."""
        scale, model = self.scale, self.model
        room = 4 * scale.repeats + max(scale.nodes)
        capacity = passes.capacity_for(model, 1, max(scale.contexts) + room)
        lengths = np.full(rows, length, np.int32)
        context = jspec.drafters.Context(
            keys=jax.random.split(KEY, rows),
            tokens=np.random.default_rng(0).integers(0, 200, (rows, capacity), np.int32),
            lengths=lengths,
            prompt_lengths=lengths,
            sampling=jax.tree.map(lambda value: np.full(rows, value), SAMPLING),
            eos_ids=np.zeros((rows, 0), np.int32),
        )
        drafter_state = scale.drafter.init(self.request(context, max(scale.nodes)))
        cache = jax.jit(model.init_cache, static_argnums=(0, 1))(rows, capacity)
        state = jspec.State(context, 0 * lengths + room, 0 * lengths, cache, drafter_state)
        return jax.device_put(state)

    def request(self, context: jspec.drafters.Context, nodes: int) -> Request:
        active = context.lengths > 0
        return Request(
            context, active, self.model.vocab_size, nodes, True, False, resolve(self.backend)
        )

    def kernels(self) -> Iterator[Measurement]:
        return gpu_checks.kernels(self.scale.kernel_size, self.backend)

    def tokens(self) -> Iterator[Measurement]:
        return gpu_checks.tokens(self.scale is TINY, self.backend)

    def steps(self, nodes: int, rows: int, against_xla: bool = False) -> Iterator[Measurement]:
        drafter = self.scale.drafter if nodes > 1 else None

        @functools.partial(jax.jit, donate_argnums=1, static_argnums=2)
        def step(model: jspec.models.Model, state: jspec.State, backend: str) -> jspec.State:
            return jspec.step(model, state, drafter=drafter, nodes=nodes, backend=backend)[0]

        def step_time(length: int, backend: str) -> float:
            state = self.state(rows, length)

            def call() -> jax.Array:
                nonlocal state
                state = step(self.model, state, backend)
                return state.finish

            taken = milliseconds(call, self.scale.repeats)
            assert state.running.all()
            return taken

        def measure(length: int) -> tuple[float, str]:
            taken = step_time(length, self.backend)
            if nodes == 1:
                self.plain_times[rows, length] = taken
                remark = f"{taken / self.read_time:.2f} of the read"
            else:
                plain = self.plain_times.get((rows, length), math.nan)
                remark = f"{taken / plain:.2f} of a plain step"
            if (rows, length) == (1, min(self.scale.contexts)) and nodes in AIMS:
                remark += f" ({AIMS[nodes]})"
            if against_xla:
                remark += f", {taken / step_time(length, 'jnp'):.2f} of XLA's step"
            return taken, remark

        for length in self.scale.contexts:
            name = "plain step" if nodes == 1 else f"step of {nodes} nodes"
            yield f"{name}, B={rows}, context {length}", functools.partial(measure, length)

    def headline(self) -> Iterator[Measurement]:
        yield "reading the weights", lambda: (self.read_time, "")
        for rows in self.scale.rows:
            yield from self.steps(1, rows, against_xla=True)
            yield from self.steps(self.scale.nodes[0], rows, against_xla=True)

    def sizes(self) -> Iterator[Measurement]:
        """Against the plain steps of `headline`."""
        for rows, nodes in itertools.product(self.scale.rows, self.scale.nodes[1:]):
            yield from self.steps(nodes, rows)

    def drafting(self) -> Iterator[Measurement]:
        drafter, nodes = self.scale.drafter, min(32, max(self.scale.nodes))

        def draft(context: jspec.drafters.Context, drafter_state: object) -> jspec.Tree:
            request, pool = (
                self.request(context, nodes),
                Draft.start(context.last_token, drafter.depth),
            )
            _, pool = drafter.propose(drafter_state, request, pool)
            return pool.best(nodes, request.vocab_size)[0]

        def measure(rows: int) -> tuple[float, str]:
            state = self.state(rows, max(self.scale.contexts))
            return self.time(draft, state.context, state.drafter_state), ""

        for rows in self.scale.rows:
            yield f"Ngram and Recycle, {nodes} nodes, B={rows}", functools.partial(measure, rows)

    def verification(self) -> Iterator[Measurement]:
        nodes = self.scale.nodes[0]

        def verify(tree: jspec.Tree, logits: jax.Array, sampling: jspec.Sampling) -> jspec.Verdict:
            return jspec.verify(KEY, tree, logits, sampling=sampling, backend=self.backend)

        def measure(rows: int, sampling: jspec.Sampling) -> tuple[float, str]:
            logits = normal(KEY, (rows, nodes, self.scale.sizes["vocab_size"])).astype(jnp.float32)
            taken = self.time(verify, binary_tree(rows, nodes), logits, sampling)
            return (
                taken,
                f"{taken / self.time(jax.nn.softmax, logits):.2f} of a softmax of every row",
            )

        for rows in self.scale.rows:
            yield f"verify, {nodes} nodes, B={rows}", functools.partial(measure, rows, SAMPLING)
            yield "  with top-k and top-p", functools.partial(measure, rows, FILTERED)

    def attention(self) -> Iterator[Measurement]:
        scale = self.scale
        ways = {"jspec's jnp": "jnp", "XLA's": "xla"}
        if jax.default_backend() == "gpu":
            ways["cuDNN's"] = "cudnn"

        def measure(rows: int, nodes: int, length: int) -> tuple[float, str]:
            times = {
                name: self.attention_time(way, rows, nodes, length)
                for name, way in ({"ours": self.backend} | ways).items()
            }
            ours = times.pop("ours")
            return ours, ", ".join(f"{ours / time:.2f} of {name}" for name, time in times.items())

        for case in itertools.product(scale.rows, (1, scale.nodes[0]), scale.contexts):
            yield (
                "attention, B={}, {} nodes, context {}".format(*case),
                functools.partial(measure, *case),
            )

    def attention_time(self, way: str, rows: int, nodes: int, length: int) -> float:
        """Of one layer. Several run in a program, so that the host's dispatch doesn't count.

        The peers get their own layout, and a cache no longer than the text.
        """
        heads, kv_heads, size = (
            self.scale.sizes[name] for name in ("heads", "kv_heads", "head_size")
        )
        mask, lengths = binary_tree(rows, nodes).mask(), jnp.full(rows, length)
        if way in (self.backend, "jnp"):
            new = normal(KEY, (rows, nodes, kv_heads, size))
            shape = (rows, kv_heads, max(self.scale.contexts), size)

            def attend(
                queries: jax.Array, cache: tuple, new: jax.Array, *seen: jax.Array
            ) -> jax.Array:
                return tree_attention(queries, new, new, cache, *seen, backend=way)

            rest = new, lengths, mask
        else:
            shape = (rows, length, kv_heads, size)
            dense = jnp.concatenate([jnp.ones((rows, nodes, length - nodes), bool), mask], axis=2)

            def attend(queries: jax.Array, cache: tuple, mask: jax.Array | None) -> jax.Array:
                return jax.nn.dot_product_attention(queries, *cache, mask=mask, implementation=way)

            rest = (dense[:, None] if nodes > 1 else None,)

        def layers(queries: jax.Array, caches: list, *rest: jax.Array) -> jax.Array:
            return functools.reduce(lambda x, cache: attend(x, cache, *rest), caches, queries)

        count = min(self.scale.layers, 8)
        caches = [(normal(KEY, shape), normal(KEY, shape)) for _ in range(count)]
        return self.time(layers, normal(KEY, (rows, nodes, heads, size)), caches, *rest) / count

    def products(self) -> Iterator[Measurement]:
        """By an MLP's two shapes of matrix. Several run in a program, as in `attention_time`."""
        width, hidden = self.scale.sizes["hidden_size"], self.scale.sizes["mlp_size"]
        shapes = [(hidden, width), (width, hidden)] * min(self.scale.layers, 4)
        plain = [normal(KEY, shape, shape[1] ** -0.5) for shape in shapes]

        def through(rows: jax.Array, matrices: list, backend: str) -> jax.Array:
            return functools.reduce(project, with_backend(matrices, backend), rows)

        def measure(kind: str, group: int | None, tokens: int) -> tuple[float, str]:
            rows = normal(KEY, (tokens, width))
            narrow = [quantize_matrix(one, kind, group or one.shape[1]) for one in plain]
            ways = (narrow, self.backend), (narrow, "jnp"), (plain, "jnp")
            ours, xla, wide = (
                self.time(functools.partial(through, backend=backend), rows, matrices) / len(plain)
                for matrices, backend in ways
            )
            return ours, f"{ours / xla:.2f} of XLA's, {ours / wide:.2f} of bfloat16's"

        for tokens, (kind, group) in itertools.product((1, self.scale.nodes[0]), QUANTIZED):
            name = f"product with {kind} by {group or 'row'}, {tokens} tokens"
            yield name, functools.partial(measure, kind, group, tokens)


def binary_tree(rows: int, nodes: int) -> jspec.Tree:
    index = np.tile(np.arange(nodes), (rows, 1))
    return jspec.Tree(index, (index - 1) // 2)


# Each part's share of the time.
PARTS = {
    "kernels": 4,
    "tokens": 3,
    "headline": 6,
    "attention": 2,
    "products": 2,
    "verification": 1,
    "drafting": 1,
    "sizes": 1,
}


def in_turn(benchmark: Benchmark, parts: list[str], seconds: float) -> Iterator[tuple]:
    """Each measurement's part, name and function, or None for that if the time is up."""
    end, put_off = time.monotonic() + seconds, []
    for place, part in enumerate(parts):
        share = PARTS[part] / sum(PARTS[later] for later in parts[place:])
        deadline = time.monotonic() + share * (end - time.monotonic())
        for name, measure in getattr(benchmark, part)():
            if time.monotonic() < deadline:
                yield part, name, measure
            else:
                put_off.append((part, name, measure))
    for part, name, measure in put_off:
        yield part, name, measure if time.monotonic() < end else None


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*PARTS], help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the code")
    parser.add_argument("--minutes", type=float, default=7, help="start nothing after this long")
    parser.add_argument("--output", type=Path, default=Path("build/gpu.jsonl"))
    parser.add_argument("--backend", default="pallas", help="such as interpret-mosaic, with --tiny")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    if jax.default_backend() != "gpu" and not (args.tiny and args.backend != "pallas"):
        parser.error("this needs a GPU; --tiny --backend interpret-mosaic runs anywhere")

    benchmark, failures = Benchmark(TINY if args.tiny else FULL, args.backend), 0
    print(common.machine() + ". A tiny model: these times mean nothing." * args.tiny)
    print("\n| what | ms | |\n|---|---|---|")
    for part, name, measure in in_turn(benchmark, args.parts, 60 * args.minutes):
        try:
            taken, remark = measure() if measure else ("skipped", "out of time")
        except Exception as error:  # the rest are still worth having
            taken, remark, failures = "failed", repr(error), failures + 1
        shown = taken if isinstance(taken, str) else f"{taken:.3f}"
        print(f"| {name} | {shown} | {remark:.200} |", flush=True)
        record = {"part": part, "name": name, "ms": taken, "remark": remark}
        common.append_record(args.output, record | {"machine": common.machine()})
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
