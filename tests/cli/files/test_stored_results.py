"""Result files that versions 1 and 2 of the command wrote, for the tiny checkpoint."""

import functools
import json
import re
import shutil
from pathlib import Path

import pytest

import jspec
from jspec.cli import shared

RELEASE = Path(__file__).with_name("release")
FLAGS = ["--temperature", 2, "--no-tune", "--batch-size", 2, "--max-new-tokens", 6]


def essentials(lines):
    keys = ("index", "sample", "prompt", "token_ids", "text", "finish_reason", "fingerprint")
    return sorted([record.get(key) for key in keys] for record in map(json.loads, lines))


@pytest.mark.parametrize(
    ("prompts", "results", "flags"),
    [
        ("prompts.jsonl", "results.jsonl", ["--stop", "zz", "--seed", 3]),
        ("unseeded_prompts.jsonl", "unseeded_version_1.jsonl", []),
        ("unseeded_prompts.jsonl", "unseeded_version_2.jsonl", ["--n", 2]),
    ],
    ids=["a stated seed", "version 1", "version 2"],
)
def test_the_same_command_finishes_the_file_as_its_writer_did(
    prompts, results, flags, command, checkpoint, tmp_path, monkeypatch
):
    """The unseeded prompts have a failure, seeds of their own, and a budget that clashes."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(shared, "LLM", functools.cache(jspec.LLM))
    shutil.copytree(checkpoint, "model")  # its name is part of each fingerprint
    lines, output = (RELEASE / results).read_text().splitlines(keepends=True), Path("out")
    arguments = ["--prompts", RELEASE / prompts, *FLAGS, *flags, "--output", output]
    has_failure = any(json.loads(line)["error"] for line in lines)
    for kept in (lines[:1], lines[:3] + lines[-1:], lines):
        output.write_text("".join(kept))
        for _ in range(2):  # the second run opens a file that both versions wrote to
            status, _, err = command("generate", "model", *arguments)
            assert status == has_failure and f" of {len(lines)} results are already" in err
            assert essentials(output.read_text().splitlines()) == essentials(lines)


def test_a_file_resumes_although_version_2_read_fewer_of_its_settings(
    command, checkpoint, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint, "model")
    first = (RELEASE / "sheet_version_2.jsonl").read_text()
    (output := Path("out")).write_text(first)
    for done in 1, 3:
        arguments = ["--prompts", RELEASE / "sheet.csv", *FLAGS, "--output", output]
        status, _, err = command("generate", "model", *arguments)
        assert status == 0 and f"{done} of 3 results are already" in err
    assert output.read_text().startswith(first)

    Path("sheet.csv").write_text((RELEASE / "sheet.csv").read_text().replace(";3;0,7", ";4;0,7"))
    status, _, err = command("generate", "model", "--prompts", "sheet.csv", *arguments[2:])
    assert status == 2 and "other settings in its record" in err


def test_the_drawn_seed_resumes_a_file_whose_records_have_seeds(command, checkpoint, tmp_path):
    (prompts := tmp_path / "a.jsonl").write_text('{"prompt": "a"}\n{"prompt": "b", "seed": 3}\n')
    arguments = [checkpoint, "--prompts", prompts, *FLAGS, "--output", tmp_path / "out"]
    drawn = re.search(r"drew the seed (\d+)", command("generate", *arguments)[2])[1]
    status, _, err = command("generate", *arguments, "--seed", drawn)
    assert status == 0 and "2 of 2 results are already" in err
