"""The tuner against a simulated device and drafter, so that no real clock is involved."""

import numpy as np
import pytest

from jspec.text import tuning

COST = {1: 1.0, 2: 1.15, 4: 1.3, 8: 1.5, 16: 2.1, 32: 3.8}


@pytest.fixture(autouse=True)
def on_a_cpu(monkeypatch):
    monkeypatch.setattr(tuning, "free_tokens", lambda: 8)


def simulate(acceptance, rows=1, cost=COST, compile_seconds=0):
    """Runs two steps for each entry of `acceptance`. Returns the speed-up and the sizes used."""
    rng = np.random.default_rng(0)
    tuner = tuning.Tuner(tuning.Costs(rows, tuning.sizes_for(rows, 32)))
    tokens, seconds, used = 0, 0.0, []
    for chance in acceptance:
        size = tuner.choose(set(used), compile_seconds, 0.0)
        kept = np.minimum(rng.geometric(1 - chance, 2 * rows), size)
        paths = np.where(np.arange(size) < kept[:, None], np.arange(size), -1)
        elapsed = 2 * cost[size] * rng.uniform(0.9, 1.1)
        tuner.record(elapsed, 2, paths)
        tokens, seconds = tokens + kept.sum() / rows, seconds + elapsed
        used.append(size)
    return tokens / seconds, used


@pytest.mark.parametrize("chance", [0.0, 0.1, 0.4, 0.7, 0.97])
def test_it_comes_close_to_the_best_fixed_size(chance):
    best = max(sum(chance**n for n in range(size)) / cost for size, cost in COST.items())
    assert simulate([chance] * 600)[0] > 0.93 * best


def test_a_useless_drafter_and_a_large_batch_cost_almost_nothing():
    assert simulate([0.0] * 400)[0] > 0.97
    assert simulate([0.4] * 400, rows=32, cost={1: 1.0, 2: 1.9})[0] > 0.97


def test_it_returns_to_drafts_when_they_become_good():
    _, used = simulate([0.0] * 200 + [0.9] * 200)
    assert np.median(used[100:200]) == 1 and min(used[-50:]) >= 8


def test_a_short_call_compiles_one_size_and_a_long_one_more():
    assert set(simulate([0.0] * 20, compile_seconds=40)[1]) == {8}
    assert np.median(simulate([0.0] * 400, compile_seconds=40)[1]) == 1


def test_it_finds_out_when_plain_decoding_is_cheaper_than_guessed():
    dear_trees = {1: 1.0, 2: 1.45, 4: 1.5, 8: 1.7, 16: 2.6, 32: 4.5}
    assert simulate([0.2] * 300, cost=dear_trees)[0] > 0.96


@pytest.mark.parametrize(
    ("text", "length"),
    [([5], 0), ([5, 6], 0), ([5, 5], 1), ([5, 6, 7, 6], 1), ([5, 6, 7, 5, 6], 2), ([5, 5, 5], 2)],
)
def test_repeat_length(text, length):
    assert tuning.repeat_length(text) == length
