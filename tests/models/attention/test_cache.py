"""Caches of every layout: filling them, keeping a path, and taking in a row."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jspec
from examples.own_model import Transformer
from examples.recurrent_model import LinearAttention
from jspec._internal._pytree import Pytree, static
from jspec.drafters import Combined, DraftModel, Ngram
from jspec.models import CacheAxes, Inputs, Scores, passes
from tests import tiny

RECURRENT, SLOTS_FIRST = LinearAttention(8, nnx.Rngs(0)), Transformer(8, nnx.Rngs(0))


class Stacked(Pytree):
    """A decoder whose cache is two arrays of [L, B, S, H, D]."""

    model: jspec.models.Model

    vocab_size, max_length, eos_ids = tiny.VOCAB, 64, ()
    cache_axes = CacheAxes(batch=1, slot=2)

    def __call__(self, tokens):
        return self.model(tokens)

    def stack(self, layers):
        return jax.tree.map(lambda *leaves: jnp.stack(leaves).swapaxes(2, 3), *layers)

    def init_cache(self, batch, capacity):
        return self.stack(self.model.init_cache(batch, capacity))

    def score(self, inputs, cache):
        layers = list(zip(*(leaf.swapaxes(2, 3) for leaf in cache), strict=True))
        scores = self.model.score(inputs, layers)
        return scores.replace(cache=self.stack(scores.cache))


class Hybrid(Pytree):
    """Attention beside a recurrent state."""

    attention: Transformer
    recurrent: LinearAttention

    vocab_size, max_length, eos_ids = 16, 64, ()
    cache_axes = Transformer.cache_axes, LinearAttention.cache_axes

    def __call__(self, tokens):
        return self.attention(tokens) + self.recurrent(tokens)

    def init_cache(self, *sizes):
        return self.attention.init_cache(*sizes), self.recurrent.init_cache(*sizes)

    def score(self, inputs, cache):
        one, other = self.attention.score(inputs, cache[0]), self.recurrent.score(inputs, cache[1])
        return Scores(one.logits + other.logits, (one.cache, other.cache))

    def keep_path(self, cache, path):
        slots = jax.tree.map(lambda leaf: path.move(leaf, Transformer.cache_axes), cache[0])
        return slots, self.recurrent.keep_path(cache[1], path)


class Pooled(Pytree):
    """Keeps the states of all rows in one flat array."""

    model: LinearAttention
    row_offset: int = static(default=0)

    vocab_size, max_length, eos_ids = 16, 64, ()
    cache_axes = CacheAxes(batch=None, slot=None)

    def __call__(self, tokens):
        return self.model(tokens)

    def init_cache(self, batch, capacity):
        return self.model.init_cache(batch, capacity).ravel()

    def score(self, inputs, cache):
        return self.model.score(inputs, cache.reshape(-1, 8, 8))

    def keep_path(self, cache, path):
        return self.model.keep_path(cache, path).ravel()

    def take_row(self, cache, row, single):
        return jax.lax.dynamic_update_slice(cache, single, [(row + self.row_offset) * len(single)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "is_its_own_draft"),
    [
        (Stacked(tiny.decoder()), True),
        (Hybrid(SLOTS_FIRST, RECURRENT), True),
        (Pooled(RECURRENT), False),
    ],
    ids=lambda value: type(value).__name__,
)
def test_refilled_rows_decode_as_plain_does_alone(model, is_its_own_draft):
    jspec.models.check(model)
    own = [DraftModel(model, 3, width=2)] if is_its_own_draft else []
    llm = jspec.LLM(
        model,
        tokenizer=tiny.Ids(),
        drafter=Combined(Ngram(3), *own, nodes=9),
        tune=False,
        batch_size=2,
    )
    ids, lengths = tiny.prompts([1, 20, 7, 2])
    prompts, budgets = [row[:n] for row, n in zip(ids, lengths, strict=True)], [40, 3, 17, 30]
    results = llm.generate(prompts, budgets, temperature=0.8, seed=0)
    for index, (prompt, budget, result) in enumerate(zip(prompts, budgets, results, strict=True)):
        key = jax.random.fold_in(tiny.KEY, index)
        assert result.token_ids == tiny.plain(model, prompt, budget, key, temperature=0.8)
        # A fault in the draft's cache would change no token, only this.
        assert not own or result.stats.steps <= budget / 3 + 1
    assert sum(result.stats.accepted for result in results) > 3


def test_a_recurrent_state_holds_just_the_text_wherever_a_step_is_cut():
    prompts, lengths = tiny.prompts([1, 64, 65, 66, 131])  # round the ends of prefill's chunks
    drafter, budgets = DraftModel(RECURRENT, 4), np.array([0, 1, 3, 6, 12])
    state = jspec.init(
        tiny.KEY, RECURRENT, prompts, lengths, max_new_tokens=12, budgets=budgets, drafter=drafter
    )
    for _ in range(3):
        state, _ = jspec.step(RECURRENT, state, drafter=drafter)
    assert state.context.position.tolist() == budgets.tolist()
    qkv = np.asarray(RECURRENT.qkv[...])
    for text, length, got in zip(
        state.context.tokens, state.context.lengths, state.cache, strict=True
    ):
        expected = np.zeros((8, 8))
        for _, key, value in qkv[np.asarray(text)[: length - 1]]:
            expected = 0.8 * expected + np.outer(key, value)
        np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("window", [None, 9])
def test_prefill_and_attention_at_sizes_that_their_chunks_do_not_divide(window):
    model = tiny.decoder(window=window)
    ids, lengths = tiny.prompts([141, 151])

    @jax.jit
    def next_logits(model):
        capacity = passes.capacity_for(model, 151, 152)
        cache = passes.prefill(model, ids, lengths - 1, capacity, "jnp")
        roots = jspec.Tree.chain(ids[np.arange(2), lengths - 1, None])
        inputs = passes.tree_inputs(model, roots, lengths - 1, capacity)
        return passes.score(model, inputs, cache).logits[:, 0]

    expected = [tiny.forward(model, row[:n])[-1] for row, n in zip(ids, lengths, strict=True)]
    np.testing.assert_allclose(next_logits(model), expected, atol=1e-4)


@pytest.mark.usefixtures("optimized")
def test_a_loop_does_not_widen_a_narrow_embedding():
    model = jax.tree.map(
        lambda w: w.astype(jnp.bfloat16), tiny.decoder(vocab_size=32_768, layers=1)
    )

    def prefill(model, lengths):
        return passes.prefill(model, np.arange(70)[None], lengths, 70, "jnp")

    memory = jax.jit(prefill).lower(model, np.array([4])).compile().memory_analysis()
    assert memory.temp_size_in_bytes < model.embedding.size


def test_the_dense_mask_and_the_structure_say_the_same():
    tree_mask = np.array([[[1, 0, 1, 0], [0, 1, 0, 1]]], bool)  # two earlier drafts, two new
    inputs = Inputs.after(np.array([2]), np.array([[7, 8]]), tree_mask, 7, start=np.array([4]))
    assert inputs.mask.astype(int).tolist() == [[[1, 1, 1, 0, 1, 0, 0], [1, 1, 0, 1, 0, 1, 0]]]
    assert (inputs.slots.tolist(), inputs.positions.tolist()) == ([[4, 5]], [[3, 3]])

    dense = inputs.replace(mask=inputs.mask.at[0, 1, 0].set(False))
    again = Inputs.after(
        dense.prefix_lengths, dense.tokens, dense.tree_mask, 7, start=np.array([4])
    )
    chex.assert_trees_all_equal(again.mask, dense.mask)


@pytest.mark.parametrize(
    ("axes", "message"),
    [
        (CacheAxes(), r"cache\[0\] is \[2, 19, 2, 4\].*Name its axes"),
        (CacheAxes(0, 7), "Name its axes"),
        (CacheAxes(0, None), "no slot axis, so define keep_path"),
        (CacheAxes(None, 1), "no batch axis, so define take_row"),
        ([CacheAxes(0, 1)] * 3, "must follow the structure of the cache"),
        ((0, 1), "must be a CacheAxes"),
    ],
)
@pytest.mark.usefixtures("retraced")
def test_axes_that_do_not_suit_the_cache_are_named(axes, message, monkeypatch):
    monkeypatch.setattr(Transformer, "cache_axes", axes)
    with pytest.raises((ValueError, TypeError), match=message):
        jspec.models.check(SLOTS_FIRST)


def test_check_catches_a_wrong_take_row_and_a_draft_needs_rows():
    with pytest.raises(ValueError, match="correct take_row"):
        jspec.models.check(Pooled(RECURRENT, row_offset=-1))
    with pytest.raises(ValueError, match="needs a batch axis"):
        DraftModel(Pooled(RECURRENT))
