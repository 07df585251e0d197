"""Settings that could be misread in silence, and the limits on them."""

import concurrent.futures
import json
import shutil
import tracemalloc
import warnings

import jax
import numpy as np
import pytest

import jspec
from jspec import LLM
from jspec.cli.parser import make_parser
from jspec.llm.bans import BanMaker
from jspec.llm.call import Call
from jspec.llm.settings import CallSettings
from jspec.sampling import SAMPLING_SETTINGS
from jspec.server.bodies import SamplingFields
from jspec.text.spellings import SYNONYMS
from tests import tiny

WARM = {"temperature": 1.0, "max_new_tokens": 8}


@pytest.fixture(scope="module")
def llm(checkpoint):
    return LLM(checkpoint, drafter=None)


def with_generation_config(checkpoint, folder, **settings):
    shutil.copytree(checkpoint, folder, dirs_exist_ok=True)
    stored = {"eos_token_id": tiny.END, **settings}
    (folder / "generation_config.json").write_text(json.dumps(stored))
    return folder


def test_every_call_with_no_seed_has_noise_of_its_own(llm):
    flat = {"temperature": 1e9, "max_new_tokens": 1, "eos_ids": []}
    assert len({llm.complete(f"Game {n}", **flat)[0] for n in range(40)}) > 20
    doors = [
        lambda: llm.generate("a", **flat),
        lambda: llm.submit("a", **flat).result(),
        lambda: next(llm.as_completed(["a"], **flat))[1],
    ]
    seeds = [door().seed for door in doors * 3]
    assert len(set(seeds)) == 9 and all(float(seed) == seed for seed in seeds)


def test_an_llms_seed_repeats_a_whole_program(checkpoint):
    def program(seed, warms_up=False):
        llm = LLM(checkpoint, drafter=None, seed=seed, batch_size=1)
        if warms_up:
            llm.warmup()
        drawn = [llm.complete("abc", **WARM), "".join(llm.stream("abc", **WARM))]
        return [*drawn, llm.complete("abc", **WARM)], llm.complete("abc", seed=0, **WARM)

    (drawn, stated), other = program(1), program(2)
    assert program(1, warms_up=True) == (drawn, stated)
    assert drawn[0] not in (drawn[2], stated, *other[0]) and other[1] == stated
    with pytest.raises(ValueError, match="one seed"):
        LLM(checkpoint, seed=[1, 2])


def test_settings_for_loading_are_refused_for_a_model_that_is_loaded():
    mesh = jax.sharding.Mesh(jax.devices(), "model")
    for name, value in ("dtype", "float16"), ("revision", "main"), ("mesh", mesh):
        with pytest.raises(ValueError, match=f"{name} applies while loading"):
            LLM(tiny.decoder(), tokenizer=tiny.Ids(), **{name: value})
    as_it_is = LLM(tiny.decoder(), tokenizer=tiny.Ids(), dtype=np.float32, compute_dtype="float32")
    assert as_it_is.model.compute_dtype == np.float32


def test_tempered_logprobs_are_a_trainers_whatever_else_shapes_the_samples(llm):
    shaping = {"repetition_penalty": 1.5, "top_k": 3, "logit_bias": {5: 4.0}, "eos_ids": []}
    result = llm.generate(
        "abc", 12, temperature=0.7, logprobs="tempered", top_logprobs=2, seed=0, **shaping
    )
    logits = tiny.forward(llm.model, result.prompt_token_ids + result.token_ids)[2:-1]
    expected = np.asarray(jax.nn.log_softmax(logits / 0.7))
    np.testing.assert_allclose(result.logprobs, expected[range(12), result.token_ids], atol=1e-4)
    assert [next(iter(top)) for top in result.top_logprobs] == expected.argmax(1).tolist()


