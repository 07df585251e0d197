import chex
import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jspec
from jspec import models
from jspec._internal._pytree import Pytree, static
from jspec.drafters import Combined, DraftModel, Ngram, Recycle
from tests import tiny


class Faulty(Pytree):
    model: models.Model
    fault: str = static()

    vocab_size, max_length, eos_ids = tiny.VOCAB, None, ()

    def init_cache(self, batch, capacity):
        cache = self.model.init_cache(batch, capacity)
        return jax.tree.map(lambda x: x.swapaxes(1, 2), cache) if self.fault == "layout" else cache

    def score(self, inputs, cache):
        causal = jnp.arange(inputs.mask.shape[-1])[None, None] <= inputs.slots[..., None]
        changes = {
            "causal mask": {"mask": causal},
            "no mask": {"mask": jnp.ones_like(causal)},
            "positions": {"positions": inputs.slots},
            "one index": {"slots": jnp.broadcast_to(inputs.slots[:1], inputs.slots.shape)},
        }
        scores = self.model.score(inputs.replace(**changes.get(self.fault, {})), cache)
        return scores.replace(cache=cache) if self.fault == "forgets" else scores


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("causal mask", "^mask ignored.*sibling"),
        ("no mask", "^mask ignored"),
        ("positions", "^positions ignored"),
        ("one index", "^shared write index"),
        ("layout", "^cache layout"),
        ("forgets", "return the cache"),
    ],
)
def test_check_says_what_is_wrong(fault, message):
    with pytest.raises(ValueError, match=message):
        models.check(Faulty(tiny.decoder(), fault))


class Recurrent(linen.Module):
    @linen.compact
    def __call__(self, tokens):
        x = linen.Embed(tiny.VOCAB, 8)(tokens)
        return 4 * linen.Dense(tiny.VOCAB)(jnp.sin(3 * x.cumsum(1)))


def linen_model():
    params = Recurrent().init(tiny.KEY, jnp.zeros((1, 2), int))
    return models.from_function(Recurrent().apply, params, max_length=20)


def test_check_passes_sound_models_and_catches_a_function_that_looks_ahead():
    models.check(tiny.decoder())
    models.check(linen_model())
    peeking = models.from_function(
        lambda table, tokens: table[jnp.roll(tokens, -1, 1)], jnp.eye(30)
    )
    with pytest.raises(ValueError, match="tokens after it"):
        models.check(peeking)


@pytest.mark.slow
def test_a_function_is_a_target_and_a_draft_and_branching_drafters_give_it_chains():
    model, (prompts, lengths) = linen_model(), tiny.prompts([1, 6])
    keys = jax.random.split(tiny.KEY, 2)
    drafter = Combined(Ngram(), Recycle(), DraftModel(model, 3, width=3))
    arguments = {"max_new_tokens": 16, "drafter": drafter, "sampling": jspec.Sampling(0.7)}
    out = jspec.generate(keys, model, prompts, lengths, **arguments)
    rows = zip(prompts, lengths, keys, strict=True)
    assert tiny.rows(out) == [
        tiny.plain(model, p[:n], 16, key, temperature=0.7) for p, n, key in rows
    ]
    assert out.finish.tolist() == [jspec.Finish.LENGTH, jspec.Finish.CONTEXT]
    assert (out.steps <= 7).all()


class Bigram(eqx.Module):
    """Its activation and its size are leaves."""

    mlp: eqx.nn.MLP
    vocab_size: int

    max_length, eos_ids = None, ()

    def __call__(self, tokens):
        return 30 * jax.vmap(jax.vmap(self.mlp))(jax.nn.one_hot(tokens, self.vocab_size))

    def init_cache(self, batch, capacity):
        return jnp.zeros((batch, capacity, 1))

    def score(self, inputs, cache):
        return models.Scores(self(inputs.tokens), cache)


@pytest.mark.slow
def test_an_equinox_model_is_a_target_and_a_draft_as_itself_or_as_a_function():
    class Digits:
        encode, decode = staticmethod(lambda text: [int(text)]), staticmethod(str)

    model = Bigram(eqx.nn.MLP(10, 10, 8, 1, key=tiny.KEY), 10)
    function = models.from_function(lambda model, tokens: model(tokens), model)
    models.check(function)
    successors, expected = np.asarray(model(jnp.arange(10)[None])[0].argmax(-1)), [3]
    for _ in range(8):
        expected.append(int(successors[expected[-1]]))
    out = jspec.generate(tiny.KEY, function, [[3]], max_new_tokens=8, drafter=DraftModel(model, 3))
    assert tiny.rows(out) == [expected[1:]] and out.steps[0] == 2
    llm = jspec.LLM(model, tokenizer=Digits(), drafter=None)
    llm.set_params(model)
    assert llm.complete(["3", "3"], 8) == [expected[1:]] * 2


def test_the_forward_pass_takes_padding_on_either_side():
    model, ids = tiny.decoder(window=4), np.arange(1, 8)
    tokens = np.array([[99, 99, 99, *ids], [*ids, 99, 99, 99], [99, *ids[:3], 99, *ids[3:], 99]])
    logits = np.asarray(jax.jit(model.__call__)(tokens, attention_mask=tokens != 99))
    assert np.isfinite(logits).all()
    for row, real in zip(logits, tokens != 99, strict=True):
        np.testing.assert_allclose(row[real], tiny.forward(model, ids), atol=1e-4)
    with pytest.raises(ValueError, match=r"attention_mask must be \(3, 10\)"):
        model(tokens, np.ones(10))


def test_what_is_no_model_is_refused():
    with pytest.raises(ValueError, match=r"must return logits \[B, L, V\]"):
        models.from_function(lambda params, tokens: tokens, None)
    with pytest.raises(TypeError, match="from_function"):
        jspec.generate(tiny.KEY, Recurrent(), [[1]], max_new_tokens=1)


def test_weights_are_swapped_without_a_copy():
    model, other = tiny.decoder(), tiny.decoder(1)
    for params in (other, nnx.state(other)):
        swapped = models.with_params(model, params)
        assert list(map(id, jax.tree.leaves(swapped))) == list(map(id, jax.tree.leaves(other)))
    with pytest.raises(ValueError, match="embedding"):
        models.with_params(model, tiny.decoder(vocab_size=30))


@pytest.mark.slow
def test_a_decoder_trains_with_optax():
    tokens, optimizer = tiny.prompts([9, 9])[0], optax.adam(0.02)

    def loss(model):
        logits = model(tokens)[:, :-1]
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    @jax.jit
    @chex.assert_max_traces(n=1)
    def train(model, state):
        value, grads = jax.value_and_grad(loss)(model)
        updates, state = optimizer.update(grads, state)
        return optax.apply_updates(model, updates), state, value

    model, losses = tiny.decoder(), []
    state = optimizer.init(model)
    for _ in range(20):
        model, state, value = train(model, state)
        losses.append(float(value))
    assert losses[-1] < losses[0] / 4
    pairs = zip(jax.tree.leaves(model), jax.tree.leaves(tiny.decoder()), strict=True)
    assert not any(np.array_equal(*pair) for pair in pairs)
