"""Processors and the kinds of logprobs, against plain decoding written out in NumPy."""

import dataclasses

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jspec
from jspec.drafters import Combined, DraftHead, DraftModel, Ngram, Recycle
from jspec.processors import LogitBias
from tests import tiny
from tests.heads import made

TARGET = tiny.decoder(max_length=48)
PROMPTS, LENGTHS = tiny.prompts([1, 9])
KEYS = jax.random.split(tiny.KEY, 2)
BIASES = [{3: 4.0, 5: -np.inf}, {7: 3.0}]


class NoEcho(eqx.Module):
    """Lowers the token from two places back, more as the output grows. Order matters to it."""

    cost: jax.Array
    distance: int = 2

    def __call__(self, logits, prefix):
        echo = prefix.tokens[jnp.maximum(prefix.length - self.distance, 0)]
        return logits.at[echo].add(-self.cost * prefix.position)


def never_first(logits, prefix):
    return logits.at[prefix.tokens[0]].set(-jnp.inf)


def processed(row, logits, text, new, cost=0.5):
    logits = logits.copy()
    logits[list(set(new))] -= 0.3
    logits[text[max(len(text) - 2, 0)]] -= cost * len(new)
    logits[text[0]] = -np.inf
    logits[list(BIASES[row])] += list(BIASES[row].values())
    return logits


def generate(drafter, cost=0.5, **settings):
    return jspec.generate(
        *(KEYS, TARGET, PROMPTS, LENGTHS),
        max_new_tokens=20,
        drafter=drafter,
        sampling=jspec.Sampling([0.0, 0.7], top_k=4, presence_penalty=0.3),
        processors=[NoEcho(jnp.float32(cost)), never_first, LogitBias(BIASES)],
        **settings,
    )


def expected(row, cost=0.5):
    def apply(logits, text, new):
        return processed(row, logits, text, new, cost)

    prompt = PROMPTS[row, : LENGTHS[row]]
    return tiny.plain(TARGET, prompt, 20, KEYS[row], (), apply, temperature=0.7 * row, top_k=4)


CASES = {
    "raw": Combined(Ngram(), Recycle()),
    "tempered": DraftHead(made.head("eagle3"), 3, nodes=8),
    "processed": None,
}


@pytest.mark.many_cases
@pytest.mark.parametrize("kind", CASES)
def test_tokens_and_each_kind_of_logprobs_are_plain_decodings(kind):
    out = jax.device_get(generate(CASES[kind], logprobs=kind, top_logprobs=5))
    for row, new in enumerate(tiny.rows(out)):
        assert new == expected(row)
        prompt, temperature = PROMPTS[row, : LENGTHS[row]].tolist(), 0.7 * row
        for place, raw in enumerate(tiny.forward(TARGET, prompt + new[:-1])[len(prompt) - 1 :]):
            changed = processed(row, raw, prompt + new[:place], new[:place])
            logprobs = {
                "raw": scipy.special.log_softmax(raw),
                "tempered": scipy.special.log_softmax(raw / (temperature or 1)),
                "processed": tiny.filtered(changed, temperature, top_k=4),
            }[kind]
            assert out.logprobs[row, place] == pytest.approx(logprobs[new[place]], abs=1e-4)
            top = jax.tree.map(lambda leaf: leaf[row, place], out.top_logprobs)  # noqa: B023
            np.testing.assert_allclose(top.logprobs, np.sort(logprobs)[:-6:-1], atol=1e-4)
            np.testing.assert_allclose(top.logprobs, logprobs[top.tokens], atol=1e-4)


@pytest.mark.slow
def test_drafts_go_through_them_too_and_new_values_compile_nothing(compilations):
    itself = DraftModel(TARGET, 4)
    generate(itself)
    compilations.clear()
    out = generate(itself, cost=2.0)
    assert not compilations
    assert tiny.rows(out) == [expected(row, 2.0) for row in range(2)] != [expected(0), expected(1)]
    assert out.steps.tolist() == [4, 4]  # the target's own drafts are all right


@dataclasses.dataclass
class Unhashable:
    def __call__(self, logits, prefix):
        return logits


@pytest.mark.parametrize(
    ("processors", "message"),
    [
        ([3], "must be a function of"),
        (NoEcho, "must be a function of"),
        (Unhashable(), "a pytree or hashable"),
        (lambda logits, prefix: logits[:3], r"shape \(24,\), got \(3,\)"),
        (lambda logits, prefix: None, "got None"),
        (LogitBias({24: 1.0}), "below the vocabulary's size of 24, got 24"),
        (LogitBias([{}] * 3), "3 rows, but the batch has 2"),
    ],
)
def test_a_bad_processor_is_refused(processors, message):
    with pytest.raises((TypeError, ValueError), match=message):
        jspec.generate(KEYS, TARGET, PROMPTS, max_new_tokens=2, processors=processors)


@pytest.mark.parametrize("biases", [{1: np.nan}, {1: np.inf}, {1: "2"}, {-1: 0}, {"1": 0}, [1]])
def test_a_bad_bias_is_refused(biases):
    with pytest.raises((TypeError, ValueError), match="logit_bias"):
        LogitBias(biases)
