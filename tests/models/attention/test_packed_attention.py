"""Every implementation of packed attention, against dense attention in float64 and itself."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec._internal import _device
from jspec.cpu import library
from jspec.models.attention import packed_attention
from jspec.models.attention.packed_attention import IMPLEMENTATIONS, Reach
from jspec.models.attention.tree_attention import quarantine
from jspec.pallas import packed_gpu_work
from tests import gpus, hlo

pytestmark = pytest.mark.usefixtures("races")

TOKENS, RECENT, ROWS, LENGTH, WIDTH = 48, 32, 4, 1150, 2048
# For each implementation: the backend that takes it on any machine, and what only its jaxpr holds.
BACKENDS_AND_SIGNS = {
    "cpu": (library.CPU_KERNELS, "jspec_attend_packed"),
    "hopper": ("interpret-mosaic", "wgmma"),
    "triton": ("interpret", "num_warps"),
    "tpu": ("interpret-tpu", "jspec_packed_attention_tpu"),
    "jnp": ("jnp", None),
}
GPU, TPU = ["hopper", "triton"], ["tpu"]
JNP = ["jnp", "jnp in large rounds"]
ANY_SHAPE = ["cpu", *JNP]
EVERY = [*IMPLEMENTATIONS, "jnp in large rounds"]


@dataclasses.dataclass(frozen=True)
class Way:
    """An implementation, and how to run it here."""

    name: str
    backend: str
    has_wide_pool: bool

    @property
    def is_interpreted(self):
        return self.backend.startswith("interpret")


def runs_here(way):
    name = way.split()[0]
    if name == "cpu":
        return library.instruction_set()
    return IMPLEMENTATIONS[name].serves(BACKENDS_AND_SIGNS[name][0])


def through(ways, slow=()):
    cases = [
        pytest.param(way, marks=[pytest.mark.slow] * (way in slow))
        for way in ways
        if runs_here(way)
    ]
    return pytest.mark.parametrize("way", cases, indirect=True)


@pytest.fixture
def way(request):
    name, *in_large_rounds = request.param.split()
    if in_large_rounds:
        request.getfixturevalue("use_plan")(_device.ACCELERATOR)
    platform = IMPLEMENTATIONS[name].platform
    has_device = platform and IMPLEMENTATIONS[name].serves("pallas")
    backend = "pallas" if has_device else BACKENDS_AND_SIGNS[name][0]
    return Way(name, backend, has_wide_pool=not (platform or in_large_rounds))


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


def padding(row, count=1, slot=7):
    return [(row, -1, [slot], False)] * count


@dataclasses.dataclass
class Text:
    """One text, which each row holds up to its first token of a pass. All other slots hold NaN.

    A row has the same full pages as the one before it, for as many slots as `shared` says.
    """

    dtype: str = "bfloat16"
    window: int | None = None
    cap: float | None = None
    heads: int = 2
    group: int = 3
    size: int = 128
    page_size: int = 64
    shared: tuple = (0, LENGTH, 0, 0)

    def __post_init__(self):
        rng = np.random.default_rng(0)
        self.queries, self.keys, self.values = (
            rng.standard_normal((LENGTH, heads, self.size), "f").astype(jnp.dtype(self.dtype))
            for heads in (self.heads * self.group, self.heads, self.heads)
        )

    @property
    def scale(self):
        return 1.2 * self.size**-0.5

    def arguments(self, way, tokens, wrong=1.0):
        """Wrong nodes and padding hold `wrong`."""
        tokens = tokens + padding(0, TOKENS - len(tokens), slot=-1)
        rows, positions = np.array([token[:2] for token in tokens], np.int32).T
        recent = positions[:, None] - np.arange(RECENT, dtype=np.int32)
        for slots, (_, _, path, _) in zip(recent, tokens, strict=True):
            slots[: len(path)] = path[::-1]

        size, columns = self.page_size, -(-LENGTH // self.page_size)
        table = np.zeros((ROWS, WIDTH), np.int32)
        pages = 1 + np.random.default_rng(1).permutation(ROWS * columns)
        table[:, :columns] = pages.reshape(ROWS, columns)
        starts = [min(positions[(rows == r) & (positions >= 0)], default=0) for r in range(ROWS)]
        for row in range(1, ROWS):
            common = min(self.shared[row], *starts[row - 1 : row + 1]) // size
            table[row, :common] = table[row - 1, :common]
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
        pools = pools if way.has_wide_pool else pools.astype(self.keys.dtype)
        return tuple(pools), Reach(table, rows, positions, recent), *new

    def layer(self, way):
        settings = {"scale": self.scale, "window": self.window, "cap": self.cap}
        return functools.partial(_layer, **settings, backend=way.backend)

    def require_kernel(self, way):
        """That it runs, and no other."""
        program = str(jax.make_jaxpr(self.layer(way))(*self.arguments(way, padding(0))))
        for name, (_, sign) in BACKENDS_AND_SIGNS.items():
            assert sign is None or (sign in program) == (name == way.name)
        assert ("jspec_write_slots" in program) == (way.name == "cpu")

    def attended(self, way, tokens, wrong=1.0):
        """The positions of the text's own tokens, and their results."""
        output, _ = self.layer(way)(*self.arguments(way, tokens, wrong))
        own = [index for index, token in enumerate(tokens) if token[3]]
        return [tokens[index][1] for index in own], np.asarray(output, np.float32)[own]

    def expected(self, position):
        seen = slice(max(position + 1 - (self.window or LENGTH), 0), position + 1)
        keys, values = (np.float64(x[seen]).repeat(self.group, 1) for x in (self.keys, self.values))
        scores = self.scale * np.einsum("hd,shd->hs", np.float64(self.queries[position]), keys)
        weights = np.exp(self.cap * np.tanh(scores / self.cap) if self.cap else scores)
        return np.einsum("hs,shd->hd", weights / weights.sum(1, keepdims=True), values)

    def check(self, positions, output):
        expected = [self.expected(position) for position in positions]
        np.testing.assert_allclose(output, expected, atol=2e-5 if self.dtype == "float32" else 0.03)


