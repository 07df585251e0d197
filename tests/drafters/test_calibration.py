"""Rough chances become the rates at which guesses are accepted."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import Sampling, Tree
from jspec.drafters import Context, Draft
from jspec.drafters.calibration import Calibration
from jspec.sampling import per_row

ROWS = 64
ONES = np.ones(ROWS, np.int32)


@jax.jit
def pooled(calibration, tokens, chances):
    """Each of two drafters guesses one token in each row. Both arguments are [2, B]."""
    keys = jax.random.split(jax.random.key(0), ROWS)
    context = Context(keys, ONES[:, None], ONES, ONES, per_row(Sampling(), ROWS), ONES[:, None])
    draft = Draft.start(ONES, 1)
    draft = draft.calibrated(calibration, context) if calibration else draft
    for source in range(2):
        own = (jnp.stack([ONES, each[source]], 1) for each in (tokens, chances))
        draft = draft.replace(source=source).merge(Tree.chain(next(own)), next(own))
    return draft


@jax.jit
def step(calibration, tokens, chances, truth):
    draft = pooled(calibration, tokens, chances)
    guesses = draft.votes.evidence, draft.depths, draft.parents == 0, draft.tokens == truth[:, None]
    return calibration.updated(
        *jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), guesses)
    ), draft.chances


def fitted(guess, steps=60, calibration=None):
    """`guess(rng)` gives tokens, their rough chances, and the true tokens."""
    rng, calibration = np.random.default_rng(0), calibration or Calibration.unfitted(2)
    for _ in range(steps):
        calibration, chances = step(calibration, *(given := guess(rng)))
    return calibration, np.asarray(chances), *given


def rivals(first_rate, second_rate):
    def guess(rng):
        truth = rng.choice(3, ROWS, p=[first_rate, second_rate, 1 - first_rate - second_rate])
        return np.stack([0 * ONES, ONES]), np.stack([0.2 * ONES, 0.99 * ONES]), truth

    return guess


def test_before_any_step_the_chances_are_the_rough_ones():
    rng = np.random.default_rng(0)
    tokens, chances = rng.integers(0, 2, (2, ROWS)), rng.uniform(0.05, 0.9, (2, ROWS))
    _, calibrated = step(Calibration.unfitted(2), tokens, chances, ONES)
    np.testing.assert_allclose(calibrated, pooled(None, tokens, chances).chances, atol=1e-5)


def test_a_modest_drafter_and_a_boastful_one_each_get_their_own_rate():
    _, chances, *_ = fitted(rivals(0.7, 0.05))
    assert chances[0, 1:] == pytest.approx([0.7, 0.05], abs=0.03)


def test_it_follows_a_drafter_into_its_domain():
    calibration, *_ = fitted(rivals(0.7, 0.0), steps=200)
    _, chances, *_ = fitted(rivals(0.1, 0.8), steps=150, calibration=calibration)
    assert chances[0, 1:] == pytest.approx([0.1, 0.8], abs=0.05)


def test_it_learns_what_agreement_is_worth():
    def guess(rng):
        second = rng.integers(0, 2, ROWS)
        is_right = rng.random(ROWS) < np.where(second == 0, 0.95, 0.1)
        return np.stack([0 * ONES, second]), np.full((2, ROWS), 0.3), np.where(is_right, 0, 2)

    _, chances, tokens, *_ = fitted(guess)
    assert chances[tokens[1] == 0, 1] == pytest.approx(0.95, abs=0.03)
    assert chances[tokens[1] == 1, 2] == pytest.approx(0.0, abs=0.02)


def test_one_rows_infinite_estimate_spoils_no_later_draft():
    tokens, chances = np.stack([ONES, ONES]), np.full((2, ROWS), 0.5)

    @jax.jit
    def after_an_infinite_estimate(calibration):
        draft = pooled(calibration, tokens, chances)
        opinions = jnp.full_like(draft.chances, 0.5).at[0].set(np.inf)
        draft = draft.revise(opinions, jnp.ones(ROWS))
        guesses = draft.votes.evidence, draft.depths, draft.parents == 0, draft.tokens == 1
        return calibration.updated(*jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), guesses))

    calibration = after_an_infinite_estimate(Calibration.unfitted(2))
    assert (step(calibration, tokens, chances, ONES)[1][:, 1] > 0.75).all()
