"""Scheduling, through `add`, `cancel`, `set_params` and `step`, with nothing compiled."""

import logging

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jspec.engine import stats
from jspec.engine.scheduler import MOST_OPEN_BATCHES, PREFILL_CHUNKS
from tests.engine.fake import CHUNK, POISON, FakeEngine, is_right, versions


def test_a_request_joins_the_next_step_and_a_free_row_is_refilled_at_once():
    engine = FakeEngine(batch_size=2)
    (long,) = engine.call(9)
    engine.step()
    short, last = engine.call(2, 1)
    engine.run()
    decoded = [requests for kind, requests in engine.worker.log if kind == "decode"]
    assert decoded == [[long], [long, short], [long, short], [long, last], *[[long]] * 5]
    assert all(map(is_right, (long, short, last))) and not engine.worker.runners


def test_steps_go_on_between_the_chunks_of_another_calls_prefill():
    engine = FakeEngine()
    engine.call(99)
    engine.step()
    engine.worker.log.clear()
    (long,) = engine.call(1, prompt=range(10 * PREFILL_CHUNKS * CHUNK))
    engine.run(until=lambda: long.is_done)
    assert [kind for kind, _ in engine.worker.log] == (
        ["prefill"] * PREFILL_CHUNKS + ["decode"]
    ) * 10


def test_a_call_prefills_all_its_rows_before_it_decodes():
    engine = FakeEngine()
    engine.call(1, 1, prompt=range(9 * CHUNK))
    engine.run()
    assert [kind for kind, _ in engine.worker.log] == ["prefill"] * 18 + ["decode"]


def test_a_call_with_many_prompts_holds_up_no_other():
    engine = FakeEngine(batch_size=2)
    engine.call(*[3] * 1000)
    engine.step()
    (late,) = engine.call(1)
    assert engine.run(until=lambda: late.is_done) <= 4


def test_a_stream_of_single_requests_starves_no_call():
    engine = FakeEngine(batch_size=1)
    engine.call(1), engine.call(1)
    many = engine.call(*[1] * 5)
    engine.run(until=lambda: engine.call(1) and many[-1].is_done, most=30)


def test_batches_with_other_keys_take_steps_in_turn():
    engine = FakeEngine()
    (first,), (second,) = engine.call(50), engine.call(3, key=1)
    engine.run(until=lambda: second.is_done)
    assert first.emitted == 3


@pytest.mark.parametrize("limit", ["memory", "batches"])
def test_a_key_that_has_no_room_gets_its_turn_however_busy_the_others_stay(limit):
    busy, memory = (1, 2) if limit == "memory" else (MOST_OPEN_BATCHES, 99)
    engine = FakeEngine(batch_size=2, memory=memory)
    others = [engine.call(*[3, 4] * 500, key=key) for key in range(busy)]
    for _ in range(busy):
        engine.step()
    (late,) = engine.call(2, key=busy)
    engine.run(until=lambda: late.is_done, most=10 * busy)
    engine.run()
    assert all(request.finish_reason == "length" for call in others for request in call)


def test_a_longer_request_lengthens_the_rows_and_a_very_long_one_gets_its_own():
    engine = FakeEngine(batch_size=3)
    (short,) = engine.call(9)
    engine.step()
    (longer,), (longest,) = engine.call(900), engine.call(2000)
    engine.run(until=lambda: longest.emitted)
    assert [runner.length for runner in engine.worker.runners] == [1024, 2048]
    engine.run()
    assert all(map(is_right, (short, longer, longest))) and engine.stats().preemptions == 1


def test_new_weights_take_effect_between_two_steps():
    engine = FakeEngine()
    (request,) = engine.call(5)
    engine.step(), engine.step()
    applied = engine.update()
    assert not applied.done()
    engine.run()
    assert applied.done() and versions(request) == [0, 0, 1, 1, 1] and is_right(request)


def test_weights_that_change_at_every_step_starve_no_long_prompt():
    engine = FakeEngine()
    (request,) = engine.call(3, prompt=range(50 * CHUNK))
    engine.run(until=lambda: engine.update() and request.is_done, most=20)
    assert is_right(request)


def test_a_stream_of_messages_starves_no_step():
    engine = FakeEngine()
    (request,) = engine.call(3)

    def update_again(_=None):
        if engine.models.version < 99:
            engine.update().add_done_callback(update_again)

    update_again()
    engine.run(until=lambda: request.is_done)
    assert versions(request) == [1, 2, 3]


def test_a_request_that_a_stop_string_has_ended_is_not_preempted():
    engine = FakeEngine()
    (older,), (younger,) = engine.call(2), engine.call(9, listener=lambda one: one.finish("stop"))
    engine.step()
    engine.worker.most_cached = 4
    engine.step()
    assert older.is_done and younger.is_done and not engine.stats().preemptions


def test_a_pause_stops_the_steps_but_not_the_messages():
    engine = FakeEngine(batch_size=1)
    running, waiting, cancelled = engine.call(3, 3, 3)
    engine.step()
    paused, applied = engine.pause(), engine.update()
    engine.cancel([cancelled])
    engine.run()
    assert paused.done() and applied.done() and cancelled.is_done and running.emitted == 1
    assert (engine.stats().running, engine.stats().waiting, engine.stats().paused) == (1, 1, True)
    engine.resume()
    engine.run()
    assert (versions(running), versions(waiting)) == ([0, 1, 1], [1, 1, 1])


