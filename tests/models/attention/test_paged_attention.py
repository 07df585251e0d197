"""Attention over pages on every path, against dense attention in float64."""

import dataclasses
import functools

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec._internal._operands import TreeOperands
from jspec.cpu import library
from jspec.models import Path, write_cache
from jspec.models.attention.cache import read_cache
from jspec.models.attention.paged import Paged
from jspec.pallas import paged_attention
from jspec.pallas.backends import paged_attention_compiler
from tests import backends
from tests.models.attention.test_attention import Case

KERNELS = [backend for backend in backends.KERNELS if paged_attention_compiler(backend)]
ON_CPU = ["jnp", *[library.CPU_KERNELS] * bool(library.instruction_set())]
NAMES = {"cpu": "jspec_attend", "interpret": "jspec_paged_attention"}


@dataclasses.dataclass
class PagedCase(Case):
    """Row b shares `shares[b][1]` pages with row `shares[b][0]`. The pool is in a random order."""

    page_size: int = 64
    shares: dict = dataclasses.field(default_factory=dict)

    def __post_init__(self):
        super().__post_init__()
        for row, (other, pages) in self.shares.items():
            self.old[:, row, : pages * self.page_size] = self.old[
                :, other, : pages * self.page_size
            ]

    def arguments(self):
        *new, cache, lengths, mask = super().arguments()
        batch, width = len(lengths), self.capacity // self.page_size
        table = 1 + np.random.default_rng(0).permutation(batch * width).reshape(batch, width)

        def pool(leaf):
            pages = np.full(
                (1 + table.size, self.heads, self.page_size, self.size), np.nan, leaf.dtype
            )
            pages[table] = leaf.reshape(batch, self.heads, width, -1, self.size).swapaxes(1, 2)
            return pages

        pools = list(map(pool, cache))
        for row, (other, pages) in self.shares.items():
            table[row, :pages] = table[other, :pages]
        starts = self.page_size * np.arange(width)[None]
        is_unused = starts >= lengths[:, None] + self.earlier
        is_unused |= starts + self.page_size <= lengths[:, None] - (self.window or self.capacity)
        table = np.where(is_unused, 0, table).astype(np.int32)
        return *new, tuple(Paged(pages, table) for pages in pools), lengths, mask


CASES = {
    "samples of one prompt": PagedCase(
        (300, 290, 0, 257), 1, group=4, shares={1: (0, 4), 3: (0, 4)}
    ),
    "two levels of sharing": PagedCase(
        (200, 384, 70, 330, 64, 1), heads=2, shares={1: (0, 1), 3: (1, 4), 4: (0, 1)}
    ),
    "lanes of one prefill, which see more and less of a page": PagedCase(
        (100, 70), shares={1: (0, 2)}
    ),
    "a window behind which pages are gone": PagedCase(
        (300, 320, 3), 9, window=70, shares={1: (0, 4)}
    ),
    "capped, the widest heads": PagedCase((150, 128), size=256, cap=3.0, shares={1: (0, 2)}),
    "more queries than a tile": PagedCase((70, 130), 64, group=3, capacity=192, shares={1: (0, 1)}),
    "drafts of earlier passes": PagedCase((61, 0), nodes=74, earlier=66, capacity=192),
}


def attended(case, backend):
    function, arguments = jax.jit(case.function(backend)), case.arguments()
    text = str(function.trace(*arguments).jaxpr)
    assert (NAMES.get(backend, "jspec_tree_attention") in text) == (backend != "jnp")
    return function(*arguments)


@pytest.mark.parametrize("backend", ON_CPU)
@pytest.mark.parametrize("name", CASES)
def test_on_a_cpu_it_is_dense_attention(name, backend):
    case = dataclasses.replace(CASES[name], dtype="float32")
    case.check(attended(case, backend))