@functools.partial(jax.jit, static_argnames=("scale", "window", "cap", "backend"), donate_argnums=0)
def _layer(pools, reach, queries, keys, values, *, backend, **settings):
    new = (keys, values) if backend == library.CPU_KERNELS else quarantine(keys, values)
    pools = tuple(
        packed_attention.write(pool, reach, part, backend)
        for pool, part in zip(pools, new, strict=True)
    )
    return packed_attention.attend(queries, pools, reach, **settings, backend=backend), pools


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
SHARING = [*chain(0, 1100, 1), *tree(1, 1090, 3), *chain(2, 600, 24)]
SIBLINGS = [*chain(0, 1100, 1), *padding(3), *chain(1, 1095, 2), *tree(2, 1120, 2)]
SIBLINGS += chain(3, 1130, 1)
SMALL = Text("float32", size=16)
CASES = {
    "mixed": (Text(), MIXED, EVERY),
    "float32": (SMALL, MIXED, ANY_SHAPE),
    "odd sizes": (Text("float32", 40, heads=1, size=21, page_size=3), MIXED, ANY_SHAPE),
    "a window inside the tree": (Text(window=3, heads=3, group=1), MIXED[:16], EVERY),
    "a window with one older key": (Text(window=RECENT + 1, heads=1), MIXED[:16], EVERY),
    "a window, capped": (Text(window=200, cap=3.0, size=16), MIXED, ANY_SHAPE),
    "capped, wide heads": (Text(cap=3.0, heads=1, group=2, size=256), MIXED[:16], GPU + TPU),
    "shared pages, and a run longer than a tile": (Text(heads=1, group=4), SHARING, GPU + TPU),
    "a window that starts in a later span": (Text("float16", 300, None, 1, 9, 64), SHARING, GPU),
    "recent keys that go round the ring": (Text(heads=8, group=1), tree(1, 40, 2), GPU),
    "blocks that different rows fetch, in two steps of heads": (
        Text("float32", heads=2, group=8, size=512, shared=(0, LENGTH, 600, LENGTH)),
        SIBLINGS,
        TPU,
    ),
    "windows that start sooner and later than a neighbour's": (
        Text("float32", window=700, heads=1, shared=(0, LENGTH, LENGTH, LENGTH)),
        SIBLINGS,
        TPU,
    ),
}


