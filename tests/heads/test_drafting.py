"""Heads in the loop and the engine. Tokens can't show a head's faults, so these read its notes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats
from jax.sharding import AxisType

import jspec
from jspec._internal import _device
from jspec.drafters import Combined, DraftHead, Ngram
from jspec.engine.engine import Engine
from jspec.engine.passes import scorer
from jspec.heads.targets import hidden_states
from jspec.models.attention.cache import read_cache
from jspec.models.attention.paged import map_cache
from tests import tiny
from tests.engine.inside import compiled, force
from tests.heads import made

TARGET = tiny.decoder()
PROMPTS, LENGTHS = tiny.prompts([1, 9])
PLAIN = {"max_new_tokens": 12, "sampling": jspec.Sampling(0.8)}
each_kind = pytest.mark.parametrize("kind", made.KINDS)


def notes_of(head, text):
    """From one prefill."""
    padded = np.pad(text, (0, 128 - len(text)))[None]
    state = jspec.init(
        tiny.KEY, TARGET, padded, [len(text)], max_new_tokens=0, drafter=DraftHead(head)
    )
    return state.cache.notes


def assert_same_notes(notes, row, expected, length):
    for ours, theirs in zip(jax.tree.leaves(notes), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(
            ours[row, ..., :length, :], theirs[0, ..., :length, :], atol=2e-4
        )


def watch_leaving(monkeypatch):
    """A list that gets the text and the notes of each request that ends."""
    left, end = [], Engine._end

    def watched(engine, request):
        pool, rows = engine._runner.pool, jnp.array([request.row])
        tables, lengths = (
            [table[rows] for table in pool.rows.tables],
            jnp.array([request.length - 1]),
        )
        notes = pool.layout.scorer.view(
            engine._runner._model.join(), pool.cache, tables, rows, lengths
        ).notes
        notes = map_cache(lambda leaf: np.asarray(read_cache(leaf, np.arange(128)[None])), notes)
        left.append((request.token_ids, notes))
        end(engine, request)

    monkeypatch.setattr(Engine, "_end", watched)
    return left


@pytest.mark.slow
@pytest.mark.usefixtures("either_cache")
def test_notes_stay_right_through_prefixes_new_rows_and_plain_steps(monkeypatch):
    force(monkeypatch, [4, 1, 1])
    eagle, block = made.head("eagle3", layers=2), made.head("dspark")
    drafter = Combined(DraftHead(eagle, 2, width=2), Ngram(2), DraftHead(block, 2), nodes=4)
    llm = jspec.LLM(TARGET, tokenizer=tiny.Ids(), drafter=drafter, batch_size=2)
    left = watch_leaving(monkeypatch)
    shared = tiny.prompts([70])[0][0].tolist()
    prompts = [[*shared, 1], [*shared[:66], 23, 2], [5], [*shared[:64], 22], [*shared, 1, 7]]
    results = llm.generate(prompts, [9, 5, 7, 4, 20], temperature=5, seed=[0] * 5)

    assert [result.stats.cached_tokens for result in results] == [0, 66, 0, 64, 71]
    assert sum(result.stats.accepted for result in results) and len(left) == len(prompts)
    for prompt, result in zip(prompts, results, strict=True):
        count, key = len(result.token_ids), jax.random.fold_in(tiny.KEY, 0)
        assert result.token_ids == tiny.plain(TARGET, prompt, count, key, temperature=5)
    for text, (_, of_eagle, of_block) in left:
        assert_same_notes(of_eagle, 0, notes_of(eagle, text), len(text) - 2)
        assert_same_notes(of_block, 0, notes_of(block, text), len(text) - 1)


def test_a_plain_step_lets_a_head_observe_and_moves_nothing(monkeypatch):
    force(monkeypatch, [1])
    llm = jspec.LLM(TARGET, tokenizer=tiny.Ids(), draft_model_uri=made.head("dspark"))
    llm.generate([1, 2, 3, 4], 2)
    assert compiled(llm, scorer.observe) and not compiled(llm, scorer.keep)


def test_a_head_with_new_weights_drops_the_kept_prefixes():
    head = tiny.perturbed(made.head("dspark"), 0)
    llm = jspec.LLM(TARGET, tokenizer=tiny.Ids(), draft_model_uri=head)

    def cached_tokens():
        return llm.score([1, 2, 3, 4], [5]).cached_tokens

    assert [cached_tokens(), cached_tokens()] == [0, 3]
    weight = llm.speculative_sampling.drafter.drafters[-1].head.fc.weight
    assert cached_tokens() == 3
    weight.set_value(2 * weight[...])
    assert cached_tokens() == 0


@pytest.mark.slow
@each_kind
def test_a_trees_logits_are_those_of_the_chain_to_each_node(kind, use_plan):
    """On an accelerator's plan too, with its fixed number of passes."""
    if kind == "eagle3":
        use_plan(_device.ACCELERATOR)
    head = made.head(kind, **{} if kind == "dspark" else {"layers": 2})
    drafter, text = DraftHead(head, 3, width=3, nodes=24, pass_cost=0), PROMPTS[1].tolist()
    state = jspec.init(tiny.KEY, TARGET, [text], max_new_tokens=4, drafter=drafter)

    @jax.jit
    def draft(state):
        settings = tiny.VOCAB, 24, True, True, "jnp"
        request = jspec.drafters.Request(
            state.context, state.running, *settings, target=TARGET, notes=state.cache.notes
        )
        start = jspec.drafters.Draft.start(state.context.last_token, 3)
        return drafter.propose(state.drafter_state, request, start)[1]

    pool = jax.tree.map(lambda leaf: np.asarray(leaf)[0], draft(state))
    scored = np.flatnonzero(pool.logit_rows >= 0)
    assert sorted(pool.depths[scored]) == [0, 1, 1, 1, 2, 2, 2]
    paths = [[pool.tokens[n] for n in pool.ancestors[node] if n > 0][::-1] for node in scored]
    texts = np.array([text + path + [0] * (3 - len(path)) for path in paths])
    taps = hidden_states(TARGET, texts, taps=head.taps)
    roots = np.full((len(texts), 1), len(text) - 1)
    chains = jax.jit(type(head).chains, static_argnums=5)(head, TARGET, texts, taps, roots, 3)
    for row, node in enumerate(scored):
        logits = pool.logits[pool.logit_rows[node]]
        expected = chains.logits[row, 0, pool.depths[node]]
        np.testing.assert_allclose(logits[head.vocabulary], expected, atol=2e-4)
        assert np.all(np.delete(logits, head.vocabulary) == -np.inf)


