"""The five ops that have kernels, on every backend, against plain loops."""

import functools

import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jspec
from jspec import sgl
from tests import backends
from tests.sgl import reference

pytestmark = pytest.mark.usefixtures("races")
sizes = pytest.mark.parametrize(("batch", "size"), [(2, 1), (3, 11), (1, 256)])


def search(backend, check, size=1):
    examples = 1 if (backend, size) == ("interpret-mosaic", 256) else backends.examples(backend)
    run = given(st.integers(0, 2**20))(lambda seed: check(np.random.default_rng(seed)))
    settings(max_examples=examples)(run)()


def assert_equal(got, expected):
    for ours, theirs in zip(got, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)


def random_parents(rng, size):
    reach = rng.choice([2, size + 1])
    return [-1, *(rng.integers(max(node - reach, 0), node) for node in range(1, size))]


def random_links(rng, batch, size, tokens):
    """Trees in a shuffled order, so that children may precede their parents."""
    pairs = []
    for _ in range(batch):
        label = np.append(0, 1 + rng.permutation(size - 1))
        pairs.append(
            [
                np.where(x < 0, -1, label[x])[np.argsort(label)]
                for x in reference.links(random_parents(rng, size))
            ]
        )
    places = rng.permutation(batch * size).reshape(batch, size)
    return rng.choice(tokens, (batch, size)), places, *np.swapaxes(pairs, 0, 1)


def junk(rng, *shapes):
    return [rng.integers(-99, -9, shape) for shape in shapes]


@backends.every_backend
@sizes
def test_greedy(batch, size, backend):
    def check(rng):
        buffers = junk(rng, batch * size, (batch, 4), batch)
        inputs = (*random_links(rng, batch, size, 2), rng.integers(0, 2, (batch, size)))
        got = sgl.verify_tree_greedy(*buffers, *inputs, backend=backend)
        assert_equal(got, reference.greedy(buffers, *inputs))

    search(backend, check)


