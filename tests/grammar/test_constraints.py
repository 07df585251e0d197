"""Grammars, and the other settings that may differ from prompt to prompt."""

import json
import re

import jax
import jax.numpy as jnp
import llguidance
import llguidance.hf
import numpy as np
import pytest
import scipy.special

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


@pytest.mark.slow
def test_a_lossy_rule_keeps_to_the_grammar_too(checkpoint, draft_checkpoint):
    llm = LLM(checkpoint, draft_model_uri=draft_checkpoint)
    results = llm.generate("x", 60, regex=PATTERN, temperature=1.0, seed=0, alignment=0.0, n=4)
    assert all(re.fullmatch(PATTERN, result.text) for result in results)
    # Adding to a tree, or dropping from it, would bias the rules that take drafts for samples.
    assert {name for result in results for name in result.sources} == {"DraftModel", "target"}


@pytest.mark.slow
def test_a_draft_model_sees_the_grammar_and_keeps_up_with_forced_text(llm):
    itself = jspec.drafters.DraftModel(llm.model, 4)
    drafted = LLM(llm.model, tokenizer=llm.tokenizer, drafter=itself, tune=False)
    result = drafted.generate(
        "x", 90, regex="([a-z]{2}, and )+", temperature=1.0, seed=0, logit_bias={tiny.END: -99}
    )
    assert {"DraftModel", "grammar"} <= set(result.sources)
    # It is the target, so only a fault could make its first guess miss, or be dropped.
    assert "target target" not in " ".join(result.sources)


def test_logprobs_are_the_models_own_whatever_a_grammar_forbids(llm):
    result = llm.generate("x", 40, regex=PATTERN)
    logits = tiny.forward(llm.model, result.prompt_token_ids + result.token_ids)
    expected = scipy.special.log_softmax(logits, axis=-1)[range(len(logits) - 1), result.token_ids]
    np.testing.assert_allclose(result.logprobs, expected, atol=1e-4)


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
        ({"grammar": "start: a"}, "grammar can't be used"),
        ({"grammar": "start: a0\n" + "a0: a0\n" * 2000}, "2,001 rules"),
        ({"grammar": 'start: "a" //' + "%json" * 2000}, "2,001 rules"),
        ({"grammar": 'start: "a"{1,999999}'}, "repetitions add up"),
        ({"grammar": 'start: %json {"$ref": "#"}'}, "back to itself"),
        ({"allowed_token_ids": [64], "bad_words": "a"}, "no token to write"),
        ({"thinking_token_budget": 9}, "needs a model that thinks"),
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


def test_a_whole_match_ends_on_the_calls_own_end_token(llm):
    (end,) = llm.tokenizer.encode(".")
    result = llm.generate("x", 9, regex="ab+", eos_ids=[end], logit_bias={end: 50, tiny.END: 99})
    assert (result.token_ids, result.finish_reason) == (llm.tokenizer.encode("ab."), "eos")


def test_bans_and_grammars_hold_at_every_node(llm):
    letters, words = llm.tokenizer.encode("abc "), ["c", "aa", "bab"]
    phrases = [llm.tokenizer.encode(word) for word in words]

    def masked(logits, text, new):
        allowed = [t for t in letters if all([*new, t][-len(one) :] != one for one in phrases)]
        return np.where(np.isin(np.arange(len(logits)), allowed), logits, -np.inf)

    key, prompt = jax.random.fold_in(jax.random.key(3), 0), llm.tokenizer.encode("abab ab")
    expected = tiny.plain(llm.model, prompt, 40, key, [tiny.END], masked, temperature=1.0)
    settings = {"temperature": 1.0, "seed": 3}
    result = llm.generate(prompt, 40, allowed_token_ids=letters, bad_words=words, **settings)
    assert result.token_ids == expected and result.stats.accepted
    rules = ['start: "(" start ")" | "x"', 'root ::= "(" root ")" | "x"']
    opening = {llm.tokenizer.encode("(")[0]: 100}
    nested = llm.generate(["a", "b"], grammar=rules, logit_bias=opening, bad_words="(((")
    assert [one.text for one in nested] == ["((x))"] * 2


def test_blank_lines_in_a_grammar_take_no_quadratic_time():  # which would be over half an hour
    assert Grammar.from_rules("\n" * 900_000 + '// \n start: "a"').source.endswith('start: "a"')


THINKS = {"chat_template_kwargs": {"chat_template": "</think>"}, "eos_ids": []}


@pytest.mark.parametrize("drafts", [True, False])
def test_a_thought_is_closed_at_its_budget(llm, checkpoint, drafts, monkeypatch):
    llm = llm if drafts else LLM(checkpoint, batch_size=2, drafter=None)
    prompts = ["<think>", "<think>", "<think>abab", "<think>a</think>", "<think>a<end>b"]
    budgets, closing = [0, 50, 7, 3, 3], llm.tokenizer.encode("\n</think>")
    free = llm.complete(prompts, 70, **THINKS)
    results = llm.complete(prompts, 70, thinking_token_budget=budgets, **THINKS)
    assert results[3:] == free[3:]
    for prompt, budget, own, result in zip(prompts, budgets, free, results[:3], strict=False):
        thought = own[:budget] + closing
        answer = llm.complete(llm.tokenizer.encode(prompt) + thought, 70 - len(thought), **THINKS)
        assert result == thought + answer

    bound, bind = [], constraints.bind
    monkeypatch.setattr(constraints, "bind", lambda *a: bound.append(bind(*a)) or bound[-1])
    llm.complete("<think>", 70, thinking_token_budget=50, **THINKS)
    assert any(bound) and not (bound[0] or bound[-1])  # steps wait for the host only near the end


def test_under_a_thinking_budget_a_grammar_is_for_the_answer(llm):
    settings = THINKS | {"eos_ids": None, "thinking_token_budget": 3, "regex": "yes|no"}
    ids = {text: llm.tokenizer.encode(text) for text in ("<", "é", "y")}
    bias = {ids["é"][0]: 90, ids["é"][1]: 90, ids["<"][0]: 60, ids["y"][0]: 30}
    results = llm.generate(["Hi", "<think>", "</think>"], logit_bias=bias, **settings)
    # The closing waits for the fourth token, which ends a character.
    assert [one.text for one in results] == ["<think>éé\n</think>yes", "éé\n</think>yes", "yes"]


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
