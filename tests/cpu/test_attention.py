"""The kernels of an attention layer and their twins, against NumPy."""

import dataclasses

import jax
import numpy as np
import pytest

from jspec.models import Path
from jspec.models.config import Rope
from jspec.models.layers import rope
from jspec.models.layers.attention_layer import Attention
from jspec.models.weights import packing
from tests import tiny
from tests.models.attention.test_attention import Case

CASES = {
    "one node, ragged and empty rows": Case((0, 1, 64, 200), nodes=1, group=1, heads=3),
    "more queries than share a reading": Case((70,), nodes=64, group=3, capacity=70, size=16),
    "an odd head size": Case((33, 5), size=21, heads=2, capacity=40),
    "a window inside the prefix": Case((300, 90, 3), nodes=9, window=70, size=80),
    "a window inside the tree": Case((130,), nodes=12, window=3, group=1, size=4),
    "capped, and wide": Case((150,), heads=2, size=256, cap=3.0),
    "drafts of earlier passes": Case((61, 0), nodes=74, earlier=66, capacity=140, window=50),
}


def run(backend, kernel, function, *arguments):
    traced = jax.jit(function).trace(*arguments)
    assert (kernel in str(traced.jaxpr)) == (backend != "jnp")
    return jax.device_get(traced.lower().compile()(*arguments))


def attended(backend, case, *arguments):
    return run(backend, "jspec_attend", case.function(backend), *arguments)


@pytest.mark.parametrize("name", CASES)
def test_attention_is_dense_attention(backend, name):
    case = dataclasses.replace(CASES[name], dtype="float32")
    case.check(attended(backend, case, *case.arguments()))


def test_a_node_that_sees_nothing_gets_zeros(backend):
    case = Case((0,), capacity=64, dtype="float32")
    case.mask[0, -1] = False
    np.testing.assert_array_equal(attended(backend, case, *case.arguments())[0, -1], 0)


def test_a_broken_node_spoils_only_the_nodes_that_see_it(backend):
    case = Case((70,), nodes=8, capacity=128, dtype="float32")
    queries, keys, values, *rest = case.arguments()
    values[0, 2, 0, 5], keys[0, 5] = np.inf, np.nan
    output = attended(backend, case, queries, keys, values, *rest)[0]
    spoiled = case.mask[0, :, 2] | case.mask[0, :, 5]
    assert not spoiled.all() and (np.isfinite(output).all((1, 2)) == ~spoiled).all()
    np.testing.assert_allclose(output[~spoiled], case.expected()[0, ~spoiled], atol=2e-5)


@pytest.mark.parametrize("window", [None, 30])
def test_a_nodes_bits_are_the_same_with_its_ancestors_in_the_cache(instruction_set, window):
    case = Case((45,), nodes=20, capacity=80, dtype="float32", window=window)
    queries, keys, values, cache, lengths, mask = case.arguments()
    in_tree = attended("cpu", case, queries, keys, values, cache, lengths, mask)[:, -1:]
    above = np.flatnonzero(mask[0, -1])[:-1]
    for leaf, new in zip(cache, (keys, values), strict=True):
        leaf[0, :, 45 : 45 + len(above)] = new[0, above].swapaxes(0, 1)
    last = (array[:, -1:] for array in (queries, keys, values))
    alone = attended("cpu", case, *last, cache, lengths + len(above), mask[:, :1, :1])
    np.testing.assert_array_equal(in_tree, alone)


@pytest.mark.parametrize(
    ("size", "angles", "normed"), [(64, 32, False), (22, 5, True), (8, 0, True)]
)
def test_heads_are_split_normed_and_rotated(backend, size, angles, normed):
    sizes = {"heads": 6, "kv_heads": 2, "head_size": size, "qk_norm": normed, "norm_offset": 1.0}
    layer = tiny.perturbed(Attention(dataclasses.replace(tiny.decoder().config, **sizes)), 0.3)
    rng, positions = np.random.default_rng(0), np.array([[0, 7, 7], [3, 4, 90]])
    x, frequencies = rng.standard_normal((2, 3, 16), "f"), rng.random(angles, "f")
    rotation = rope.rotation(Rope(tuple(frequencies)), positions) if angles else None
    used = jax.tree.map(lambda leaf: leaf, layer)
    if backend != "jnp":
        used.qkv = packing.pack(used.qkv)
    queries, _, (keys, values) = run(
        backend, "jspec_split_heads", Attention.project, used, x, rotation
    )

    def placed(heads, norm):
        if normed:
            heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + 1e-6)
            heads = heads * (np.asarray(norm.weight) + 1)
        first, second, rest = np.split(heads, [angles, 2 * angles], -1)
        turned = (first + 1j * second) * np.exp(1j * positions[..., None, None] * frequencies)
        return np.concatenate([turned.real, turned.imag, rest], -1)

    groups = (np.float64(x) @ np.asarray(layer.qkv.weight).T).reshape(2, 3, 2, 5, size)
    expected = placed(groups[:, :, :, :3].reshape(2, 3, 6, size), layer.q_norm)
    np.testing.assert_allclose(queries, expected, atol=5e-5)
    np.testing.assert_allclose(keys, placed(groups[:, :, :, 3], layer.k_norm), atol=5e-5)
    np.testing.assert_allclose(values, groups[:, :, :, 4], atol=1e-5)


def test_a_path_is_written_or_moved_and_nothing_past_the_end(backend):
    rng = np.random.default_rng(0)
    leaf, values = rng.standard_normal((3, 2, 12, 5), "f"), rng.standard_normal((3, 2, 6, 5), "f")
    nodes = np.array([[0, 2, 5], [0, 1, 3], [0, 4, 5]])
    path = Path(np.array([1, 4, 10]), nodes, np.array([3, 0, 3]), backend=backend)
    expected = leaf.copy()
    expected[0, :, 1:4], expected[2, :, 10:] = values[0][:, [0, 2, 5]], values[2][:, [0, 4]]
    np.testing.assert_array_equal(
        run(backend, "jspec_write_path", Path.write, path, leaf, values), expected
    )
    moved = run(backend, "jspec_write_path", Path.move, path, leaf)
    np.testing.assert_array_equal(moved[0, :, :4], leaf[0][:, [0, 1, 3, 6]])
    np.testing.assert_array_equal(moved[1, :, :4], leaf[1, :, :4])
