"""Whole outputs against their exact distribution, on a three-token vocabulary."""

import itertools

import jax
import numpy as np
import pytest
import scipy.stats

import jspec
from jspec import rules

STEPS, LENGTH = 30_000, 4
CHAIN, TREE = [-1, 0, 1, 2], [-1, 0, 0, 1, 1, 2, 3]
# Prefixes are numbered like a heap, so these tables depend on the whole prefix.
P, Q = np.random.default_rng(0).dirichlet([2, 2, 2], (2, 121))


def extend(prefix, token):
    return 3 * prefix + token + 1


def draw_trees(parents, q, how, rng):
    tokens, prefixes = np.zeros((2, STEPS, len(parents)), int)
    for parent in range(len(parents)):
        children = np.flatnonzero(np.equal(parents, parent))
        with np.errstate(divide="ignore"):
            log_q = np.log(q[prefixes[:, parent]])
        if how == "with replacement":
            drawn = (log_q[:, None] + rng.gumbel(size=(STEPS, len(children), 3))).argmax(-1)
        else:
            drawn = np.argsort(-(log_q + (how == "sampled") * rng.gumbel(size=log_q.shape)))
        tokens[:, children] = drawn[:, : len(children)]
        prefixes[:, children] = extend(prefixes[:, [parent]], tokens[:, children])
    return jspec.Tree(tokens, np.broadcast_to(parents, tokens.shape)), prefixes


def run(rule, parents, how="sampled", p=P, q=Q, drawn_from=None, **arguments):
    rng = np.random.default_rng(1)
    tree, prefixes = draw_trees(parents, q if drawn_from is None else drawn_from, how, rng)
    logits = (np.log(table[prefixes]).astype(np.float32) for table in (p, q))
    arguments = {"sampling": jspec.Sampling(1.0), "rule": rule} | arguments
    return jspec.verify(jax.random.key(0), tree, *logits, **arguments)


def fit(verdict, p=P):
    """The p-value of the 81 frequencies, after continuing each step's tokens from p."""
    rng, prefix = np.random.default_rng(2), np.zeros(STEPS, int)
    for emitted in np.asarray(verdict.tokens).T[:LENGTH]:
        own = (np.log(p[prefix]) + rng.gumbel(size=(STEPS, 3))).argmax(-1)
        prefix = extend(prefix, np.where(emitted >= 0, emitted, own))
    exact = []
    for text in itertools.product(range(3), repeat=LENGTH):
        prefixes = list(itertools.accumulate(text, extend, initial=0))
        exact.append(np.prod(p[prefixes[:-1], text]))
    return scipy.stats.chisquare(np.bincount(prefix, minlength=121)[40:], STEPS * np.array(exact))[
        1
    ]


@pytest.mark.many_cases
@pytest.mark.parametrize("parents", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize(
    ("rule", "ways"),
    [
        (rules.Coupled(), ["sampled", "picked"]),
        (rules.TargetOnly(), ["sampled", "picked", "with replacement"]),
        (rules.Aligned(1.0), ["sampled"]),
        (rules.Rejection(), ["sampled"]),
        (rules.Traversal(), ["sampled"]),
        (rules.Rejection(replacement=True), ["with replacement"]),
        (rules.Traversal(replacement=True), ["with replacement"]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_lossless_rules_fit(rule, ways, parents):
    for how in ways:
        assert fit(run(rule, parents, how)) > 0.001, how


@pytest.mark.parametrize("rule", [rules.Rejection(), rules.Traversal()], ids=repr)
@pytest.mark.slow
def test_a_repeated_sibling_counts_as_padding(rule):
    p, q = [0.1, 0.5, 0.4], [0.7, 0.2, 0.1]
    logits = [np.broadcast_to(np.float32(np.log(x)), (STEPS, 7, 3)) for x in (p, q)]

    def tokens(parents):
        tree = jspec.Tree(np.zeros((STEPS, 7), int), np.broadcast_to(parents, (STEPS, 7)))
        arguments = {"sampling": jspec.Sampling(1.0), "rule": rule}
        return jspec.verify(jax.random.key(0), tree, *logits, **arguments).tokens

    np.testing.assert_array_equal(tokens([-1, *[0] * 6]), tokens([-1, 0, *[-1] * 5]))


def test_the_check_has_power():
    assert fit(run(rules.Rejection(), TREE, "picked")) < 0.001
    assert fit(run(rules.Aligned(0.5), TREE)) < 0.001


@pytest.mark.slow
@pytest.mark.many_cases
@pytest.mark.parametrize("rule", [rules.Rejection(), rules.Traversal()], ids=repr)
def test_filtered_greedy_and_nearly_greedy_drafts_fit(rule):
    p, q = np.tile([0.2, 0.5, 0.3], (121, 1)), np.tile([0.6, 0.3, 0.1], (121, 1))
    for sampling, drawn_from in [
        (jspec.Sampling(1.0), q),
        (jspec.Sampling(1.0, top_k=2), q * [1, 1, 0]),
        (jspec.Sampling(), q * [1, 0, 0]),
        (jspec.Sampling(0.005), q**200),  # the second child's q underflows float32
    ]:
        verdict = run(rule, TREE, p=p, q=q, drawn_from=drawn_from, draft_sampling=sampling)
        assert fit(verdict, p) > 0.001, sampling


@pytest.mark.parametrize(
    ("rule", "mean"), [(rules.Rejection(), 10 / 9), (rules.Traversal(), 11 / 9)]
)
@pytest.mark.slow
def test_the_papers_example_keeps_the_known_number_of_drafts(rule, mean):
    p, q = np.tile([1 / 3, 2 / 3, 1e-30], (121, 1)), np.tile([2 / 3, 1 / 3, 1e-30], (121, 1))
    assert np.mean(run(rule, CHAIN[:3], p=p, q=q).num_accepted) == pytest.approx(mean, abs=0.015)


def test_lower_alignment_never_keeps_fewer_drafts_of_a_chain():
    kept = [np.asarray(run(rules.Aligned(a), CHAIN).num_accepted) for a in (1, 0.8, 0.3, 0)]
    assert (np.diff(kept, axis=0) >= 0).all()
    assert (kept[0] == run(rules.Coupled(), CHAIN).num_accepted).all()
    assert (kept[-1] == 3).all()