@pytest.mark.parametrize(
    ("way", "case"),
    [
        pytest.param(way, case, marks=[pytest.mark.slow] * (way in GPU + TPU and case != "mixed"))
        for way in filter(runs_here, EVERY)
        for case in CASES
        if way in CASES[case][2]
    ],
    indirect=["way"],
)
def test_it_is_dense_attention_whatever_hidden_slots_hold(way, case):
    text, tokens, _ = CASES[case]
    text.require_kernel(way)
    text.check(*text.attended(way, tokens, wrong=np.inf))


def finest(way, **settings):
    """A text in the widest type that `way` takes, where a change of order shows soonest."""
    return Text("bfloat16" if way.name in GPU else "float32", heads=1, **settings)


@pytest.mark.usefixtures("rows_alike")
@pytest.mark.parametrize("window", [None, 541])
@through(EVERY, slow=[*GPU, *TPU, JNP[1]])
def test_a_token_has_the_same_bits_in_a_step_a_tree_and_a_prefill(way, window, request):
    """The older keys begin, they enter a new block, and the window leaves one."""
    if not way.is_interpreted:
        request.getfixturevalue("optimized")
    text = Text(window=window, heads=1) if window else finest(way)
    text.require_kernel(way)
    depth = 9 if way.is_interpreted else 24
    for start in (1050,) if window else (28, 1050):
        _, prefilled = text.attended(way, chain(0, start, depth))
        _, in_tree = text.attended(way, chain(0, 700, 1) + tree(1, start, depth))
        np.testing.assert_array_equal(in_tree[1:], prefilled)
        for first in range(1, depth - 6, 8):
            steps = [token for row in range(4) for token in chain(row, start + first + 2 * row, 1)]
            _, as_steps = text.attended(way, padding(0, 4 + first) + steps)
            np.testing.assert_array_equal(as_steps, prefilled[first : first + 8 : 2])


@through(EVERY, slow=GPU + TPU)
def test_a_broken_token_spoils_only_those_after_it(way):
    text, tokens = finest(way), chain(0, 100, 6 if way.name == "hopper" else TOKENS)
    _, sound = text.attended(way, tokens)
    text.values[104, :, 5] = np.inf
    _, output = text.attended(way, tokens)
    np.testing.assert_array_equal(output[:4], sound[:4])
    assert not np.isfinite(output[4:]).all((1, 2)).any()


@through(EVERY, slow=GPU + TPU)
def test_padding_writes_nothing_and_comes_out_as_zeros(way):
    text = finest(way)
    pools, reach, *new = text.arguments(way, chain(1, 90, 1), wrong=np.inf)
    reach = reach.replace(positions=np.full(TOKENS, -1, np.int32))
    output, written = text.layer(way)(pools, reach, *new)
    np.testing.assert_array_equal(np.float32(written), np.float32(pools))
    assert way.name == "cpu" or not np.float32(output).any()


@through(["triton"])
@pytest.mark.usefixtures("retraced")
@pytest.mark.slow
def test_many_spans_of_growing_length_merge(way, monkeypatch):
    monkeypatch.setattr(packed_gpu_work, "_SHORTEST_SPAN", 1)
    monkeypatch.setattr(packed_gpu_work, "_SPANS_IN_A_DOUBLING", 4)
    text = Text(heads=1, group=5, size=64)
    text.require_kernel(way)
    text.check(*text.attended(way, SHARING))


