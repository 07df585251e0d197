"""A target that drafts for itself, from a copy that reads its KV cache."""

import jax
import numpy as np
import pytest

import jspec
from jspec._internal import _memory
from jspec.cli import main
from jspec.drafters import Combined, DraftHead, DraftModel, Ngram, SelfDraft
from jspec.engine.drafts import draft_programs
from jspec.engine.drafts.speculation import drafter_names
from jspec.models import load, quantize
from jspec.models.weights import packing
from tests import tiny
from tests.heads import made

TARGET = tiny.decoder(window=7)
PROMPTS = [tiny.prompts([length])[0][0].tolist() for length in (1, 9, 70)]


def llm_of(model=TARGET, **settings):
    return jspec.LLM(model, tokenizer=tiny.Ids(), **{"drafter": "self", "tune": False} | settings)


def generated(model, drafter, temperature=0.8):
    prompts, lengths = tiny.prompts([3, 20])
    settings = {"max_new_tokens": 25, "sampling": jspec.Sampling(temperature), "eos_ids": []}
    return jspec.generate(tiny.KEY, model, prompts + 3, lengths, drafter=drafter, **settings)


@pytest.mark.slow
def test_an_exact_copy_grows_the_trees_that_it_would_with_a_cache_of_its_own():
    own, shared = (
        generated(TARGET, Combined(Ngram(), kind(TARGET, 4, width=3, nodes=12, pass_cost=0)))
        for kind in (DraftModel, SelfDraft)
    )
    assert tiny.rows(own) == tiny.rows(shared)
    assert (shared.steps <= own.steps).all() and (shared.steps <= 8).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", ["gpt2", "gemma4 moe", "gemma4", "qwen3.5 moe"])
def test_an_exact_copy_of_any_architecture_is_never_wrong(name, tmp_path):
    pytest.importorskip("torch")
    from tests.models.checkpoints.test_architectures import make

    make(name, tmp_path)
    model = load(tmp_path)
    out = generated(model, SelfDraft(model, 4))
    assert out.steps.tolist() == [5, 5]
    llm = llm_of(model, batch_size=2, drafter=SelfDraft(k=3))
    results = llm.generate([PROMPTS[1], PROMPTS[2]], 20, eos_ids=[])
    assert [one.token_ids for one in results] == [tiny.plain(model, x, 20) for x in PROMPTS[1:]]
    assert llm.stats().accepted["SelfDraft"]


@pytest.mark.many_cases
def test_an_llm_gives_its_own_tokens_and_prefills_only_the_target(either_cache, calls):
    llm, settings = llm_of(batch_size=2), {"temperature": 0.7, "seed": [4, 5, 6]}
    results = llm.generate(PROMPTS, 30, **settings)
    assert draft_programs.draft in {function for function, *_ in calls}
    plain = llm_of(drafter=None).generate(PROMPTS, 30, **settings)
    assert [one.token_ids for one in results] == [one.token_ids for one in plain]
    assert sum(one.stats.steps for one in results) < 60
    state = jax.eval_shape(
        lambda: jspec.decode.init(
            tiny.KEY, TARGET, np.ones((1, 9), int), max_new_tokens=200, drafter=SelfDraft(TARGET)
        )
    )
    assert sum(leaf.size for leaf in jax.tree.leaves(state.drafter_state)) < 20


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["jnp", "auto"])
def test_new_weights_remake_the_copy_and_compile_nothing(backend, compilations):
    llm, other = llm_of(backend=backend), tiny.decoder(1, window=7)
    for _ in range(2):  # the second call begins with what the drafters remember
        llm.generate(PROMPTS[1], 30)
    compilations.clear()
    llm.set_params(other)
    result = llm.generate(PROMPTS[1], 30)
    assert not compilations
    assert result.token_ids == tiny.plain(other, PROMPTS[1], 30) and result.stats.steps < 15


