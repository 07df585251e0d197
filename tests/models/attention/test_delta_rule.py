"""The delta rule on trees, against the recurrence itself."""

import dataclasses

import jax
import numpy as np
import pytest

import jspec
from jspec.models import Inputs
from jspec.models.attention import delta_rule
from jspec.models.config import DeltaRuleConfig, Layer
from jspec.models.decoder import Decoder
from tests import tiny

read = jax.jit(delta_rule.read)


def case(parents, log_decays, spread=1.0):
    rng, shape = np.random.default_rng(0), (1, 2, len(parents))
    queries, keys, values = rng.standard_normal((3, *shape, 4))
    keys = 1 + spread * keys
    keys /= np.linalg.norm(keys, axis=-1, keepdims=True)
    rates, decays = rng.uniform(0.9, 1, (*shape, 1)), rng.choice(log_decays, (*shape, 1))
    tokens = delta_rule.Tokens(*map(np.float32, (queries, keys, values, rates, decays)))
    sees = np.eye(len(parents), dtype=bool)
    for node, parent in enumerate(parents[1:], 1):
        sees[node] |= sees[parent]
    return np.float32(rng.standard_normal((1, 2, 4, 4))), tokens, sees[None]


def one_by_one(state, tokens, parents):
    states, outputs = {-1: np.float64(state)}, []
    for node, parent in enumerate(parents):
        query, key, value, rate, log_decay = (x[:, :, node, None] for x in tokens)
        faded = np.exp(log_decay) * states[parent]
        states[node] = faded + key.mT * rate * (value - key @ faded)
        outputs.append(query @ states[node])
    return np.concatenate(outputs, axis=2), states


TREE = [-1, *np.random.default_rng(1).integers(np.arange(1, 64) // 2, np.arange(1, 64))]
CHAIN = list(range(-1, 63))


@pytest.mark.parametrize(
    ("parents", "log_decays", "spread"),
    [(TREE, [-0.1, -1], 1), (CHAIN, [0], 0.01), (CHAIN, [-3000.3, -0.01, -0.02], 1)],
    ids=["a tree", "nearly equal keys", "huge and tiny decays"],
)
def test_outputs_and_the_kept_state(parents, log_decays, spread):
    state, tokens, sees = case(parents, log_decays, spread)
    outputs, changes = read(state, tokens, sees)
    expected, states = one_by_one(state, tokens, parents)
    np.testing.assert_allclose(outputs, expected, atol=2e-5)
    on_path = jax.tree.map(lambda x: np.asarray(x)[:, :, sees[0, -1]], changes)
    np.testing.assert_allclose(jax.jit(delta_rule.advance)(state, on_path), states[63], atol=2e-5)


def test_nan_reaches_only_the_nodes_below_it():
    state, tokens, sees = case(TREE, [-0.1])
    expected, _ = one_by_one(state, tokens, TREE)
    tokens.keys[:, :, 5] = np.nan
    expected[:, :, sees[0, :, 5]] = np.nan
    assert 1 < sees[0, :, 5].sum() < 58
    np.testing.assert_allclose(read(state, tokens, sees)[0], expected, atol=2e-5)


@pytest.fixture(scope="module")
def model():
    changes = {"layers": (Layer(recurrent=True),), "delta": DeltaRuleConfig(1, 2, 4, 4, 3)}
    shapes = Decoder.blank(dataclasses.replace(tiny.decoder().config, **changes))
    return tiny.perturbed(jax.tree.map(lambda leaf: np.zeros(leaf.shape, "f"), shapes), 0.5)


@pytest.mark.slow
def test_rejected_nan_stays_out_of_the_state(model):
    prompts = np.array([[1, 2, 3, 0], [4, 5, 6, 7]])
    expected = [tiny.plain(model, prompt, 12) for prompt in prompts]
    unused = min(set(range(8, tiny.VOCAB)) - {*expected[0], *expected[1]})
    spoilt = tiny.edited(model, embedding=model.embedding[...].at[unused].set(np.nan))
    corpus = np.stack([np.arange(tiny.VOCAB), np.full(tiny.VOCAB, unused)], axis=1).ravel()
    drafter = jspec.drafters.Ngram(corpus=corpus[None])
    state = jspec.init(tiny.KEY, spoilt, prompts, max_new_tokens=12, drafter=drafter)
    drafted = set()
    while state.running.any():
        state, info = jspec.step(spoilt, state, drafter=drafter)
        drafted.update(np.ravel(info.tree.tokens))
    assert unused in drafted and state.context.tokens[:, 4:16].tolist() == expected


def test_a_long_tree_that_is_not_tentative_fails_rather_than_pass_for_a_text(model):
    masks = np.stack([np.tri(70, dtype=bool)] * 2)
    masks[1, 69, 68] = False

    @jax.jit
    def logits(model):
        inputs = Inputs.after(np.zeros(2, int), np.ones((2, 70), int), masks, 70)
        return model.score(inputs, model.init_cache(2, 70)).logits

    assert np.isfinite(logits(model)).all((1, 2)).tolist() == [True, False]