def test_no_seed_gives_fresh_noise_that_the_result_can_repeat(llm):
    calls = [llm.generate(["abc", "de"], seed=None, **WARM) for _ in range(3)]
    assert len({tuple(call[0].token_ids) for call in calls}) == 3
    assert llm.generate(["abc", "de"], seed=calls[1][1].seed, **WARM) == calls[1]
    own, fresh = llm.generate(["abc", "de"], seed=[2**40, None], **WARM)
    assert own.seed == 2**40 and llm.generate("de", seed=fresh.seed, **WARM) == fresh


def test_each_prompt_may_have_its_own_end_tokens(llm):
    free = llm.complete("abc", 12)
    early, late = free[1], next(token for token in free[3:] if token not in free[:3])
    lengths = [2, free.index(late) + 1]
    for ends in [[early], [late, 259]], np.array([[early], [late]]):
        assert [len(ids) for ids in llm.complete(["abc"] * 2, 12, eos_ids=ends)] == lengths
    assert llm.complete(["abc"] * 2, 12, eos_ids=[None, [early]]) == [free, free[:2]]
    with pytest.raises(ValueError, match="one for each of the 3 prompts; got 2"):
        llm.complete(["abc"] * 3, 12, eos_ids=[[late], [early]])

    prompts = np.array([llm.tokenizer.encode("abc")] * 2)
    out = jspec.generate(tiny.KEY, llm.model, prompts, max_new_tokens=12, eos_ids=[[early], [late]])
    assert out.lengths.tolist() == lengths
    with pytest.raises(ValueError, match=r"eos_ids must be \[E\] or \[2, E\]"):
        jspec.generate(tiny.KEY, llm.model, prompts, max_new_tokens=12, eos_ids=[[1], [2], [3]])


def test_special_tokens_can_be_kept_in_the_text(llm):
    forced = {"logit_bias": {tiny.END: 99}, "eos_ids": [], "max_new_tokens": 3}
    kept = forced | {"skip_special_tokens": False}
    assert llm.generate("a", **forced).text == ""
    assert llm.generate("a", **kept).text == "".join(llm.stream("a", **kept)) == "<end>" * 3
    assert llm.generate("a", stop="d><e", **kept).text == "<en"


def test_what_generation_config_forbids_is_never_written(checkpoint, tmp_path, llm):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    prompt, free = llm.tokenizer.encode("abc"), llm.complete("abc", 12)
    settings = {"begin_suppress_tokens": free[:1]}

    def theirs():
        folder = with_generation_config(checkpoint, tmp_path, **settings)
        model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        return model.generate(torch.tensor([prompt]), max_new_tokens=12)[0, 3:].tolist()

    answers = [free, theirs()]
    settings["suppress_tokens"] = [answers[-1][2], 259]
    answers.append(theirs())
    settings["bad_words_ids"] = [answers[-1][4:7], [tiny.END], [1, 2]]
    answers.append(theirs())
    assert len(set(map(tuple, answers))) == 4
    banning = LLM(tmp_path, tune=False)
    assert banning.complete(prompt, 12) == answers[-1]
    out = jspec.generate(tiny.KEY, banning.model, [prompt], max_new_tokens=12)
    assert tiny.rows(out) == answers[-1:]


def test_generation_configs_sampling_applies_only_when_asked_for(checkpoint, tmp_path, llm):
    stated = {"temperature": 1.5, "top_p": 0.9, "repetition_penalty": 1.3}
    folder = with_generation_config(checkpoint, tmp_path, do_sample=True, **stated)
    own, asking = LLM(folder, drafter=None), LLM(folder, drafter=None, generation_config=True)
    sampled = llm.complete("abc", 20, top_k=50, seed=1, **stated)
    assert own.complete("abc", 20, seed=1) == llm.complete("abc", 20) != sampled
    assert own.complete("abc", 20, seed=1, generation_config=True) == sampled
    assert asking.complete("abc", 20, seed=1) == sampled
    assert asking.complete("abc", 20, temperature=0) == llm.complete(
        "abc", 20, repetition_penalty=1.3
    )
    with_generation_config(checkpoint, tmp_path, num_beams=4)
    with pytest.raises(ValueError, match="num_beams = 4"):
        LLM(folder, generation_config=True).generate("abc")