@through(["cpu", "jnp"])
def test_a_path_moves_across_pages_and_over_its_own_sources(way):
    pool = np.random.default_rng(0).random((6, 2, 4, 5), "f")
    table = np.array([[3, 1, 0], [2, 4, 5]], np.int32)
    moves = np.array([[1, 4, 3], [1, 5, 4], [1, 9, 5], [0, 99, -1], [0, 2, 2], [0, 6, 3]])
    expected = pool.copy()
    for row, source, target in moves[moves[:, 2] >= 0]:
        moved = pool[table[row, source // 4], :, source % 4]
        expected[table[row, target // 4], :, target % 4] = moved
    move = functools.partial(packed_attention.move, backend=way.backend)
    program = str(jax.make_jaxpr(move)(pool, table, *moves.T))
    assert ("jspec_move_slots" in program) == (way.name == "cpu")
    np.testing.assert_array_equal(move(pool, table, *moves.T), expected)


@pytest.mark.slow
@through(ANY_SHAPE)  # tests/pallas/test_step_cost.py has the other devices
@pytest.mark.usefixtures("optimized")
def test_the_pool_is_never_copied(way):
    pools, reach, *new = SMALL.arguments(way, MIXED)
    pools = (jax.ShapeDtypeStruct((5001, *pools[0].shape[1:]), np.float32),) * 2
    layer = jax.jit(SMALL.layer(way), donate_argnums=0)
    path = reach.table, reach.rows, reach.recent[:, 0], reach.positions
    move = jax.jit(functools.partial(packed_attention.move, backend=way.backend), donate_argnums=0)
    for lowered in layer.lower(pools, reach, *new), move.lower(pools[0], *path):
        memory = lowered.compile().memory_analysis()
        assert memory.temp_size_in_bytes < 4 * pools[0].size / 2
        assert memory.alias_size_in_bytes >= 4 * pools[0].size


@through([*JNP, "triton", "tpu"], slow=GPU + TPU)  # Hopper's interpreter takes one device
def test_on_a_mesh_each_device_takes_its_own_heads(way):
    if way.backend == "pallas":
        pytest.skip("the mesh is of CPU devices")
    devices = jax.devices("cpu")[: 2 if way.name == "tpu" else 4]
    text, mesh = Text(heads=4, group=2), Mesh(np.reshape(devices, (2, -1)), ("model", "data"))
    pools, reach, *new = text.arguments(way, chain(0, 600, 3))
    pools, new = jax.device_put((pools, new), NamedSharding(mesh, P(None, mesh.axis_names)))
    path = reach.table, reach.rows, reach.recent[:, 0], reach.positions
    lowered = jax.jit(text.layer(way)).lower(pools, reach, *new)
    assert ("manual_computation" in lowered.as_text()) == way.is_interpreted
    layer = lowered.compile()
    for compiled in layer, packed_attention.move.lower(pools[0], *path, way.backend).compile():
        opcodes = {
            one.opcode for body in hlo.Program(compiled).computations.values() for one in body
        }
        assert not [name for name in opcodes if name.startswith(("all-", "collective"))]
    text.check(range(600, 603), np.float32(layer(pools, reach, *new)[0])[:3])


@through(TPU)
def test_the_interpreter_refuses_a_mesh_that_leaves_it_no_thread(way):
    if not way.is_interpreted:
        pytest.skip("there is a TPU")
    text = Text(heads=4)
    with jax.set_mesh(Mesh(jax.devices(), ("model",))), pytest.raises(ValueError, match="can hang"):
        jax.eval_shape(text.layer(way), *text.arguments(way, padding(0)))


@pytest.mark.parametrize("field", ["table", "rows", "recent"])
@through(["cpu"])
def test_places_outside_the_pool_are_refused(way, field):
    pools, reach, queries, keys, _ = SMALL.arguments(way, MIXED)
    reach = reach.replace(**{field: getattr(reach, field) + 10**6})
    settings = {"scale": 1.0, "window": None, "cap": None, "backend": way.backend}
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="don't fit"):
        packed_attention.attend(queries, pools, reach, **settings).block_until_ready()
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match="don't fit"):
        packed_attention.write(pools[0], reach, keys, way.backend).block_until_ready()


@pytest.mark.parametrize(
    ("changes", "has_kernel"),
    [
        ({}, True),
        ({"dtype": jnp.float32, "size": 256, "tokens": 5}, True),
        ({"size": 64}, False),
        ({"dtype": jnp.float16}, False),
        ({"width": 4097}, False),
        ({"group": 17}, False),
        ({"device": "TPU v3"}, False),
    ],
    ids=str,
)
def test_on_a_tpu_auto_takes_the_kernel_for_what_it_covers(changes, has_kernel):
    def lowered(device=gpus.TPU, dtype=jnp.bfloat16, size=128, tokens=256, group=4, width=4096):
        settings = {"scale": 0.1, "window": 1000, "cap": 30.0, "backend": "auto"}
        queries = jax.ShapeDtypeStruct((tokens, 2 * group, size), dtype)
        pools = (jax.ShapeDtypeStruct((1000, 2, 64, size), dtype),) * 2
        places = (np.zeros(x, np.int32) for x in ((8, width), tokens, tokens, (tokens, 40)))
        attend = functools.partial(packed_attention.attend, **settings)
        return gpus.lowered(device, attend, queries, pools, Reach(*places))

    assert ("tpu_custom_call" in lowered(**changes)) == has_kernel
