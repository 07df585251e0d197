"""An `LLM` that is always open: requests from many threads and tasks, and weights that change."""

import asyncio
import concurrent.futures
import dataclasses
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jspec
from jspec import LLM
from jspec._internal import _memory
from jspec.engine import compile, runner
from jspec.engine.drafts import draft_programs
from jspec.engine.engine import Engine
from jspec.engine.passes import scorer
from jspec.engine.rehearsal import Rehearsal
from tests import tiny
from tests.engine.inside import compiled, worker
from tests.heads import made

MODEL = tiny.decoder(layers=1)
OTHER = tiny.perturbed(MODEL, 0.5)


def new_llm(model=MODEL, **settings):
    return LLM(model, **{"tokenizer": tiny.Ids(), "drafter": None, "tune": False} | settings)


class Gate:
    """Lets the engine decode just so many steps, so that a test decides when requests arrive."""

    def __init__(self, monkeypatch):
        self._left, self._has_closed = -1, threading.Event()
        advance, launch = Engine._advance, runner.Runner.launch

        def counted(runner, plan, drain):
            self._left -= bool(plan.decoding or plan.started[0].is_scored)
            return launch(runner, plan, drain)

        def closing(engine):
            advance(engine)
            if self._left == 0:
                engine.is_paused, self._left = True, -1
                self._has_closed.set()

        monkeypatch.setattr(runner.Runner, "launch", counted)
        monkeypatch.setattr(Engine, "_advance", closing)

    def allow(self, llm, steps):
        self._left = steps
        self._has_closed.clear()
        llm.resume()
        assert self._has_closed.wait(120)
        llm.pause()


@pytest.fixture
def gate(monkeypatch):
    return Gate(monkeypatch)


def paused(llm):
    llm.pause()
    return llm


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def engine_threads():
    return [thread for thread in threading.enumerate() if thread.name == "jspec-engine"]


def test_a_request_gives_what_generate_would_and_its_seed():
    llm, settings = new_llm(), {"temperature": 2.0}
    first, second = (llm.submit([1, 2], 20, **settings) for _ in range(2))
    assert first.seed != second.seed and first.result() != second.result()
    assert first.done() and not first.cancel() and first.result().seed == first.seed
    assert first.result() == llm.generate([1, 2], 20, seed=first.seed, **settings)
    assert "".join(first) == "".join(first) == first.result().text
    samples = llm.submit([1, 2], 9, n=2, seed=3, **settings)
    assert samples.result() == llm.generate([1, 2], 9, n=2, seed=3, **settings)
    assert llm.submit([1], 0).result().finish_reason == "length"
    with pytest.raises(ValueError, match="several texts"):
        next(iter(samples))
    for prompt, message in ([[1], [2]], "one prompt"), ([99], "from 0 to 23"):
        with pytest.raises(ValueError, match=message):
            llm.submit(prompt)


def test_a_request_can_time_out_and_be_cancelled_at_any_stage(gate):
    llm = paused(new_llm(batch_size=1))
    running, waiting, last = (llm.submit([1, 2], 30) for _ in range(3))
    gate.allow(llm, 5)
    with pytest.raises(TimeoutError, match="still going"):
        running.result(0.01)
    assert running.cancel() and waiting.cancel() and running.done()
    expected = tiny.plain(MODEL, [1, 2], 30)
    outcomes = [(one.result().token_ids, one.result().finish_reason) for one in (running, waiting)]
    assert outcomes == [(expected[:5], "cancelled"), ([], "cancelled")]
    assert "".join(running) == running.result().text
    llm.resume()
    assert last.result().token_ids == expected
    assert (llm.stats().finished, llm.stats().cancelled) == (1, 2)


