"""`jspec train`, on a clock that moves only when work is done."""

import json
import re
import types

import numpy as np
import pytest

import jspec
from jspec.cli.train import command as train
from jspec.cli.train import work_folder
from jspec.heads.training.examples import Examples
from jspec.heads.training.losses import states_for
from jspec.heads.training.trainer import Trainer


class Work:
    """An answer or a step takes a second."""

    def __init__(self, monkeypatch):
        self.answers, self.steps, self.kill_at = 0, [], None
        append, step = Examples.append, Trainer.step

        def counted_append(examples, example):
            append(examples, example)
            self.answers += 1

        def counted_step(trainer, progress):
            if trainer.steps == self.kill_at:
                raise KeyboardInterrupt
            self.steps.append(trainer.steps)
            return step(trainer, progress)

        clock = types.SimpleNamespace(monotonic=lambda: self.answers + len(self.steps))
        monkeypatch.setattr(Examples, "append", counted_append)
        monkeypatch.setattr(Trainer, "step", counted_step)
        for module in (train, work_folder):
            monkeypatch.setattr(module, "time", clock)


@pytest.fixture
def arguments(checkpoint, tmp_path):
    questions = [f"What is {n} and {n}?" for n in range(40)] + ["x" * 500]
    (tmp_path / "prompts.jsonl").write_text("\n".join(json.dumps({"q": q}) for q in questions))
    files = "--prompts", tmp_path / "prompts.jsonl", "--field", "q", "--output", tmp_path / "head"
    return "train", checkpoint, *files, "--max-new-tokens", 16, "--batch-size", 4


@pytest.mark.slow
def test_it_keeps_to_its_time_over_a_kill_and_makes_a_head_that_works(
    command, arguments, checkpoint, tmp_path, monkeypatch
):
    work, output = Work(monkeypatch), tmp_path / "head"
    work.kill_at = 80
    monkeypatch.setattr(train, "fresh_seed", iter([0]).__next__)  # a second draw would raise
    status, _, notes = command(*arguments, "--minutes", 4)
    assert status == 130 and "left out 1 of 41 prompts, such as prompt 40" in notes
    assert "drew the seed 0\n" in notes
    assert 108 <= work.answers <= 112
    target, answers = jspec.models.load(checkpoint), Examples(output / "unfinished" / "answers")
    kept = answers[len(answers) - 1]
    states = states_for(jspec.heads.load(output, target), target, kept.tokens[None])[0, :-1]
    error = np.linalg.norm(kept.states.astype("f")[:, -1] - states[:, -1])
    assert error < 0.1 * np.linalg.norm(states[:, -1])  # from an 8-bit copy

    status, _, notes = command(*arguments, "--minutes", 4, "--kind", "dspark")
    assert status == 2 and "unfinished training with another kind" in notes

    work.kill_at, written = None, work.answers
    status, advice, notes = command(*arguments, "--minutes", 4)
    assert status == 0 and work.answers == written and 50 < work.steps[80] <= 80
    assert 240 <= written + len(work.steps) <= 270 and notes.splitlines()[-1].startswith("[4:00 of")
    ours, free = re.findall(r"([\d.]+) tokens a step with the head, ([\d.]+)", notes)[-1]
    assert float(ours) > float(free)
    assert {path.name for path in output.iterdir()} == {"config.json", "model.safetensors"}
    assert f"jspec generate {checkpoint} --draft {output} PROMPT" in advice

    generate = "generate", checkpoint, "What is 77 and 77?", "--max-new-tokens", 16, "--json"
    drafted = json.loads(command(*generate, "--draft", output, "--k", 2)[1])
    assert drafted["token_ids"] == json.loads(command(*generate, "--plain")[1])["token_ids"]
    assert "DraftHead" in drafted["sources"]
    assert "already holds a finished head" in command(*arguments)[2]


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        (["--minutes", "0"], "--minutes must be above 0"),
        (["--minutes", "nan"], "--minutes must be above 0"),
        (["--max-new-tokens", "1"], "--max-new-tokens must be at least 2"),
        (["--field", "other"], "other"),
    ],
)
def test_bad_arguments_are_refused_before_any_work(command, arguments, tmp_path, extra, message):
    status, _, notes = command(*arguments, *extra)
    assert status == 2 and message in notes and not (tmp_path / "head").exists()


def test_too_few_prompts_leave_the_folder_free_for_another_try(command, arguments, tmp_path):
    (tmp_path / "prompts.jsonl").write_text('{"q": "same"}\n{"q": "same"}\n')
    status, _, notes = command(*arguments)
    assert status == 2 and "at least two different prompts" in notes
    assert not list((tmp_path / "head").iterdir())


def test_the_models_own_folder_is_refused(command, arguments, checkpoint):
    status, _, notes = command(*arguments, "--output", checkpoint)
    assert status == 2 and "holds a model" in notes


def test_a_folder_that_is_in_other_use_is_left_alone(command, arguments, tmp_path):
    with train._alone_in(tmp_path / "head"):
        assert "another job is writing to" in command(*arguments)[2]
    theirs = tmp_path / "head" / "unfinished" / "novel.txt"
    theirs.parent.mkdir()
    theirs.touch()
    assert "holds other files" in command(*arguments)[2] and theirs.exists()
