"""`tree_attention` on every path, against dense attention in float64."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec import Tree
from jspec._internal import _device
from jspec.models import tree_attention
from jspec.models.attention import portable_attention
from jspec.pallas.backends import runs_attention
from tests import backends, gpus

KERNELS = [backend for backend in backends.KERNELS if runs_attention(backend)]
needs_the_kernel = pytest.mark.skipif(not KERNELS, reason="this JAX is too old for the kernel")


@dataclasses.dataclass
class Case:
    lengths: tuple
    nodes: int = 5
    heads: int = 1
    group: int = 2
    size: int = 64
    capacity: int = 384
    earlier: int = 0  # of the nodes, those that are already in the cache
    dtype: str = "bfloat16"
    layout: str = "BHSD"
    window: int | None = None
    cap: float | None = None
    seed: int = 0

    def __post_init__(self):
        rng, batch = np.random.default_rng(self.seed), len(self.lengths)

        def normal(*shape):
            values = rng.standard_normal((batch, *shape, self.size))
            return values.astype(jnp.dtype(self.dtype)).astype(np.float64)

        self.queries = 2 * normal(self.nodes, self.heads * self.group)
        self.new = normal(2, self.nodes, self.heads).swapaxes(0, 1)
        self.old = normal(2, self.capacity, self.heads).swapaxes(0, 1)
        self.mask = np.tile(np.eye(self.nodes, dtype=bool), (batch, 1, 1))
        for row in self.mask:
            for node in range(1, self.nodes):
                row[node] |= row[max(node - rng.integers(1, 4), 0)]

    def expected(self):
        output = np.zeros_like(self.queries)
        for b, node in np.ndindex(*output.shape[:2]):
            seen = [self.old[:, b, : self.lengths[b]], self.new[:, b, self.mask[b, node]]]
            keys, values = np.concatenate(seen, 1)[:, -(self.window or 10**9) :].repeat(
                self.group, 2
            )
            scores = np.einsum("nd,snd->ns", self.queries[b, node], keys) / self.size**0.5
            scores = scores if self.cap is None else self.cap * np.tanh(scores / self.cap)
            weights = np.exp(scores - scores.max(1, keepdims=True))
            output[b, node] = np.einsum(
                "ns,snd->nd", weights / weights.sum(1, keepdims=True), values
            )
        return output[:, self.earlier :]

    def arguments(self):
        cache, first = self.old.copy(), self.earlier
        for b, length in enumerate(self.lengths):
            cache[:, b, length:] = np.nan
            cache[:, b, length : length + first] = self.new[:, b, :first]
        cache = cache if self.layout == "BSHD" else cache.swapaxes(2, 3)
        floats = (self.queries[:, first:], *self.new[:, :, first:], tuple(cache))
        floats = jax.tree.map(lambda x: x.astype(jnp.dtype(self.dtype)), floats)
        return *floats, np.array(self.lengths, np.int32), self.mask[:, first:]

    def function(self, backend):
        options = {"window": self.window, "cap": self.cap, "layout": self.layout}
        return functools.partial(tree_attention, **options, backend=backend)

    def check(self, output):
        tolerance = {"float32": 2e-5, "float16": 4e-3, "bfloat16": 3e-2}[self.dtype]
        np.testing.assert_allclose(np.float64(output), self.expected(), atol=tolerance)


def runs_the_kernel(function, *arguments):
    return "jspec_tree_attention" in str(jax.make_jaxpr(function)(*arguments))


KERNEL_CASES = {
    "one node, ragged and empty rows": Case((0, 1, 64, 200), nodes=1, group=4, size=128),
    "a full cache, round the ring": Case((896,), capacity=896, size=128, dtype="float16"),
    "64 nodes in three tiles": Case((70,), nodes=64, group=3, capacity=128),
    "a window inside a block": Case((300, 90, 3), nodes=9, window=70),
    "a window inside the tree": Case((130,), nodes=12, window=3, group=1),
    "capped, the widest heads": Case((150,), heads=2, size=256, cap=3.0, layout="BSHD"),
    "one share, of the widest heads": Case((100,), size=256, capacity=128, dtype="float16"),
    "drafts of earlier passes": Case((61, 0), nodes=74, earlier=66, capacity=192),
}


@needs_the_kernel
@pytest.mark.usefixtures("races")
@pytest.mark.parametrize("name", KERNEL_CASES)
@pytest.mark.usefixtures("retraced")
def test_the_kernel_is_dense_attention(name, monkeypatch):
    if name == "a full cache, round the ring":
        monkeypatch.setattr("jspec.pallas.attention._MAX_SPLITS", 2)
    case = KERNEL_CASES[name]
    for backend in KERNELS:
        assert runs_the_kernel(case.function(backend), *case.arguments())
        case.check(case.function(backend)(*case.arguments()))


@pytest.mark.parametrize("backend", ["jnp", *KERNELS])
def test_a_broken_node_spoils_only_the_nodes_that_see_it(backend):
    case = Case((70,), nodes=8, capacity=128)
    queries, keys, values, *rest = case.arguments()
    values[0, 2, 0, 5], keys[0, 5] = np.inf, np.nan
    output = np.float64(case.function(backend)(queries, keys, values, *rest))
    spoiled = case.mask[0, :, 2] | case.mask[0, :, 5]
    assert 0 < spoiled.sum() < 6 and np.isnan(output[0, spoiled]).all()
    np.testing.assert_allclose(output[0, ~spoiled], case.expected()[0, ~spoiled], atol=3e-2)


@pytest.mark.parametrize("backend", ["jnp", *KERNELS])
@pytest.mark.usefixtures("retraced")
def test_under_a_mesh_each_device_takes_its_own_rows_and_heads(backend, monkeypatch):
    def one_devices_kernel(build, operands, visits, blocks, settings, interpret):
        """The interpreter can't run on several."""
        parts.append(operands.keys.shape)
        return portable_attention.attend(operands, settings, short=True)

    parts, case = [], Case((100, 7), heads=2, capacity=192)
    monkeypatch.setattr("jspec.pallas.attention.split_kv", one_devices_kernel)
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))
    new, cache, rows = P("data", None, "model"), P("data", "model"), P("data")
    specs = (new, new, new, (cache, cache), rows, rows)
    placed = jax.device_put(
        case.arguments(), jax.tree.map(functools.partial(NamedSharding, mesh), specs)
    )
    program = jax.jit(case.function(backend)).lower(*placed).compile()
    assert "all-gather" not in program.as_text()
    assert parts == [(1, 1, 192, 64)] * (backend != "jnp")
    case.check(program(*placed))


