"""`LLM.score`, against one pass over the whole text."""

from types import SimpleNamespace

import numpy as np
import pytest
import scipy.special

import jspec
from jspec import LLM
from jspec._internal import _device, _memory
from jspec.engine.passes.segments import lay_out
from jspec.llm.pairs import encode_pairs
from jspec.models.weights import packing
from tests import tiny
from tests.heads import made
from tests.text import tokenizers_for_tests

TARGET = tiny.decoder(max_length=200, window=40)
MODELS = {
    "decoder": {"model": TARGET},
    "with a head": {"model": tiny.decoder(), "draft_model_uri": made.head("eagle3")},
    "function": {
        "model": jspec.models.from_function(type(TARGET).__call__, TARGET, max_length=200)
    },
}


def ids(count, seed):
    return np.random.default_rng(seed).integers(0, tiny.VOCAB, count).tolist()


def tokens_read(calls):
    """By all passes together."""
    return sum(arrays[0][1].sum() for function, _, arrays in calls if function is lay_out)


@pytest.mark.many_cases
@pytest.mark.parametrize("name", MODELS)
def test_scores_are_those_of_one_pass_over_each_text(name):
    llm = LLM(**MODELS[name], tokenizer=tiny.Ids(), batch_size=4)
    model, shared = TARGET if name == "function" else llm.model, ids(70, 0)
    pairs = [(shared + ids(n % 3, 1), ids(1 + 5 * n, n)) for n in range(7)]
    pairs += [(ids(1 + n, 20 + n), ids(9, n)) for n in range(6)]
    pairs += [(shared, tiny.plain(model, shared, 20)), (ids(1, 2), ids(200, 3)), (ids(200, 4), [5])]
    pairs += [(shared, [*ids(40, 5), *tiny.plain(model, shared + ids(40, 5), 40)])]  # ends greedily
    pairs += [(shared, np.zeros(0, int))]
    scores = llm.score(*zip(*pairs, strict=True))
    for (prompt, continuation), score in zip(pairs, scores, strict=True):
        logits = tiny.forward(model, [*prompt, *continuation[:-1]])[len(prompt) - 1 :]
        logprobs = scipy.special.log_softmax(logits, -1)[range(len(continuation)), continuation]
        np.testing.assert_allclose(score.logprobs, logprobs, atol=1e-4)
        assert score.total == pytest.approx(logprobs.sum(), abs=1e-2)
        assert score.is_greedy == (logits.argmax(-1)[: len(continuation)] == continuation).all()
        assert (score.prompt_token_ids, score.token_ids) == (prompt, list(continuation))
    assert scores[-5].is_greedy and not scores[-2].is_greedy


@pytest.mark.parametrize("prefix_bytes", [0, None])
def test_what_is_shared_is_read_once(prefix_bytes, calls):
    llm = LLM(TARGET, tokenizer=tiny.Ids(), batch_size=4, prefix_bytes=prefix_bytes)
    questions = [[*ids(80, 0), n, *ids(9, n)] for n in range(3)]
    pairs = [(question, ids(100, choice)) for choice in range(3) for question in questions]
    scores = llm.score(*zip(*pairs, strict=True))
    assert tokens_read(calls) == 80 + 3 * 9 + 9 * 100
    assert sum(89 - score.cached_tokens for score in scores) == 80 + 3 * 9


@pytest.mark.slow
def test_a_score_gives_the_logprobs_of_generate_to_the_bit():
    if not packing.has_kernels():
        pytest.skip("the CPU kernels are not built")
    drafter = jspec.drafters.DraftModel(tiny.perturbed(TARGET), 3, width=2)
    llm, prompts = LLM(TARGET, tokenizer=tiny.Ids(), drafter=drafter, tune=False), [ids(70, 0), [1]]
    results = llm.generate(prompts, 60, temperature=0.8, top_p=0.9, seed=0)
    scores = LLM(TARGET, tokenizer=tiny.Ids()).score(prompts, [one.token_ids for one in results])
    assert [score.logprobs for score in scores] == [result.logprobs for result in results]


def test_choices_that_differ_only_at_the_end_share_a_row(calls):
    prompt = ids(9, 0)
    stem = tiny.plain(TARGET, prompt, 10)
    choices = [[*first, last] for last in range(tiny.VOCAB) for first in ([], stem)]
    scores = LLM(TARGET, tokenizer=tiny.Ids()).score(prompt, [*choices, [3], np.zeros(0, int)])
    assert tokens_read(calls) == 8 + 1 + 11

    logprobs = scipy.special.log_softmax(tiny.forward(TARGET, [*prompt, *stem])[8:], -1)
    for choice, score in zip([*choices, [3], []], scores, strict=True):
        expected = logprobs[range(len(choice)), choice]
        np.testing.assert_allclose(score.logprobs, expected, atol=1e-4)
        assert score.is_greedy == (logprobs.argmax(-1)[: len(choice)] == choice).all()
    assert sum(score.is_greedy for score in scores[: len(choices)]) == 2


