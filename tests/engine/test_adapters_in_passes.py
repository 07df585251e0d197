"""An `LLM` with many adapters."""

import dataclasses

import jax
import numpy as np
import pytest
import scipy.special
from jax.sharding import Mesh

import jspec
from jspec._internal import _device
from jspec.drafters import Ngram
from jspec.models import with_adapter
from jspec.models.adapters.adapter import adapter_for
from tests import tiny
from tests.engine.small import new_llm
from tests.engine.test_same_bits import decoder
from tests.models.checkpoints.test_architectures import make
from tests.tiny import trained

MODEL = tiny.decoder()
ADAPTERS = {
    "a": trained(MODEL, 1),
    "b": trained(MODEL, 2, rank=2, alpha=5, targets=["q_proj", "v_proj", "up_proj", "lm_head"]),
}
PROMPT = [1, 2, 3, 4] * 20


def expected(adapter, prompt=PROMPT, count=8, model=MODEL):
    return tiny.plain(with_adapter(model, adapter) if adapter else model, prompt, count)


def assert_serves_each(llm, model, adapters):
    for name, adapter in adapters.items():
        llm.set_adapter(name, adapter)
    names, tokens = [*adapters, None], np.array([PROMPT[:20]])
    scores = llm.score(PROMPT[:1], [PROMPT[1:20]] * len(names), adapter=names)
    for name, score in zip(names, scores, strict=True):
        own = with_adapter(model, adapters[name]) if name else model
        np.testing.assert_allclose(score.logprobs, own.logprobs(tokens)[0, 1:], atol=1e-4)


@pytest.fixture(scope="module")
def llm():
    llm = new_llm(MODEL, drafter=Ngram(), adapter_slots=3, adapter_rank=4)
    llm.warmup()
    for name, adapter in ADAPTERS.items():
        llm.set_adapter(name, adapter)
    return llm


def test_neighbours_use_their_own_and_setting_one_compiles_nothing(llm, compilations):
    llm.set_adapter("c", third := trained(MODEL, 3, rank=3))
    results = llm.generate([PROMPT] * 4, 8, adapter=["a", None, "b", "c"])
    llm.remove_adapter("c")
    assert not compilations and jspec.models.weights.packing.is_packed(llm._target)
    wanted = [expected(one) for one in (ADAPTERS["a"], None, ADAPTERS["b"], third)]
    assert [one.token_ids for one in results] == wanted and len(set(map(tuple, wanted))) == 4
    assert all(one.stats.drafted for one in results)


def test_logits_get_their_own_output_layer_when_the_pass_begins_with_anothers_prompt(llm):
    prompts, names, answer = [[6] * 9, [7] * 3, [8] * 5], [None, "b", None], [1, 2]
    scores = llm.score(prompts, [answer] * 3, adapter=names)
    for prompt, name, score in zip(prompts, names, scores, strict=True):
        model = with_adapter(MODEL, ADAPTERS[name]) if name else MODEL
        logprobs = scipy.special.log_softmax(tiny.forward(model, prompt + answer), axis=-1)
        np.testing.assert_allclose(score.logprobs, logprobs[[-3, -2], answer], atol=1e-4)


def test_one_whose_modules_differ_in_rank_gets_room_for_the_highest():
    ranks = {"layers.0.self_attn.q_proj": 1, "layers.0.self_attn.v_proj": 3}
    factors = {name: trained(MODEL, rank=rank).factors[name] for name, rank in ranks.items()}
    adapter = adapter_for(MODEL, factors, dict.fromkeys(ranks, 2.0))
    llm = new_llm(MODEL)
    llm.set_adapter("uneven", adapter)
    assert llm.complete(PROMPT, 8, adapter="uneven") == expected(adapter) != expected(None)


def test_the_prefix_cache_never_crosses_adapters_or_their_versions(llm):
    def cached(name):
        return llm.generate([5, *PROMPT], 1, adapter=name).stats.cached_tokens

    assert [cached(name) for name in ("a", "b", None, "a")] == [0, 0, 0, len(PROMPT)]
    llm.set_adapter("a", ADAPTERS["a"])
    assert [cached(name) for name in ("a", "b", None)] == [0, len(PROMPT), len(PROMPT)]


