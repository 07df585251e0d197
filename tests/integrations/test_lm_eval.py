"""Tasks from local files, run through the harness with its `hf` model and with jspec's."""

import inspect
import json
import os
import shutil
import subprocess
import sys

import jax
import numpy as np
import pytest

import jspec
from jspec.models import CheckpointError
from tests import tiny
from tests.text import tokenizers_for_tests

torch = pytest.importorskip("torch")
lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
from lm_eval.models.huggingface import HFLM  # noqa: E402
from lm_eval.tasks import TaskManager  # noqa: E402

from jspec.integrations.lm_eval import JspecLM  # noqa: E402

DOCUMENTS = [
    {"q": f"{n} + {n}?" + " é" * n + " " * (n % 2), "choices": [str(2 * n), "x", "none"], "a": 0}
    for n in range(6)
]
for document, length in zip(DOCUMENTS, (1, 5, 96, 97, 200, 30), strict=True):
    document["text"] = ("the quick brown fox " * 10)[:length]
TASKS = {
    "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "a"},
    "write": {
        "output_type": "generate_until",
        "doc_to_target": "{{choices[0]}}",
        "generation_kwargs": {"until": ["e", "Z"], "max_gen_toks": 24, "do_sample": False},
    },
    "read": {"output_type": "loglikelihood_rolling", "doc_to_target": "text", "num_fewshot": 0},
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    (folder / "data.jsonl").write_text("\n".join(map(json.dumps, DOCUMENTS)))
    files = {"data_files": {"test": str(folder / "data.jsonl")}, "cache_dir": str(folder / "cache")}
    shared = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
    for name, own in TASKS.items():
        task = shared | {"task": name, "doc_to_text": "q", "num_fewshot": 3} | own
        (folder / f"{name}.yaml").write_text(json.dumps(task))
    return folder


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)  # or it counts each load online


def responses(model, arguments, tasks, chat):
    results = lm_eval.simple_evaluate(
        model=model,
        model_args=arguments,
        tasks=list(TASKS),
        task_manager=TaskManager(include_path=str(tasks), include_defaults=False),
        device="cpu",
        apply_chat_template=chat,
        bootstrap_iters=0,
    )
    return {name: [one["filtered_resps"] for one in results["samples"][name]] for name in TASKS}


@pytest.mark.many_cases
@pytest.mark.parametrize("chat", [False, True])
def test_answers_and_scores_are_those_of_the_hf_model(checkpoint, tasks, chat):
    arguments = {"pretrained": str(checkpoint), "max_length": 96, "dtype": "float32"}
    theirs = responses("hf", arguments, tasks, chat)
    ours = responses("jspec", arguments | {"tune": False}, tasks, chat)
    assert ours["write"] == theirs["write"] and len({text for [text] in ours["write"]}) > 2
    for name in ("choose", "read"):
        np.testing.assert_allclose(np.float64(ours[name]), np.float64(theirs[name]), rtol=1e-4)


@pytest.mark.slow
def test_the_command_knows_the_model(checkpoint, tasks):
    model = ["--model", "jspec", "--model_args", f"pretrained={checkpoint},max_length=96"]
    command = [sys.executable, "-m", JspecLM.__module__, *model, "--tasks", tasks / "choose.yaml"]
    printed = subprocess.check_output(command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, text=True)
    assert "|choose|" in printed


@pytest.mark.slow
def test_each_request_has_its_own_settings_and_unknown_ones_are_refused(checkpoint):
    llm = jspec.LLM(checkpoint, tune=False)

    def answers(*settings):
        requests = [Instance("generate_until", {}, ("abc", one), 0) for one in settings]
        return JspecLM(llm).generate_until(requests)

    hot = {"temperature": 2.0, "top_p": 0.9, "max_gen_toks": 9}
    greedy, first, second = answers({"max_gen_toks": 5, "num_beams": 1}, hot, hot)
    assert greedy == llm.generate("abc", 5).text and first != second
    with pytest.raises(ValueError, match="doesn't support num_beams"):
        answers({"num_beams": 4})
    with pytest.raises(ValueError, match="max_gen_toks of 256 leaves no room"):
        answers({})


def requests(kind, *arguments):
    return [Instance(kind, {}, one, 0) for one in arguments]


def test_add_bos_token_adds_one_where_the_tokenizer_would_not(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    path = tmp_path / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"bos_token": "<end>"}))
    pairs = requests("loglikelihood", ("ab", " c"), ("<end>ab", " c"), ("", "c"))
    questions = requests("generate_until", ("ab", {"max_gen_toks": 9, "until": ["Z"]}))
    shared = {"add_bos_token": True, "dtype": torch.float32, "softmax_dtype": "float32"}
    ours, theirs = (kind(str(tmp_path), device="cpu", **shared) for kind in (JspecLM, HFLM))
    assert ours.tok_encode("ab") == theirs.tok_encode("ab") == [256, 64, 65]
    np.testing.assert_allclose(ours.loglikelihood(pairs), theirs.loglikelihood(pairs), rtol=1e-4)
    assert ours.generate_until(questions) == theirs.generate_until(questions)


