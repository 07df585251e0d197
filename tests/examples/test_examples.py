"""Each example's results. The tiny checkpoint stands in for those that they would download."""

import operator
import re
import runpy
from pathlib import Path

import jax
import numpy as np
import pytest
import scipy.special

import jspec
import jspec.text.tokenizer
from tests import tiny

pytestmark = pytest.mark.usefixtures("as_a_user_with_tiny_models")

FOLDER = Path(__file__).parents[2] / "examples"
EXAMPLES = sorted(FOLDER.glob("*.py"))


@pytest.fixture
def run(capsys):
    """Runs an example, and returns its variables and what it printed."""

    def run(name):
        variables = runpy.run_path(str(FOLDER / f"{name}.py"), run_name="__main__")
        return variables, capsys.readouterr().out

    return run


def numbers(pattern, printed):
    """[matches, groups]"""
    found = [match.groups() for match in re.finditer(pattern, printed)]
    assert found, printed
    return np.array(found, float)


def constrain(monkeypatch, method, regex_for):
    """A random model says nothing that earns a reward, so a grammar puts words in its mouth."""
    original = getattr(jspec.LLM, method)

    def constrained(llm, prompt, *arguments, **settings):
        return original(llm, prompt, *arguments, **settings, regex=regex_for(llm, prompt))

    monkeypatch.setattr(jspec.LLM, method, constrained)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_every_example_has_a_test(example):
    tests = "".join(path.read_text() for path in Path(__file__).parent.glob("test_*.py"))
    assert f"def test_{example.stem}_" in tests


def test_verify_logits_emits_the_targets_sentence(run):
    _, printed = run("verify_logits")
    assert printed.endswith("emitted: cat sat down\n")


@pytest.mark.slow
def test_eagle_round_keeps_the_drafts_that_count_on(run):
    variables, _ = run("eagle_round")
    assert variables["emitted"].tolist() == [3, 2]
    assert variables["next_ids"].tolist() == [11, 12, 13, 21, 22, -1]


@pytest.mark.slow
def test_demo_prints_plain_decodings_answer(run, monkeypatch):
    encode = jspec.text.tokenizer.encode_text  # the tiny context is too short for the first prompt
    monkeypatch.setattr(jspec.text.tokenizer, "encode_text", lambda *a, **k: encode(*a, **k)[:99])
    variables, printed = run("demo")
    llm, last = variables["llm"], variables["drafted"]
    assert last.token_ids == tiny.plain(llm.model, last.prompt_token_ids, 160, eos_ids=[tiny.END])
    assert last.text in printed
    assert re.findall(r"the same tokens: (\w+)", printed) == ["True", "True"]


@pytest.mark.slow
def test_batch_eval_counts_the_one_sum_that_makes_seven(run, monkeypatch):
    constrain(monkeypatch, "generate", lambda *_: " 7\n")
    variables, printed = run("batch_eval")
    assert [len(samples) for samples in variables["results"]] == [4] * 6
    assert variables["sums"][variables["solved"].index(True)] == (2, 5)
    assert printed == "pass@4: 1 of 6\n"


@pytest.mark.slow
def test_harness_scores_each_capital_as_the_model_does(run):
    pytest.importorskip("lm_eval")
    variables, printed = run("harness")
    llm, capitals = variables["llm"], variables["capitals"]

    def likelihood(country, city):
        context = llm.tokenizer.encode(f"The capital of {country} is")
        ids = context + llm.tokenizer.encode(f" {city}")
        logprobs = scipy.special.log_softmax(tiny.forward(llm.model, ids), axis=-1)
        return sum(logprobs[place - 1, ids[place]] for place in range(len(context), len(ids)))

    expected = np.array([[likelihood(x, city) for city in capitals.values()] for x in capitals])
    samples = variables["results"]["samples"]["capitals"]
    scores = [[score for score, _ in sample["filtered_resps"]] for sample in samples]
    np.testing.assert_allclose(scores, expected, atol=1e-3)
    assert numbers(r"accuracy: (\S+)", printed) == np.mean(expected.argmax(1) == np.arange(4))


@pytest.mark.slow
def test_sharded_samples_what_one_device_does(run, checkpoint):
    _, printed = run("sharded")
    assert 50 <= numbers(r"holds (\d+)%", printed) <= 51
    llm, prompts = jspec.LLM(checkpoint, drafter=None), ["Once upon a time", "Dear all,"]
    groups = llm.generate(prompts, 16, n=2, temperature=0.7, seed=0)
    assert printed.split("\n")[1:3] == [str([one.text for one in group]) for group in groups]


def assert_greedy_in_few_steps(model, prompts, new, printed):
    logits = jax.jit(type(model).__call__)(model, np.concatenate([prompts, new], axis=1))
    np.testing.assert_array_equal(logits[:, prompts.shape[1] - 1 : -1].argmax(-1), new)
    [(tokens, steps)] = numbers(r"(\d+) tokens in (\d+) steps", printed)
    assert tokens == 48 and steps < 36