def test_tasks_await_and_iterate_and_cancelling_one_cancels_its_request():
    llm = new_llm()

    async def text_of(request):
        return "".join([piece async for piece in request])

    async def main():
        llm.pause()
        requests = [llm.submit([n], 12) for n in range(4)]
        tasks = [asyncio.ensure_future(one) for one in (*requests[:2], *map(text_of, requests[2:]))]
        await asyncio.sleep(0.01)
        tasks[0].cancel(), tasks[2].cancel()
        await asyncio.wait([tasks[0], tasks[2]])
        llm.resume()
        return requests, await tasks[1], await tasks[3]

    requests, result, text = asyncio.run(main())
    assert [one.result().finish_reason for one in requests] == ["cancelled", "length"] * 2
    assert result == llm.generate([1], 12) and text == llm.generate([3], 12).text


def test_threads_share_their_passes(calls):
    llm = paused(new_llm(batch_size=5))
    jobs = [
        lambda: llm.complete([1], 9),
        lambda: llm.complete([[2], [3]], 9),
        lambda: "".join(llm.stream([4], 9)),
        lambda: llm.score([5], tiny.plain(MODEL, [5], 9)).is_greedy,
    ]
    with concurrent.futures.ThreadPoolExecutor() as threads:
        futures = [threads.submit(job) for job in jobs]
        eventually(lambda: llm.stats().waiting == 5)
        llm.resume()
    plain = [tiny.plain(MODEL, [n], 9) for n in range(1, 5)]
    expected = [plain[0], plain[1:3], tiny.Ids().decode(plain[3]), True]
    assert [future.result() for future in futures] == expected
    assert sum(function is scorer.forward for function, *_ in calls) == 9


@pytest.mark.slow
def test_a_first_bias_grammar_or_kind_of_logprobs_compiles_no_layer(checkpoint, draft_checkpoint):
    llm = LLM(checkpoint, draft_model_uri=draft_checkpoint, tune=False)
    llm.generate("ab", 9)
    with_layers = scorer.forward, draft_programs.draft, draft_programs.catch_up
    before = [compiled(llm, function) for function in with_layers]
    assert llm.complete("ab", 9, logit_bias={5: 99.0}) == [5] * 9
    assert llm.generate("ab", 9, regex="c{5}", logprobs="tempered", top_logprobs=2).text == "ccccc"
    assert [compiled(llm, function) for function in with_layers] == before and all(before)


def test_deltas_make_up_each_samples_result():
    async def deltas_of(request):
        return [delta async for delta in request.deltas()]

    request = new_llm().submit([1], 12, n=2, temperature=2.0, seed=0, top_logprobs=1)
    deltas = asyncio.run(deltas_of(request))
    assert deltas == asyncio.run(deltas_of(request))
    for sample, result in enumerate(request.result()):
        own = [delta for delta in deltas if delta.sample == sample]
        for field in "text", "token_ids", "logprobs", "top_logprobs", "weight_versions":
            assert [x for one in own for x in getattr(one, field)] == list(getattr(result, field))
        assert [one.finish_reason for one in own] == [None] * (len(own) - 1) + ["length"]


@pytest.mark.slow
def test_neighbours_may_differ_in_everything_and_join_at_any_time(checkpoint, gate):
    llm = LLM(checkpoint, tune=False, batch_size=4)
    asks = [
        {"temperature": 1.0, "top_k": 5, "logprobs": "processed", "top_logprobs": 3},
        {"regex": "[ab]{9} and [cd]+", "temperature": 0.7, "logprobs": "tempered"},
        {"logit_bias": {70: 4.0}, "presence_penalty": 1.0, "top_logprobs": 1, "eos_ids": []},
        {"temperature": 2.0, "stop": ["a", "b"], "eos_ids": [3, 4, 5], "min_new_tokens": 6},
    ]
    asks = [
        ask | {"prompt": "x" * (n + 1), "max_new_tokens": 40 + n, "seed": n}
        for n, ask in enumerate(asks)
    ]
    llm.pause()
    requests = [llm.submit(**asks[0]), llm.submit(**asks[1])]
    gate.allow(llm, 2)
    requests += [llm.submit(**ask) for ask in asks[2:]]
    gate.allow(llm, 1)
    assert llm.stats().running == 4 and llm.stats().preemptions == 0
    llm.resume()
    for ask, request in zip(asks, [one.result() for one in requests], strict=True):
        alone = LLM(checkpoint, drafter=None).generate(**ask)
        assert request == alone
        np.testing.assert_allclose(request.logprobs, alone.logprobs, atol=1e-4)
        for ours, theirs in zip(request.top_logprobs, alone.top_logprobs, strict=True):
            assert ours == pytest.approx(theirs, abs=1e-4)