def test_a_step_that_fails_fails_only_the_request_that_fails_alone():
    engine = FakeEngine(batch_size=3)
    good = engine.call(4, 4)
    (bad,) = engine.call(4, prompt=[POISON])
    good += engine.call(4)
    engine.run()
    assert (bad.finish_reason, str(bad.error)) == ("error", "poisoned")
    assert all(one.emitted == 4 and is_right(one) for one in good)
    assert (engine.stats().finished, engine.stats().failed) == (3, 1)


def test_a_listener_that_raises_fails_its_request_alone():
    engine = FakeEngine()
    (bad,), (good,) = engine.call(9, listener=lambda _: 1 / 0), engine.call(9)
    engine.run()
    assert isinstance(bad.error, ZeroDivisionError) and bad.emitted < 9 == good.emitted


def test_after_a_step_that_was_cut_short_every_request_ends_and_the_next_works():
    engine, interrupt = FakeEngine(batch_size=1), KeyboardInterrupt()
    requests = engine.call(3, 3)
    engine.step()
    engine.abort(interrupt)
    assert all(request.is_done and request.error is interrupt for request in requests)
    (request,) = engine.call(3)
    engine.run()
    assert request.finish_reason == "length" and is_right(request)


def test_a_result_goes_out_only_once_its_memory_is_free():
    engine, seen = FakeEngine(), []
    engine.call(2, listener=lambda one: seen.append((one.is_done, len(engine.worker.runners))))
    engine.run()
    assert seen == [(False, 1), (False, 1), (True, 0)]


def test_the_logger_reports_now_and_then(caplog, monkeypatch):
    monkeypatch.setattr(stats, "_LOG_SECONDS", 0)
    engine = FakeEngine(batch_size=1)
    engine.call(2, 2, 2)
    with caplog.at_level(logging.INFO, "jspec"):
        engine.step()
    assert "1 running, 2 waiting" in caplog.text and "no drafts: the LLM has no" in caplog.text


class Requests(RuleBasedStateMachine):
    @initialize(batch_size=st.integers(1, 3), memory=st.sampled_from([1, 3, 99]))
    def start(self, batch_size, memory):
        self.engine, self.cancelled = FakeEngine(batch_size, memory), {}
        self.endings = {}

    @rule(
        budgets=st.lists(st.sampled_from([0, 1, 3, 8, 600]), min_size=1, max_size=3),
        prompt=st.sampled_from([[1], [2] * 30, [POISON]]),
        key=st.sampled_from([0, 0, 0, 1, 2, 3, 4, 5]),
    )
    def arrive(self, budgets, prompt, key):
        for request in self.engine.call(*budgets, prompt=prompt, key=key, listener=self.listen):
            self.endings[request] = 0

    def listen(self, request):
        self.endings[request] += request.is_done

    @precondition(lambda self: self.endings)
    @rule(place=st.integers(0, 99))
    def cancel(self, place):
        request = list(self.endings)[place % len(self.endings)]
        self.engine.cancel([request])
        self.cancelled.setdefault(request, request.emitted)

    @rule()
    def update(self):
        self.engine.update()

    @rule(paused=st.sampled_from([True, False, False]))
    def pause_or_resume(self, paused):
        self.engine.pause() if paused else self.engine.resume()

    @rule()
    def close(self):
        self.engine.reset()
        self.cancelled = {one: one.emitted for one in self.endings} | self.cancelled
        self.engine.step()
        assert all(self.endings.values()) and not self.engine.worker.runners

    @rule(steps=st.integers(1, 6))
    def step(self, steps):
        before = {request: request.emitted for request in self.endings}
        for _ in range(steps):
            self.engine.step()
        for request, emitted in before.items():
            assert set(versions(request)[emitted:]) <= {self.engine.models.version}
            assert request.emitted == emitted or not self.engine.is_paused

    @invariant()
    def limits_hold(self):
        worker, counts = self.engine.worker, self.engine.stats()
        assert len(worker.runners) <= MOST_OPEN_BATCHES
        assert sum(len(runner.cached) for runner in worker.runners) <= worker.memory
        assert all(len(runner.cached) <= worker.batch_size for runner in worker.runners)
        unfinished = [one for one in self.endings if not (one.is_done or one in self.cancelled)]
        assert counts.running + counts.waiting == len(unfinished)

    def teardown(self):
        if not hasattr(self, "engine"):
            return
        long = [one for one in self.endings if one.budget > 8 and one not in self.cancelled]
        self.engine.cancel(long)
        self.cancelled |= {request: request.emitted for request in long}
        self.engine.resume()
        self.engine.run()
        assert not self.engine.worker.runners and set(self.endings.values()) <= {1}
        for request in self.endings:
            assert is_right(request)
            if request in self.cancelled:
                assert request.emitted == self.cancelled[request]
            elif request.prompt[0] == POISON and request.budget > 1:
                assert request.finish_reason == "error"
            else:
                assert (request.finish_reason, request.emitted) == ("length", request.budget)


TestRequests = Requests.TestCase
TestRequests.settings = settings(max_examples=300, stateful_step_count=30)