@pytest.mark.parametrize("keep", [False, True])
def test_a_change_disturbs_only_its_own_requests(llm, keep):
    llm.set_adapter("own", ADAPTERS["a"], 7)
    llm.pause()
    own, other = (llm.submit(PROMPT, 24, adapter=name) for name in ("own", "b"))
    engine, preemptions = llm._client.engine.engines[0], llm.stats().preemptions
    request = next(one for one in engine._unfinished if one.adapter.version == 7)
    listener = request.listener

    def pause_once(request):
        request.listener = listener
        engine.pause()
        listener(request)

    request.listener = pause_once
    llm.resume()
    next(iter(own))
    llm.set_adapter("own", new := trained(MODEL, 4), keep_kv_cache=keep)
    llm.remove_adapter("own")
    llm.resume()
    tokens, change = own.result().token_ids, own.result().weight_versions.index(8)
    assert tokens[:change] == expected(ADAPTERS["a"], count=change) and change > 0
    assert keep or tokens[change:] == expected(new, PROMPT + tokens[:change], 24 - change)
    assert other.result().token_ids == expected(ADAPTERS["b"], count=24)
    assert llm.stats().preemptions - preemptions == (not keep)


def test_what_cannot_be_served_is_refused_and_changes_nothing(llm, monkeypatch):
    with pytest.raises(ValueError, match="has no adapter 'z': it has 'a', 'b'"):
        llm.generate(PROMPT, adapter="z")
    with pytest.raises(ValueError, match="one for each of the 2 prompts"):
        llm.generate([PROMPT] * 2, adapter=["a"])
    with pytest.raises(TypeError, match="a name that set_adapter was given"):
        llm.score(PROMPT, [1], adapter=ADAPTERS["a"])
    with pytest.raises(ValueError, match="holds NaN or infinity"):
        llm.set_adapter("a", jax.tree.map(lambda leaf: leaf * np.nan, ADAPTERS["a"]))

    def no_room(*_, **__):
        raise MemoryError

    monkeypatch.setattr("jspec.engine.adapters._zeros", no_room)
    with pytest.raises(MemoryError):
        llm.set_adapter("a", trained(MODEL, rank=9))
    assert llm.complete(PROMPT, 8, adapter="a") == expected(ADAPTERS["a"])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "qwen3.5"])
def test_room_grows_as_needed_in_other_architectures(name, tmp_path):
    make(name, tmp_path)
    model = jspec.models.load(tmp_path)
    model = jspec.models.quantize(model, "int8") if name == "qwen3.5" else model
    llm = new_llm(model)
    assert_serves_each(llm, model, {"a": trained(model, 1, rank=2, scale=0.1, targets="lm_head")})
    assert_serves_each(llm, model, {"b": trained(model, 2, rank=5, scale=0.1)})


@pytest.mark.slow
def test_they_serve_a_model_whose_weights_are_numpys():
    assert_serves_each(new_llm(jax.device_get(MODEL)), MODEL, ADAPTERS)


@pytest.mark.slow
def test_they_serve_a_dense_cache(dense):
    assert_serves_each(new_llm(MODEL), MODEL, ADAPTERS)


@pytest.mark.slow
def test_they_serve_replicas_whose_key_heads_are_repeated(tmp_path):
    make("llama", tmp_path, num_key_value_heads=1)
    mesh = Mesh(np.reshape(jax.devices(), (2, 2)), ("data", "model"))
    model = jspec.models.load(tmp_path)
    llm = new_llm(jspec.models.load(tmp_path, mesh=mesh))
    assert_serves_each(llm, model, {"a": trained(model, 1, scale=0.1), "b": trained(model, 2, 2)})


@pytest.mark.slow
def test_in_bfloat16_neighbours_and_their_adapters_change_no_bit(use_plan):
    use_plan(dataclasses.replace(_device.ACCELERATOR, pass_tokens=32))
    model = decoder(({},))
    llm = new_llm(model, drafter=Ngram(), prefix_bytes=0, batch_size=4, adapter_slots=3)
    settings = {"max_new_tokens": 12, "temperature": 1.0}
    llm.set_adapter("a", trained(model, 1, scale=0.1))
    alone = [llm.generate([PROMPT], seed=[0], adapter=name, **settings)[0] for name in ("a", None)]
    llm.set_adapter("b", trained(model, 2, rank=16))
    prompts, names = [PROMPT[:9], PROMPT, PROMPT[3:], PROMPT], ["b", "a", "b", None]
    together = llm.generate(prompts, seed=[0] * 4, adapter=names, **settings)[1::2]
    assert [one.logprobs for one in together] == [one.logprobs for one in alone]
    assert alone[0].logprobs != alone[1].logprobs
    assert llm.score(PROMPT, alone[0].token_ids, adapter="a").logprobs == alone[0].logprobs
