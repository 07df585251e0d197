"""A result's trees are what the engine scored, and drawing them is safe."""

import dataclasses
import pickle
import re
from xml.etree import ElementTree

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec import LLM, DraftNode, DraftTree, DraftTrees
from jspec.drafters import Recycle
from jspec.text.tokenizer import token_text
from tests import tiny
from tests.engine.small import MODEL, new_llm, pool_bytes
from tests.text.tokenizers_for_tests import byte_fallback, byte_level

SVG = "{http://www.w3.org/2000/svg}"


@jax.tree_util.register_static
class Counting:
    """After t it writes t + 1."""

    vocab_size, max_length, eos_ids = 26, 256, ()

    def init_cache(self, batch, capacity):
        return jnp.zeros((batch, capacity, 1))

    def score(self, inputs, cache):
        return jspec.models.Scores(9 * jax.nn.one_hot(inputs.tokens + 1, 26), cache)


@jax.tree_util.register_static
class Fork:
    """After t it guesses t + 2, and less surely t + 1, t + 2 and t + 3 in a chain."""

    nodes, depth, sampled = 5, 3, False

    def init(self, request):
        return None

    def propose(self, state, request, draft):
        tokens = request.context.last_token[:, None] + jnp.array([[0, 2, 1, 2, 3]])
        parents, chances = (
            jnp.broadcast_to(jnp.array(own), tokens.shape)
            for own in ([-1, 0, 0, 2, 3], [1, 0.6, 0.4, 0.5, 0.5])
        )
        return state, draft.merge(jspec.Tree(tokens, parents, 4), chances)

    def update(self, state, outcome):
        return state


def paths(tree):
    found = []
    for draft in tree.drafts:
        found.append((*(found[draft.parent] if draft.parent >= 0 else ()), draft.token_id))
    return found


def assert_consistent(result, is_coupled=True):
    trees, ids = result.draft_trees, result.token_ids
    drafts = [draft for tree in trees for draft in tree.drafts]
    assert [token for tree in trees for token in tree.token_ids] == ids
    assert (len(trees), len(drafts)) == (result.stats.steps, result.stats.drafted)
    kept = [draft.source for draft in drafts if draft.outcome == "accepted"]
    assert kept == [source for source in result.sources if source != "target"]
    for tree in trees:
        for draft, path in zip(tree.drafts, paths(tree), strict=True):
            written = tuple(ids[tree.position :][: len(path)])
            assert draft.depth == len(path) and 0 <= draft.probability <= 1
            assert draft.outcome != "cut" or len(written) < len(path)
            assert draft.outcome != "accepted" or written == path
            assert not (is_coupled and written == path) or draft.outcome == "accepted"


@pytest.fixture(scope="module")
def counter():
    return new_llm(Counting(), drafter=Fork())


def test_a_tree_has_the_drafters_guesses_and_their_fates(counter):
    first, second = counter.generate([0], 8, draft_trees=True).draft_trees
    assert (first.root, first.texts, first.position) == ("a", ("b", "c", "d", "e"), 0)
    assert (second.root, second.token_ids, second.position) == ("e", (5, 6, 7, 8), 4)
    fates = {path: draft.outcome for path, draft in zip(paths(first), first.drafts, strict=True)}
    assert fates == {(2,): "rejected"} | dict.fromkeys([(1,), (1, 2), (1, 2, 3)], "accepted")
    assert [draft.probability for draft in first.drafts] == pytest.approx([0.6, 0.4, 0.2, 0.1])
    assert {draft.source for draft in first.drafts} == {"Fork"}
    assert counter.generate([0], 8).draft_trees is None
    assert len(counter.generate([0], 0, draft_trees=True).draft_trees) == 0


@pytest.mark.parametrize("length", range(1, 6))
def test_an_end_inside_a_step_cuts_the_drafts_after_it(counter, length):
    ends = {"max_new_tokens": length}, {"eos_ids": [length]}, {"stop": chr(ord("a") + length)}
    for end in ends:
        result = counter.submit([0], **{"max_new_tokens": 12} | end, draft_trees=True).result()
        assert result.token_ids == list(range(1, length + 1))
        assert_consistent(result)
        outcomes = [draft.outcome for draft in result.draft_trees[-1].drafts]
        assert outcomes.count("cut") == max(3 - len(result.draft_trees[-1].token_ids), 0)