@pytest.fixture
def counts_as_large(monkeypatch):
    if not packing.has_kernels():
        pytest.skip("the CPU kernels are not built")
    monkeypatch.setattr("jspec.llm.engine_forms._WORTH_A_COPY", 0)


def drafters_of(llm, rule=jspec.rules.Coupled()):
    return drafter_names(llm._client.models().speculation_for(rule).drafter)


@pytest.mark.slow
def test_a_large_target_drafts_for_itself_unasked_where_that_changes_no_token(counts_as_large):
    llm = llm_of(drafter="auto", tune=True)
    llm.warmup()
    assert drafters_of(llm, jspec.rules.TargetOnly()) == ["Ngram"]
    result = llm.generate(PROMPTS[1], 20)
    assert result.token_ids == tiny.plain(TARGET, PROMPTS[1], 20) and "SelfDraft" in result.sources


def test_no_copy_is_made_unasked_where_it_would_not_pay_or_fit(counts_as_large, monkeypatch):
    def has_copy(model=TARGET, **settings):
        return "SelfDraft" in drafters_of(
            llm_of(model, **{"drafter": "auto", "tune": True} | settings)
        )

    assert has_copy()
    for settings in (
        {"tune": False},
        {"quantize_draft": False},
        {"backend": "jnp"},
        {"quantize": "int8"},
        {"draft_model_uri": TARGET},
        {"drafter": Ngram()},
    ):
        assert not has_copy(**settings), settings
    monkeypatch.setattr(_memory, "device_bytes", lambda: 3 * _memory.size_of(TARGET))
    assert not has_copy()


@pytest.mark.slow
def test_it_makes_a_chain_for_k_and_for_rules_that_need_one():
    llm = llm_of(k=3, scheduler=0)
    shown = llm.speculative_sampling.drafter
    assert (type(shown), shown.k, shown.model.head[...].kind) == (SelfDraft, 3, "int4")
    assert llm.generate(PROMPTS[1], 20).token_ids == tiny.plain(TARGET, PROMPTS[1], 20)
    sampled = {"temperature": 1.0, "seed": 0, "rule": jspec.rules.Rejection()}
    result = llm_of().generate(PROMPTS[1], 40, **sampled)
    assert result.stats.steps < 25


@pytest.mark.slow
def test_it_drafts_beside_a_head_and_on_a_mesh(checkpoint):
    target = tiny.decoder(max_length=48)
    drafter = Combined(DraftHead(made.head("eagle3"), 2), SelfDraft(k=3))
    result = llm_of(target, drafter=drafter).generate(PROMPTS[1], 20)
    assert result.token_ids == tiny.plain(target, PROMPTS[1], 20)
    mesh = jax.make_mesh((2,), ("model",), (jax.sharding.AxisType.Auto,))
    result = jspec.LLM(checkpoint, mesh=mesh, drafter="self", tune=False).generate(PROMPTS[1], 20)
    assert result.token_ids == tiny.plain(load(checkpoint), PROMPTS[1], 20, eos_ids=[tiny.END])
    assert result.stats.accepted


@pytest.mark.slow
def test_the_command(checkpoint, capsys):
    command = ["generate", str(checkpoint), "Hi", "--max-new-tokens", "12", "--json"]
    assert main([*command, "--draft", "self", "--no-tune"]) == 0
    assert "SelfDraft" in capsys.readouterr().out


def test_what_cannot_work_is_named():
    with pytest.raises(ValueError, match='draft_model_uri has no effect with drafter="self"'):
        llm_of(draft_model_uri=TARGET)
    with pytest.raises(TypeError, match="can draft for itself; got a DenseAttention"):
        llm_of(tiny.DenseAttention(np.ones((tiny.VOCAB, 4), "f")))
    with pytest.raises(ValueError, match="outside an LLM, SelfDraft needs its copy"):
        generated(TARGET, SelfDraft())
    with pytest.raises(ValueError, match="must be a copy of the target"):
        generated(TARGET, SelfDraft(quantize(tiny.decoder(layers=1), "int4")))
