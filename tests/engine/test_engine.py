"""Scheduling, through `add`, `cancel`, `set_params` and `step`, with nothing compiled."""

import logging

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from jspec._internal._memory import RequestTooLong
from jspec.engine import stats
from jspec.engine.scheduler import PREFILL_PASSES
from tests.engine.fake import (
    PAGE,
    PASS_TOKENS,
    POISON,
    SAMPLED_DRAFTS,
    FakeEngine,
    is_right,
    versions,
)


def test_a_request_joins_the_next_step_and_a_free_row_is_refilled():
    engine = FakeEngine(batch_size=2)
    (long,) = engine.call(9)
    engine.step()
    short, last = engine.call(2, 1)
    engine.run()
    decoded = [decoding for decoding, _ in engine.worker.log]
    assert decoded[:2] == [[long], [long, short]] and [long, last] in decoded[3:5]
    assert len(decoded) == 9 and all(map(is_right, (long, short, last)))


def test_an_update_may_keep_running_requests_pages_which_no_later_one_shares():
    engine, prompt = FakeEngine(batch_size=3), range(1, 4 * PAGE)
    (early,) = engine.call(20, prompt=prompt)
    engine.run(until=lambda: early.emitted == 3)
    engine.update(keeps_kv_cache=True)
    (late,) = engine.call(2, prompt=prompt)
    engine.run()
    (next_turn,) = engine.call(1, prompt=early.token_ids)
    engine.run()
    read = sum(x.end - x.start for _, each in engine.worker.log for x in each if x.request is early)
    assert read == len(prompt) - 1 and {*versions(early)} == {0, 1} and is_right(early)
    assert late.cached_tokens == 0 and next_turn.cached_tokens <= late.length


def test_roots_go_first_and_a_long_prefill_takes_the_rest_of_each_step():
    engine = FakeEngine()
    (running,) = engine.call(99)
    engine.step()
    engine.worker.log.clear()
    share = PREFILL_PASSES * PASS_TOKENS - 1
    (long,) = engine.call(1, prompt=range(2, 3 + 10 * share))
    engine.run(until=lambda: long.is_prefilled)
    assert engine.worker.log == [
        ([running], [(long, n, n + share)]) for n in range(0, 10 * share, share)
    ]


def test_a_call_with_many_prompts_holds_up_no_other():
    engine = FakeEngine(batch_size=2)
    engine.call(*[3] * 1000)
    engine.step()
    (late,) = engine.call(1)
    assert engine.run(until=lambda: late.is_done) <= 6


def test_a_stream_of_single_requests_starves_no_call():
    engine = FakeEngine(batch_size=1)
    engine.call(1), engine.call(1)
    many = engine.call(*[1] * 5)
    for _ in range(30):
        engine.call(1), engine.step(), engine.step()
    assert many[-1].is_done


def test_requests_with_other_keys_take_steps_in_turn():
    engine = FakeEngine()
    (first,), (second,) = engine.call(50), engine.call(3, key=1)
    engine.run(until=lambda: second.is_done)
    assert first.emitted == 3


def test_a_key_gets_its_turn_however_busy_the_others_stay():
    engine = FakeEngine(batch_size=2)
    others = [engine.call(*[3, 4] * 100, key=key) for key in range(4)]
    engine.step()
    (late,) = engine.call(2, key=4)
    engine.run(until=lambda: late.is_done, most=30)
    engine.run()
    assert all(request.finish_reason == "length" for call in others for request in call)


def test_requests_whose_budgets_would_not_fit_together_wait_and_none_is_preempted():
    engine = FakeEngine(batch_size=64, pages=80)
    requests = [engine.call(31, prompt=[n])[0] for n in range(64)]
    engine.run()
    assert all(map(is_right, requests)) and not engine.stats().preemptions
    assert max(len(decoding) for decoding, _ in engine.worker.log) >= 9


def test_the_youngest_gives_way_and_only_what_cannot_fit_alone_fails():
    engine = FakeEngine(batch_size=3, pages=10)
    requests = [engine.call(budget, prompt=[n])[0] for n, budget in enumerate((30, 99, 30))]
    engine.run()
    assert all(map(is_right, requests)) and engine.stats().preemptions
    assert [one.emitted for one in requests] == [30, 10 * PAGE, 30]
    assert isinstance(requests[1].error, RequestTooLong)
    prefilled_again = {chunk.request for _, chunks in engine.worker.log for chunk in chunks}
    assert prefilled_again and requests[0] not in prefilled_again


