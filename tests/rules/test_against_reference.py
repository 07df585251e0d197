"""One suite over every rule and backend."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import jspec
from jspec import noise, rules
from jspec.rules import coupled
from tests import backends, tiny
from tests.rules import reference

pytestmark = pytest.mark.usefixtures("races")

RULES = {
    "Coupled": (rules.Coupled(), reference.aligned),
    "TargetOnly": (rules.TargetOnly(), reference.target_only),
    "Rejection": (rules.Rejection(), reference.rejection),
    "Traversal": (rules.Traversal(), reference.traversal),
    "Aligned": (rules.Aligned(0.3), functools.partial(reference.aligned, alignment=0.3)),
    "Typical": (rules.Typical(0.2, 0.5), lambda row: reference.typical(row, 0.2, 0.5)),
    "thresholds": (rules.TargetOnly(0.4, 0.7), lambda row: reference.target_only(row, 0.4, 0.7)),
    "Rejection, replacing": (rules.Rejection(True), lambda row: reference.rejection(row, True)),
    "Traversal, replacing": (rules.Traversal(True), lambda row: reference.traversal(row, True)),
    # At the ends of their ranges, only a rule's own guard keeps out impossible tokens.
    "no threshold": (rules.TargetOnly(0.0, 1.0), lambda row: reference.target_only(row, 0.0, 1.0)),
    "no alignment": (rules.Aligned(0.0), functools.partial(reference.aligned, alignment=0.0)),
    "Typical, epsilon": (rules.Typical(0.05, 1.0), lambda row: reference.typical(row, 0.05, 1.0)),
}
SETTINGS = [
    {"temperature": 1.0},
    {"temperature": 0.6, "top_k": 3},
    {"temperature": 1.4, "top_p": 0.8, "min_p": 0.1},
]


def compare(name, backend, seed, shape, chosen, dtype=jnp.float32):
    """Checks random trees of a few likely tokens, the first and the last among them."""
    (batch, size, vocab_size), rng = shape, np.random.default_rng(seed)
    likely = np.unique([0, vocab_size - 1, *rng.integers(0, vocab_size, 2)])
    tokens = rng.choice(likely, (batch, size))
    reach = rng.choice([1, 3, size])  # from a chain to a bush
    parents = np.maximum(np.arange(size) - rng.integers(1, reach + 1, (batch, size)), 0)
    parents[(rng.random(parents.shape) < 0.05) | (np.arange(size) == 0)] = -1
    logits = rng.standard_normal((2, *shape), np.float32)
    logits[..., likely] += np.log(vocab_size) + 1
    logits = logits.astype(dtype)
    keys, position = jax.random.split(jax.random.key(seed), batch), rng.integers(0, 99, batch)

    rule, expected = RULES[name]
    arguments = {"sampling": jspec.Sampling(**chosen), "position": position, "rule": rule}
    tree = jspec.Tree(tokens, parents)
    got = jax.device_get(jspec.verify(keys, tree, *logits, backend=backend, **arguments))

    for b, key in enumerate(noise.step_keys(keys, position, noise.COINS)):
        p, q = (np.exp([tiny.filtered(row, **chosen) for row in one[b]]) for one in logits)
        gumbel = jspec.gumbel_noise(keys[b][None], position[b] + np.arange(size)[None], vocab_size)
        final, *coins = np.asarray(jax.random.uniform(key, (size + 1,))).tolist()
        row = reference.Row(tokens[b], parents[b], p, q, np.asarray(gumbel)[0], coins, final)
        path, last = expected(row)
        emitted, padding = [*tokens[b, path[1:]], last], [-1] * (size - len(path))
        assert got.indices[b].tolist() == path + padding
        assert got.tokens[b].tolist() == emitted + padding
        assert (got.num_accepted[b], got.ok[b]) == (len(path) - 1, True)
        raw = scipy.special.log_softmax(logits[0, b].astype(np.float64), -1)[path, emitted]
        np.testing.assert_allclose(got.logprobs[b], [*raw, *[0] * len(padding)], atol=1e-4)


def search(name, backend, shape, examples):
    @settings(max_examples=backends.examples(backend, examples))
    @given(st.integers(0, 2**20), st.sampled_from(SETTINGS))
    def check(seed, chosen):
        if backend == "interpret-mosaic" and name != "Coupled":
            chosen = SETTINGS[0]  # every rule finds its cuts with the same 32 sweeps
        compare(name, backend, seed, shape, chosen)

    check()


@pytest.mark.many_cases
@backends.every_backend
@pytest.mark.parametrize("name", list(RULES)[:6])
def test_random_trees(name, backend):
    search(name, backend, (2, 7, 150), 40)


@pytest.mark.many_cases
@pytest.mark.parametrize("name", list(RULES)[6:])
def test_variants(name):
    search(name, "jnp", (2, 7, 150), 25)


def test_typical_keeps_a_greedy_token_even_at_the_highest_bar():
    logits = np.float32([[[0, 1], [1, 0]]])
    verdict = jspec.verify(tiny.KEY, jspec.Tree.chain([[0, 1]]), logits, rule=rules.Typical(1, 1))
    assert verdict.tokens.tolist() == [[1, 0]]


@pytest.mark.slow
@backends.every_backend
@pytest.mark.parametrize("size", [1, 256])
def test_smallest_and_largest_trees(size, backend):
    compare("Coupled", backend, 2, (1, size, 5), SETTINGS[0])


@pytest.mark.slow
@backends.every_backend
@pytest.mark.parametrize(
    ("name", "vocab_size", "dtype"),
    [
        ("Coupled", 151_936, jnp.bfloat16),
        ("TargetOnly", 32_000, jnp.float16),
        ("Rejection", 50_257, jnp.float32),
    ],
)
def test_real_vocabularies(name, vocab_size, dtype, backend):
    for seed in range(1 if backend == "interpret-mosaic" else 6):
        compare(name, backend, seed, (1, 3, vocab_size), SETTINGS[0], dtype)


@pytest.mark.slow
@pytest.mark.many_cases
@pytest.mark.parametrize("backend", backends.KERNELS)
@pytest.mark.usefixtures("retraced")
def test_large_batches_read_only_the_visited_rows(backend, monkeypatch):
    monkeypatch.setattr(coupled, "ONE_LAUNCH_LIMIT", 0)
    monkeypatch.setattr(coupled, "follow_picks", None)
    search("Coupled", backend, (3, 5, 131), 10)