@pytest.mark.parametrize(
    ("way", "device", "shape"),
    [
        ("_over_one_chunk", _device.CPU, {"capacity": 90, "window": 9}),
        ("_over_filled_chunks", _device.CPU, {"capacity": 301, "window": 140, "earlier": 2}),
        ("_over_all_chunks", _device.ACCELERATOR, {"window": 140, "cap": 2.0}),
        ("_over_all_chunks", _device.ACCELERATOR, {"layout": "BSHD", "earlier": 3}),
        ("_over_filled_chunks", _device.ACCELERATOR, {"nodes": 65, "layout": "BSHD"}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
@pytest.mark.usefixtures("retraced")
def test_each_jnp_path_is_dense_attention(way, device, shape, use_plan, monkeypatch):
    use_plan(device)
    taken, real = [], getattr(portable_attention, way)
    monkeypatch.setattr(portable_attention, way, lambda *args: taken.append(way) or real(*args))
    longest = shape.get("capacity", Case.capacity) - shape.get("earlier", 0)
    lengths = st.integers(0, longest) | st.sampled_from([0, min(128, longest), longest])

    @settings(max_examples=12)
    @given(st.tuples(lengths, lengths), st.integers(0, 99))
    def check(lengths, seed):
        case = Case(lengths, heads=2, size=8, dtype="float32", seed=seed, **shape)
        case.check(case.function("jnp")(*case.arguments()))

    check()
    assert taken


@needs_the_kernel
def test_only_hopper_takes_the_kernel_and_only_for_what_it_covers():
    def has_kernel(gpu, **shape):
        case = Case((5,), **shape)
        return "jspec_tree_attention" in gpus.lowered(gpu, case.function("auto"), *case.arguments())

    assert has_kernel("H100") and not has_kernel("A100") and not has_kernel("B200")
    for shape in ({"dtype": "float32"}, {"size": 96}, {"nodes": 65}, {"capacity": 100}):
        assert not has_kernel("H100", **shape), shape


@needs_the_kernel
def test_the_kernel_lowers_under_vmap_and_shard_map():
    case = Case((5,))

    @functools.partial(jax.shard_map, in_specs=P(), out_specs=P("x"))
    def nested(*arguments):
        return jax.vmap(case.function("auto"))(*jax.lax.pcast(arguments, "x", to="varying"))

    stacked = jax.tree.map(lambda x: np.stack([x, x]), case.arguments())
    assert "jspec_tree_attention" in gpus.lowered("H100", nested, *stacked)


def test_with_no_cache_it_is_jaxs_own_attention_and_has_its_gradient():
    queries, keys, values, *_ = Case((0,), heads=2, size=8, dtype="float32").arguments()
    mask = Tree.chain(np.zeros((1, 5), int)).mask()

    def ours(*floats):
        return (tree_attention(*floats, None, None, mask) ** 2).sum()

    def theirs(*floats):
        return (jax.nn.dot_product_attention(*floats, is_causal=True) ** 2).sum()

    with jax.numpy_rank_promotion("allow"):
        got, expected = (
            jax.jit(jax.grad(f, (0, 1, 2)))(queries, keys, values) for f in (ours, theirs)
        )
    for pair in zip(got, expected, strict=True):
        np.testing.assert_allclose(*pair, atol=1e-4)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layout": "SBHD"}, "layout must be"),
        ({"layout": "BSHD"}, "cache must be keys and values of layout BSHD"),
        ({"queries": np.zeros((1, 5, 3, 64))}, "a multiple of 2"),
        ({"keys": np.zeros((1, 5, 64))}, r"\[B, T, H, D\]"),
        ({"tree_mask": np.ones((1, 5, 4))}, r"tree_mask must be \[1, 5, 5\]"),
        ({"prefix_lengths": [385]}, "from 0 to the cache's 384 slots"),
        ({"window": 0}, "window"),
        ({"cap": 0}, "cap"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    names = ("queries", "keys", "values", "cache", "prefix_lengths", "tree_mask")
    with pytest.raises(ValueError, match=message):
        tree_attention(**dict(zip(names, Case((5,), heads=2).arguments(), strict=True)) | changes)
