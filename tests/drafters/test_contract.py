"""What every drafter must do. Each is compiled once, and everything else varies."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.special
from hypothesis import given, settings
from hypothesis import strategies as st

import jspec
from jspec.drafters import (
    Combined,
    DraftHead,
    DraftModel,
    Ngram,
    Recycle,
    SelfDraft,
    TranslatedDraftModel,
)
from jspec.schedules import Schedule
from tests import tiny
from tests.drafters.test_translated import TRANSLATION
from tests.heads import made

TARGET = tiny.decoder(max_length=48)
DRAFT = tiny.perturbed(TARGET)
COPY = jspec.models.quantize(TARGET, "int4", output_layer=True)
DRAFTERS = {
    "plain": None,
    "chain": DraftModel(DRAFT, 4),
    "scheduled chain": DraftModel(DRAFT, 7, schedule=Schedule(2, 1)),
    "dynamic tree": DraftModel(DRAFT, 5, width=3, nodes=9),
    "sampled tree": DraftModel(DRAFT, 3, width=2, sampled=True, vocabulary=range(2, 22)),
    "itself": Combined(SelfDraft(COPY, 5, width=3, nodes=9), Ngram()),
    "another tokenizer": Combined(
        TranslatedDraftModel(DRAFT, TRANSLATION, 3, width=2, nodes=9, window=24), Ngram()
    ),
    "Ngram": Ngram(),
    "Recycle": Recycle(),
    "Combined": Combined(DraftModel(DRAFT, 4, width=4, nodes=12), Ngram(), Recycle()),
    "EAGLE-3 head": Combined(DraftHead(made.head("eagle3"), 3, nodes=12), Ngram()),
    "block head": DraftHead(made.head("dspark"), nodes=12),
}
BATCH, WIDTH, NEW = 3, 30, 24
every_drafter = pytest.mark.parametrize("name", DRAFTERS)


@dataclasses.dataclass
class Row:
    length: int
    budget: int
    temperature: float
    filters: dict
    penalties: tuple  # repetition, presence, frequency, min_new_tokens

    def penalize(self, end):
        repetition, presence, frequency, least = self.penalties

        def apply(logits, text, new):
            for token in set(text):
                logits[token] *= repetition if logits[token] < 0 else 1 / repetition
                logits[token] -= presence * (token in new) + frequency * new.count(token)
            if len(new) < least:
                logits[end] = -np.inf
            return logits

        return apply


rows = st.builds(
    Row,
    length=st.sampled_from([1, 2, 7, WIDTH]),
    budget=st.integers(0, NEW) | st.just(NEW),
    temperature=st.sampled_from([0, 1e-8, 0.6, 1.2]),
    filters=st.sampled_from([{}, {}, {"top_k": 4}, {"top_p": 0.8}, {"min_p": 0.2}]),
    penalties=st.sampled_from([(1, 0, 0, 0), (1, 0, 0, 0), (1.6, 0, 0, 5), (1, 0.5, 0.7, 0)]),
)


def run(name, seed, batch, end):
    def column(values):
        return np.array(list(values))

    off = {"top_k": 0, "top_p": 1.0, "min_p": 0.0}
    filters = {key: column(row.filters.get(key, off[key]) for row in batch) for key in off}
    penalties = column(row.penalties for row in batch).T
    sampling = jspec.Sampling(
        column(row.temperature for row in batch),
        **filters,
        repetition_penalty=penalties[0],
        presence_penalty=penalties[1],
        frequency_penalty=penalties[2],
        min_new_tokens=penalties[3].astype(int),
    )
    prompts, lengths = tiny.prompts([row.length for row in batch], WIDTH, seed)
    keys = jax.random.split(jax.random.key(seed), BATCH)
    out = jspec.generate(
        keys,
        TARGET,
        prompts,
        lengths,
        max_new_tokens=NEW,
        budgets=column(row.budget for row in batch),
        drafter=DRAFTERS[name],
        sampling=sampling,
        eos_ids=[end],
        pad_id=-7,
    )
    return prompts, keys, jax.device_get(out)


@pytest.mark.many_cases
@every_drafter
@settings(max_examples=25)
@given(st.integers(0, 2**20), st.lists(rows, min_size=BATCH, max_size=BATCH), st.integers(0, 23))
def test_every_row_gets_what_plain_decoding_gives_it_alone(name, seed, batch, end):
    prompts, keys, out = run(name, seed, batch, end)
    for b, row in enumerate(batch):
        prompt, chosen = (
            prompts[b, : row.length].tolist(),
            row.filters | {"temperature": row.temperature},
        )
        new = tiny.plain(TARGET, prompt, row.budget, keys[b], [end], row.penalize(end), **chosen)
        padding = NEW - len(new)
        assert out.tokens[b].tolist() == new + [-7] * padding
        assert out.mask[b].tolist() == [True] * len(new) + [False] * padding
        reason = "EOS" if end in new else "LENGTH" if len(new) == row.budget else "CONTEXT"
        assert jspec.Finish(out.finish[b]).name == reason
        raw = scipy.special.log_softmax(tiny.forward(TARGET, prompt + new), -1)[row.length - 1 :]
        expected = [*raw[np.arange(len(new)), new], *[0] * padding]
        np.testing.assert_allclose(out.logprobs[b], expected, atol=1e-4)
        assert out.accepted[b] <= out.drafted[b]
        assert out.steps[b] + out.accepted[b] - len(new) in (0, 1)


@pytest.mark.slow
@every_drafter
@pytest.mark.many_cases
def test_it_saves_steps_and_new_values_compile_nothing(name, compilations):
    greedy = [Row(7, NEW, 0, {}, (1, 0, 0, 0))] * BATCH
    *_, out = run(name, 3, greedy, -1)
    assert (out.steps.sum() < out.lengths.sum()) == (name != "plain")
    compilations.clear()
    run(name, 4, [Row(2, 5, 0.5, {"top_k": 2}, (1.2, 1, 1, 1))] * BATCH, 5)
    assert not compilations