def test_generation_config_applies_as_in_hf_and_cut_contexts_are_counted(checkpoint, tmp_path):
    shutil.copytree(checkpoint, tmp_path, dirs_exist_ok=True)
    stored = {"repetition_penalty": 1.8, "do_sample": True, "eos_token_id": tiny.END}
    (tmp_path / "generation_config.json").write_text(json.dumps(stored))
    task = {"max_gen_toks": 24, "until": ["Z"]}
    questions = requests("generate_until", ("abc abc", task), ("the fox " * 9, task))
    shared = {"max_length": 64, "dtype": "float32", "device": "cpu"}
    ours, theirs = (kind(str(tmp_path), **shared) for kind in (JspecLM, HFLM))
    with pytest.warns(match="1 of 2 contexts were truncated.* up to 32 tokens"):
        assert ours.generate_until(questions) == (answers := theirs.generate_until(questions))
    without = JspecLM(ours.llm, generation_config=False)
    assert without.generate_until(questions[:1]) != answers[:1]
    with pytest.warns(match="1 of 1 contexts were truncated"):
        ours.loglikelihood(requests("loglikelihood", ("the fox " * 9, "a")))

    hot = requests("generate_until", ("abc", task | {"temperature": 9.0, "do_sample": True}))
    runs = []
    for _ in range(2):
        np.random.seed(1234)  # as the harness does
        runs.append([ours.generate_until(hot), ours.generate_until(hot)])
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


@pytest.mark.parametrize(
    "thinking", [{"enable_thinking": True}, {"chat_template_args": {"enable_thinking": True}}]
)
def test_choices_are_not_scored_inside_a_thought(checkpoint, thinking):
    harness = JspecLM(str(checkpoint), think_end_token="</think>", **thinking)
    with pytest.raises(ValueError, match="inside a thought"):
        harness.loglikelihood(requests("loglikelihood", ("a", "b")))


def test_every_argument_of_hf_is_taken_at_its_default_and_never_ignored(checkpoint):
    parameters = list(inspect.signature(HFLM.__init__).parameters.values())[2:-1]
    defaults = {one.name: one.default for one in parameters}
    assert JspecLM(str(checkpoint), **defaults).llm.model.head.dtype == np.float32
    own = {*inspect.signature(JspecLM).parameters, "revision", "tokenizer", "dtype", "peft"}
    for name in [*(defaults.keys() - own), "load_in_8bit"]:
        with pytest.raises(ValueError, match=name):
            JspecLM(str(checkpoint), **{name: "other"})
    with pytest.raises(ValueError, match="needs think_end_token"):
        JspecLM(str(checkpoint), enable_thinking=True)
    with pytest.raises(CheckpointError, match="adapter not found"):
        JspecLM(str(checkpoint), peft=str(checkpoint))


def test_a_choice_that_merges_with_its_question_is_scored():
    tokenizer = tokenizers_for_tests.merging()
    llm = jspec.LLM(tiny.decoder(), tokenizer=tokenizer, drafter=None)
    ((total, _),) = JspecLM(llm).loglikelihood(requests("loglikelihood", ("ca", "b")))
    assert total == pytest.approx(llm.score([2], [3]).total) and total < 0
    with pytest.raises(ValueError, match="leaves no token"):
        JspecLM(llm).loglikelihood(requests("loglikelihood", ("ca", "?")))


@pytest.mark.parametrize(
    ("said", "marker"),
    [("</think>", "</think>"), ("<|im_start|>", "<|im_start|>"), ("<|im_start|>", "id")],
)
def test_the_answer_is_what_follows_the_thought(said, marker):
    tokenizer = tokenizers_for_tests.byte_level()[0]
    text = np.array(tokenizer.encode(f"Q<think>First\n\nWell{said} Seven<s>\n\nMore</s>"))

    def reciting(_, tokens):
        following = text[np.minimum(np.arange(tokens.shape[1]) + 1, len(text) - 1)]
        return jax.nn.one_hot(following, len(tokenizer))[None].repeat(len(tokens), 0)

    model = jspec.models.from_function(reciting, None, eos_ids=[tokenizer.eos_token_id])
    marker = str(tokenizer.convert_tokens_to_ids(said)) if marker == "id" else marker
    harness = JspecLM(jspec.LLM(model, tokenizer=tokenizer, drafter=None), think_end_token=marker)
    question = requests("generate_until", ("Q", {"until": ["\n\n"], "max_gen_toks": 60}))
    assert harness.generate_until(question) == ["Seven"]