def test_a_rule_whose_drafts_shape_its_output_shares_no_draft_models_pages_with_the_default():
    engine, prompt = FakeEngine(), range(1, 3 * PAGE)

    def cached_tokens(key):
        (request,) = engine.call(1, prompt=prompt, key=key)
        engine.run()
        return request.cached_tokens

    default, other, shared = 0, SAMPLED_DRAFTS, len(prompt) - 1
    assert [cached_tokens(default), cached_tokens(other)] == [0, shared]
    engine.worker.pool.layout.draft_structure = "a draft model's"
    assert [cached_tokens(key) for key in (other, other, default)] == [0, shared, shared]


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
    (request,) = engine.call(3, prompt=range(50 * PAGE))
    engine.run(until=lambda: engine.update() and request.is_done, most=100)
    assert is_right(request)


def test_a_cancel_does_not_wait_for_a_prompt_that_new_weights_keep_interrupting():
    engine = FakeEngine()
    (running,), (long,) = engine.call(999), engine.call(1, prompt=range(200 * PAGE))
    for _ in range(3):
        engine.step(), engine.update()
    engine.step()
    engine.cancel([running])
    assert engine.run(until=lambda: running.is_done) <= 2 and not long.is_done


def test_a_stream_of_messages_starves_no_step():
    engine = FakeEngine()
    (request,) = engine.call(3)

    def update_again(_=None):
        if engine.models.version < 99:
            engine.update().add_done_callback(update_again)

    update_again()
    engine.run(until=lambda: request.is_done)
    assert request.emitted == 3 and engine.models.version < 9


def test_a_request_that_a_stop_string_has_ended_is_not_preempted():
    def stop_at_the_fourth(request):
        if request.emitted == PAGE:
            request.finish("stop")

    engine = FakeEngine(pages=3)
    (older,), (younger,) = engine.call(8), engine.call(8, prompt=[2], listener=stop_at_the_fourth)
    engine.run()
    assert (older.emitted, younger.finish_reason) == (8, "stop") and not engine.stats().preemptions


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
    engine.call(
        2, listener=lambda one: seen.append((one.is_done, engine.stats().kv_cache_used_bytes))
    )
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
    @initialize(batch_size=st.integers(1, 3), pages=st.sampled_from([10, 14, 999]))
    def start(self, batch_size, pages):
        self.engine, self.cancelled = FakeEngine(batch_size, pages), {}
        self.endings = {}

    @rule(
        budgets=st.lists(st.sampled_from([0, 1, 3, 8, 600]), min_size=1, max_size=3),
        prompt=st.sampled_from([[1], [2] * 30, [2] * 17 + [3], [POISON]]),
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

    @rule(keeps_kv_cache=st.booleans())
    def update(self, keeps_kv_cache):
        self.engine.update(keeps_kv_cache)

    @rule(paused=st.sampled_from([True, False, False]))
    def pause_or_resume(self, paused):
        self.engine.pause() if paused else self.engine.resume()

    @rule()
    def close(self):
        self.engine.reset()
        self.cancelled = {one: one.emitted for one in self.endings} | self.cancelled
        self.engine.run()
        assert all(self.endings.values()) and not self.engine.worker.pool

    @rule(steps=st.integers(1, 6))
    def step(self, steps):
        before = {request: request.emitted for request in self.endings}
        for _ in range(steps):
            self.engine.step()
        for request, emitted in before.items():
            # One step may have been under way.
            assert request.emitted <= emitted + 1 or not self.engine.is_paused
            assert versions(request) == sorted(versions(request))

    @invariant()
    def limits_hold(self):
        counts = self.engine.stats()
        assert counts.running <= self.engine.worker.settings.batch_size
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
        assert not self.engine.stats().kv_cache_used_bytes
        assert set(self.endings.values()) <= {1}
        for request in self.endings:
            assert is_right(request)
            if request in self.cancelled:
                assert request.emitted <= self.cancelled[request] + 2
            elif request.prompt[0] == POISON and request.budget > 1:
                assert request.finish_reason == "error"
            else:
                assert (request.finish_reason, request.emitted) == ("length", request.budget)


TestRequests = Requests.TestCase
TestRequests.settings = settings(max_examples=300, stateful_step_count=30)
