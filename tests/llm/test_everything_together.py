"""Heads, kept prefixes, grammars, recurrent caches, shrinking batches and meshes, all at once.

Each set-up is one `LLM` that lives through many random jobs, so what one job leaves behind meets
the next. Every result must be that of plain decoding, alone and with no cache.
"""

import dataclasses
import functools

import jax
import llguidance
import llguidance.hf
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import jspec
from jspec.models.config import DeltaRuleConfig, Layer
from tests import tiny
from tests.engine.inside import force

PATTERNS = [None, None, r"[ab]{2,9} and so [cd]+", r"(one|two|three)(, (one|two|three))*\."]
SHARED = "the same long beginning, which is more than one block of sixty-four slots: "


@dataclasses.dataclass
class Ask:
    shared: int  # characters of SHARED
    own: str
    budget: int
    temperature: float
    top_k: int
    penalty: float
    bias: dict
    regex: str | None
    seed: int

    @property
    def prompt(self):
        return SHARED[: self.shared] + self.own


asks = st.builds(
    Ask,
    shared=st.sampled_from([0, 30, len(SHARED)]),
    own=st.text("abc ", min_size=1, max_size=12),
    budget=st.integers(0, 30) | st.just(40),
    temperature=st.sampled_from([0.0, 0.8]),
    top_k=st.sampled_from([0, 3]),
    penalty=st.sampled_from([0.0, 1.5]),
    bias=st.sampled_from([{}, {64: 6.0}, {tiny.END: 4.0}]),
    regex=st.sampled_from(PATTERNS),
    seed=st.integers(0, 99),
)


def plain(model, tokenizer, ask):
    def processed(logits, text, new):
        logits[list(set(new))] -= ask.penalty
        logits[list(ask.bias)] += list(ask.bias.values())
        if ask.regex is None:
            return logits
        grammar = llguidance.LLMatcher.grammar_from_regex(ask.regex)
        matcher = llguidance.LLMatcher(lexicon(tokenizer), grammar)
        assert matcher.consume_tokens(new)
        return np.where(np.frombuffer(matcher.compute_logit_bias(), np.uint8), logits, -np.inf)

    key = jax.random.fold_in(jax.random.key(ask.seed), 0)
    sampling = {"temperature": ask.temperature, "top_k": ask.top_k}
    ids = tokenizer.encode(ask.prompt)
    return tiny.plain(model, ids, ask.budget, key, [tiny.END], processed, **sampling)


@functools.cache
def lexicon(tokenizer):
    return llguidance.hf.from_tokenizer(tokenizer, 260)


def with_a_recurrent_layer(model):
    changes = {
        "layers": (Layer(recurrent=True), *model.config.layers),
        "delta": DeltaRuleConfig(1, 2, 4, 4, 3),
    }
    shapes = model.blank(dataclasses.replace(model.config, **changes))
    return tiny.perturbed(jax.tree.map(lambda x: np.full(x.shape, x.ndim == 1, "f"), shapes), 0.5)


def with_a_head(model, folder, batch_size):
    head = jspec.heads.create(tiny.KEY, model, "eagle3", vocabulary=range(60, 90))
    drafter = jspec.drafters.Combined(
        jspec.drafters.Ngram(3), jspec.drafters.DraftHead(head, 2, width=2), nodes=4
    )
    return jspec.LLM(model, tokenizer=folder, drafter=drafter, batch_size=batch_size)


@pytest.fixture(params=["attention on a mesh", "recurrent"])
def set_up(request, checkpoint, monkeypatch):
    """The sizes of trees take turns."""
    force(monkeypatch, [4, 4, 1, 4, 1, 1, 4])
    model = jspec.models.load(checkpoint)
    if request.param == "recurrent":
        model = with_a_recurrent_layer(model)
        return with_a_head(model, checkpoint, 2), model
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    return with_a_head(jspec.models.load(checkpoint, mesh=mesh), checkpoint, 4), model


@pytest.mark.slow
def test_any_job_gives_plain_decodings_tokens_and_scores(set_up):
    (llm, model), seen = set_up, []

    @settings(max_examples=10)
    @given(st.lists(asks, min_size=5, max_size=6))
    def check(job):
        job[0].regex = PATTERNS[-1]  # so that every job has the same programs

        def each(field):
            return [getattr(ask, field) for ask in job]

        names = ("temperature", "top_k", "regex", "seed")
        own = {name: each(name) for name in names}
        own |= {"presence_penalty": each("penalty"), "logit_bias": each("bias")}
        results = llm.generate(each("prompt"), each("budget"), **own)
        assert [one.token_ids for one in results] == [plain(model, llm.tokenizer, x) for x in job]
        answers = [np.array(one.token_ids[:4] + [1] * 4)[:4] for one in results]
        for result, score in zip(results, llm.score(each("prompt"), answers), strict=True):
            common = min(len(result.logprobs), 4)
            np.testing.assert_allclose(score.logprobs[:common], result.logprobs[:common], atol=1e-3)
        seen.extend(results)

    check()
    assert {"DraftHead", "Ngram", "grammar"} <= {name for one in seen for name in one.sources}
    assert {"eos", "length"} <= {one.finish_reason for one in seen}
    assert any(one.stats.cached_tokens > 64 for one in seen)
