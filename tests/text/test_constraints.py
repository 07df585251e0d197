"""Grammars, and the other settings that may differ from prompt to prompt."""

import json
import re

import jax
import jax.numpy as jnp
import llguidance
import llguidance.hf
import numpy as np
import pytest

import jspec
from jspec import LLM
from jspec.decode.proposal import Proposal
from jspec.engine import constraints
from jspec.engine.request import BatchKey, EngineRequest
from jspec.grammar import Grammar, GrammarParser, Lexicon
from jspec.tree import Tree, resolved
from tests import tiny
from tests.text import tokenizers_for_tests

SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 6},
        "sizes": {"type": "array", "items": {"enum": ["small", "large"]}, "maxItems": 2},
    },
    "required": ["name", "sizes"],
    "additionalProperties": False,
}
PATTERN = r"(yes|no), it is [ab]{3,12}(é|日本)"
PROMPTS = ["abab ab", "x", '{"name": "abc"}', "free", "yes, it is"]
SETTINGS = {
    "regex": [PATTERN, None, None, None, PATTERN],
    "json_schema": [None, SCHEMA, json.dumps(SCHEMA), None, None],
    "temperature": [0, 1.0, 0, 0.8, 1.0],
    "seed": 3,
}


def grammar_of(index):
    if pattern := SETTINGS["regex"][index]:
        return Grammar.from_regex(pattern)
    return SETTINGS["json_schema"][index] and Grammar.from_json_schema(SCHEMA)


def constrained(llm, index, budget):
    """With a new matcher for every token, so that nothing is ever rolled back."""
    grammar, tokenizer = grammar_of(index), llguidance.hf.from_tokenizer(llm.tokenizer, 260)

    def masked(logits, text, new):
        matcher = llguidance.LLMatcher(tokenizer, grammar.source)
        assert matcher.consume_tokens(new)
        return np.where(np.frombuffer(matcher.compute_logit_bias(), np.uint8), logits, -np.inf)

    key = jax.random.fold_in(jax.random.key(3), index)
    prompt, temperature = llm.tokenizer.encode(PROMPTS[index]), SETTINGS["temperature"][index]
    return tiny.plain(
        llm.model, prompt, budget, key, [tiny.END], grammar and masked, temperature=temperature
    )


@pytest.fixture(scope="module")
def llm(checkpoint):
    return LLM(checkpoint, batch_size=2, tune=False)


@pytest.fixture(scope="module")
def expected(llm):
    return [constrained(llm, index, 80) for index in range(len(PROMPTS))]


@pytest.mark.many_cases
@pytest.mark.parametrize("mode", ["free drafters", "plain", "tuned draft model", "chains"])
def test_tokens_are_constrained_plain_decodings(mode, llm, expected, checkpoint, draft_checkpoint):
    if mode == "chains":
        model = jspec.models.from_function(
            type(llm.model).__call__, llm.model, max_length=128, eos_ids=tiny.END
        )
        llm = LLM(model, tokenizer=llm.tokenizer, batch_size=2, tune=False)
    elif mode != "free drafters":
        own = {"drafter": None} if mode == "plain" else {"draft_model_uri": draft_checkpoint}
        llm = LLM(checkpoint, batch_size=2, **own)
    results = llm.generate(PROMPTS, 80, **SETTINGS)
    assert [result.token_ids for result in results] == expected
    assert all(re.fullmatch(PATTERN, results[index].text) for index in (0, 4))
    for result in results[1:3]:
        assert list(json.loads(result.text)) == ["name", "sizes"] and result.finish_reason == "eos"
    if mode in ("free drafters", "chains"):
        assert results[1].sources[:3] == ["grammar"] * 3
        assert results[1].stats.acceptance_by_drafter["grammar"] > 0.5
    if mode == "plain":
        assert {source for result in results for source in result.sources} == {"target"}


def test_a_lossy_rule_keeps_to_the_grammar_too(checkpoint, draft_checkpoint):
    llm = LLM(checkpoint, draft_model_uri=draft_checkpoint)
    results = llm.generate("x", 60, regex=PATTERN, temperature=1.0, seed=0, alignment=0.0, n=4)
    assert all(re.fullmatch(PATTERN, result.text) for result in results)
    # Adding to a tree, or dropping from it, would bias the rules that take drafts for samples.
    assert {name for result in results for name in result.sources} == {"DraftModel", "target"}


def test_a_draft_model_sees_the_grammar_and_keeps_up_with_forced_text(llm):
    itself = jspec.drafters.DraftModel(llm.model, 4)
    drafted = LLM(llm.model, tokenizer=llm.tokenizer, drafter=itself, tune=False)
    result = drafted.generate(
        "x", 90, regex="([a-z]{2}, and )+", temperature=1.0, seed=0, logit_bias={tiny.END: -99}
    )
    assert {"DraftModel", "grammar"} <= set(result.sources)
    # It is the target, so only a fault could make its first guess miss, or be dropped.
    assert "target target" not in " ".join(result.sources)


def test_a_budget_that_ends_mid_answer_says_so(llm):
    [short, whole] = llm.generate(["x", "x"], [12, 80], json_schema=SCHEMA)
    assert (short.finish_reason, whole.finish_reason) == ("length", "eos")
    assert short.token_ids == whole.token_ids[:12]


