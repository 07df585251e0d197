import dataclasses
import itertools

import jax
import numpy as np
import pytest
import scipy.special

import jspec
from jspec.drafters import DraftHead
from jspec.heads.layers import Scope
from jspec.heads.products import roughened
from jspec.heads.targets import hidden_states
from jspec.heads.training import examples, losses
from jspec.heads.training.trainer import Trainer
from tests import tiny
from tests.heads import made

TARGET = tiny.decoder()
TOKENS, _ = tiny.prompts([12, 12])
MASK = np.array([[0] * 4 + [1] * 8, [0] * 7 + [1] * 3 + [0] * 2])


def test_the_loss_is_the_weighted_divergence_and_chance_of_rejection_at_the_answers_tokens():
    head = made.head("eagle3")
    taps = hidden_states(TARGET, TOKENS, taps=head.taps)
    every_root = np.tile(np.arange(12), (2, 1))
    guesses = jax.jit(type(head).chains, static_argnums=5)(
        head, TARGET, TOKENS, taps, every_root, 2
    )
    terms, weights = [], []
    for row, root, level in np.ndindex(2, 12, 2):
        if root + level < 11 and MASK[row, root + 1 : root + level + 2].all():
            wanted = tiny.forward(TARGET, TOKENS[row])[root + level, head.vocabulary]
            p, q = map(scipy.special.softmax, (wanted, guesses.logits[row, root, level]))
            is_next = head.vocabulary == TOKENS[row, root + level + 1]
            y = is_next.argmax()
            kept = 1 / np.maximum(p, q * p[y] / q[y]).sum()
            terms.append(scipy.special.rel_entr(p, q).sum() + 1 - kept)
            weights.append(0.8**level * is_next.any())
    loss, _ = jspec.heads.loss(head, TARGET, TOKENS, MASK)
    assert 0 in weights and loss == pytest.approx(np.average(terms, weights=weights), rel=1e-4)

    # The second row has two tokens to spare.
    tokens, mask, real = TOKENS.copy(), MASK.copy(), np.ones_like(MASK)
    tokens[1], mask[1], real[1, :2] = np.roll(TOKENS[1], 2), np.roll(MASK[1], 2), 0
    padded, _ = jspec.heads.loss(head, TARGET, tokens, mask, attention_mask=real)
    assert padded == pytest.approx(float(loss), rel=1e-4)
    assert jspec.heads.loss(head, TARGET, TOKENS, 0 * MASK)[0] == 0

    # With few roots, only their rows of the target's logits are made.
    mask = MASK * (np.arange(12) >= 7)[None]
    few, all_ = (jspec.heads.loss(head, TARGET, TOKENS, mask, roots=n)[0] for n in (5, 256))
    assert float(few) == pytest.approx(float(all_), rel=1e-4)


def test_a_head_learns_from_the_targets_scaled_logits():
    scaled = jax.tree.map(lambda leaf: leaf, TARGET)
    scaled.config = dataclasses.replace(TARGET.config, logit_scale=1 / 6)  # as Granite's
    head, final = made.head("eagle3"), jax.jit(type(scaled).hidden_states)(scaled, TOKENS[:1])
    wanted = scipy.special.softmax(tiny.forward(scaled, TOKENS[0])[:, head.vocabulary], axis=-1)
    np.testing.assert_allclose(losses._target_probs(head, scaled, final)[0][0], wanted, atol=1e-5)


def test_the_match_probability_is_how_often_the_same_noise_picks_the_same_token():
    rng = np.random.default_rng(0)
    p, q = rng.dirichlet(np.full(5, 2), 2)
    gumbel = rng.gumbel(size=(200_000, 5))
    picked, drafted = ((np.log(x)[None] + gumbel).argmax(1) for x in (p, q))
    seen = [np.mean(drafted[picked == token] == token) for token in range(5)]
    found = losses.match_probability(np.tile(p, (5, 1)), np.tile(q, (5, 1)), np.arange(5))
    np.testing.assert_allclose(found, seen, atol=0.01)


def test_a_new_heads_attention_predicts_the_token_that_it_attends_to():
    head, tokens = jspec.heads.create(tiny.KEY, TARGET), np.arange(tiny.VOCAB)[:, None]
    block, alone = head.blocks[0], np.ones((tiny.VOCAB, 1, 1), bool)
    embedded = block.attention_norm(TARGET.embedding_matrix[tokens])
    x = np.concatenate([embedded, np.zeros_like(embedded)], axis=-1)
    attended, _ = jax.jit(type(block).attend)(block, x, Scope(0 * tokens, alone))
    assert np.mean((attended[:, 0] @ TARGET.output_matrix.T).argmax(1) == tokens[:, 0]) > 0.7


def test_rough_products_have_nearly_the_gradients_of_exact_ones():
    mlp, x = made.head("eagle3").blocks[0].mlp, np.asarray(TARGET.embedding_matrix)[None]
    exact = jax.jit(jax.grad(lambda mlp, x: (mlp(x) ** 2).sum(), (0, 1)))(mlp, x)
    rough = jax.jit(jax.grad(lambda mlp, x: (roughened(mlp)(x) ** 2).sum(), (0, 1)))(mlp, x)
    for ours, theirs in zip(jax.tree.leaves(rough), jax.tree.leaves(exact), strict=True):
        assert np.linalg.norm(ours - theirs) < 0.03 * np.linalg.norm(theirs)


