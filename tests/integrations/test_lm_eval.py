"""Tasks from local files, run through the harness with its `hf` model and with jspec's."""

import json
import os
import subprocess
import sys

import numpy as np
import pytest

import jspec

pytest.importorskip("torch")
lm_eval = pytest.importorskip("lm_eval")

from lm_eval.api.instance import Instance  # noqa: E402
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