def test_forbidden_drafts_are_dropped_and_forced_text_is_added():
    tokenizer, _ = tokenizers_for_tests.byte_level()
    lexicon = Lexicon(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    grammar, prompt = Grammar.from_regex("(axyz|b)[0-9]+"), np.zeros(1, np.int32)
    request = EngineRequest(
        prompt=prompt, budget=9, key=BatchKey(), grammar=grammar, lexicon=lexicon, row=0
    )
    # c is forbidden, and so is the q after a. Only the x of a's forced text was guessed.
    tree = resolved(Tree(np.array([list(b"?c1aqbx7")]), np.array([[-1, 0, 1, 0, 3, 0, 3, 5]]), 6))
    chances = np.array([[1, 0.9, 0.8, 0.5, 0.4, 0.2, 0.1, 0.1]], np.float32)
    proposal = Proposal(tree, np.arange(8)[None], np.zeros((1, 8), int), chances, None)
    fitted, chain = (jax.tree.map(np.array, proposal) for _ in range(2))
    constraints.fit(fitted, [request], 2, branching=True)
    assert bytes(fitted.tree.tokens[0, 1:7].tolist()) == b"axyzb7"
    assert fitted.tree.parents.tolist() == [[-1, 0, 1, 2, 3, 0, 5, -1]]
    assert fitted.sources[0, 1:7].tolist() == [0, 0, 2, 2, 0, 0]
    assert fitted.origins[0, [1, 2, 5, 6]].tolist() == [3, 6, 5, 7]
    np.testing.assert_allclose(fitted.path_probs[0], [1, 0.5, 0.5, 0.5, 0.5, 0.2, 0.1, 0])
    anew = resolved(fitted.tree.sanitized())
    np.testing.assert_array_equal(fitted.tree.mask(), anew.mask())
    np.testing.assert_array_equal(fitted.tree.depths(), anew.depths())
    constraints.fit(chain, [request], 2, branching=False)
    assert chain.tree.parents.tolist() == [[-1, 0, 1, 2, 3, -1, -1, -1]]


def test_a_draft_that_breaks_the_matcher_spoils_no_other_path():
    tokenizer, _ = tokenizers_for_tests.byte_level()
    lexicon = Lexicon(tokenizer, len(tokenizer), [tokenizer.eos_token_id])
    parser = GrammarParser(Grammar.from_regex("[ab][cd][ef]"), lexicon)
    parser.commit(list(b"a"))
    assert not parser.mask(b"x").any() and parser.error
    allowed = np.unpackbits(parser.mask(b"c").view(np.uint8), bitorder="little").nonzero()[0]
    assert bytes(allowed.tolist()) == b"ef"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"regex": "(a"}, "regex can't be used: .*unclosed group"),
        ({"regex": r"(a)\1"}, "regex can't be used: .*backreferences"),
        ({"regex": re.compile("a", re.IGNORECASE)}, "flags inside the pattern"),
        ({"regex": 3}, "regex must be a string"),
        ({"regex": ["a", "b"]}, "one for each of the 1 prompts"),
        ({"json_schema": "{"}, "json_schema is not valid JSON"),
        ({"json_schema": "[]"}, "must be a JSON object"),
        ({"json_schema": {"type": "strng"}}, "json_schema can't be used: .*strng"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json_schema": {"$ref": "other.json"}}, "json_schema can't be used"),
        ({"regex": "a", "json_schema": {}}, "not both"),
        ({"regex": "a", "min_new_tokens": 2}, "drop min_new_tokens"),
        ({"regex": "a", "eos_ids": []}, "a token to end on"),
        ({"logit_bias": {260: 1.0}}, "logit_bias must be below the vocabulary's size of 260"),
        ({"top_logprobs": 261}, "top_logprobs must be from 0 to 260"),
        ({"stop": [["a"], ["b"]]}, "one for each of the 1 prompts"),
    ],
)
def test_a_bad_setting_is_refused_before_any_work(llm, settings, message, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        llm.generate("x", **settings)
    assert not compilations


def test_a_row_with_nothing_left_to_say_fails_alone(llm):
    forbidden = {llm.tokenizer.encode("b")[0]: -np.inf}
    with pytest.raises(jspec.GenerationError, match="every token was forbidden") as raised:
        llm.generate(["x", "x"], 9, regex="ab", logit_bias=[forbidden, None])
    stuck, fine = raised.value.results
    assert (stuck.text, stuck.finish_reason, fine.text) == ("a", "error", "ab")


def test_stops_biases_and_top_logprobs_follow_their_prompts(llm, compilations):
    def even_only(logits, prefix):
        return jnp.where(jnp.arange(len(logits)) % 2, -jnp.inf, logits)

    tokens = {letter: llm.tokenizer.encode(letter)[0] for letter in "ace"}
    assert not any(token % 2 for token in tokens.values())
    settings = {"processors": even_only, "top_logprobs": 3, "logprobs": "processed"}
    settings |= {"temperature": 1e-3, "seed": 0}
    biases = [{tokens["a"]: 100}, {tokens["c"]: 100}, None, {tokens["e"]: 100, 1: 200}]
    stops = [["aaa"], ["aaa"], None, "ee"]
    results = llm.generate(PROMPTS[:4], 6, logit_bias=biases, stop=stops, **settings)
    assert [results[n].text for n in (0, 1, 3)] == ["", "cccccc", ""]
    assert [len(result.token_ids) for result in results] == [3, 6, 6, 2]
    for prompt, result in zip(PROMPTS, results, strict=False):
        assert result.prompt_token_ids == llm.tokenizer.encode(prompt)
        assert [next(iter(top)) for top in result.top_logprobs] == result.token_ids
        assert [max(top.values()) for top in result.top_logprobs] == pytest.approx(result.logprobs)
        assert all(len(top) == 3 and not any(n % 2 for n in top) for top in result.top_logprobs)
    compilations.clear()
    assert llm.generate(["x", "y"], 2, logit_bias={tokens["e"]: 99}, **settings)[1].text == "ee"
    assert not compilations
