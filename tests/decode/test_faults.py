"""Ways in which speculative decoders are known to break."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec import Finish
from jspec._internal._pytree import Pytree, take
from jspec.drafters import Combined, DraftModel, Ngram, Recycle
from tests import tiny
from tests.tiny import KEY

TARGET = tiny.decoder(window=8, max_length=160)
PROMPTS, LENGTHS = tiny.prompts([1, 7, 30])
NEW = 140  # past the context for the longest row, and past one chunk of attention


class Oracle(Pytree):
    """Knows the output, and gets `right[b, position]` drafts right, along nodes 0, 2, 5, 6, 7."""

    answers: jax.Array
    right: jax.Array

    nodes, depth, sampled = 8, 4, False

    def init(self, request):
        return None

    def propose(self, state, request, draft):
        position = request.context.position
        level = jnp.array([[0, 0, 0, 1, 1, 1, 2, 3]])
        decoy = jnp.array([[0, 1, 0, 0, 2, 0, 0, 0]])
        wrong = 5 * (level >= take(self.right, position)[:, None])
        tokens = (take(self.answers, position[:, None] + level) + decoy + wrong) % tiny.VOCAB
        tree = jspec.Tree(tokens, np.tile([-1, 0, 0, 1, 2, 2, 5, 6], (len(tokens), 1)))
        chances = jnp.tile(jnp.array([1, 0.9, 0.8, 0.8, 0.8, 0.7, 0.9, 0.9]), (len(tokens), 1))
        return state, draft.merge(tree, chances)

    def update(self, state, outcome):
        return state


@pytest.fixture(scope="module")
def expected():
    rows = enumerate(zip(PROMPTS, LENGTHS, strict=True))
    return [
        tiny.plain(TARGET, prompt[:length], NEW, jax.random.fold_in(KEY, b), temperature=1.0)
        for b, (prompt, length) in rows
    ]


def oracle(expected, right):
    answers = np.array([np.pad(row, (0, NEW - len(row))) for row in expected])
    return Oracle(answers, np.array(np.broadcast_to(right, answers.shape)))


def generate(drafter, target=TARGET, eos=-1, **arguments):
    fixed = {"max_new_tokens": NEW, "sampling": jspec.Sampling(1.0), "budgets": np.full(3, NEW)}
    return jspec.generate(
        KEY, target, PROMPTS, LENGTHS, drafter=drafter, eos_ids=[eos], **fixed | arguments
    )


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "right", [0, 2, 4, np.arange(NEW) % 5, np.arange(NEW) // 3 % 2 * 4, np.array([[0], [2], [4]])]
)
def test_rollback_in_a_sliding_window_up_to_the_context_limit(right, expected):
    out = generate(oracle(expected, right))
    assert tiny.rows(out) == expected
    assert out.finish.tolist() == [Finish.LENGTH, Finish.LENGTH, Finish.CONTEXT]
    if np.ndim(right) != 1:
        assert out.steps.tolist() == np.ceil(out.lengths / (np.ravel(right) + 1)).tolist()


def test_budgets_and_end_of_text_cut_an_accepted_run_anywhere(expected):
    drafter = oracle(expected, 4)
    for place in range(12):
        out = generate(drafter, budgets=np.array([place, NEW, 11 - place]))
        assert tiny.rows(out) == [expected[0][:place], expected[1], expected[2][: 11 - place]]
        end = expected[0][place]
        out = generate(drafter, eos=end)
        assert tiny.rows(out) == [row[: [*row, end].index(end) + 1] for row in expected]
        assert out.finish[0] == Finish.EOS


class Stale(Pytree):
    """Starts with NaN in every slot of its cache."""

    model: jspec.models.Model

    vocab_size, max_length, eos_ids = tiny.VOCAB, 160, ()

    def init_cache(self, batch, capacity):
        return jax.tree.map(lambda leaf: leaf + jnp.nan, self.model.init_cache(batch, capacity))

    def score(self, inputs, cache):
        return self.model.score(inputs, cache)


@pytest.mark.slow
def test_stale_slots_change_nothing(expected):
    out = generate(DraftModel(Stale(TARGET), 3), Stale(TARGET))
    assert tiny.rows(out) == expected and out.steps.tolist() == [35, 35, 33]


def test_nan_fails_only_the_rows_that_reach_it(expected):
    """Decoys and padding hold the poisoned token long before the text does."""
    poison = max(range(12, tiny.VOCAB), key=lambda token: [*expected[0], token].index(token) % NEW)
    broken = tiny.edited(TARGET, embedding=TARGET.embedding[...].at[poison].set(jnp.nan))
    out = generate(oracle(expected, 4), broken)
    assert tiny.rows(out) == [row[: [*row, poison].index(poison) + 1] for row in expected]
    assert [reason == Finish.BAD_LOGITS for reason in out.finish] == [
        poison in row for row in expected
    ]
    assert np.isfinite(out.logprobs).all()


@pytest.mark.slow
def test_a_draft_of_nan_or_with_a_shorter_context_costs_only_speed(expected):
    short = tiny.decoder(max_length=16)
    for draft in (short, jax.tree.map(lambda w: w + jnp.nan, short)):
        drafter = Combined(Ngram(), Recycle(), DraftModel(draft, 3, width=2))
        assert tiny.rows(generate(drafter)) == expected


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(64, 72), (72, 64)])
def test_output_layers_of_different_sizes(sizes):
    wide = tiny.decoder(vocab_size=72)
    narrow = tiny.decoder(vocab_size=64)
    narrow = jax.tree.unflatten(
        jax.tree.structure(narrow),
        [w[: len(n)] for w, n in zip(jax.tree.leaves(wide), jax.tree.leaves(narrow), strict=True)],
    )
    target, draft = (narrow if size == 64 else wide for size in sizes)
    arguments = {"drafter": DraftModel(draft, 3, width=2), "sampling": jspec.Sampling(1.0)}
    out = jspec.generate(KEY[None], target, [[1, 2]], max_new_tokens=40, **arguments)
    assert tiny.rows(out) == [tiny.plain(target, [1, 2], 40, temperature=1.0)]
    assert out.steps[0] < 30


@pytest.mark.slow
def test_bfloat16_parts_from_plain_decoding_only_at_a_near_tie():
    model = jax.tree.map(lambda w: w.astype(jnp.bfloat16), tiny.decoder())
    prompts = tiny.prompts([6] * 8)[0]
    out = jspec.generate(KEY, model, prompts, max_new_tokens=40, drafter=DraftModel(model, width=2))
    for prompt, new in zip(prompts, tiny.rows(out), strict=True):
        logits = tiny.forward(model, [*prompt, *new])[5:-1]
        assert (logits.max(1) - logits[np.arange(40), new]).max() < 0.15
