"""The kernels that read rows of logits, and their twins, against NumPy in float64."""

import functools
import types

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import Sampling, Tree, noise, rules
from jspec.cpu import library
from jspec.cpu import sampling as kernels
from jspec.decode import logprobs
from jspec.drafters import ranking
from jspec.drafters.ranking import top_tokens
from jspec.drafters.vocabulary import Vocabulary
from jspec.logits import Logits
from jspec.sampling import per_row
from jspec.tree import resolved
from jspec.verification import verify_rows
from tests import tiny
from tests.cpu.test_attention import run

# The temperature, top-k, top-p and min-p of each row.
SETTINGS = [
    (0.0, 0, 1.0, 0.0),
    (0.0, 3, 0.5, 0.1),
    (1.0, 0, 1.0, 0.0),
    (0.2, 0, 1.0, 0.0),
    (30.0, 0, 1.0, 0.0),
    (1.5, 1, 1.0, 0.0),
    (1.5, 37, 1.0, 0.0),
    (1.0, 10**6, 1.0, 0.0),
    (1.0, 0, 0.9, 0.0),
    (2.0, 0, 1e-30, 0.0),
    (1.0, 0, 1.0, 0.05),
    (2.0, 50, 0.7, 0.1),
]
SAMPLING = Sampling(*map(np.array, zip(*SETTINGS, strict=True)))
ROWS, NODES = len(SETTINGS), 24
KEYS = noise.row_keys(jax.random.key(5), ROWS)
EVERY_NODE = np.indices((ROWS, NODES), np.int32)[1]


def random_logits(size, dtype="float32"):
    """Odd nodes have ties, zeros of both signs, and banned tokens."""
    values = 3 * np.random.default_rng(size).standard_normal((ROWS, NODES, size), "f")
    values[:, 1::2] = values[:, 1::2].round()
    values[:, 1::2, 1::3] = -np.inf
    return values.astype(jnp.dtype(dtype))


def picked(backend, values, sampling=SAMPLING, keys=KEYS, nodes=EVERY_NODE):
    logits = Logits(values, sampling, backend)
    return run(backend, "jspec_pick", Logits.pick, logits, nodes, keys, 7 * nodes)


@pytest.mark.parametrize(("size", "dtype"), [(3, "float32"), (67, "bfloat16"), (2111, "float32")])
def test_distributions_and_picks_are_those_of_sorting(backend, size, dtype):
    values, nodes = random_logits(size, dtype), EVERY_NODE[:, ::-1]
    wide = np.float64(values)[:, ::-1]
    expected = np.array(
        [
            [tiny.filtered(row, *own) for row in rows]
            for rows, own in zip(wide, SETTINGS, strict=True)
        ]
    )

    def every_log_prob(logits):
        tokens = jnp.broadcast_to(jnp.arange(size), values.shape)
        return logits.log_prob(logits.softmax(nodes), nodes, tokens)

    got = run(backend, "jspec_softmax", every_log_prob, Logits(values, SAMPLING, backend))
    np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
    tokens, raw = picked(backend, values, nodes=nodes)
    gumbel = np.asarray(noise.gumbel_noise(KEYS, 7 * nodes, size))
    np.testing.assert_array_equal(tokens, (expected + gumbel).argmax(-1))
    np.testing.assert_array_equal(raw.peak, wide.max(-1))
    np.testing.assert_allclose(raw.peak + raw.log_total, np.logaddexp.reduce(wide, -1), atol=1e-5)


def test_a_row_that_is_unsound_or_overflows_is_not_ok(backend):
    values = random_logits(67)
    values[:, 0, 66], values[:, 1, 3], values[:, 2], values[:, 3, 5] = np.nan, np.inf, -np.inf, 1e38
    tokens, raw = picked(backend, values)
    expected = EVERY_NODE >= 3
    expected[3, 3] = False  # at a temperature of 0.2
    np.testing.assert_array_equal(raw.ok, expected)
    assert ((tokens >= 0) & (tokens < 67)).all()


