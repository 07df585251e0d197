"""A failure never looks like an answer, at any of an `LLM`'s doors."""

import asyncio
import concurrent.futures
import os
import pickle
import subprocess
import sys
import time

import jax.numpy as jnp
import pytest

import jspec
from jspec import GenerationError


class Digits:
    def encode(self, text):
        return [int(digit) for digit in text]

    def decode(self, ids):
        return "".join(map(str, ids))


@pytest.fixture(scope="module")
def llm():
    """It counts up, ends at 3, and has NaN logits after 7 and an infinite one after 3."""
    table = jnp.roll(jnp.eye(10), 1, axis=1).at[7].set(jnp.nan).at[3, 0].set(jnp.inf)
    model = jspec.models.from_function(lambda x, ids: x[ids], table, eos_ids=3, max_length=32)
    return jspec.LLM(model, tokenizer=Digits(), tune=False, batch_size=2)


PROMPTS = ["5", "1" * 40, "8", "", "0"]
OUTCOMES = [("67", "error"), ("", "error"), ("9012", "eos"), ("", "error"), ("12", "eos")]


def outcomes(results):
    return [result and (result.text, result.finish_reason) for result in results]


@pytest.mark.parametrize("door", ["generate", "complete"])
def test_a_list_raises_once_the_others_have_finished_and_loses_nothing(llm, door):
    with pytest.raises(GenerationError, match=r"prompt 0 of 5 failed, and 2 more.*NaN") as raised:
        getattr(llm, door)(PROMPTS)
    results = pickle.loads(pickle.dumps(raised.value)).results
    assert outcomes(results) == OUTCOMES and "too long" in results[1].error
    assert isinstance(raised.value, RuntimeError)
    assert llm.generate(PROMPTS, on_error="return") == results


def test_each_prompts_samples_stay_together(llm):
    with pytest.raises(GenerationError) as raised:
        llm.generate(PROMPTS, n=2)
    assert [outcomes(samples) for samples in raised.value.results] == [[x, x] for x in OUTCOMES]


def test_as_completed_yields_the_answers_and_then_raises(llm):
    yielded = {}
    with pytest.raises(GenerationError) as raised:
        yielded.update(llm.as_completed(PROMPTS, skip={3}))
    assert set(yielded) == {2, 4}
    assert outcomes(raised.value.results) == [*OUTCOMES[:2], None, None, None]
    every = dict(llm.as_completed(PROMPTS, on_error="return"))
    assert outcomes(every[index] for index in range(5)) == OUTCOMES


def test_one_prompt_raises_after_its_text_so_far(llm):
    async def awaited():
        await llm.submit("5")

    async def deltas():
        async for delta in llm.submit("5").deltas():
            pieces.append(delta.text)

    doors = [
        (lambda: llm.generate("5"), ""),
        (lambda: llm.complete("5"), ""),
        (lambda: llm.submit("5").result(), ""),
        (lambda: asyncio.run(awaited()), ""),
        (lambda: pieces.extend(llm.stream("5")), "67"),
        (lambda: pieces.extend(llm.submit("5")), "67"),
        (lambda: asyncio.run(deltas()), "67"),
    ]
    for door, shown in doors:
        pieces = []
        with pytest.raises(GenerationError, match="NaN or infinite after 2 tokens") as raised:
            door()
        assert ("".join(pieces), outcomes(raised.value.results)) == (shown, OUTCOMES[:1])


def test_one_prompt_returns_its_failure_if_asked(llm):
    returning = {"on_error": "return"}
    assert outcomes([llm.generate(one, **returning) for one in PROMPTS[:2]]) == OUTCOMES[:2]
    assert outcomes([llm.submit("5", **returning).result()]) == OUTCOMES[:1]
    with pytest.raises(ValueError, match="on_error must be"):
        llm.generate("5", on_error="ignore")


@pytest.mark.parametrize("door", ["complete", "stream"])
def test_an_answer_that_shows_no_finish_reason_is_not_cut_short_in_silence(llm, door):
    llm.pause()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        answer = threads.submit(lambda: list(getattr(llm, door)("8")))
        while not llm.stats().waiting:
            time.sleep(0.001)
        llm.close()
    with pytest.raises(GenerationError, match="was closed"):
        answer.result()


@pytest.mark.parametrize("continuation", ["78", "34"])
def test_a_score_that_is_no_number_raises_with_the_others(llm, continuation):
    with pytest.raises(GenerationError, match="pair 1") as raised:
        llm.score(["1", "6"], ["2", continuation])
    assert raised.value.results[0].is_greedy


FORKING = """
import multiprocessing, os, jax, jspec

def work():
    tree, logits = jspec.Tree.chain([[0]]), jax.numpy.zeros((1, 1, 2))
    return jspec.verify(jax.random.key(0), tree, logits)

def in_a_fork(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    process.join()
    print(process.exitcode, flush=True)

class Ids:
    encode = decode = staticmethod(str)

in_a_fork(work)
model = jspec.models.from_function(lambda x, ids: x[ids], jax.numpy.eye(3))
llm = jspec.LLM(model, tokenizer=Ids(), drafter=None)
llm.pause()
request = llm.submit([1], 2)
for use in (
    lambda: llm.generate([1], 2),
    lambda: llm.score([1], [2]),
    lambda: llm.set_params(model),
    request.result,
    llm.close,
    lambda: jspec.LLM("any/name"),
    lambda: jspec.models.load("any/name"),
    lambda: jspec.generate(None, model, [[1]], max_new_tokens=1),
):
    in_a_fork(use)
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it can't fork")
def test_a_fork_after_jax_has_started_is_told_to_spawn():
    ran = subprocess.run([sys.executable, "-c", FORKING], capture_output=True, timeout=200)
    assert ran.stdout.split() == [b"0", *[b"1"] * 8], ran.stderr.decode()
    assert ran.stderr.count(b'get_context("spawn")') == 8
