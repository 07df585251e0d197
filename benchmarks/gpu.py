"""Checks every kernel and the tokens on a GPU, and times steps and their parts against XLA's own.

    python -m benchmarks.gpu [--tiny] [--minutes 15] [--output FILE] [PART ...]

The weights are random, of Llama-3-8B's shape, so it needs no network. All programs are compiled
first, side by side. Then each line is printed and saved when it is measured. What would start
after `--minutes` is skipped, and says so.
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
from benchmarks.gpu_timing import Program, Timer
from benchmarks.shapes import ROLLOUTS
from jspec.drafters import Combined, Draft, Ngram, Recycle, Request
from jspec.models import passes, tree_attention
from jspec.models.attention import packed_attention
from jspec.models.attention.paged import Paged
from jspec.models.layers import experts
from jspec.models.layers.basic import project
from jspec.models.products.quantized_product import with_backend
from jspec.pallas.backends import resolve
from jspec.quantized import quantize_matrix

KEY = jax.random.key(0)
SAMPLING, FILTERED = jspec.Sampling(0.7), jspec.Sampling(0.7, top_k=50, top_p=0.9)
QUANTIZED = ("int4", 32), ("fp8", 128), ("int8", None)  # the inputs that share a scale


@dataclasses.dataclass(frozen=True)
class Scale:
    sizes: dict
    layers: int
    rows: tuple[int, ...]
    contexts: tuple[int, ...]  # short and long, in one cache
    nodes: tuple[int, ...]
    repeats: int
    kernel_size: tuple[int, int, int]  # B, N and V of the kernels' checks
    pass_sizes: tuple[int, ...]  # in tokens; attention is timed at the first
    packed: dict[str, shapes.Rows]

    @property
    def drafter(self) -> Combined:
        return Combined(Ngram(min(31, max(self.nodes) - 1)), Recycle(), nodes=max(self.nodes))


FULL = Scale(
    shapes.LLAMA_3_8B,
    layers=32,
    rows=(1, 32),
    contexts=(256, 4096),
    nodes=(16, 4, 8, 32, 64),
    repeats=10,
    kernel_size=(1, 32, 128_256),
    pass_sizes=(256, 1, 16, 32, 64, 128, 192, 384, 512, 1024),
    packed={
        "256 rollouts of 1,000 to 16,000": shapes.Rows(ROLLOUTS, prompt=1000),
        "256 rows of 4,500 that share 4,000": shapes.Rows(np.full(256, 4500), prompt=4000),
        "256 rows of 300": shapes.Rows(np.full(256, 300)),
        "255 rows of 300 and one of 16,000": shapes.Rows(np.array([300] * 255 + [16_000])),
        "64 rollouts with 4 nodes each": shapes.Rows(ROLLOUTS[:64], nodes=4, prompt=1000),
        "32 nodes after 1,000": shapes.Rows(np.array([1000]), nodes=32),
        "32 nodes after 16,000": shapes.Rows(np.array([16_000]), nodes=32),
        "a prefill of 256 after 4,096": shapes.Rows(np.array([4096]), nodes=256),
    },
)
TINY = Scale(
    gpu_checks.SMALLEST,
    layers=1,
    rows=(2,),
    contexts=(8, 40),
    nodes=(4,),
    repeats=1,
    kernel_size=(2, 4, 300),
    pass_sizes=(8,),
    packed={"2 rows": shapes.Rows(np.array([70, 130]), nodes=2, prompt=64)},
)
TABLE_WIDTH = 2048  # pages: a context of 131,072

# A measurement's name, and what takes it: milliseconds, and a remark.
Measurement = tuple[str, Callable[[], tuple[float, str]]]


def floats(*shape: int, dtype: type = jnp.bfloat16) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


class Benchmark:
    """Each part starts its programs compiling, and yields the measurements that use them."""

    def __init__(self, scale: Scale, backend: str, timer: Timer) -> None:
        self.scale, self.backend, self.timer, self.plain_times = scale, backend, timer, {}
        self.model = shapes.abstract_llama(scale.layers, scale.sizes)
        self.heads, self.kv_heads, self.head_size = (
            scale.sizes[name] for name in ("heads", "kv_heads", "head_size")
        )

    @functools.cached_property
    def read_speed(self) -> float:
        """Bytes in a millisecond, of a sum over one large array."""
        block = jax.random.bits(KEY, (2**10 if self.scale is TINY else 2**30,))
        return block.nbytes / self.timer.milliseconds(block.sum)

    @property
    def read_time(self) -> float:
        """Of the weights that a step reads."""
        return shapes.weight_bytes(self.model) / self.read_speed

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
        cache = jax.eval_shape(lambda own: own.init_cache(rows, capacity), model)
        return jspec.State(context, 0 * lengths + room, 0 * lengths, cache, drafter_state)

    def request(self, context: jspec.drafters.Context, nodes: int) -> Request:
        active = context.lengths > 0
        return Request(
            context, active, self.model.vocab_size, nodes, True, False, resolve(self.backend)
        )

    def kernels(self) -> Iterator[Measurement]:
        return gpu_checks.kernels(self.scale.kernel_size, self.backend)

    def tokens(self) -> Iterator[Measurement]:
        return gpu_checks.tokens(self.scale is TINY, self.backend)

    def bits(self) -> Iterator[Measurement]:
        starts = (540,) if self.scale is TINY else (0, 530, 8210)  # the last two enter a new span
        return gpu_checks.same_bits(
            self.scale.sizes, self.scale.pass_sizes[0], starts, resolve(self.backend)
        )

    def passes(self) -> Iterator[Measurement]:
        """An `LLM`'s forward program. Its rows are so short that the weights are most of it."""

        def arguments(count: int) -> tuple:
            reach = shapes.Rows(np.full(count, shapes.RECENT)).reach(count, TABLE_WIDTH)
            return shapes.pass_arguments(self.model, reach, pages=1 + count)

        def measure(count: int, program: Program, logits: Callable[[], float]) -> tuple[float, str]:
            forward = program.result()
            model, pools, *rest = shapes.filled(arguments(count))

            def call() -> jax.Array:
                nonlocal pools
                pools, scores = forward(model, pools, *rest)
                return scores

            taken = self.timer.milliseconds(call)
            return taken, f"{taken / self.read_time:.2f} of the read; logits take {logits():.3f}"

        def logits(states: jax.Array, matrix: jax.Array) -> jax.Array:
            return project(states, matrix).astype(jnp.float32)

        vocab_size, width = self.model.embedding.get_value().shape
        score = functools.partial(shapes.score_pass, backend=self.backend)
        for count in self.scale.pass_sizes:
            whole = self.timer.compile(score, *arguments(count), donate=(1,))
            alone = self.timer.prepare(logits, floats(count, 1, width), floats(vocab_size, width))
            yield f"a pass of {count} tokens", functools.partial(measure, count, whole, alone)

    def packed(self) -> Iterator[Measurement]:
        """Of one layer's attention, with its share of listing the work."""
        scale, tokens, size = self.scale, self.scale.pass_sizes[0], self.head_size
        pages = 1 + max(int(rows.table().max()) for rows in scale.packed.values())
        # Layers alternate between two pools, so that a long row leaves the L2 cache.
        pools = [(floats(pages, self.kv_heads, shapes.PAGE, size),) * 2] * 2

        def through_layers(attend: Callable, queries: jax.Array, pools: list, *rest: object):
            for pool in itertools.islice(itertools.cycle(pools), scale.layers):
                queries = attend(queries, pool, *rest)
            return queries

        def in_pass(*arguments: object) -> jax.Array:
            settings = {"scale": size**-0.5, "window": None, "cap": None}
            return packed_attention.attend(*arguments, **settings, backend=resolve(self.backend))

        def in_grid(queries: jax.Array, pool: tuple, table: jax.Array, *rest: jax.Array):
            new, lengths, mask = rest
            cache = Paged(pool[0], table), Paged(pool[1], table)
            return tree_attention(queries, new, new, cache, lengths, mask, backend=self.backend)

        def pass_arguments(rows: shapes.Rows) -> tuple:
            return floats(tokens, self.heads, size), pools, rows.reach(tokens, TABLE_WIDTH)

        def grid_arguments(rows: shapes.Rows) -> tuple:
            """No padding, and the narrowest table. A long chunk goes as several rows."""
            nodes = min(rows.nodes, 64)
            lengths = (rows.lengths[:, None] + np.arange(0, rows.nodes, nodes)).ravel()
            queries, new = (
                floats(len(lengths), nodes, n, size) for n in (self.heads, self.kv_heads)
            )
            table = rows.table().repeat(rows.nodes // nodes, axis=0)
            mask = np.tile(np.tri(nodes, dtype=bool), (len(lengths), 1, 1))
            return queries, pools, table, new, lengths.astype(np.int32), mask

        def measure(rows: shapes.Rows, grid: Callable[[], float]) -> tuple[float, str]:
            taken = self.timer.time(program, *pass_arguments(rows))
            read = scale.layers * rows.distinct_slots() * 4 * self.kv_heads * size / self.read_speed
            remark = f"{taken / grid():.2f} of the grid's kernel, {taken / read:.2f} of the read"
            return taken / scale.layers, remark

        ours, theirs = (functools.partial(through_layers, way) for way in (in_pass, in_grid))
        program = self.timer.compile(ours, *pass_arguments(next(iter(scale.packed.values()))))
        for name, rows in scale.packed.items():
            grid = self.timer.prepare(theirs, *grid_arguments(rows))
            yield f"packed attention, {name}", functools.partial(measure, rows, grid)

    def steps(self, nodes: int, rows: int, against_xla: bool = False) -> Iterator[Measurement]:
        drafter = self.scale.drafter if nodes > 1 else None

        def compiled(backend: str) -> Program:
            def step(model: jspec.models.Model, state: jspec.State) -> jspec.State:
                return jspec.step(model, state, drafter=drafter, nodes=nodes, backend=backend)[0]

            return self.timer.compile(step, self.model, self.state(rows, 1), donate=(1,))

        def step_time(program: Program, length: int) -> float:
            step = program.result()
            model, state = shapes.filled((self.model, self.state(rows, length)))

            def call() -> jax.Array:
                nonlocal state
                state = step(model, state)
                return state.finish

            taken = self.timer.milliseconds(call)
            assert state.running.all()
            return taken

        def measure(length: int) -> tuple[float, str]:
            taken = step_time(ours, length)
            if nodes == 1:
                self.plain_times[rows, length] = taken
                remark = f"{taken / self.read_time:.2f} of the read"
            else:
                plain = self.plain_times.get((rows, length), math.nan)
                remark = f"{taken / plain:.2f} of a plain step"
            if xla:
                remark += f", {taken / step_time(xla, length):.2f} of XLA's step"
            return taken, remark

        ours, xla = compiled(self.backend), compiled("jnp") if against_xla else None
        for length in self.scale.contexts:
            name = "plain step" if nodes == 1 else f"step of {nodes} nodes"
            yield f"{name}, B={rows}, context {length}", functools.partial(measure, length)

    def headline(self) -> Iterator[Measurement]:
        def read() -> tuple[float, str]:
            return self.read_time, f"at {self.read_speed / 1e9:.2f} TB a second"

        yield "reading the weights", read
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
            request = self.request(context, nodes)
            pool = Draft.start(context.last_token, drafter.depth)
            _, pool = drafter.propose(drafter_state, request, pool)
            return pool.best(nodes, request.vocab_size)[0]

        for rows in self.scale.rows:
            state = self.state(rows, max(self.scale.contexts))
            timed = self.timer.prepare(draft, state.context, state.drafter_state)
            yield f"Ngram and Recycle, {nodes} nodes, B={rows}", compared(timed, {})

    def verification(self) -> Iterator[Measurement]:
        nodes = self.scale.nodes[0]

        def verify(tree: jspec.Tree, logits: jax.Array, sampling: jspec.Sampling) -> jspec.Verdict:
            return jspec.verify(KEY, tree, logits, sampling=sampling, backend=self.backend)

        for rows in self.scale.rows:
            logits = floats(rows, nodes, self.model.vocab_size, dtype=jnp.float32)
            softmax = {"a softmax of every row": self.timer.prepare(jax.nn.softmax, logits)}
            for how, sampling in ("", SAMPLING), (" with top-k and top-p", FILTERED):
                timed = self.timer.prepare(verify, binary_tree(rows, nodes), logits, sampling)
                yield f"verify{how}, {nodes} nodes, B={rows}", compared(timed, softmax)

    def attention(self) -> Iterator[Measurement]:
        scale = self.scale
        ways = {"jspec's jnp": "jnp", "XLA's": "xla"}
        if jax.default_backend() == "gpu":
            ways["cuDNN's"] = "cudnn"
        for case in itertools.product(scale.rows, (1, scale.nodes[0]), scale.contexts):
            ours = self.attention_layers(self.backend, *case)
            peers = {name: self.attention_layers(way, *case) for name, way in ways.items()}
            name = "attention, B={}, {} nodes, context {}".format(*case)
            yield name, compared(ours, peers, parts=scale.layers)

    def attention_layers(self, way: str, rows: int, nodes: int, length: int) -> Callable[[], float]:
        """All layers run in one program, so that the host's dispatch doesn't count.

        The peers get their own layout, and a cache no longer than the text.
        """
        mask, size = binary_tree(rows, nodes).mask(), self.head_size
        if way in (self.backend, "jnp"):
            cache = floats(rows, self.kv_heads, max(self.scale.contexts), size)

            def attend(
                queries: jax.Array, cache: tuple, new: jax.Array, *seen: jax.Array
            ) -> jax.Array:
                return tree_attention(queries, new, new, cache, *seen, backend=way)

            rest = floats(rows, nodes, self.kv_heads, size), np.full(rows, length, np.int32), mask
        else:
            cache = floats(rows, length, self.kv_heads, size)
            dense = jnp.concatenate([jnp.ones((rows, nodes, length - nodes), bool), mask], axis=2)

            def attend(queries: jax.Array, cache: tuple, mask: jax.Array | None) -> jax.Array:
                return jax.nn.dot_product_attention(queries, *cache, mask=mask, implementation=way)

            rest = (dense[:, None] if nodes > 1 else None,)

        def layers(queries: jax.Array, caches: list, *rest: jax.Array) -> jax.Array:
            return functools.reduce(lambda x, cache: attend(x, cache, *rest), caches, queries)

        caches = [(cache, cache)] * self.scale.layers
        return self.timer.prepare(layers, floats(rows, nodes, self.heads, size), caches, *rest)

    def products(self) -> Iterator[Measurement]:
        """By an MLP's two shapes of matrix. Several run in a program, as in `attention_layers`."""
        width, hidden = self.scale.sizes["hidden_size"], self.scale.sizes["mlp_size"]
        pair, pairs = [floats(hidden, width), floats(width, hidden)], min(self.scale.layers, 8)

        def prepared(tokens: int, matrices: list, backend: str) -> Callable[[], float]:
            def through(rows: jax.Array, matrices: list) -> jax.Array:
                return functools.reduce(project, with_backend(matrices, backend), rows)

            return self.timer.prepare(through, floats(1, tokens, width), matrices * pairs)

        counts = 1, self.scale.nodes[0], self.scale.pass_sizes[0]
        wide = {tokens: prepared(tokens, pair, "jnp") for tokens in counts}
        for kind, group in QUANTIZED:
            matrices = (quantize_matrix(x, kind, group or x.shape[1]) for x in shapes.filled(pair))
            narrow = jax.device_get(list(matrices))  # so that each use gets a copy of its own
            for tokens in counts:
                peers = {"XLA's": prepared(tokens, narrow, "jnp"), "bfloat16's": wide[tokens]}
                name = f"product with {kind} by {group or 'row'}, {tokens} tokens"
                yield name, compared(prepared(tokens, narrow, self.backend), peers, parts=2 * pairs)

    def experts(self) -> Iterator[Measurement]:
        """One layer of Qwen3-30B-A3B's, with routes at random."""
        count, each, width, size = (4, 2, 64, 64) if self.scale is TINY else (128, 8, 2048, 768)
        stacks = floats(count, 2 * size, width), floats(count, width, size)
        mix, rng = functools.partial(experts.mix, activation="silu"), np.random.default_rng(0)

        def measure(timed: Callable[[], float], chosen: np.ndarray) -> tuple[float, str]:
            taken, read = timed(), len(np.unique(chosen)) * 3 * width * size * 2 / self.read_speed
            return taken, f"{taken / read:.2f} of the read of the chosen experts"

        for tokens in sorted(self.scale.pass_sizes)[::2]:
            chosen = rng.random((tokens, count)).argsort(1)[:, :each].astype(np.int32)
            routed = experts.RoutedTokens(floats(tokens, width), floats(tokens, each), chosen)
            timed = self.timer.prepare(
                functools.partial(mix, backend=self.backend), routed, *stacks
            )
            yield f"experts, {tokens} tokens", functools.partial(measure, timed, chosen)


def compared(
    ours: Callable[[], float], peers: dict[str, Callable[[], float]], parts: int = 1
) -> Callable[[], tuple[float, str]]:
    """Takes the time of one of a program's equal `parts`, and its ratio to each peer's."""

    def measure() -> tuple[float, str]:
        taken = ours()
        return taken / parts, ", ".join(f"{taken / x():.2f} of {name}" for name, x in peers.items())

    return measure


def binary_tree(rows: int, nodes: int) -> jspec.Tree:
    index = np.tile(np.arange(nodes), (rows, 1))
    return jspec.Tree(index, (index - 1) // 2)


PARTS = (
    *("headline", "passes", "packed", "experts", "attention", "products"),
    *("verification", "drafting", "sizes"),
    *("bits", "tokens", "kernels"),  # the checks, which compile as they go
)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*PARTS], help=f"any of {', '.join(PARTS)}")
    parser.add_argument("--tiny", action="store_true", help="a small model, to try the code")
    parser.add_argument("--minutes", type=float, default=15, help="start nothing after this long")
    parser.add_argument("--output", type=Path, default=Path("build/gpu.jsonl"))
    parser.add_argument("--backend", default="pallas", help="such as interpret-mosaic, with --tiny")
    args = parser.parse_args(argv)
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"there is no part {min(unknown)!r}")
    if jax.default_backend() != "gpu" and not (args.tiny and args.backend != "pallas"):
        parser.error("this needs a GPU; --tiny --backend interpret-mosaic runs anywhere")

    scale, failures = TINY if args.tiny else FULL, 0
    timer = Timer(scale.repeats, time.monotonic() + 60 * args.minutes)
    benchmark = Benchmark(scale, args.backend, timer)
    print(common.machine() + ". A tiny model: these times mean nothing." * args.tiny)
    measurements = [(part, *one) for part in args.parts for one in getattr(benchmark, part)()]
    timer.finish_compiling()
    print("\n| what | ms | |\n|---|---|---|")
    for part, name, measure in measurements:
        try:
            timer.require_time()
            taken, remark = measure()
        except TimeoutError:
            taken, remark = "skipped", "out of time"
        except Exception as error:  # the rest are still worth having
            taken, remark, failures = "failed", repr(error), failures + 1
        shown = taken if isinstance(taken, str) else f"{taken:.3f}"
        print(f"| {name} | {shown} | {remark:.200} |", flush=True)
        record = {"part": part, "name": name, "ms": taken, "remark": remark}
        common.append_record(args.output, record | {"machine": common.machine()})
    return 1 if failures else 0


if __name__ == "__main__":
    raise SystemExit(main())
