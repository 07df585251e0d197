"""What is particular to each drafter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.stats

import jspec
from jspec import rules
from jspec._internal._pytree import Pytree
from jspec.drafters import Combined, Draft, DraftModel, Ngram, Recycle
from jspec.drafters.ranking import top_tokens
from tests import tiny
from tests.tiny import KEY

TARGET = tiny.decoder()
WARM = jspec.Sampling(1.0)


def first_step(drafter, prompt, target=TARGET):
    state = jspec.init(KEY, target, [prompt], max_new_tokens=9, drafter=drafter)
    state, info = jspec.step(target, state, drafter=drafter)
    return state, jax.device_get(info)


def paths(tree):
    tokens, parents = tree.tokens[0].tolist(), tree.parents[0].tolist()
    found = {0: ()}
    for node in np.flatnonzero(tree.parents[0] >= 0):
        found[node] = (*found[parents[node]], tokens[node])
    return list(found.values())[1:]


@pytest.mark.many_cases
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("width", [1, 3])
def test_a_perfect_draft_stays_perfect(width, batch):
    """A fault in the draft's own cache changes no token, only this."""
    drafter = DraftModel(TARGET, 4, width=width, nodes=64 if width > 1 else None, pass_cost=0)
    sampling = jspec.Sampling(0.8, top_p=0.9, repetition_penalty=1.3)
    prompts = tiny.prompts([5, 9][:batch])
    out = jspec.generate(
        KEY, TARGET, *prompts, max_new_tokens=150, drafter=drafter, sampling=sampling
    )
    assert (out.steps <= (30 if width == 1 else 33)).all()


@pytest.mark.slow
def test_the_drafts_cache_equals_a_fresh_one_after_branching_steps():
    draft = tiny.perturbed(TARGET, 0.08)
    drafter = Combined(Ngram(), DraftModel(draft, 3, width=3, nodes=10))
    state = jspec.init(
        KEY, TARGET, *tiny.prompts([4]), max_new_tokens=60, drafter=drafter, sampling=WARM
    )
    branched = False
    for _ in range(12):
        state, info = jspec.step(TARGET, state, drafter=drafter)
        path = info.verdict.indices[0, : int(info.accepted[0]) + 1]
        branched |= path.tolist() != list(range(len(path)))
    assert branched
    text, own = state.context.tokens, state.drafter_state[1]
    for model, cache, filled in [
        (TARGET, state.cache, state.context.lengths - 1),
        (draft, own.progress.cache, own.progress.fed),
    ]:
        assert filled[0] >= state.context.lengths[0] - 8
        fresh = jspec.init(KEY, model, text, filled + 1, max_new_tokens=0).cache
        for ours, theirs in zip(jax.tree.leaves(cache), jax.tree.leaves(fresh), strict=True):
            np.testing.assert_allclose(
                ours[:, :, : filled[0]], theirs[:, :, : filled[0]], atol=1e-4
            )


@pytest.mark.slow
@pytest.mark.parametrize("rule", [rules.Rejection(), rules.Traversal()], ids=repr)
def test_sampled_trees_have_a_fixed_shape_and_the_targets_distribution(rule):
    target, count = tiny.decoder(vocab_size=4, layers=1), 4000
    drafter = DraftModel(tiny.perturbed(target, 0.2), 2, width=2, sampled=True)
    sampling, prompts = jspec.Sampling(2.0, top_k=3), np.ones((count, 1), int)
    state = jspec.init(KEY, target, prompts, max_new_tokens=3, drafter=drafter, sampling=sampling)
    state, first = jspec.step(target, state, drafter=drafter, rule=rule)
    assert len(np.unique(first.tree.parents, axis=0)) == 1 and first.accepted.mean() > 0.5
    while state.running.any():
        state, _ = jspec.step(target, state, drafter=drafter, rule=rule)

    texts = list(np.ndindex(4, 4, 4))
    exact = np.exp(
        [
            sum(
                tiny.filtered(row, 2.0, 3)[t]
                for row, t in zip(tiny.forward(target, [1, *text]), text, strict=False)
            )
            for text in texts
        ]
    )
    seen = np.bincount(np.asarray(state.context.tokens[:, 1:4]) @ [16, 4, 1], minlength=64)
    assert not seen[exact == 0].any()
    assert scipy.stats.chisquare(seen[exact > 0], count * exact[exact > 0]).pvalue > 0.001


def test_rules_that_need_sampled_drafts_refuse_picked_ones():
    for drafter in (Ngram(), DraftModel(TARGET)):
        with pytest.raises(ValueError, match="would bias"):
            jspec.generate(
                KEY, TARGET, [[1]], max_new_tokens=2, drafter=drafter, rule=rules.Rejection()
            )
    with pytest.raises(ValueError, match="sampled"):
        Combined(Ngram(), DraftModel(TARGET, sampled=True))


