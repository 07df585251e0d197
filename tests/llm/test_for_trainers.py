"""What an `LLM` hands a trainer, against the trainer's own pass."""

import jax
import numpy as np
import pytest

from jspec.drafters import Ngram
from jspec.models.config import Routing
from jspec.rules import TargetOnly
from tests import tiny
from tests.engine.small import new_llm
from tests.engine.test_same_bits import decoder

MODEL, PROMPT = tiny.decoder(), [1, 2, 3, 4] * 3


@pytest.fixture(scope="module")
def llm():
    return new_llm(MODEL, drafter=Ngram())


def test_a_tempered_score_has_the_samplers_logprobs_and_the_likeliest_as_arrays(llm):
    sample = llm.generate(PROMPT, 9, temperature=0.7, seed=0, logprobs="tempered")
    score = llm.score(PROMPT, sample.token_ids, temperature=0.7, top_tokens=5, top_logprobs=2)
    assert score.logprobs == sample.logprobs
    logits = tiny.forward(MODEL, PROMPT + sample.token_ids)[len(PROMPT) - 1 : -1]
    expected = np.stack([tiny.filtered(row, 0.7) for row in logits])
    np.testing.assert_array_equal(score.top_token_ids, np.argsort(-expected)[:, :5])
    np.testing.assert_allclose(score.top_token_logprobs, -np.sort(-expected)[:, :5], atol=1e-4)
    assert list(map(list, score.top_logprobs)) == score.top_token_ids[:, :2].tolist()
    with pytest.raises(ValueError, match="temperature must be one number"):
        llm.score(PROMPT, [1], temperature=[1, 2])


@pytest.mark.many_cases
@pytest.mark.parametrize("rule", [TargetOnly(), None])
def test_kept_tokens_are_whole_sets_over_which_a_trainer_gets_the_samplers_logprobs(llm, rule):
    filters = {"temperature": 0.9, "top_p": 0.6}
    sample = llm.generate(
        PROMPT, 20, seed=0, logprobs="processed", kept_tokens=4, rule=rule, **filters
    )
    text, start = np.array([PROMPT + sample.token_ids]), len(PROMPT)
    sets = [np.isfinite(tiny.filtered(row, **filters)) for row in tiny.forward(MODEL, text[0])]
    fits = np.sum(sets[start - 1 : -1], 1) <= 4
    assert fits.any() and not fits.all()
    for ids, kept, is_listed in zip(sample.kept_tokens, sets[start - 1 :], fits, strict=False):
        assert sorted(ids[ids >= 0]) == np.flatnonzero(kept & is_listed).tolist()

    kept = np.pad(sample.kept_tokens, ((start, 0), (0, 0)), constant_values=-1)[None]
    renormalised, whole = (
        MODEL.logprobs(text, temperature=0.9, kept_tokens=own)[0, start:] for own in (kept, None)
    )
    np.testing.assert_allclose(renormalised, np.where(fits, sample.logprobs, whole), atol=1e-4)


def test_a_trainer_follows_the_samplers_routes_whatever_its_own_router_says():
    model = decoder(({}, {"routed": True}, {"routed": True}), routing=Routing(8, 2, 16, False))
    model = jax.tree.map(lambda weight: weight.astype(np.float32), model)
    sample = new_llm(model).generate(PROMPT, 6, return_routed_experts=True)
    text, mask = np.array([[0, 0, *PROMPT, *sample.token_ids]]), (np.arange(20) > 1)[None]
    routes = np.pad(sample.routed_experts, ((2, 0), (0, 0), (0, 0)), constant_values=-1)[None]
    replayed, others, free = (
        model.logprobs(text, mask, routed_experts=own)[0, -6:]
        for own in (routes, (routes + 1) % 8, np.full_like(routes, -1))
    )
    np.testing.assert_allclose(replayed, sample.logprobs, atol=1e-4)
    np.testing.assert_allclose(free, sample.logprobs, atol=1e-4)
    assert abs(others - replayed).max() > 0.01
    with pytest.raises(ValueError, match=r"routed_experts must be \(1, 20, 2, 2\)"):
        model.logprobs(text, routed_experts=routes[:, 3:])


def test_a_sibling_shares_the_weights_until_one_of_them_gets_new_ones(llm):
    sibling, before = llm.sibling(drafter=None), llm.complete(PROMPT, 8)
    ours, theirs = (jax.tree.leaves(one._target) for one in (llm, sibling))
    assert list(map(id, ours)) == list(map(id, theirs)) and sibling.speculative_sampling is None
    assert sibling.complete(PROMPT, 8) == before
    sibling.set_params(tiny.perturbed(MODEL, 0.5))
    assert sibling.complete(PROMPT, 8) != before == llm.complete(PROMPT, 8)
