import functools

import jax
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jspec import sgl

B, WIDTH = 4, 17


def seeded(test):
    return settings(max_examples=20)(given(seed=st.integers(0, 2**20))(test))


@functools.cache
def jitted(op, static):
    return jax.jit(op, static_argnums=static)


def check(op, *arguments, expected):
    static = tuple(n for n, value in enumerate(arguments) if isinstance(value, int))
    for run in (op, jitted(op, static)):
        np.testing.assert_array_equal(run(*arguments), expected)


def random_pool(seed):
    rng = np.random.default_rng(seed)
    return rng, rng.permutation(6)[:B], rng.integers(1, 999, (6, WIDTH))


@seeded
def test_spans_are_assigned_and_read_back(seed):
    rng, rows, pool = random_pool(seed)
    start, end = np.sort(rng.integers(0, WIDTH + 1, (2, B)), axis=0)
    end[seed % B] = start[seed % B]
    slots = 1000 + np.arange(B * WIDTH)
    assigned, joined, at = pool.copy(), slots.copy(), 0
    for row, first, last in zip(rows, start, end, strict=True):
        assigned[row, first:last] = slots[at : at + last - first]
        joined[at : at + last - first] = pool[row, first:last]
        at += last - first
    check(sgl.assign_req_to_token_pool_cpu, rows, pool, start, end, slots, WIDTH, expected=assigned)
    check(sgl.assign_extend_cache_locs_cpu, rows, pool, start, end, slots, WIDTH, expected=joined)


@seeded
def test_draft_slots_and_metadata(seed):
    rng, rows, pool = random_pool(seed)
    lengths = rng.integers(0, WIDTH - 5, B)
    slots, lines = [], np.zeros((B, 2, WIDTH), int)
    for b, (row, length) in enumerate(zip(pool[rows], lengths, strict=True)):
        slots += list(row[length : length + 6])
        for j in range(2):
            lines[b, j, : length + 3] = [*row[:length], *row[length + 3 * j :][:3]]
    op = sgl.assign_draft_cache_locs_contiguous_cpu
    check(op, rows, pool, lengths, np.zeros(B * 6, int), WIDTH, 2, 3, expected=slots)
    op = sgl.build_draft_decode_metadata_cpu
    check(op, pool, rows, lengths, 2, 3, WIDTH, expected=lines.reshape(-1, WIDTH))


@seeded
def test_bonus_tokens_and_accepted_slots(seed):
    rng = np.random.default_rng(seed)
    tokens, lengths = rng.integers(0, 99, B * 3), rng.integers(1, 4, B)
    bonus = [tokens[3 * b + lengths[b] - 1] for b in range(B)]
    check(sgl.fill_bonus_tokens_cpu, tokens, lengths, np.zeros(B, int), 3, expected=bonus)

    index = np.where(rng.random((B, 3)) < 0.5, -1, rng.integers(0, B * 3, (B, 3)))
    kept = [tokens[place] for place in index.ravel() if place != -1]
    old = -np.arange(B * 3)
    check(
        sgl.fill_accept_out_cache_loc_cpu, index, tokens, old, expected=[*kept, *old[len(kept) :]]
    )


@seeded
def test_rotate(seed):
    rng = np.random.default_rng(seed)
    lengths, order = rng.integers(0, 5, B), rng.permutation(B)
    starts = (np.cumsum(lengths) - lengths + 1)[order]
    lengths, ids, new = lengths[order], np.arange(20), 100 + np.arange(B)
    for selected in (None, starts + rng.integers(0, np.maximum(lengths, 1))):
        expected = ids.copy()
        for b, (start, length) in enumerate(zip(starts, lengths, strict=True)):
            if length:
                expected[start : start + length - 1] = ids[start + 1 : start + length]
                expected[start + length - 1 if selected is None else selected[b]] = new[b]
        check(sgl.rotate_input_ids_cpu, ids, starts, lengths, new, selected, expected=expected)


def test_under_jit_wild_indices_touch_no_other_request():
    pool, slots = np.zeros((3, 4), int), np.arange(1, 13)
    assign = jitted(sgl.assign_req_to_token_pool, 5)
    got = assign(np.array([0, -1, 9]), pool, np.array([2, 0, 0]), np.array([6, 2, 2]), slots, 4)
    assert got.tolist() == [[0, 0, 1, 2], [0] * 4, [0] * 4]
    bonus = jitted(sgl.fill_bonus_tokens, 3)(slots, np.array([0, 5, 2]), np.full(3, -1), 4)
    assert bonus.tolist() == [-1, -1, 10]
    rotate = jitted(sgl.rotate_input_ids, ())
    got = rotate(slots[:4], np.array([0, 2]), np.array([2, 2]), np.array([7, 8]), np.array([2, 3]))
    assert got.tolist() == [2, 2, 4, 8]


def test_a_donated_pool_is_updated_in_place():
    pool = jax.numpy.zeros((2, 4), int)
    address = pool.unsafe_buffer_pointer()
    assign = jax.jit(sgl.assign_req_to_token_pool, static_argnums=5, donate_argnums=1)
    one = np.array([1])
    assert assign(one, pool, one, one + 1, one, 4).unsafe_buffer_pointer() == address