def test_gradients_reach_all_of_the_head_and_none_of_the_target():
    gradient = jax.jit(jax.grad(jspec.heads.loss, (0, 1), has_aux=True))
    (of_head, of_target), _ = gradient(made.head("dspark"), TARGET, TOKENS, MASK)
    assert all(0 < np.abs(leaf).max() < np.inf for leaf in jax.tree.leaves(of_head))
    assert not any(np.any(leaf) for leaf in jax.tree.leaves(of_target))


@pytest.mark.slow
@pytest.mark.parametrize("kind", made.KINDS)
@pytest.mark.usefixtures("retraced")
def test_training_raises_acceptance_and_reads_each_text_once(kind, monkeypatch):
    prompts, _ = tiny.prompts([3] * 16)

    def generate(head):
        return jspec.generate(
            tiny.KEY, TARGET, prompts, max_new_tokens=20, drafter=DraftHead(head, 2)
        )

    reads, read = [], losses.states_for
    monkeypatch.setattr(losses, "states_for", lambda *given: reads.append(1) or read(*given))
    head = jspec.heads.create(tiny.KEY, TARGET, kind)
    before, steps = generate(head), []
    pairs = zip(prompts, tiny.rows(before), strict=True)  # an iterator is enough
    trained = jspec.heads.train(
        head, TARGET, pairs, epochs=40, learning_rate=0.03, on_step=lambda n, _: steps.append(n)
    )
    after = generate(trained)
    assert steps == list(range(1, 161)) and len(reads) == 4
    assert tiny.rows(after) == tiny.rows(before) == tiny.rows(generate(head))
    assert after.steps.sum() < 0.7 * before.steps.sum()


def test_a_restored_trainer_goes_on_alike_though_the_disk_had_no_room_for_states(tmp_path):
    def trainer(folder):
        texts = examples.Examples(tmp_path / folder)
        texts._room *= folder == "roomy"
        for text in tiny.prompts([23] * 6)[0]:
            texts.append(examples.Example(text, 3))
        return Trainer(jspec.heads.create(tiny.KEY, TARGET), TARGET, texts)

    first, second = trainer("roomy"), trainer("full")
    for _ in range(2):
        first.step(0.3)
    first.save(tmp_path / "trainer")
    second.restore(tmp_path / "trainer")
    assert first.step(0.5)["loss"] == second.step(0.5)["loss"]
    assert made.same_weights(first.head, second.head)
    assert [examples.Examples(tmp_path / name)[0].states is None for name in ("roomy", "full")] == [
        False,
        True,
    ]


def test_the_vocabulary_is_the_commonest_tokens():
    texts = [[5, 5, 9], np.array([2, 9, 5]), []]
    assert jspec.heads.common_tokens(texts, TARGET, 2).tolist() == [5, 9]
    large = tiny.decoder(vocab_size=1000)
    assert len(jspec.heads.common_tokens([np.arange(300).repeat(2)], large)) == 384


def train(sequences=((1, 2, 3),), **settings):
    return jspec.heads.train(made.head("dspark"), TARGET, sequences, **settings)


def test_it_reads_no_more_of_an_endless_stream_than_its_steps_can_use():
    numbers = itertools.count()
    texts = ((tiny.prompts([3], seed=n)[0][0], [1] * 20) for n in numbers)
    jspec.heads.train(jspec.heads.create(tiny.KEY, TARGET), TARGET, texts, steps=2)
    assert next(numbers) == 8


BAD_CALLS = {
    "kind must be": lambda: jspec.heads.create(tiny.KEY, TARGET, "medusa"),
    "a tap must be from 0 to 2": lambda: jspec.heads.create(tiny.KEY, TARGET, taps=[3]),
    "vocabulary must be token ids": lambda: jspec.heads.create(tiny.KEY, TARGET, vocabulary=[24]),
    "block_size is for": lambda: jspec.heads.create(tiny.KEY, TARGET, block_size=4),
    r"must all be \[B, L\]": lambda: jspec.heads.loss(made.head("dspark"), TARGET, TOKENS, MASK[0]),
    "nothing to learn": lambda: train([([1, 2, 3], []), [4]]),
    "got a str": lambda: train(["some text"]),
    "from 0 to 23, got 24": lambda: train([[1, 2, 24]]),
    "minutes must be above 0": lambda: train(minutes=0),
    "depth must be from 1 to 4": lambda: train(depth=5),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_arguments_are_named(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()


def test_only_the_stated_limit_cuts_a_text_and_that_is_counted_aloud(monkeypatch):
    learned, batch = [], Trainer._batch

    def watched(self, indices):
        tokens, mask, states = batch(self, indices)
        learned.extend(mask.sum(1).tolist())
        return tokens, mask, states

    monkeypatch.setattr(Trainer, "_batch", watched)
    monkeypatch.setattr(
        "jspec.heads.training.trainer._step", lambda head, state, *_, **__: (head, state, {})
    )
    monkeypatch.setattr("jspec.heads.training.trainer._LONGEST_TEXT", 100)
    short = [([1] * 8, [2] * 3)] * 30
    long = [([1] * 60, [2] * 5), ([1] * 93, [2] * 20), ([1] * 100, [2])]
    with pytest.warns(match="of 33 sequences, 1 were cut to 100 tokens, and 1 were left out"):
        jspec.heads.train(jspec.heads.create(tiny.KEY, TARGET), TARGET, short + long, epochs=1)
    assert sorted(learned) == [3] * 30 + [5, 7]