@pytest.mark.slow
def test_own_model_says_what_it_would_with_no_cache(run):
    own, printed = run("own_model")
    assert_greedy_in_few_steps(own["model"], own["prompts"], own["fast"].tokens, printed)


@pytest.mark.slow
def test_recurrent_model_says_what_its_recurrence_does(run):
    own, printed = run("recurrent_model")
    assert_greedy_in_few_steps(own["model"], own["prompts"], own["out"].tokens, printed)


@pytest.mark.slow
def test_distill_doubles_acceptance_and_changes_no_sample(run):
    variables, printed = run("distill")
    [(before, after)] = numbers(r"(\d+)% before, (\d+)% after", printed)
    assert after > 2 * before > 0
    np.testing.assert_array_equal(variables["again"], variables["held_out"])


@pytest.mark.slow
def test_rl_in_jit_learns_to_count_and_speeds_up(run):
    _, printed = run("rl_in_jit")
    rewards, speeds = numbers(r"reward (\S+), (\S+) tokens a step", printed).T
    assert rewards[0] < 0.2 and rewards[-1] > 0.5
    assert speeds[-1] > max(2, speeds[0])


@pytest.mark.slow
def test_rl_head_stays_fresh_while_a_frozen_one_goes_stale(run):
    _, printed = run("rl_head")
    fresh, frozen = numbers(r"(\S+) tokens a step, and (\S+) with", printed).T
    assert fresh[0] == pytest.approx(frozen[0], abs=0.2)
    assert fresh[-1] > max(2.5, 1.5 * frozen[-1])


@pytest.mark.slow
def test_rl_loop_samples_from_the_adapter_that_it_trains(run, monkeypatch):
    constrain(monkeypatch, "generate", lambda *_: " 1?[0-9]\n")
    served, set_adapter = [], jspec.LLM.set_adapter

    def watched(llm, name, adapter):
        served.append(adapter)
        set_adapter(llm, name, adapter)

    monkeypatch.setattr(jspec.LLM, "set_adapter", watched)
    variables, printed = run("rl_loop")
    rewards = numbers(r"reward (\S+);", printed)
    assert len(rewards) == variables["STEPS"] and rewards.any()

    model, (tokens, is_answer, sampled) = variables["model"], variables["batch"]

    @jax.jit
    def logprobs(adapter):
        return is_answer * jspec.models.with_adapter(model, adapter).logprobs(tokens)

    np.testing.assert_allclose(logprobs(served[-1]), sampled, atol=1e-4)
    assert not np.allclose(logprobs(served[0]), sampled, atol=1e-2)

    only_the_first = np.eye(len(tokens), 1)
    state = variables["optimizer"].init(served[-1])
    updated, _ = variables["update"](served[-1], state, model, *variables["batch"], only_the_first)
    assert logprobs(updated)[0].sum() > sampled[0].sum()


@pytest.mark.slow
def test_agent_calls_its_tool_and_plays_on_under_new_weights(run, checkpoint, monkeypatch):
    signs = {"plus": "+", "minus": "-", "times": "*"}

    def call_the_tool_and_perhaps_repeat_it(llm, ids):
        text = llm.tokenizer.decode(ids)
        if result := re.search(r"(-?\d+)>>$", text):
            return f" (0|{result[1]})\n"
        a, word, b = re.search(r"(\d+) (\w+) (\d+)\?\nA:$", text).groups()
        return re.escape(f"<<{a}{signs[word]}{b}=")

    constrain(monkeypatch, "submit", call_the_tool_and_perhaps_repeat_it)
    variables, printed = run("agent")
    operations = {"+": operator.add, "-": operator.sub, "*": operator.mul}
    calls = re.findall(r"<<(\d+)([-+*])(\d+)=(-?\d+)>>", printed)
    assert len(calls) == variables["UPDATES"]
    assert all(operations[sign](int(a), int(b)) == int(result) for a, sign, b, result in calls)
    assert 0 < numbers(r"reward (\S+),", printed).mean() < 1
    newest = numbers(r"written by weights \[.*?(\d+)\]", printed).ravel()
    assert newest[0] == 0 and newest[-1] > 0
    trained, first = variables["llm"].model, jspec.models.load(checkpoint)
    assert not np.array_equal(trained.head[...], first.head[...])


@pytest.mark.tunix
def test_tunix_grpo_learns_to_answer_with_vowels(run):
    variables, printed = run("tunix_grpo")
    rewards = numbers(r"reward (\S+),", printed).ravel()
    assert len(rewards) == variables["STEPS"] and rewards[-1] > 2 * rewards[0]