@pytest.mark.many_cases
@backends.every_backend
@pytest.mark.parametrize(
    "shape", [(2, 1, 3), (3, 11, 131), (1, 256, 5), (1, 3, 32_000), (1, 3, 50_257), (1, 3, 151_936)]
)
def test_target_only(shape, backend):
    batch, size, vocab_size = shape

    def check(rng):
        likely = [0, vocab_size // 2, vocab_size - 1]
        # Sixteenths add up exactly, so coins often land right on a boundary.
        p, q = np.zeros((2, *shape), np.float32)
        p[..., likely], q[..., likely] = rng.multinomial(16, [0.1, 0.3, 0.6], (2, batch, size)) / 16
        q = q if size > 1 else None
        coins = [np.float32(rng.integers(0, 17, dims) / 16) for dims in ((batch, size), batch)]
        thresholds = rng.choice([1, 1, 0.5, 0], 2)
        buffers, links = (
            junk(rng, batch * size, (batch, 3), batch),
            random_links(rng, batch, size, likely),
        )
        inputs = (*coins, p, q, *thresholds)
        got = sgl.tree_speculative_sampling_target_only(*buffers, *links, *inputs, backend=backend)
        assert_equal(got, reference.target_only(buffers, links, *inputs))

    search(backend, check)


@backends.every_backend
@pytest.mark.parametrize(("legacy_rule", "chosen"), [(False, [-1, 5]), (True, [1, 4])])
@pytest.mark.slow
def test_an_impossible_draft_and_a_coin_on_the_boundary(legacy_rule, chosen, backend):
    """Request 0 offers only tokens of probability 0, and request 1 tokens of 0.25 and 0.75."""
    links = sgl.from_tree(jspec.Tree([[0, 1, 2]] * 2, [[-1, 0, 0]] * 2))
    buffers = np.full(6, -1), np.full((2, 2), -1), np.zeros(2, int)
    coins = np.full((2, 3), 0.25, "f"), np.zeros(2, "f")
    p = np.float32([[[1, 0, 0]] * 3, [[0, 0.25, 0.75]] * 3])
    keywords = {"legacy_rule": True} if legacy_rule else {}
    got = sgl.tree_speculative_sampling_target_only(
        *buffers, *links, *coins, p, None, np.float32([0, 1]), backend=backend, **keywords
    )
    assert got.accept_index[:, 1].tolist() == chosen


def eagle_draft(rng, batch, size, topk):
    """Random choices of N - 1 candidates, with some parents left unselected."""
    depth = 2 + size // topk
    groups = topk * (depth - 1) + 1
    parent_list, selected = np.full((batch, groups), -1), np.zeros((batch, size - 1), int)
    for b in range(batch):
        selected[b] = np.sort(rng.choice(min(groups * topk, 2 * size), size - 1, replace=False))
        for group in range(1, groups):
            earlier = selected[b][selected[b] < group * topk]
            orphaned = not len(earlier) or rng.random() < 0.1
            parent_list[b, group] = groups * topk if orphaned else rng.choice(earlier)
        selected[b] = rng.permutation(selected[b])
    return parent_list, selected, depth


def check_build(rng, batch, size, mode, backend, word=None, spare=0):
    parent_list, selected, depth = eagle_draft(rng, batch, size, 3)
    lengths = rng.permutation(batch) * 2
    trees = [
        reference.tree_of(reference.parents_of(*request[:2], 3), request[2])
        for request in zip(parent_list, selected, lengths, strict=True)
    ]
    masks, positions, first_child, next_sibling = map(np.array, zip(*trees, strict=True))
    if mode == 0:
        blocks = [rng.random((size, length + size)) < 0.5 for length in lengths]
        before = np.concatenate([*(block.ravel() for block in blocks), [True]])
        for block, mask in zip(blocks, masks, strict=True):
            block[:, -size:] = mask
        expected = np.concatenate([*(block.ravel() for block in blocks), [True]])
    elif mode == 1:
        before, expected = rng.random(masks.size) < 0.5, masks.ravel()
    else:
        words = (masks @ (1 << np.arange(size))).astype(
            f"<u{1 if size <= 8 else 2 if size <= 16 else 4}"
        )
        expected = words.ravel().view(word or words.dtype)
        before = ~expected
    tail = rng.integers(0, 2, spare).astype(before.dtype)
    before, expected = np.append(before, tail), np.append(expected, tail)
    buffers = [*junk(rng, batch * size, (batch, size)), *np.full((2, batch, size), -1)]
    got = sgl.build_tree_kernel_efficient(
        parent_list, selected, lengths, before, *buffers, 3, depth, size, mode, backend=backend
    )
    places = np.arange(batch * size).reshape(batch, size)
    assert_equal(got, (expected, positions.ravel(), places, first_child, next_sibling))
    assert got.tree_mask.dtype == before.dtype


@pytest.mark.many_cases
@backends.every_backend
@sizes
def test_build_tree(batch, size, backend):
    search(backend, lambda rng: check_build(rng, batch, size, 1, backend), size)


@pytest.mark.parametrize(
    ("mode", "size", "word"),
    [(0, 11, None), (2, 8, None), (2, 9, None), (2, 32, None), (2, 17, "u1")],
)
def test_mask_modes(mode, size, word):
    search("jnp", lambda rng: check_build(rng, 3, size, mode, "jnp", word))


@pytest.mark.parametrize(("mode", "size", "word"), [(1, 11, None), (2, 9, None), (2, 17, "u1")])
def test_a_mask_larger_than_needed_keeps_its_tail(mode, size, word):
    check_build(np.random.default_rng(0), 3, size, mode, "jnp", word, spare=37)


def test_depth_one_takes_an_empty_parent_list():
    buffers = (np.zeros(9, bool), np.zeros(3, int), *np.full((3, 1, 3), -1))
    built = sgl.build_tree_kernel_efficient_cpu(
        np.zeros((1, 0), int), [[1, 0]], [5], *buffers, 2, 1, 3, 1
    )
    assert built.positions.tolist() == [5, 6, 6]
    assert built.retrive_next_sibling.tolist() == [[-1, 2, -1]]


@pytest.mark.many_cases
@backends.every_backend
@sizes
def test_reconstruct(batch, size, backend):
    def check(rng):
        lengths = rng.integers(0, 99, batch)
        trees = [reference.tree_of(random_parents(rng, size), length) for length in lengths]
        masks, positions, *links = map(np.array, zip(*trees, strict=True))
        buffers = junk(rng, batch * size, *[(batch, size)] * 3)
        op = sgl.reconstruct_indices_from_tree_mask
        oversized = np.append(masks, np.ones(size // 2, bool))
        got = op(oversized, lengths, *buffers, batch, size, backend=backend)
        assert_equal(got, (positions.ravel(), np.arange(batch * size).reshape(batch, size), *links))

    search(backend, check, size)


@pytest.mark.many_cases
@backends.every_backend
@pytest.mark.parametrize("total", [0, 61, 9001])
def test_packbits(total, backend):
    def check(rng):
        starts = np.sort(np.repeat(rng.integers(0, total + 1, 4), [1, 2, 1, 2]))
        places = np.cumsum([1, *((np.diff(starts) + 7) // 8 + rng.integers(0, 2, 5))])
        x, y = rng.random(total) < 0.5, rng.integers(0, 256, total // 8 + 12, np.uint8)
        got = sgl.segment_packbits(x, starts, places, y, 5, backend=backend)
        np.testing.assert_array_equal(got, reference.packbits(x, starts, places, y))

    search(backend, check)


@backends.every_backend
def test_broken_links_end_and_spare_the_other_requests(backend):
    rng = np.random.default_rng(0)
    buffers = [np.int32(x) for x in junk(rng, 16, (4, 6), 4)]
    tokens, target = np.int32([[0] * 4, [0] * 4, [1] * 4, [0] * 4]), np.zeros((4, 4), np.int32)
    places = np.int32([[0, 1, 2, 3], [4, 5, 6, 7], [8, 9, 10, 11], [-1, 99, -16, 16]])
    first_child = np.int32([[1, 2, -1, -1], [1, 0, 0, 0], [1, 1, 1, 1], [1, 77, -9, 0]])
    next_sibling = np.int32([[-1] * 4, [-1] * 4, [2, 2, 1, 1], [55] * 4])
    inputs = (tokens, places, first_child, next_sibling, target)
    got = jax.jit(functools.partial(sgl.verify_tree_greedy, backend=backend))(*buffers, *inputs)
    assert got.predicts[:4].tolist() == [0, 0, 0, buffers[0][3]]
    assert got.predicts[12:].tolist() == buffers[0][12:].tolist()
    assert got.accept_token_num[::2].tolist() == [2, 0]

    def build(parent_list, selected):
        buffers = (np.zeros(18, bool), np.zeros(6, int), *np.full((3, 2, 3), -1))
        return sgl.build_tree_kernel_efficient(
            parent_list, selected, [0, 0], *buffers, 1, 3, 3, 1, backend=backend
        )

    cyclic = jax.jit(build)(np.int32([[-1, 0, 1], [-1, 2, 1]]), np.int32([[0, 1], [1, 2]]))
    assert cyclic.positions[:3].tolist() == [0, 1, 2]


@pytest.mark.slow
def test_trees_convert_both_ways():
    def check(rng):
        tree = jspec.Tree(rng.integers(0, 9, (1, 9)), [random_parents(rng, 9)])
        links = sgl.from_tree(tree)
        assert_equal([link[0] for link in links[2:]], reference.links(np.array(tree.parents[0])))
        back, order = sgl.to_tree(links.candidates, *links[2:])
        assert_equal((back.tokens, back.parents, order[0]), (tree.tokens, tree.parents, range(9)))

        tokens, _, first_child, next_sibling = random_links(rng, 1, 9, 9)
        renumbered, (order,) = jax.device_get(sgl.to_tree(tokens, first_child, next_sibling))
        assert_equal(renumbered.tokens, tokens[:, order])
        for node in range(9):
            theirs = list(reference.children(first_child[0], next_sibling[0], order[node]))
            assert order[renumbered.parents[0] == node].tolist() == theirs

    search("jnp", check)
