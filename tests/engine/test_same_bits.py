"""In bfloat16, nothing about how a request is run changes a bit of its tokens or logprobs."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec._internal import _device
from jspec.drafters import Combined, DraftHead, Ngram, Recycle
from jspec.engine.compile import Program
from jspec.engine.engine import Engine
from jspec.engine.passes import scorer
from jspec.models.config import DeltaRuleConfig, Routing
from jspec.pallas.backends import has_triton
from tests import tiny
from tests.engine.inside import compiled, force

VOCAB = 300
ACCELERATOR = dataclasses.replace(_device.ACCELERATOR, pass_tokens=32)
INTERPRETERS = [
    *[pytest.param("interpret", marks=pytest.mark.slow)] * has_triton(),
    pytest.param("interpret-tpu", marks=pytest.mark.slow),
    pytest.param("interpret-mosaic", marks=pytest.mark.compile),  # which has the newest JAX
]


def decoder(layers=({}, {}), size=64, **changes):
    """With heads of a size that the kernels take, and two for each key head."""
    usual = tiny.decoder(vocab_size=VOCAB, max_length=1024, heads=1)
    layers = tuple(dataclasses.replace(usual.config.layers[0], **own) for own in layers)
    sizes = {"hidden_size": 64, "mlp_size": 96, "head_size": size, "attention_scale": 0.125}
    blank = usual.blank(dataclasses.replace(usual.config, layers=layers, **sizes, **changes))
    rng = np.random.default_rng(0)

    def random(leaf):
        values = 1.5 * rng.standard_normal(leaf.shape) / leaf.shape[-1] ** 0.5
        return jnp.asarray(values + (leaf.ndim == 1), jnp.bfloat16)

    return jax.tree.map(random, blank)


MODELS = {
    "a window and soft caps": lambda: decoder(
        ({"window": 50}, {}), attention_cap=5.0, logit_cap=8.0, qk_norm=True, output_norms=True
    ),
    "int4": lambda: jspec.models.quantize(decoder(({},)), "int4"),
    "experts": lambda: decoder(({"routed": True},) * 2, routing=Routing(8, 3, 64)),
    "recurrent": lambda: decoder(({"recurrent": True}, {}), delta=DeltaRuleConfig(1, 2, 8, 8, 4)),
}
# Each but the first has a program of its own to verify with, which its neighbours then share.
SETTINGS = [
    {"temperature": 0.0},
    {"temperature": 0.8, "logprobs": "tempered"},
    {"temperature": 1.0, "min_p": 0.01, "repetition_penalty": 1.1, "logprobs": "processed"},
]


def random_job(rng, requests, shared, budget, settings=SETTINGS):
    """The keywords of each request. Most prompts begin with some of one text."""
    text = rng.integers(0, VOCAB, shared).tolist()
    return [
        {
            "prompt": text[: rng.choice([0, shared // 3, shared, shared])]
            + rng.integers(0, VOCAB, rng.integers(1, budget)).tolist(),
            "max_new_tokens": int(rng.integers(budget // 2, budget)),
            "seed": seed,
            **settings[seed % len(settings)],
        }
        for seed in range(requests)
    ]


def bits(results):
    return [(one.token_ids, one.logprobs) for one in results]


def preempting(monkeypatch, rng, every):
    """The engine now and then loses its KV cache, as when the weights change."""
    step, steps = Engine.step, iter(range(10**9))
    chosen = set(np.cumsum(rng.integers(every // 2, every, 2)))

    def step_and_forget(engine):
        if next(steps) in chosen:
            engine._drop_everything()
        step(engine)

    monkeypatch.setattr(Engine, "step", step_and_forget)


def assert_same_bits(model, job, monkeypatch, seeds, drafters=(Recycle(),), **settings):
    def new_llm(drafter, **own):
        return jspec.LLM(model, tokenizer=tiny.Ids(), drafter=drafter, **own, **settings)

    plain = new_llm(None, prefix_bytes=0, batch_size=4)
    alone = [plain.generate(**request) for request in job]
    # It knows every other answer. Its trees are larger and deeper than a pass can take.
    corpus = [one.token_ids for one in alone[::2]]
    llm = new_llm(Combined(Ngram(40, width=2, corpus=corpus), *drafters, nodes=48), batch_size=4)
    for seed in range(seeds):
        rng = np.random.default_rng(seed)
        with monkeypatch.context() as patch:
            force(patch, rng.choice([1, 2, 5, 8], 20).tolist())
            preempting(patch, rng, every=job[0]["max_new_tokens"] + 2)
            llm.pause()
            requests = {index: llm.submit(**job[index]) for index in rng.permutation(len(job))}
            llm.resume()
            assert bits(requests[index].result() for index in range(len(job))) == bits(alone)
    stats = llm.stats()
    assert stats.accepted and stats.cached_tokens and stats.preemptions
    assert len(compiled(llm, scorer.forward)) == 1

    raw = [one for one, request in zip(alone, job, strict=True) if "logprobs" not in request]
    scores = llm.score([one.prompt_token_ids for one in raw], [one.token_ids for one in raw])
    assert [one.logprobs for one in scores] == [one.logprobs for one in raw]


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.slow
def test_on_an_accelerator_in_jnp(name, use_plan, monkeypatch):
    use_plan(ACCELERATOR)
    settings, shared = (SETTINGS, 580) if "window" in name else (SETTINGS[:1], 100)
    job = random_job(np.random.default_rng(0), 7, shared, budget=24, settings=settings)
    assert_same_bits(MODELS[name](), job, monkeypatch, seeds=3, backend="jnp")


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_on_the_cpu_kernels(monkeypatch):
    model = decoder(
        ({"recurrent": True}, {"window": 50}),
        delta=DeltaRuleConfig(1, 2, 8, 8, 4),
        logit_cap=8.0,
        output_norms=True,
    )
    job = random_job(np.random.default_rng(1), 6, shared=150, budget=30, settings=SETTINGS[:2])
    assert_same_bits(model, job, monkeypatch, seeds=2)


@pytest.mark.slow
@pytest.mark.usefixtures("optimized")
def test_a_head_that_taps_the_layers_changes_no_bit(use_plan, monkeypatch):
    use_plan(ACCELERATOR)
    model = decoder(({},) * 3)
    head = DraftHead(jspec.heads.create(tiny.KEY, model, "dspark"), 2)
    job = random_job(np.random.default_rng(2), 5, shared=70, budget=16, settings=SETTINGS[:1])
    assert_same_bits(model, job, monkeypatch, seeds=1, drafters=[head], backend="jnp")


@pytest.mark.usefixtures("races", "rows_alike")
@pytest.mark.parametrize("backend", INTERPRETERS)
@pytest.mark.usefixtures("retraced")
def test_in_the_kernels_interpreters(backend, use_plan, monkeypatch):
    """An interpreter takes seconds for a pass, so this job is small."""
    use_plan(ACCELERATOR)
    model, programs, start = (
        decoder(({"window": 36},), size=128, attention_cap=5.0),
        [],
        Program.__init__,
    )

    def watched(program, name, lowered, *rest):
        programs.append(lowered.as_text(debug_info=True))
        start(program, name, lowered, *rest)

    monkeypatch.setattr(Program, "__init__", watched)
    job = [{"prompt": [*range(37), n], "max_new_tokens": 4, "seed": 0} for n in range(2)]
    assert_same_bits(model, job, monkeypatch, seeds=1, backend=backend, pass_tokens=16)
    assert any("jspec_packed_attention" in text for text in programs)