@pytest.mark.slow
@pytest.mark.many_cases
@pytest.mark.parametrize("drafter", ["own rows", "a chain"])
def test_under_another_rule_neighbours_change_no_token(drafter, gate):
    settings = {"drafter": "auto", "draft_model_uri": tiny.perturbed(MODEL, 0.1)}
    llm = new_llm(**settings, **{"k": 2} if drafter == "own rows" else {})
    ask = {"max_new_tokens": 40, "temperature": 1.0, "seed": 0, "rule": jspec.rules.Rejection()}
    alone = [llm.generate([n], **ask) for n in range(3)]
    llm.pause()
    requests = []
    for n in range(3):
        requests.append(llm.submit([n], **ask))
        gate.allow(llm, 2)
    llm.resume()
    assert [request.result() for request in requests] == alone


@pytest.mark.usefixtures("either_cache")
def test_a_long_prefill_stalls_neither_steps_nor_a_short_prompt(gate):
    model, long = tiny.decoder(layers=1, max_length=1024), tiny.prompts([700])[0][0].tolist()
    llm = paused(new_llm(model, batch_size=3))
    first = llm.submit([1], 900)
    gate.allow(llm, 1)
    second = llm.submit(long, 4)
    gate.allow(llm, 2)
    short = llm.submit([2], 1)
    gate.allow(llm, 1)
    first.cancel()
    assert len(first.result().token_ids) == 4 and short.done() and not second.done()
    llm.resume()
    assert second.result() == new_llm(model, batch_size=3).generate(long, 4)