@pytest.mark.slow
def test_a_dynamic_tree_stops_when_a_pass_is_not_worth_its_cost():
    def depth(cost):
        _, info = first_step(DraftModel(TARGET, 6, width=2, nodes=32, pass_cost=cost), [1, 2, 3])
        return max(map(len, paths(info.tree)), default=0)

    assert depth(0.0) > depth(0.5) > depth(5.0) == 0


@pytest.mark.slow
def test_combined_has_no_duplicates_and_skips_the_model_when_a_copy_is_certain():
    drafter = Combined(DraftModel(TARGET, 3, width=4, nodes=8), Ngram(), Ngram(4), Recycle())
    state, info = first_step(drafter, [1, 2, 3, 4] * 6)
    assert paths(info.tree) == [(1, 2, 3, 4, 1, 2, 3)[:n] for n in range(1, 8)]
    assert (state.drafter_state[-1].scored.nodes == -1).all()

    _, info = first_step(drafter, list(range(24)))
    assert len(set(paths(info.tree))) == 7 and 3 in info.sources


def test_ngram_ranks_matches_by_length_and_searches_its_corpus():
    drafter = Ngram(2, nodes=9, corpus=[[9, 9], [20, 2, 11, 12], [1, 2]])
    _, info = first_step(drafter, [0, 1, 2, 5, 6, 3, 2, 7, 8, 0, 1, 2])
    assert paths(info.tree)[:2] == [(5,), (5, 6)]
    assert set(paths(info.tree)) == {(5,), (5, 6), (7,), (7, 8), (11,), (11, 12)}


@pytest.mark.slow
def test_ngram_copies_each_rows_own_earlier_rollout():
    prompts, arguments = tiny.prompts([4, 4]), {"max_new_tokens": 32, "sampling": WARM}
    earlier = jspec.generate(KEY, TARGET, *prompts, **arguments).tokens
    drafter = Ngram(corpus=np.concatenate([prompts[0], earlier], axis=1)[:, None])
    out = jspec.generate(KEY, TARGET, *prompts, drafter=drafter, **arguments)
    assert (out.tokens == earlier).all() and (out.steps == 4).all()


@pytest.mark.slow
def test_recycle_learns_from_rejected_nodes_and_across_calls():
    state, info = first_step(Combined(Ngram(2), Recycle()), [1, 17, 18, 1])
    assert info.accepted[0] == 0
    learned = state.drafter_state[1].value.successors[18]
    assert (
        learned.tolist()
        == np.argsort(-tiny.forward(TARGET, [1, 17, 18, 1, 17, 18])[-1])[:4].tolist()
    )

    def steps(memory, drafter=Recycle()):
        out = jspec.generate(KEY, TARGET, [[3]], max_new_tokens=12, drafter=drafter, memory=memory)
        return out.steps[0], out.memory

    cold, memory = steps(None)
    assert steps(memory)[0] < cold
    with pytest.raises(ValueError, match="same drafter"):
        steps(memory, Recycle(width=2))


class Broken(Pytree):
    """Orphans, cycles, NaN chances, unknown tokens, and children tied with their parents."""

    nodes, depth, sampled = 8, 4, False

    def init(self, request):
        return None

    def propose(self, state, request, draft):
        tree = jspec.Tree.chain([[0, 1, 2, 3, 99, -4, 5, 6, 7]])
        tree = tree.replace(parents=jnp.array([[3, 2, 1, 0, 0, 0, 3, 0, 6]]))
        return state, draft.merge(tree, jnp.array([[0, 1, 1, 1, 1, 1, 1, np.nan, 7]]))

    def update(self, state, outcome):
        return state


def test_broken_guesses_leave_a_valid_tree():
    _, info = first_step(Broken(), [1, 2])
    assert paths(info.tree) == [(3,), (3, 5), (3, 5, 7)]
    assert info.tokens[0, 0] == tiny.plain(TARGET, [1, 2], 1)[0]


def test_agreeing_guesses_become_one_likelier_node():
    draft = Draft.start(jnp.array([9]), 2)
    for tokens in ([[9, 1, 2]], [[9, 1, 3]]):
        draft = jax.jit(Draft.merge)(draft, jspec.Tree.chain(tokens), jnp.full((1, 3), 0.5))
    assert draft.chances.tolist() == [[1, 0.75, 0.5, 0, 0.5]]
    assert draft.parents.tolist() == [[-1, 0, 1, -1, 1]]


def test_top_tokens_is_top_k():
    scores = np.random.default_rng(0).integers(0, 3000, (2, 3, 5003)).astype("f")
    for ours, theirs in zip(top_tokens(scores, 4), jax.lax.top_k(scores, 4), strict=True):
        np.testing.assert_array_equal(ours, theirs)
