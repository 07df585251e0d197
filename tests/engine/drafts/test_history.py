"""A prompt's earlier outputs draft for its later ones, and say which prompts run long."""

import numpy as np
import pytest

from jspec.engine.drafts.history import History
from jspec.engine.request import BatchKey, EngineRequest, StepRecord
from jspec.rules import TargetOnly
from tests.engine.fake import KEYS, FakeEngine
from tests.engine.small import MODEL, new_llm


def request_for(prompt, budget=10**6, key=KEYS[0]):
    return EngineRequest(prompt=np.array([prompt], np.int32), budget=budget, key=key)


def write(history, prompt, output, reason="eos"):
    history.add(request := request_for(prompt))
    request.append(StepRecord(list(output)))
    request.finish(reason)
    history.remove(request)


def recalled(history, prompt):
    history.add(request := request_for(prompt))
    outputs = history.outputs_for(request).tolist()
    request.finish("cancelled")
    history.remove(request)
    return outputs


def test_the_latest_outputs_stay_and_an_older_one_keeps_its_start():
    history = History(12, 10**6)
    for output in [1, 1, 1], [2, 3, 4, 5], [6, 7, 8, 9]:
        write(history, 0, output)
    write(history, 0, [5], reason="error")
    assert recalled(history, 0) == [0, 2, 3, 4, 5, -1, 0, 6, 7, 8, 9, -1]
    write(history, 0, [1, 2])
    assert recalled(history, 0) == [0, -1, 0, 6, 7, 8, 9, -1, 0, 1, 2, -1]
    assert recalled(history, 1) == []


@pytest.mark.parametrize(("most_bytes", "prompts_kept"), [(200_000, 100), (20_000, 31), (0, 0)])
def test_prompts_that_come_round_again_share_a_stated_memory(most_bytes, prompts_kept):
    history = History(1024, most_bytes)
    for prompt in range(100):
        write(history, prompt, range(2000))
    kept = [recalled(history, prompt) for prompt in range(100)]
    assert sum(map(bool, kept)) == prompts_kept and 4 * sum(map(len, kept)) <= most_bytes
    assert all(own[1:50] == list(range(49)) for own in kept[100 - prompts_kept :])


def test_prompts_that_ran_longest_start_first_and_new_ones_before_those():
    engine = FakeEngine(batch_size=1)
    for prompt, length in enumerate([3, 9, 5]):
        write(engine.worker.history, prompt, [1] * length)
    requests = [request_for(prompt, 20) for prompt in (0, 0, 1, 1, 2, 3)]
    engine.add(requests, engine.models)
    engine.run()
    started = dict.fromkeys(one for decoding, _ in engine.worker.log for one in decoding)
    assert [requests.index(one) for one in started] == [5, 2, 3, 4, 0, 1]


def test_earlier_calls_do_not_reorder_requests_whose_neighbours_may_shape_their_tokens():
    engine = FakeEngine(batch_size=1)
    write(engine.worker.history, 0, [1] * 3)
    requests = [request_for(prompt, 20, BatchKey(TargetOnly())) for prompt in (0, 1)]
    engine.add(requests, engine.models)
    engine.run()
    started = dict.fromkeys(one for decoding, _ in engine.worker.log for one in decoding)
    assert list(started) == requests


def test_an_earlier_call_drafts_for_a_later_one_under_new_weights():
    def steps_again(**settings):
        llm = new_llm(batch_size=1, drafter="auto", **settings)
        first = llm.generate([1, 2, 3], 60, temperature=5.0, seed=0)
        llm.set_params(MODEL)
        again = llm.generate([1, 2, 3], 60, temperature=5.0, seed=0)
        assert again.token_ids == first.token_ids
        return again.stats.steps

    assert steps_again() <= 12 < 14 < steps_again(history_bytes=0)