@pytest.mark.slow
def test_sampled_drafts_from_a_small_vocabulary_keep_the_targets_distribution():
    drafter, rows = DraftHead(made.head("dspark"), 1, width=2, sampled=True), 3000
    settings = {
        "drafter": drafter,
        "sampling": jspec.Sampling(1.0),
        "rule": jspec.rules.Rejection(),
    }
    out = jspec.generate(tiny.KEY, TARGET, [[3, 4]] * rows, max_new_tokens=1, **settings)
    assert 0.1 < out.accepted.mean() < 0.9
    expected = scipy.special.softmax(tiny.forward(TARGET, [3, 4])[-1].astype(float)) * rows
    counts = np.bincount(out.tokens[:, 0], minlength=tiny.VOCAB)
    assert scipy.stats.chisquare(counts, expected).pvalue > 1e-3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "axes"), [("selector", AxisType.Auto), ("dspark", AxisType.Explicit)]
)
def test_a_head_shards_as_its_model_does_in_training_and_decoding(kind, axes, checkpoint, tmp_path):
    mesh = jax.make_mesh((2, 2), ("data", "model"), (axes, axes), devices=jax.devices("cpu"))
    whole, split = jspec.models.load(checkpoint), jspec.models.load(checkpoint, mesh=mesh)
    head = jspec.heads.create(tiny.KEY, split, kind, vocabulary=range(200))
    head = jspec.heads.train(head, split, PROMPTS, steps=2)
    jspec.heads.save(head, tmp_path)
    for one in (head, jspec.heads.load(tmp_path, split)):
        assert one.blocks[0].mlp.down.weight[...].addressable_shards[0].data.shape == (16, 8)

    def generate(model, head):
        return jspec.generate(
            tiny.KEY, model, PROMPTS, LENGTHS, drafter=DraftHead(head, 2), **PLAIN
        )

    out, expected = generate(split, head), generate(whole, jspec.heads.load(tmp_path, whole))
    assert tiny.rows(out) == tiny.rows(expected)
    assert out.accepted.tolist() == expected.accepted.tolist()


