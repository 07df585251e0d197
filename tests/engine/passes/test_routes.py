"""A mixture's routes, against those of a pass over the whole text."""

import base64
import io
import threading
from types import SimpleNamespace

import jax
import numpy as np
import pytest

import jspec
from jspec._internal import _device, _memory
from jspec.drafters import Combined, Ngram, Recycle
from jspec.engine.drafts import sharing
from jspec.engine.engine import Engine
from jspec.engine.passes.routes import RoutedLayers
from jspec.engine.worker import Worker
from jspec.llm.drafter_choice import _in_tokens, model_pass_cost
from jspec.models.training.texts import TextView
from jspec.server import create_app
from jspec.server.reply import _as_npy_in_base64
from tests import tiny
from tests.engine.inside import force
from tests.server.running import running

TEXT = np.random.default_rng(0).integers(0, tiny.VOCAB // 2, 150).tolist()
WANTED = {"return_routed_experts": True, "eos_ids": []}


@jax.jit
def _routes_of(model, tokens):
    positions = np.arange(tokens.size)[None]
    views = {layer: TextView.of(positions, layer) for layer in model.config.layers}
    return model.run_layers(tokens[None], positions, views, [None] * model.layer_count, ())[3][0]


def expected(result, model=None):
    fed = (result.prompt_token_ids + result.token_ids)[:-1]
    return _routes_of(model or tiny.mixture(), np.pad(fed, (0, 200 - len(fed))))[: len(fed)]


@pytest.fixture(scope="module")
def llm():
    drafter = Combined(Ngram(), Recycle(), nodes=8)
    with jspec.LLM(tiny.mixture(), tokenizer=tiny.Ids(), drafter=drafter, batch_size=4) as llm:
        yield llm


@pytest.fixture(autouse=True)
def drafting(monkeypatch):
    force(monkeypatch, [8, 1, 5])


def test_they_follow_drafts_samples_and_prefixes_that_others_left(llm):
    llm.generate(TEXT[:100], 2)
    prompts = [TEXT, TEXT[:70], TEXT[:1]]
    groups = llm.generate(prompts, 30, n=2, temperature=0.3, seed=0, **WANTED)
    results = [one for group in groups for one in group]
    for result in results:
        assert result.routed_experts.shape == (len(result.prompt_token_ids) + 29, 2, 2)
        np.testing.assert_array_equal(result.routed_experts, expected(result))
    assert results[0].stats.cached_tokens >= 100 and sum(one.stats.accepted for one in results)
    assert llm.generate(TEXT, 2).routed_experts is None


def test_they_end_with_the_text(llm):
    whole = llm.generate(TEXT[:9], 30, **WANTED)
    stopped = llm.generate(TEXT[:9], 30, stop=whole.text[14:17], **WANTED)
    assert stopped.finish_reason == "stop"
    np.testing.assert_array_equal(stopped.routed_experts, expected(stopped))
    assert llm.generate(TEXT[:9], 0, **WANTED).routed_experts.shape == (0, 2, 2)


def paused_after(llm, monkeypatch, steps):
    step, left = Engine.step, iter(range(steps, -(10**9), -1))
    paused = []

    def step_and_pause(engine):
        step(engine)
        if next(left) == 0:
            paused.append(engine.pause())

    monkeypatch.setattr(Engine, "step", step_and_pause)
    handle = llm.submit(TEXT[:20], 60, **WANTED)
    for _ in handle:
        if paused:
            break
    llm.pause()
    return handle


def test_a_cancelled_request_has_those_of_its_tokens(llm, monkeypatch):
    handle = paused_after(llm, monkeypatch, 6)
    assert handle.cancel()
    result = handle.result()
    llm.resume()
    assert result.finish_reason == "cancelled" and 0 < len(result.token_ids) < 60
    np.testing.assert_array_equal(result.routed_experts, expected(result))


def test_each_token_keeps_the_route_that_it_was_sampled_with_when_weights_change(llm, monkeypatch):
    handle, changed = paused_after(llm, monkeypatch, 6), tiny.perturbed(tiny.mixture(), -0.3)
    llm.set_params(changed)
    llm.resume()
    result = handle.result()
    llm.set_params(tiny.mixture())
    fed_before = 19 + result.weight_versions.count(result.weight_versions[0])
    before, after = expected(result), expected(result, changed)
    assert 19 < fed_before < 79 and (before != after)[:fed_before].any()
    np.testing.assert_array_equal(result.routed_experts[:fed_before], before[:fed_before])
    np.testing.assert_array_equal(result.routed_experts[fed_before:], after[fed_before:])


def test_a_prefill_that_led_to_no_token_leaves_no_routes(llm, monkeypatch):
    step, has_paused = Engine.step, threading.Event()

    def pause_after_a_prefill(engine):
        step(engine)
        if not has_paused.is_set() and any(one.prefilled for one in engine._scheduler.running):
            engine.pause()
            has_paused.set()

    monkeypatch.setattr(Engine, "step", pause_after_a_prefill)
    handle = llm.submit(TEXT[:20], 5, cache_salt="not cached", **WANTED)
    assert has_paused.wait(120)
    llm.set_params(changed := tiny.perturbed(tiny.mixture(), -0.3))
    llm.resume()
    result, version = handle.result(), llm.stats().weight_version
    llm.set_params(tiny.mixture())
    assert set(result.weight_versions) == {version}
    np.testing.assert_array_equal(result.routed_experts, expected(result, changed))


def test_a_request_that_ends_as_a_newcomer_replaces_the_pool_has_them(llm, monkeypatch):
    step, newcomers = Engine.step, []

    def submit_during_the_last_step(engine):
        step(engine)
        if not newcomers and engine._in_flight and engine._in_flight.plan.decoding:
            newcomers.append(llm.submit(TEXT[:9], 1))

    def needs_longer_rows(worker, running):
        worker._purpose = None
        return False

    monkeypatch.setattr(Engine, "step", submit_during_the_last_step)
    monkeypatch.setattr(Worker, "suits", needs_longer_rows)
    result = llm.generate(TEXT[:20], 1, **WANTED)
    newcomers[0].result()
    np.testing.assert_array_equal(result.routed_experts, expected(result))


def test_the_server_sends_no_expert_for_a_route_that_a_failure_has_lost():
    text = _as_npy_in_base64(np.int16([[[255, -1]]]))
    assert np.load(io.BytesIO(base64.b64decode(text))).tolist() == [[[255, -1]]]


def test_the_server_gives_them_as_vllm_does(llm):
    def routes(**fields):
        body = {"prompt": TEXT[:9], "max_tokens": 5, "temperature": 0, "n": 2} | fields
        status, answer = server.send("/v1/completions", body)
        if status != 200:
            return answer["error"]["param"]
        text = answer["choices"][1].get("routed_experts")
        return text and np.load(io.BytesIO(base64.b64decode(text)))

    wanted = llm.generate(TEXT[:9], 5, **WANTED).routed_experts.astype(np.uint8)
    with running(llm, return_routed_experts=True) as server:
        np.testing.assert_array_equal(routes(), wanted, strict=True)
        np.testing.assert_array_equal(routes(routed_experts_prompt_start=8), wanted[8:])
        assert routes(return_routed_experts=False) is None
        assert routes(routed_experts_prompt_start=10) == "routed_experts_prompt_start"
        assert routes(return_routed_experts=True, stream=True) == "stream"


def test_a_dense_model_is_refused():
    dense = jspec.LLM(tiny.decoder(), tokenizer=tiny.Ids())
    with pytest.raises(ValueError, match="needs a mixture of experts"):
        dense.generate([1], return_routed_experts=True)
    with pytest.raises(ValueError, match="has no experts"):
        create_app(dense, return_routed_experts=True)


def test_a_wider_tree_costs_more_until_every_expert_is_read(use_plan):
    use_plan(_device.ACCELERATOR)

    def work(routed):
        scorer = SimpleNamespace(pass_tokens=512)
        return sharing.step_sizes(SimpleNamespace(scorer=scorer, rows=64, routed=routed)).work

    dense, mixture = work(None), work(RoutedLayers(48, 128, 8, share=0.6))
    assert dense[0] == dense[511] and mixture[15] > 1.5 * mixture[0]
    assert mixture[511] < 1.01 * mixture[127]
    assert 0.1 < RoutedLayers.of(tiny.mixture()).share < 0.3


def test_a_drafts_pass_is_priced_by_the_experts_that_a_token_reads():
    mixture, dense = tiny.mixture(), tiny.decoder()
    an_expert = 3 * 12 * mixture.config.hidden_size * 4
    unread = 2 * (8 - 2) * an_expert  # in its two routed layers
    assert _memory.active_size_of(mixture) == _memory.size_of(mixture) - unread
    share = (_memory.size_of(mixture) - unread) / _memory.size_of(dense)
    assert model_pass_cost(mixture, dense) == pytest.approx(_in_tokens(share))
    assert model_pass_cost(dense, mixture) == pytest.approx(_in_tokens(1 / share))