@pytest.mark.slow
def test_asking_changes_no_token_and_compiles_nothing_through_preemption(monkeypatch):
    monkeypatch.setattr("jspec.engine.scheduler._ROOM_TO_GROW", 0)
    own = {"drafter": "auto", "batch_size": 3}
    llm = new_llm(**own, kv_cache_bytes=pool_bytes(5, MODEL, **own))
    job = {"prompt": [[1, 2, 1, 2], [3]], "max_new_tokens": 200, "n": 2, "temperature": 0.5}
    expected = llm.generate(**job, seed=0)
    before = llm.stats()
    results = llm.generate(**job, seed=0, draft_trees=True, cache_salt="with no history")
    assert results == expected and llm.stats().compilations == before.compilations
    assert llm.stats().preemptions > before.preemptions
    for result in (result for samples in results for result in samples):
        assert result.stats.drafted > result.stats.accepted > 0
        assert_consistent(result)
    copy = pickle.loads(pickle.dumps(results[0][0]))
    assert list(copy.draft_trees) == list(results[0][0].draft_trees)


def test_a_grammars_forced_tokens_and_another_rules_drafts_show(checkpoint):
    llm = LLM(checkpoint, batch_size=2, tune=False)
    pieces = llm.stream("x", 30, regex="yes, it is [ab]{9}", draft_trees=True)
    with pytest.raises(StopIteration) as end:
        while True:
            next(pieces)
    assert_consistent(result := end.value.value)
    assert [one.source for one in result.draft_trees[0].drafts[:3]] == ["grammar"] * 3

    lossy = {"alignment": 0.0, "temperature": 1.0, "seed": 0}
    result = llm.generate("abab abab", 30, **lossy, draft_trees=True)
    assert result == llm.generate("abab abab", 30, **lossy) and result.stats.accepted
    assert_consistent(result, is_coupled=False)


@pytest.mark.parametrize("owner", [None, "a"])
@pytest.mark.many_cases
def test_no_draft_shows_what_was_written_under_another_salt(owner):
    table = 9 * np.eye(200, dtype=np.float32)[np.arange(200) // 100 * 100 + np.arange(1, 201) % 20]
    model = jspec.models.from_function(lambda table, ids: table[ids], jnp.array(table))
    llm = new_llm(model, drafter=Recycle(width=1), batch_size=1)
    assert min(llm.complete([100], 50, cache_salt=owner)) == 100
    trees = llm.generate([0], 50, cache_salt="b", draft_trees=True).draft_trees
    assert max(draft.token_id for tree in trees for draft in tree.drafts) < 100


@pytest.mark.parametrize("kind", [byte_fallback, byte_level])
def test_a_token_keeps_its_space_and_one_that_is_no_text_goes_by_its_id(kind):
    tokenizer, pieces = kind()
    ids = pieces.index(b" Hi"), ord(" "), 0xE6, tokenizer.eos_token_id, 9999
    assert [token_text(tokenizer, one) for one in ids] == [" Hi", " ", "<230>", "</s>", "<9999>"]
    assert token_text(tiny.Ids(), 2**30) == f"<{2**30}>"  # for which it raises


def example(text="b", source="Ngram"):
    drafts = (
        DraftNode(1, "x", -1, 1, source, 0.5, "rejected"),
        DraftNode(2, text, -1, 1, source, 0.3, "accepted"),
        DraftNode(3, "y", 1, 2, source, 0.001, "rejected"),
    )
    return DraftTree(0, 0, text, drafts, (2, 4), (text, "c"))


def test_as_text_the_accepted_path_comes_first():
    assert re.sub(r"(?<=\S) {2,}", " ", str(DraftTrees([example()]))).splitlines() == [
        "step 0: 'b' → 'b' 'c'",
        "  ├ 'b' 30% accepted Ngram",
        "  │ └ 'y' <1% rejected Ngram",
        "  └ 'x' 50% rejected Ngram",
    ]


@pytest.mark.parametrize("text", ["</text><b>", '"&', "\x1b[2J\x9b\r\n", "\0\ud800\uffff\u202e"])
def test_no_text_can_break_out_of_a_picture_or_a_terminal(text):
    trees = DraftTrees([example(text, source=text)])
    picture = ElementTree.fromstring(trees._repr_svg_().encode())
    tags = {element.tag.removeprefix(SVG) for element in picture.iter()}
    assert tags == {"svg", "g", "rect", "text", "title", "path", "circle"}
    assert str(trees).count("\n") == 3 and str(trees).replace("\n", "").isprintable()
    assert re.sub(r"\x1b\[\d+m", "", trees.to_text(color=True)) == str(trees)


def test_a_long_answer_draws_its_start_and_a_chart_and_a_slice_draws_the_rest():
    trees = DraftTrees(dataclasses.replace(example(), step=step) for step in range(5000))
    assert len(trees.to_svg()) < 100_000 and "4,976 more steps" in trees.to_svg()
    labels = [one.text for one in ElementTree.fromstring(trees[4998:].to_svg()).iter(f"{SVG}text")]
    assert {"4998", "4999", "4 tokens in 2 steps, 2 of 6 drafts accepted"} <= set(labels)
    assert "0 steps" in DraftTrees().to_svg() and "<rect" in trees[0]._repr_svg_()
    with pytest.raises(ValueError, match="max_steps"):
        trees.to_svg(-1)
