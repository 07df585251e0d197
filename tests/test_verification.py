import functools
import re

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jspec
from jspec import Sampling, Tree, rules
from jspec.rules.base import Trial
from tests import backends, traces
from tests.tiny import KEY

LOSSLESS = [rules.Coupled(), rules.TargetOnly(), rules.Rejection(), rules.Traversal()]
EVERY = [*LOSSLESS, rules.Aligned(0.5), rules.Typical(0.09, 0.3)]
WARM = Sampling(1.0)


def each(chosen):
    return pytest.mark.parametrize("rule", chosen, ids=lambda rule: type(rule).__name__)


def example():
    """Four equal rows whose path is nodes 0, 2, 5, emitting 2, 5, 6, all but certainly."""
    tree = Tree(np.tile(np.arange(6), (4, 1)), np.tile([-1, 0, 0, 1, 2, 2], (4, 1)))
    logits = np.tile(np.float32(40 * np.eye(7)[[2, 3, 5, 0, 0, 6]]), (4, 1, 1))
    return tree, logits, np.zeros_like(logits)


@pytest.mark.many_cases
@each(EVERY)
def test_follows_a_certain_path_at_any_temperature_with_and_without_jit(rule):
    sampling = Sampling([0, 1e-8, 0.5, 1])
    verify = functools.partial(jspec.verify, sampling=sampling, rule=rule)
    verdict = verify(KEY, *example())
    assert verdict.indices.tolist() == [[0, 2, 5, -1, -1, -1]] * 4
    assert verdict.tokens.tolist() == [[2, 5, 6, -1, -1, -1]] * 4
    chex.assert_shape([verdict.num_accepted, verdict.ok], (4,))
    chex.assert_trees_all_equal(jax.jit(verify)(KEY, *example()), verdict)


@pytest.mark.many_cases
@each(LOSSLESS)
def test_greedy_ties_go_to_the_lowest_id(rule):
    tree, logits, draft = example()
    logits[:, 0, 1] = logits[0, 0, 2]
    assert jspec.verify(KEY, tree, logits, draft, rule=rule).tokens[0, :3].tolist() == [1, 3, 0]


@each(EVERY)
@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_only_an_unusable_visited_row_fails_its_request(rule, poison):
    tree, logits, draft = example()
    spot = slice(None) if poison == -np.inf else 3
    logits[1, 2, spot] = logits[2, 4, spot] = draft[3, 0, spot] = poison
    verdict = jax.device_get(jspec.verify(KEY, tree, logits, draft, sampling=WARM, rule=rule))
    assert verdict.ok.tolist() == [True, False, True, True]
    assert verdict.tokens[:3, :3].tolist() == [[2, 5, 6], [2, -1, -1], [2, 5, 6]]
    assert verdict.tokens[3, 0] == 2
    assert np.isfinite(verdict.logprobs).all()


@pytest.mark.slow
@pytest.mark.parametrize("backend", backends.KERNELS)
def test_kernels_see_unusable_rows_too(backend):
    tree, logits, _ = example()
    logits[1, 2, 3], logits[2, 2, 3], logits[3, 2] = np.nan, np.inf, -np.inf
    verdict = jspec.verify(KEY, tree, logits, backend=backend)
    assert verdict.ok.tolist() == [True, False, False, False]


@pytest.mark.many_cases
@each(LOSSLESS[1:])
@pytest.mark.parametrize("coin", [0.0, 1 - 2**-24])
def test_extreme_coins_never_give_an_impossible_token(rule, coin):
    def fixed(trial):
        return jnp.full(trial.tree.tokens.shape, coin), jnp.full(len(trial.keys), coin)

    tree = Tree([[0, 2, 2], [0, 0, 1], [0, 0, 0]], [[-1, 0, 0]] * 3)
    p = np.tile(np.float32([0, 0, -1]), (3, 3, 1))  # top-k makes this (.5, .5, 0)
    q = np.concatenate([np.zeros((1, 3, 3), "f"), p[1:]])
    with pytest.MonkeyPatch.context() as patch, traces.apart():
        patch.setattr(Trial, "coins", fixed)
        verdict = jspec.verify(KEY, tree, p, q, sampling=Sampling(1.0, top_k=2), rule=rule)
    assert set(np.ravel(verdict.tokens).tolist()) <= {-1, 0, 1}
    assert verdict.ok.all() and (verdict.tokens[:, 0] >= 0).all()


