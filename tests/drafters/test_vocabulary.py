"""Draft models and copies whose output layers have only some of the tokens."""

import jax
import numpy as np
import pytest

import jspec
from jspec._internal import _memory
from jspec.drafters import DraftModel, SelfDraft
from jspec.models import quantize
from jspec.models.weights.outputs import with_outputs
from tests import tiny

TARGET = tiny.decoder()
IDS = np.array([0, 1, 2, 3, 5, 6, 8, 9, 10, 12, 13, 15, 17, 18, 20, 23])
PROMPT = [4, 7, 1]


@pytest.mark.parametrize("narrow", [False, True])
def test_the_logits_that_remain_are_the_same(narrow):
    model = quantize(TARGET, "int4", output_layer=True) if narrow else TARGET
    smaller = with_outputs(model, IDS)
    assert _memory.size_of(smaller.head) * 24 == _memory.size_of(model.head) * len(IDS)
    expected = tiny.forward(model, PROMPT)[:, IDS]
    np.testing.assert_allclose(tiny.forward(smaller, PROMPT), expected, atol=1e-5)


def test_an_exact_draft_misses_just_the_tokens_that_it_lacks():
    drafter, sampling = DraftModel(TARGET, 4, vocabulary=IDS[::-1]), jspec.Sampling(1.0)
    keys = jax.random.split(tiny.KEY, 1)
    out = jspec.generate(
        keys, TARGET, [PROMPT], max_new_tokens=60, drafter=drafter, sampling=sampling
    )
    (tokens,), steps, place = tiny.rows(out), 0, 0
    assert tokens == tiny.plain(TARGET, PROMPT, 60, keys[0], temperature=1.0)
    while place < len(tokens):
        place += 1 + int(np.cumprod(np.isin(tokens[place : place + 4], IDS)).sum())
        steps += 1
    assert 12 < out.steps[0] == steps < 40


@pytest.mark.slow
def test_an_llm_makes_its_copy_with_that_vocabulary():
    llm = jspec.LLM(TARGET, tokenizer=tiny.Ids(), drafter=SelfDraft(vocabulary=IDS), tune=False)
    result = llm.generate(PROMPT, 30)
    assert result.token_ids == tiny.plain(TARGET, PROMPT, 30) and result.stats.accepted > 5
    assert llm.speculative_sampling.drafter.model.output_matrix.shape == (len(IDS), 16)


def test_a_copys_small_output_layer_has_8_bits_only_where_drafts_cannot_change_a_token():
    models = jspec.LLM(TARGET, tokenizer=tiny.Ids(), drafter=SelfDraft())._client.weights.current()
    if not models.target.is_packed:
        pytest.skip("it needs the CPU kernels")
    rules = jspec.rules.Coupled(), jspec.rules.TargetOnly()
    copies = [models.speculation_for(rule).drafter.model for rule in rules]
    assert [copy.tables[1].kind for copy in copies] == ["int8", "int4"]


@pytest.mark.parametrize(
    ("vocabulary", "message"),
    [([], "flat list"), ([[1]], "flat list"), ([-1], "from 0"), ([24], "below 24")],
)
def test_a_bad_vocabulary_is_refused(vocabulary, message):
    with pytest.raises(ValueError, match=message):
        DraftModel(TARGET, vocabulary=vocabulary)