def test_a_rows_normalizer_has_the_same_bits_from_every_kernel_in_any_batch(instruction_set):
    values = random_logits(2111)
    logits = Logits(values, SAMPLING, "cpu")
    whole = run("cpu", "jspec_normalize", Logits.normalizer, logits, EVERY_NODE)
    for other in picked("cpu", values)[1], logits.softmax(EVERY_NODE).raw:
        np.testing.assert_array_equal(other.log_total, whole.log_total)
    alone = Logits(values[5:6, 8:9], per_row(Sampling(), 1), "cpu").normalizer(np.zeros(1, "i"))
    assert alone.log_total[0] == whole.log_total[5, 8]


def test_a_long_tail_is_not_lost_beside_the_peak(instruction_set):
    values = np.full((1, 1, 2**18), -17, "f")
    values[..., 0] = 0
    raw = Logits(values, per_row(Sampling(), 1), "cpu").normalizer(np.zeros(1, "i"))
    np.testing.assert_allclose(raw.log_total, np.log1p((2**18 - 1) * np.exp(-17)), atol=3e-6)


def test_the_noise_is_its_twins(instruction_set):
    arguments = KEYS, EVERY_NODE[:, :3] * 1000, np.arange(9001) * 31
    got = run("cpu", "jspec_gumbel", kernels.gumbel_at, *arguments)
    np.testing.assert_allclose(got, jax.jit(noise.gumbel_at)(*arguments), rtol=2e-7, atol=3e-7)


@pytest.mark.parametrize(("size", "count"), [(5, 5), (67, 1), (2111, 4), (2111, 100)])
def test_the_top_tokens_come_best_first_and_ties_go_to_the_lowest(backend, size, count):
    values = (random_logits(size) + 0.25).astype(jnp.bfloat16)  # top_k ranks -0 below 0
    values[0, 0] = np.sort(values[0, 0])
    function = functools.partial(top_tokens, count=count, backend=backend)
    best, tokens = run(backend, "jspec_top_tokens", function, values)
    expected = np.argsort(-np.float32(values), kind="stable")[..., :count]
    np.testing.assert_array_equal(tokens, expected)
    np.testing.assert_array_equal(best, np.take_along_axis(values, expected, -1), strict=True)


RULES = [
    rules.Aligned(0.5),
    rules.Rejection(),
    rules.Traversal(),
    rules.TargetOnly(),
    rules.Typical(0.3, 0.3),
    rules.Coupled(),
]


@pytest.mark.skipif(not library.instruction_set(), reason="no CPU kernels")
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@pytest.mark.many_cases
def test_every_rule_and_kind_of_logprobs_takes_the_kernels(rule):
    target = random_logits(67)[:, :10:2]
    draft = target + np.random.default_rng(0).standard_normal(target.shape, "f")
    tree = resolved(Tree.chain(np.roll(draft.argmax(-1), 1, axis=1)), 67)

    def verified(backend):
        logits, drafted = (Logits(jnp.asarray(x), SAMPLING, backend) for x in (target, draft))
        verdict = verify_rows(KEYS, jnp.arange(ROWS), tree, logits, drafted, rule)
        kinds = logprobs.KINDS if isinstance(rule, rules.Coupled) else ()
        return verdict, [
            logprobs.of_likeliest(k, verdict.indices, logits, logits, 3) for k in kinds
        ]

    got, expected = (run(x, "ffi_call", functools.partial(verified, x)) for x in ("cpu", "jnp"))
    assert 0 < expected[0].num_accepted.sum() < 4 * ROWS
    jax.tree.map(functools.partial(np.testing.assert_allclose, atol=1e-5), got, expected)


@pytest.mark.skipif(not library.instruction_set(), reason="no CPU kernels")
@pytest.mark.usefixtures("retraced")
def test_a_draft_takes_the_targets_noise_from_the_kernel(monkeypatch):
    context = types.SimpleNamespace(sampling=SAMPLING, keys=KEYS, position=jnp.arange(ROWS))
    request = types.SimpleNamespace(context=context, backend="jnp")

    def scores(backend):
        def perturbed(logits):
            return ranking.with_targets_noise(logits, EVERY_NODE, request, Vocabulary())

        return run(backend, "jspec_gumbel", perturbed, random_logits(67))

    got = scores("cpu")
    monkeypatch.setattr(library, "instruction_set", lambda: None)
    np.testing.assert_allclose(got, scores("jnp"), atol=3e-5)