@pytest.mark.many_cases
@pytest.mark.parametrize("draft", ["head", "model"])
def test_running_requests_go_on_under_new_weights(draft, gate):
    model, other = (tiny.decoder(), tiny.perturbed(tiny.decoder(), 0.5))
    drafter = jspec.drafters.DraftModel(other, 2)
    if draft == "head":
        drafter = jspec.drafters.DraftHead(made.head("eagle3"), 2, width=1)
    llm, prompt = paused(new_llm(model, drafter=drafter)), tiny.prompts([70])[0][0].tolist()
    request = llm.submit(prompt, 40)
    gate.allow(llm, 4)
    llm.set_params(other)
    llm.resume()
    result = request.result()
    old = result.weight_versions.count(0)
    assert result.weight_versions == [0] * old + [1] * (40 - old) and 4 <= old <= 12
    before = tiny.plain(model, prompt, old)
    assert result.token_ids == before + tiny.plain(other, prompt + before, 40 - old)
    if draft == "model":  # it is the new target, so a stale cache alone could make it miss
        assert result.stats.steps == 4 + -(-(40 - old) // 3)
    again = llm.generate(prompt, 5)
    assert again.token_ids == tiny.plain(other, prompt, 5) and again.weight_versions == [1] * 5


@pytest.mark.parametrize("keep_kv_cache", [False, True])
def test_a_score_comes_from_one_set_of_weights(keep_kv_cache, gate):
    llm, continuation = paused(new_llm()), tiny.prompts([200])[0][0].tolist()
    with concurrent.futures.ThreadPoolExecutor() as threads:
        future = threads.submit(llm.score, [1], continuation)
        eventually(lambda: llm.stats().waiting)
        gate.allow(llm, 1)
        llm.set_params(OTHER, keep_kv_cache=keep_kv_cache)
        llm.resume()
    expected = new_llm(OTHER).score([1], continuation).logprobs
    np.testing.assert_allclose(future.result().logprobs, expected, atol=1e-4)


def test_a_paused_llm_lets_a_trainer_donate_its_weights(gate):
    weights = jax.tree.map(jnp.copy, MODEL)
    llm = paused(new_llm(weights, backend="jnp"))
    request = llm.submit([1], 9)
    gate.allow(llm, 3)
    for leaf in jax.tree.leaves(weights):
        leaf.delete()
    late = llm.submit([2], 4)
    llm.set_params(OTHER)
    llm.resume()
    assert request.result().weight_versions == [0] * 3 + [1] * 6
    assert late.result().token_ids == tiny.plain(OTHER, [2], 4)


def test_an_update_in_place_during_a_pause_takes_effect_on_resuming(gate):
    llm = paused(new_llm(jax.tree.map(jnp.copy, MODEL), backend="jnp"))
    request, old = llm.submit([1], 9), jax.tree.leaves(llm.model)
    gate.allow(llm, 3)
    nnx.update(llm.model, nnx.state(OTHER))
    for leaf in old:
        leaf.delete()
    llm.resume()
    before = tiny.plain(MODEL, [1], 3)
    assert request.result().token_ids == before + tiny.plain(OTHER, [1, *before], 6)


def test_an_idle_llm_keeps_no_weights_that_were_replaced_in_place():
    llm = new_llm(jax.tree.map(jnp.copy, MODEL), backend="jnp")
    result, old = llm.submit([1], 3), weakref.ref(llm.model.head[...])
    result.result()
    eventually(lambda: not engine_threads())
    nnx.update(llm.model, nnx.state(OTHER))
    assert old() is None and llm.complete([1], 3) == tiny.plain(OTHER, [1], 3)


@pytest.mark.slow
@pytest.mark.many_cases
@pytest.mark.parametrize("draft", [MODEL, None], ids=["draft model", "free drafters"])
@pytest.mark.usefixtures("either_cache")
@pytest.mark.usefixtures("retraced")
def test_after_warmup_nothing_within_its_bounds_compiles(draft, compilations):
    model = tiny.decoder(layers=1, max_length=2048)
    llm = new_llm(model, drafter="auto", draft_model_uri=draft, tune=True, compile_cache=False)
    llm.warmup(length=1500)
    compilations.clear()
    rng, count = np.random.default_rng(0), llm.stats().compilations

    def prompt():
        return rng.integers(0, 9, rng.choice([1, 9, 100, 1400])).tolist()

    for size in (1, 3, 2, 1):
        llm.generate([prompt() for _ in range(size)], rng.integers(1, 99, size), temperature=1.0)
        llm.generate(prompt(), 30, n=size, temperature=1.0, eos_ids=[1, 2], seed=None)
        first = llm.submit(prompt(), 90)
        next(iter(first))
        for request in [llm.submit(prompt(), 9) for _ in range(size - 1)]:
            request.result()
        llm.set_params(model)
        first.result()
        llm.score(prompt(), [1, 2, 3])
    assert not compilations and llm.stats().compilations == count


@pytest.mark.slow
def test_a_drafter_that_is_being_traced_holds_no_memory_and_stops_no_other(monkeypatch):
    model = jax.tree.map(lambda leaf: leaf + 0, MODEL)
    llm, may_trace = new_llm(model, drafter=jspec.drafters.Ngram(), tune=True), threading.Event()
    llm.warmup()
    worker(llm).experience.decode_seconds[1] = 10**6
    monkeypatch.setattr(Rehearsal, "drafts", lambda *_: may_trace.wait(120))
    try:
        llm.generate([1, 2] * 4, 9, processors=[lambda logits, prefix: logits])
        assert llm.generate([1, 2] * 4, 30).stats.drafted and "the drafter" in llm.stats().compiling
        pool = worker(llm).pool
        held = [weakref.ref(x) for x in (pool.cache.pages[0], llm._target.norm.weight[...])]
        del pool, model
        llm.pause(free_memory=True)
        llm.set_params(jax.tree.map(lambda leaf: leaf + 0, MODEL))
        gc.collect()
        assert [one() for one in held] == [None, None]
    finally:
        may_trace.set()


def test_steps_go_on_plainly_until_the_drafters_programs_are_ready(monkeypatch):
    llm, prompt = new_llm(drafter=jspec.drafters.DraftModel(MODEL, 3), tune=True), [1, 2]
    may_compile, compile_now = threading.Event(), compile._compile
    llm.complete(prompt, 2), llm.complete(prompt, 2)
    worker(llm).experience.decode_seconds[1] = 10**6
    monkeypatch.setattr(compile, "_compile", lambda *a: may_compile.wait(120) and compile_now(*a))
    monkeypatch.setattr(compile, "_shared", weakref.WeakKeyDictionary())
    try:
        result = llm.generate(prompt, 40)
        assert (result.token_ids, result.stats.drafted) == (tiny.plain(MODEL, prompt, 40), 0)
        assert llm.stats().compiling and "not compiled yet" in llm.stats().drafting_off
    finally:
        may_compile.set()
    worker(llm).compiler.finish()
    compilations, again = llm.stats().compilations, llm.generate(prompt, 40)
    assert again == result and again.stats.accepted and llm.stats().compilations == compilations


@pytest.mark.slow
def test_only_blocks_of_a_size_that_has_long_been_wanted_are_compiled():
    llm, prompt = new_llm(drafter="auto", tune=True), [1, 2] * 4
    waited = worker(llm).experience.decode_seconds

    def compiled_for(prompts):
        llm.generate(prompts, 6)
        worker(llm).compiler.finish()
        return {options.block_size for options, *_ in compiled(llm, draft_programs.draft)}

    assert compiled_for([prompt]) == set() and waited[1] > 0 == waited[8]
    waited[8] = 10**6
    assert compiled_for([prompt]) == set()
    assert compiled_for([prompt] * 4) == {8}


def fussy(logits, prefix):
    """Its callback raises for a text that begins with 7, from the third token on."""

    def check(logits, first, position):
        if np.any((first == 7) & (position > 1)):
            raise ValueError("not seven")
        return logits

    arguments = logits, prefix.tokens[0], prefix.position
    return jax.pure_callback(check, logits, *arguments, vmap_method="broadcast_all")


def test_a_processor_or_a_callback_that_fails_takes_no_other_request_along():
    llm = paused(new_llm(batch_size=2))
    broken = llm.submit([1], 9, processors=lambda logits, prefix: 1 / 0)
    good, bad = (llm.submit([n], 9, processors=fussy) for n in (1, 7))
    plain = llm.submit([1], 9)
    llm.resume()
    assert good.result().token_ids == plain.result().token_ids == tiny.plain(MODEL, [1], 9)
    with pytest.raises(ZeroDivisionError):
        list(broken)
    with pytest.raises(Exception, match="not seven"):
        bad.result()
    expected = [tiny.plain(MODEL, [7], 2), good.result().token_ids]
    with pytest.raises(jspec.GenerationError, match=r"(?s)prompt 0 of 2.*not seven") as raised:
        llm.complete([[7], [1]], 9, processors=fussy)
    assert [result.token_ids for result in raised.value.results] == expected
    with pytest.raises(ZeroDivisionError):
        llm.generate([[1], [2], [3]], processors=lambda logits, prefix: 1 / 0)


def test_a_tokenizer_that_fails_takes_no_other_request_along():
    class Fussy(tiny.Ids):
        def decode(self, ids):
            return super().decode(ids) if 23 not in ids else {}["no such token"]

    llm, biases = new_llm(tokenizer=Fussy(), batch_size=2), [{23: 99}, {23: -99}]
    for stop in (), "?":
        returning = {"stop": stop, "on_error": "return"}
        results = llm.generate([[1], [1]], 5, logit_bias=biases, **returning)
        assert [result.finish_reason for result in results] == ["error", "length"]
        submitted = llm.submit([1], 5, logit_bias=biases[0], **returning).result()
        assert "no such token" in results[0].error and submitted.error == results[0].error
        with pytest.raises(KeyError):
            llm.submit([1], 5, logit_bias=biases[0], stop=stop).result()


@pytest.mark.parametrize("ending", ["ctrl-c", "a dropped stream", "close"])
def test_nothing_is_left_behind_and_the_next_call_works(ending, monkeypatch):
    llm, advance = new_llm(prefix_bytes=0), Engine._advance
    expected = llm.complete([1], 250)

    def live_bytes():
        gc.collect()
        return sum(array.nbytes for array in jax.live_arrays())

    def slow(engine):
        advance(engine)
        running = engine._scheduler.running
        if ending == "ctrl-c" and running and running[0].emitted == 3:
            os.kill(os.getpid(), signal.SIGINT)
        time.sleep(0.05)

    gc.freeze()  # what earlier tests left would take seconds to walk
    before = live_bytes()
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "_advance", slow)
        if ending == "ctrl-c":
            # A shell's background job ignores the signal.
            handler = signal.signal(signal.SIGINT, signal.default_int_handler)
            with pytest.raises(KeyboardInterrupt):
                llm.generate([1], 250)
            signal.signal(signal.SIGINT, handler)
        elif ending == "close":
            with llm:
                next(iter(request := llm.submit([1], 250)))
            assert request.result().finish_reason == "cancelled" and not engine_threads()
        else:
            next(llm.stream([1], 250))
        eventually(lambda: not engine_threads())
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.cancelled, stats.kv_cache_bytes) == (0, 0, 1, 0)
    assert live_bytes() <= before and llm.complete([1], 250) == expected