@each([rules.Coupled(), rules.Traversal()])
def test_broken_trees_end_at_the_root(rule):
    _, logits, draft = example()
    tokens = np.array([[0, 2, 2, 2, 2, 2]] * 3 + [[0, 99, -5, 7, 7, 7]])
    parents = np.array([[-1] * 6, [5, 2, 1, 3, 9, -7], [0, 1, 2, 3, 4, 5], [-1, 0, 0, 0, 0, 0]])
    verify = jax.jit(lambda *tree: jspec.verify(KEY, Tree(*tree), logits, draft, rule=rule))
    assert verify(tokens, parents).tokens[:, :2].tolist() == [[2, -1]] * 4


def test_extreme_settings_give_the_top_token_or_are_not_ok():
    logits = np.float32(
        [[[0, 0.1, 0]], [[2.9e38, 3e38, 0]], [[-3e38, -2.9e38, -3e38]], [[0, 1e37, 0]]]
    )
    sampling = Sampling([5, 0.5, 0.5, 0.5], top_p=[1e-40, 1, 1, 1])
    for seed in range(8):
        verdict = jspec.verify(
            jax.random.key(seed), Tree.chain([[0]] * 4), logits, sampling=sampling
        )
        assert verdict.tokens.tolist() == [[1], [-1], [-1], [1]]
        assert verdict.ok.tolist() == [True, False, False, True]


def random_case(batch=4):
    rng = np.random.default_rng(0)
    tree = Tree(rng.integers(0, 3, (batch, 5)), np.tile([-1, 0, 0, 1, 2], (batch, 1)))
    return jax.random.split(KEY, batch), tree, *rng.standard_normal((2, batch, 5, 3), np.float32)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rule", "backend"),
    [(rule, "jnp") for rule in (EVERY[0], EVERY[1], EVERY[3])] + [(EVERY[0], "interpret")],
)
def test_works_under_vmap_scan_and_shard_map(rule, backend):
    sampling = Sampling(1.0, top_p=0.9)
    verify = functools.partial(jspec.verify, sampling=sampling, rule=rule, backend=backend)
    case = random_case()
    expected = verify(*case)
    halves = jax.tree.map(lambda x: x.reshape(2, 2, *x.shape[1:]), case)
    for got in (jax.vmap(verify)(*halves), jax.lax.map(lambda half: verify(*half), halves)):
        joined = jax.tree.map(lambda x: x.reshape(4, *x.shape[2:]), got)
        chex.assert_trees_all_close(joined, expected, atol=1e-6)
    mesh = jax.sharding.Mesh(jax.devices("cpu"), ("rows",))
    sharded = jax.jit(jax.shard_map(verify, mesh=mesh, in_specs=P("rows"), out_specs=P("rows")))
    chex.assert_trees_all_close(*jax.device_get((sharded(*case), expected)), atol=1e-6)


def test_settings_are_traced():
    @jax.jit
    @chex.assert_max_traces(n=1)
    def verify(sampling, rule):
        return jspec.verify(*random_case(), sampling=sampling, rule=rule).tokens

    greedy = verify(Sampling(), rules.Aligned(1))
    assert (verify(Sampling(2, top_k=1, top_p=0.5), rules.Aligned(1.0)) == greedy).all()
    assert (verify(Sampling(), rules.Aligned(0)) != greedy).any()


@pytest.mark.many_cases
@each(EVERY)
def test_never_sorts_or_builds_an_array_the_size_of_the_logits(rule):
    logits = jax.ShapeDtypeStruct((2, 64, 4099), jnp.float32)
    verify = jax.jit(functools.partial(jspec.verify, rule=rule, backend="jnp"))
    program = verify.lower(KEY, Tree.chain(np.zeros((2, 64), int)), logits, logits, sampling=WARM)
    assert not re.search(r"stablehlo\.sort|top_k", program.as_text())
    assert program.compile().memory_analysis().temp_size_in_bytes < logits.size * 4 / 4