def test_a_single_value_goes_with_each_of_a_list(checkpoint):
    llm = LLM(checkpoint)
    alone = llm.score("2 + 2 =", " 4")
    by_choice, by_prompt = llm.score("2 + 2 =", [" 5", " 4"]), llm.score(["2 + 2 =", "x"], " 4")
    assert by_choice[1].total == pytest.approx(alone.total, abs=1e-4) == by_prompt[0].total
    assert by_choice[0].total != by_choice[1].total and llm.score([], " 4") == []
    answer = llm.generate([{"role": "user", "content": "hi"}], 6)
    score = llm.score([{"role": "user", "content": "hi"}], answer.token_ids)
    assert score.is_greedy and score.prompt_token_ids == answer.prompt_token_ids
    np.testing.assert_allclose(score.logprobs, answer.logprobs, atol=1e-4)


@pytest.mark.parametrize(
    ("prompt", "continuation", "first", "rest"),
    [
        ("a ", "b", ["<s>", "a"], [" ", "b"]),
        ("", "ab", ["<s>"], ["a", "b"]),
        ("", "<s>a", ["<s>"], ["a"]),
        (" ", "a", ["<s>"], [" ", "a"]),
        ("<s>a", "b", ["<s>", "a"], ["b"]),
        ([97], "b", ["a"], ["b"]),
        ("a", [98], ["<s>", "a"], ["b"]),
    ],
)
def test_how_text_is_split(prompt, continuation, first, rest):
    tokenizer, _ = tokenizers_for_tests.byte_fallback()
    model = tiny.decoder(vocab_size=len(tokenizer))
    [pair], _ = encode_pairs(tokenizer, model, prompt, continuation, None)
    for part, pieces in zip(pair[:2], (first, rest), strict=True):
        assert part.tolist() == tokenizer.encode("".join(pieces), add_special_tokens=False)


@pytest.mark.parametrize(
    ("prompt", "continuation", "message"),
    [
        ([[1], [2]], [[1], [2], [3]], "2 prompts and 3 continuations"),
        ([[1], [1] * 200], [1, 2], "pair 1: .* have 202 tokens"),
        ([1], [99], "from 0 to 23, got 99"),
        ([1], None, "text or token ids"),
        ([1], [{"role": "user", "content": "x"}], "text or token ids"),
        ("", [1], "no start or end token"),
    ],
)
def test_a_bad_pair_is_refused_before_any_work(prompt, continuation, message, compilations):
    with pytest.raises((TypeError, ValueError), match=message):
        LLM(TARGET, tokenizer=tiny.Ids()).score(prompt, continuation)
    assert not compilations


def test_a_short_prompt_is_read_once_too():
    llm = LLM(TARGET, tokenizer=tiny.Ids(), batch_size=4)
    scores = llm.score([[1] * 9, *[[2] * 9] * 3], [[3], [3], [4], [5, 6]])
    assert [score.cached_tokens for score in scores] == [0, 0, 8, 8]


def test_prompts_that_begin_alike_are_neighbours_when_few_can_be_kept():
    one_prompt = _memory.size_of(TARGET.init_cache(1, 2 * _device.plan().page_size))
    llm = LLM(TARGET, tokenizer=tiny.Ids(), batch_size=1, prefix_bytes=one_prompt)
    scores = llm.score([[*ids(100, n % 2), n, 0] for n in range(4)], [5])
    assert [score.cached_tokens for score in scores] == [0, 0, 100, 100]


def test_a_token_that_spans_the_join_is_scored():
    tokenizer = tokenizers_for_tests.merging()
    model = SimpleNamespace(vocab_size=len(tokenizer), max_length=None, eos_ids=())

    def texts(prompt, continuation):
        (pair,), _ = encode_pairs(tokenizer, model, prompt, continuation, None)
        return [tokenizer.convert_ids_to_tokens(part.tolist()) for part in pair[:2]]

    assert texts("ca", "b") == [["c"], ["ab"]]
    assert texts("ca", "bc") == [["c"], ["ab", "c"]]
    assert texts("a", "b") == [["<s>"], ["ab"]]
    assert texts("ca", "c") == [["c", "a"], ["c"]]
    for prompt, continuation in ("c", "?"), ([0], "?"), ("", "<s>"):
        with pytest.raises(ValueError, match="leaves no token to score"):
            texts(prompt, continuation)
