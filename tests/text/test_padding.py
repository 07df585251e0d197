"""Ids with padding and no mask are read as each prompt alone, or refused."""

from types import SimpleNamespace

import numpy as np
import pytest

import jspec
from jspec.llm.pairs import encode_pairs
from jspec.text import prompts
from tests import tiny

MODEL = prompts.ModelLimits(vocab_size=9, max_length=9, eos_ids=(2, 8))


def read(given, pad):
    tokenizer = SimpleNamespace(pad_token_id=pad, bos_token_id=1, eos_token_id=2)
    rows, _ = prompts.split(given)
    padding = prompts.padding_of(tokenizer, MODEL, rows)
    return [prompts.encode(tokenizer, row, MODEL, padding=padding).ids.tolist() for row in rows]


@pytest.mark.parametrize("form", [list, np.array, lambda rows: {"input_ids": rows}])
def test_a_token_that_is_only_padding_is_taken_off_both_ends(form):
    rows = [[0, 0, 5, 6], [5, 0, 0, 0], [0, 5, 0, 6], [1, 5, 6, 7]]
    assert read(form(rows), pad=0) == [[5, 6], [5], [5, 0, 6], [1, 5, 6, 7]]
    with pytest.raises(ValueError, match="empty"):
        read([0, 0], pad=0)


@pytest.mark.parametrize(
    ("pad", "given"),
    [
        (2, [2, 5, 6]),
        (2, [5, 2, 2]),
        (2, [[5, 6, 2], [5, 6, 7]]),
        (1, [1, 1, 5]),
        (1, [[1, 5, 6], [5, 6, 7]]),
        (8, [8, 5, 6]),
        (8, [5, 6, 8]),
        (None, [2, 2, 5]),
        (None, [[2, 5, 6], [5, 6, 7]]),
        (0, [5, 2, 2]),
    ],
)
def test_padding_that_could_be_text_needs_a_mask(pad, given):
    with pytest.raises(ValueError, match="may be padding or text"):
        read(given, pad)
    masked = {"input_ids": given, "attention_mask": np.ones_like(given)}
    assert read(masked, pad) == np.atleast_2d(given).tolist()


@pytest.mark.parametrize(
    ("pad", "given"),
    [
        (2, [[5, 2]]),
        (2, [[2]]),
        (2, [[5, 2, 2, 6]]),
        (2, [[5, 2], [6, 2]]),
        (2, [[5, 2], [5, 6, 7]]),
        (1, [[1, 5], [1, 6]]),
        (None, [[2, 5]]),
        (0, [[5, 2], [5, 6]]),
    ],
)
def test_one_start_or_end_token_is_text(pad, given):
    assert read(given, pad) == given


def test_padded_prompts_and_continuations_score_and_generate_as_they_do_alone():
    tokenizer = tiny.Ids()
    tokenizer.pad_token_id = 0
    llm = jspec.LLM(tiny.decoder(layers=1), tokenizer=tokenizer, drafter=None)
    alone, padded = [[3], [4, 5, 6]], np.array([[0, 0, 3], [4, 5, 6]])
    assert llm.complete(padded, 4) == llm.complete(alone, 4)
    assert llm.submit(padded[0], 4).result().prompt_token_ids == [3]

    endings = np.array([[7, 8, 0], [9, 0, 0]])
    expected = llm.score(alone, [[7, 8], [9]])
    masked = {"input_ids": endings + 1 - (endings > 0), "attention_mask": endings > 0}
    for scores in llm.score(padded, endings), llm.score(padded, masked):
        assert [score.token_ids for score in scores] == [[7, 8], [9]]
        assert [one.total for one in scores] == pytest.approx([one.total for one in expected])


def test_samples_of_one_length_are_scored_whether_or_not_they_end():
    tokenizer = SimpleNamespace(pad_token_id=2, eos_token_id=2)
    pairs, _ = encode_pairs(tokenizer, MODEL, [3], [[5, 2], [5, 6]], None)
    assert [pair.continuation.tolist() for pair in pairs] == [[5, 2], [5, 6]]
    for padded in np.array([[5, 2], [5, 6]]), [[5, 2, 2], [5, 6, 7]]:
        with pytest.raises(ValueError, match="may be padding or text"):
            encode_pairs(tokenizer, MODEL, [3], padded, None)


def test_the_pure_loop_wants_a_mask_for_a_run_of_end_tokens():
    model = jspec.models.from_function(lambda table, ids: table[ids], np.eye(4), eos_ids=3)
    for padded in [[3, 3, 1], [0, 1, 2]], [[1, 3, 3], [0, 1, 2]]:
        with pytest.raises(ValueError, match="give lengths or attention_mask"):
            jspec.generate(tiny.KEY, model, padded, max_new_tokens=1)