@pytest.mark.parametrize(
    ("settings", "spelling"),
    [
        ({"max_tokens": 5}, "use max_new_tokens"),
        ({"stop_token_ids": [5]}, "use eos_ids"),
        ({"ignore_eos": True}, r"use eos_ids=\[\]"),
        ({"top_k": -1, "temperature": 1}, "top_k=0"),
    ],
)
def test_another_librarys_setting_gets_jspecs_spelling(settings, spelling, llm):
    with pytest.raises((TypeError, ValueError), match=spelling):
        llm.generate("a", **settings)


@pytest.mark.parametrize(
    ("count", "settings", "limit"),
    [
        (1, lambda: {"stop": ["a"] * 10**6}, "4096"),
        (1, lambda: {"stop": "a" * 10**6}, "65536"),
        (1, lambda: {"n": 10**9}, "65536"),
        (1000, lambda: {"n": 60_000}, "4194304"),
        (1, lambda: {"eos_ids": [1] * 10**6}, "4096"),
        (1, lambda: {"logit_bias": dict.fromkeys(range(10**6), 1)}, "524,288"),
    ],
)
def test_a_call_past_a_limit_is_refused_before_it_takes_memory(count, settings, limit):
    settings = settings()
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match=limit):
            Call(count, 1, **settings)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.usefixtures("retraced")
def test_threads_share_a_new_llm(checkpoint, llm):
    shared, prompts = LLM(checkpoint, compile_cache=False), [f"abc {n} " * n for n in range(1, 9)]

    def work(prompt):
        return (
            shared.generate(prompt, 30),
            shared.score(prompt, "x"),
            "".join(shared.stream(prompt, 9)),
        )

    with concurrent.futures.ThreadPoolExecutor(8) as threads:
        for prompt, (result, score, text) in zip(prompts, threads.map(work, prompts), strict=True):
            assert result == llm.generate(prompt, 30) and text == llm.generate(prompt, 9).text
            assert score.total == pytest.approx(llm.score(prompt, "x").total, abs=1e-4)
            assert min(x for name, x in vars(result.stats).items() if "seconds" in name) >= 0


def test_a_draft_that_is_nearly_always_wrong_gets_one_warning():
    def generate(draft):
        llm = LLM(target, tokenizer=tiny.Ids(), draft_model_uri=draft, k=2, scheduler=0)
        return llm.generate([1, 2, 3], 80)

    target = tiny.decoder(vocab_size=500)
    with warnings.catch_warnings(action="error"):
        generate(tiny.perturbed(target))
    with pytest.warns(match="DraftModel was right in [01] of its first 24 steps") as warned:
        generate(tiny.decoder(1, vocab_size=500))
    assert len(warned) == 1


def test_every_front_door_takes_each_field_of_sampling_by_its_name_or_a_synonym():
    doors = {
        "LLM": CallSettings.__annotations__,
        "command": vars(make_parser().parse_args(["generate", "model"])),
        "server": SamplingFields.model_fields,
    }
    for door, names in doors.items():
        taken = {SYNONYMS.get(name, name) for name in names}
        assert "min_p" in SAMPLING_SETTINGS and set(SAMPLING_SETTINGS) <= taken, door


def test_bad_words_are_tokenized_once_for_calls_in_a_row():
    class Letters:
        texts = ()

        def encode(self, text):
            self.texts += (text,)
            return [ord(letter) % 32 for letter in text]

    maker, tokenizer = BanMaker(), Letters()
    for word in "aab":
        bans = maker.bans(tokenizer, 32, (word,), None)
        assert [token for token in range(32) if not bans.accepts((), token)] == [ord(word) % 32]
    assert tokenizer.texts == ("a", " a", "b", " b")
    maker.bans(other := Letters(), 32, ("b",), None)
    assert other.texts == ("b", " b")