def test_no_hidden_state_is_kept_unless_a_drafter_asks():
    state = jspec.init(tiny.KEY, TARGET, PROMPTS, max_new_tokens=2, drafter=Ngram())
    assert jax.tree.structure(state.cache) == jax.tree.structure(TARGET.init_cache(2, 8))


@pytest.mark.parametrize("heads", [0, 1])
def test_other_drafters_get_requests_whose_leaves_all_have_a_batch_axis(heads):
    @jax.tree_util.register_static
    class Mapping:
        nodes, depth, sampled = 2, 1, False
        observer = print  # its own, which has nothing to do with hidden states

        def init(self, request):
            return jax.vmap(lambda row: row.active)(request)

        def propose(self, state, request, draft):
            jax.vmap(lambda row: row.active)(request)
            return state, draft

        def update(self, state, outcome):
            jax.vmap(lambda row: row.active)(outcome.request)
            return state

    drafter = Combined(Mapping(), *[DraftHead(made.head("dspark"))] * heads)
    out = jax.eval_shape(
        lambda: jspec.generate(tiny.KEY, TARGET, PROMPTS, drafter=drafter, **PLAIN)
    )
    assert out.tokens.shape == (2, 12)


def test_what_a_head_cannot_work_with_is_refused():
    drafter = DraftHead(made.head("eagle3"))

    def init(model, drafter=drafter):
        return jspec.init(tiny.KEY, model, PROMPTS, max_new_tokens=2, drafter=drafter)

    class Untapped(tiny.DenseAttention):
        layer_count, embedding_matrix, output_matrix = 2, TARGET.embedding_matrix, None

    with pytest.raises(ValueError, match="nodes=1 makes a step plain"):
        jax.eval_shape(lambda: jspec.step(TARGET, init(TARGET)))
    with pytest.raises(ValueError, match="the same drafter"):
        jax.eval_shape(lambda: jspec.step(TARGET, init(TARGET, None), drafter=drafter))
    with pytest.raises(TypeError, match="DenseAttention has no layer_count"):
        init(tiny.DenseAttention(TARGET.embedding_matrix))
    with pytest.raises(ValueError, match=r"Untapped\.score must return"):
        init(Untapped(TARGET.embedding_matrix))
    with pytest.raises(ValueError, match="number of layers is 2, but the target's is 3"):
        init(tiny.decoder(layers=3))
    with pytest.raises(ValueError, match="blocks of this size, must be from 1 to 4"):
        DraftHead(made.head("dspark"), 5)
    with pytest.raises(TypeError, match="got a Decoder"):
        DraftHead(TARGET)


@pytest.mark.slow
def test_an_llm_drafts_a_chain_from_a_head_for_a_schedule_or_a_lossy_rule(compilations):
    llm = jspec.LLM(
        TARGET, tokenizer=tiny.Ids(), draft_model_uri=made.head("dspark"), k=2, scheduler=0
    )
    assert "draft_model_uri=BlockHead, k=2" in repr(llm.speculative_sampling)
    assert llm.complete([1, 2, 3], 8) == tiny.plain(TARGET, [1, 2, 3], 8)
    head = tiny.perturbed(made.head("dspark"))
    with pytest.raises(ValueError, match="another vocabulary"):
        llm.set_params(TARGET, head=made.head("dspark", None))
    compilations.clear()
    llm.set_params(TARGET, head=head)
    assert made.same_weights(llm.speculative_sampling.drafter.head, head)
    assert llm.complete([1, 2, 3], 8) == tiny.plain(TARGET, [1, 2, 3], 8) and not compilations
    assert llm.generate([1, 2, 3], 9, alignment=0.0).sources.count("DraftHead") == 6


@pytest.mark.slow
def test_a_kept_prefix_holds_nothing_of_the_text_that_once_followed_it(monkeypatch):
    head, left = made.head("eagle3"), watch_leaving(monkeypatch)
    llm = jspec.LLM(TARGET, tokenizer=tiny.Ids(), drafter=DraftHead(head, 2), tune=False)
    shared = tiny.prompts([64])[0][0].tolist()
    first, second = [*shared, 20, 1, 2, 3], [*shared, 21, 1, 2, 3]
    results = [llm.generate(prompt, 1) for prompt in (first, second, second)]
    assert [result.stats.cached_tokens for result in results] == [0, 64, 67]
    assert_same_notes(left[-1][1], 0, notes_of(head, second), 67)