def test_logits_past_32_bit_offsets_go_to_jnp_or_are_refused():
    logits = jax.ShapeDtypeStruct((256, 64, 151_936), jnp.bfloat16)
    arguments = (KEY, Tree.chain(np.zeros((256, 64), int)), logits)
    chex.assert_shape(jax.eval_shape(jspec.verify, *arguments).tokens, (256, 64))
    with pytest.raises(ValueError, match=r"2\*\*31"):
        jax.eval_shape(functools.partial(jspec.verify, backend="interpret"), *arguments)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"target_logits": np.zeros((4, 5, 7), "f")}, AssertionError, "target_logits"),
        ({"target_logits": np.zeros((4, 6, 7), int)}, AssertionError, "floating"),
        (
            {"draft_logits": np.zeros((4, 6, 8), "f"), "rule": rules.Rejection()},
            AssertionError,
            "draft_logits",
        ),
        ({"rule": rules.Rejection()}, ValueError, "needs the draft_logits"),
        ({"rule": rules.Coupled}, TypeError, "instance"),
        ({"key": 0}, TypeError, "jax.random.key"),
        ({"key": jax.random.split(KEY, 3)}, ValueError, "each of 4 rows"),
        ({"position": [1, 2]}, ValueError, "position"),
        ({"sampling": Sampling([1.0, 1.0])}, ValueError, "temperature"),
        ({"sampling": Sampling(repetition_penalty=1.2)}, ValueError, "penalties"),
        ({"backend": "cuda"}, ValueError, "backend must be one of"),
    ],
)
def test_bad_arguments_are_named(changes, error, message):
    tree, logits, _ = example()
    with pytest.raises(error, match=message):
        jspec.verify(**{"key": KEY, "tree": tree, "target_logits": logits} | changes)


def sampled_chain(rows=64, drafts=4):
    """Chains that are drawn from the target's own logits, with noise of their own."""
    logits = jax.random.normal(KEY, (rows, drafts + 1, 32))
    drawn = jax.random.categorical(jax.random.key(1), logits[:, :-1])
    return Tree.chain(jnp.pad(drawn, ((0, 0), (1, 0)))), logits


def test_draft_logits_are_never_ignored_unasked():
    tree, logits = sampled_chain()
    for unread in {"draft_logits": logits}, {"draft_sampling": WARM}:
        with pytest.raises(ValueError, match=r"Rejection\(\).*gumbel_noise"):
            jspec.verify(KEY, tree, logits, sampling=WARM, **unread)


def test_drafts_that_share_the_targets_noise_are_all_kept():
    _, logits = sampled_chain()
    positions = np.broadcast_to(7 + np.arange(4), (64, 4))
    picked = (logits[:, :-1] + jspec.gumbel_noise(KEY, positions, 32)).argmax(-1)
    tree = Tree.chain(jnp.pad(picked, ((0, 0), (1, 0))))
    assert (jspec.verify(KEY, tree, logits, sampling=WARM, position=7).num_accepted == 4).all()


@pytest.mark.parametrize(
    "rule", [rules.Rejection(), pytest.param(rules.Traversal(), marks=pytest.mark.slow)], ids=repr
)
def test_a_chain_of_k_drafts_needs_k_rows_of_draft_logits(rule):
    verify = functools.partial(jspec.verify, KEY, sampling=WARM, rule=rule)
    tree, logits = sampled_chain()
    assert (verify(tree, logits, logits[:, :-1]).num_accepted == 4).all()
    other = logits[::-1]
    chex.assert_trees_all_equal(verify(tree, other, logits[:, :-1]), verify(tree, other, logits))

    branching, logits, draft = example()
    with pytest.raises(AssertionError, match="draft_logits must be"):
        verify(branching, logits, draft[:, :-1])
    assert not jax.jit(verify)(branching, logits, draft[:, :-1]).ok.any()


def test_one_row_of_parents_serves_all_rows():
    tree, *_ = example()
    chex.assert_trees_all_equal(Tree(tree.tokens, tree.parents[0].tolist()), tree)


def test_traced_penalties_fail_their_rows_since_they_cannot_be_applied():
    tree, logits, _ = example()
    sampling = Sampling(repetition_penalty=[1, 1.2, 1, 1], min_new_tokens=[0, 0, 0, 2])
    verdict = jax.jit(jspec.verify)(KEY, tree, logits, sampling=sampling)
    assert verdict.ok.tolist() == [True, False, True, False]
    assert verdict.tokens[:2, :3].tolist() == [[2, 5, 6], [-1, -1, -1]]