@pytest.mark.parametrize("backend", ON_CPU)
@pytest.mark.parametrize("page_size", [1, 3, 16])
def test_pages_may_have_any_size(page_size, backend):
    shares = {1: (0, 144 // page_size), 2: (0, 144 // page_size)}
    case = PagedCase((170, 144, 150), 7, size=21, capacity=192, earlier=3, dtype="float32")
    for window in None, 40:
        case = dataclasses.replace(case, page_size=page_size, shares=shares, window=window)
        case.check(attended(case, backend))


@pytest.mark.usefixtures("races")
@pytest.mark.parametrize("backend", KERNELS)
@pytest.mark.parametrize("name", CASES)
def test_the_gpu_kernels_are_dense_attention(name, backend):
    CASES[name].check(attended(CASES[name], backend))


@pytest.mark.skipif(len(ON_CPU) == 1, reason="there are no CPU kernels")
def test_sharing_pages_changes_no_bit_on_a_cpu():
    case = dataclasses.replace(CASES["two levels of sharing"], dtype="float32")
    dense = case.function("cpu")(*Case.arguments(case))
    np.testing.assert_array_equal(attended(case, "cpu"), dense)


def test_a_tile_visits_a_shared_page_once():
    table = np.array([[1, 2, 3, 0], [1, 2, 4, 5], [1, 6, 0, 0], [0, 0, 0, 0]], np.int32)
    lengths, queries = np.array([130, 200, 128, 0], np.int32), np.zeros((4, 1, 4, 64))
    operands = TreeOperands(queries, *[None] * 5, np.zeros((4, 4), np.int32), lengths)
    assert paged_attention.rows_in_a_tile(4, 4, 1) == 4
    visits = paged_attention._visits(operands, table, 4)
    assert visits.listed[0, : visits.counts[0]].tolist() == [
        [1, 0, 64, 0b111],
        [2, 64, 64, 0b011],
        [6, 64, 64, 0b100],
        [3, 128, 2, 0b001],
        [4, 128, 64, 0b010],
        [5, 192, 8, 0b010],
    ]


@pytest.mark.parametrize("backend", ["jnp", *KERNELS[:1]])
def test_on_a_mesh_each_device_takes_its_own_heads(backend):
    case = dataclasses.replace(CASES["samples of one prompt"], heads=2)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    *new, cache, lengths, mask = case.arguments()

    def placed(array, *axes):
        return jax.device_put(array, NamedSharding(mesh, P(*axes)))

    new = [placed(array, "data", None, "model") for array in new]
    cache = tuple(
        Paged(placed(one.pages, None, "model"), placed(one.table, "data")) for one in cache
    )
    case.check(jax.jit(case.function(backend))(*new, cache, lengths, mask))


@pytest.mark.parametrize("backend", ON_CPU)
def test_writes_cross_the_edges_of_pages_and_masked_ones_touch_only_page_0(backend):
    rng, table = np.random.default_rng(0), np.array([[3, 1, 0], [2, 4, 5]], np.int32)
    leaf, values = Paged(rng.random((6, 2, 4, 5), "f"), table), rng.random((2, 2, 6, 5), "f")
    nodes, start = np.array([[0, 2, 5], [0, 1, 3]]), np.array([3, 10])
    path, everything = (
        Path(start, nodes, np.array([2, 3]), backend=backend),
        np.tile(np.arange(12), (2, 1)),
    )
    dense = functools.partial(jax.jit(read_cache), slots=everything)
    expected = np.array(dense(leaf))
    expected[0, :, 3:5], expected[1, :, 10:] = values[0][:, [0, 2]], values[1][:, :2]
    written = jax.jit(Path.write)(path, leaf, values)
    np.testing.assert_array_equal(dense(written)[0, :, :8], expected[0, :, :8])
    np.testing.assert_array_equal(dense(written)[1], expected[1])

    whole = jax.jit(write_cache)(leaf, np.array([[2], [5]]) + np.arange(6)[None], values)
    moved = dense(jax.jit(Path.move)(path.replace(start=np.array([2, 5])), whole))
    np.testing.assert_array_equal(moved[0, :, 2:4], values[0][:, [0, 2]])
    np.testing.assert_array_equal(moved[1, :, 5:8], values[1][:, [0, 1, 3]])