@pytest.mark.slow
def test_a_process_ends_quietly_with_requests_under_way():
    code = """
from tests import tiny
import jspec
llm = jspec.LLM(tiny.decoder(layers=1, max_length=10**5), tokenizer=tiny.Ids(), drafter=None)
next(stream := llm.stream([1], 10**4))
requests = [llm.submit([n], 10**4, top_logprobs=1) for n in range(20)]
"""
    root = Path(__file__).parents[2]
    ended = subprocess.run([sys.executable, "-c", code], capture_output=True, cwd=root, timeout=120)
    assert (ended.returncode, ended.stderr) == (0, b"")


def test_the_callers_jax_settings_reach_the_programs():
    seen, device = [], jax.devices()[1]

    def watching(logits, prefix):
        seen.append((jax.default_device.value, jax.default_matmul_precision.value))
        return logits

    llm = new_llm(backend="jnp")
    with jax.default_device(device), jax.default_matmul_precision("float32"):
        assert llm.complete([1], 5, processors=watching) == tiny.plain(MODEL, [1], 5)
    assert set(seen) == {(device, "float32")}


@pytest.mark.usefixtures("retraced")
def test_stats_and_the_logger_say_what_is_going_on(gate, caplog):
    llm = paused(new_llm(drafter="auto", batch_size=2))
    prompts = [[*[1, 2, 3] * 9, n] for n in range(3)]
    requests = [llm.submit(prompt, 60) for prompt in prompts]
    with caplog.at_level(logging.INFO, "jspec"):
        gate.allow(llm, 1)
    stats = llm.stats()
    assert (stats.running, stats.waiting, stats.paused, stats.drafting_off) == (2, 1, True, None)
    assert stats.kv_cache_used_bytes // _memory.size_of(MODEL.init_cache(1, 64)) in (2, 3, 4)
    assert 0 < stats.kv_cache_usage < 1 and stats.kv_cache_bytes
    assert "compiling forward" in caplog.text
    llm.resume()
    each = [request.result().stats for request in requests]
    stats = llm.stats()
    assert (stats.finished, stats.generated_tokens, stats.cached_tokens) == (3, 180, 2 * 27)
    assert sum(stats.accepted.values()) == sum(one.accepted for one in each) > 0
    assert stats.prefix_cache_bytes and not stats.kv_cache_used_bytes
    assert stats.prefix_hit_rate == 54 / 84 and set(stats.acceptance_by_drafter) == {
        "Ngram",
        "Recycle",
    }
    assert dataclasses.asdict(stats)["steps"] == sum(one.steps for one in each)
