"""Seeds, shards, several samples of a prompt, and the summary."""

import functools
import json
import re

import pytest

import jspec
from jspec.cli import shared

RECORDS = [{"prompt": "abab", "id": str(index)} for index in range(5)]
RECORDS[3]["seed"] = 7
FLAGS = ["--no-chat-template", "--no-tune", "--batch-size", 2, "--max-new-tokens", 12]
load = functools.cache(jspec.LLM)  # so that the runs share their programs


@pytest.fixture(scope="module", autouse=True)
def forget_the_models():
    yield
    load.cache_clear()


@pytest.fixture
def job(command, checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(shared, "LLM", load)
    (prompts := tmp_path / "prompts.json").write_text(json.dumps(RECORDS))
    flags = ["--prompts", prompts, "--temperature", 2, *FLAGS]
    return functools.partial(command, "generate", checkpoint, *flags)


def results(text):
    keys = ("index", "sample", "id", "token_ids", "fingerprint")
    return sorted([line.get(key) for key in keys] for line in map(json.loads, text.splitlines()))


@pytest.mark.many_cases
@pytest.mark.parametrize("flags", [[], ["--n", 2], ["--alignment", 0.2]], ids=str)
def test_the_shards_together_are_the_whole_job(flags, job):
    flags = [*flags, "--seed", 1, "--prefer-record-settings"]
    whole = results(job("--json", *flags)[1])
    shards = [job("--json", "--shard", f"{index}/3", *flags)[1] for index in range(3)]
    assert results("".join(shards)) == whole
    assert {index for index, *_ in results(shards[1])} == {1, 4}
    assert len({tuple(tokens) for *_, tokens, _ in whole}) == len(whole)  # only noise parts them


def seeds(text):
    return {line["index"]: line["seed"] for line in map(json.loads, text.splitlines())}


def test_each_run_draws_a_seed_which_repeats_it(job):
    first, second = job("--json")[1], job("--json")[1]
    pairs = zip(results(first), results(second), strict=True)
    assert [one[3] == other[3] for one, other in pairs] == [False, False, False, True, False]
    drawn = seeds(first)[0]
    assert seeds(first) == {0: drawn, 1: drawn, 2: drawn, 3: 7, 4: drawn}
    again = results(job("--json", "--seed", drawn, "--prefer-record-settings")[1])
    assert [line[3] for line in again] == [line[3] for line in results(first)]
    assert again[0] == results(first)[0]  # its fingerprint too


def test_a_greedy_job_draws_nothing(job):
    first, second = (job("--json", "--temperature", 0)[1] for _ in range(2))
    assert results(first) == results(second)


def test_a_records_own_seed_of_0_is_not_taken_for_the_jobs(job, tmp_path):
    (prompts := tmp_path / "two.jsonl").write_text('{"prompt": "abab", "seed": 0}\n"abab"')
    output = tmp_path / "out"
    output.write_text(job("--prompts", prompts, "--shard", "0/2", "--json")[1])
    with pytest.warns(match="has results of --shard"):
        job("--prompts", prompts, "--output", output)
    assert seeds(output.read_text())[1] != 0


def test_shards_with_a_seed_each_resume_alone_and_joined(job, tmp_path):
    parts, joined = [tmp_path / f"part{index}" for index in range(2)], tmp_path / "out"
    for index, part in enumerate(parts):
        job("--shard", f"{index}/2", "--output", part)
    whole = "".join(part.read_text() for part in parts)
    assert seeds(whole)[0] == seeds(whole)[2] != seeds(whole)[1]

    parts[0].write_text(parts[0].read_text()[:-30])
    assert "2 of 3 results" in job("--shard", "0/2", "--output", parts[0])[2]
    assert results(parts[0].read_text()) == results(whole)[::2]

    joined.write_text(parts[1].read_text() + parts[0].read_text().splitlines()[0])
    with pytest.warns(match="has results of --shard 0/2, 1/2"):
        assert "3 of 5 results" in job("--output", joined)[2]
    assert results(joined.read_text()) == results(whole)

    joined.write_text(parts[0].read_text())  # the other host left nothing
    with pytest.warns(match="has results of --shard 0/2"):
        assert job("--output", joined)[0] == 0
    assert len({tuple(line[3]) for line in results(joined.read_text())}) == len(RECORDS)


def test_an_empty_shard_leaves_an_empty_file_and_loads_no_model(job, tmp_path, monkeypatch):
    monkeypatch.setattr(shared, "LLM", None)
    status, out, err = job("--shard", "5/9", "--output", tmp_path / "out")
    assert (status, out, (tmp_path / "out").read_text()) == (0, "", "") and "5/9 is empty" in err


def test_samples_resume_within_a_prompt_and_a_larger_n_adds_to_them(job, tmp_path):
    output, seeded = tmp_path / "out", ["--seed", 1, "--prefer-record-settings"]
    whole = results(job("--json", "--n", 3, *seeded)[1])
    job("--n", 2, "--output", output, *seeded)
    lines = output.read_text().splitlines(keepends=True)
    output.write_text("".join(lines[:3]) + lines[3][:40])
    status, _, err = job("--n", 3, "--output", output, *seeded)
    assert status == 0 and "3 of 15 results" in err and "\n12 results; " in err
    assert results(output.read_text()) == whole and output.read_text().startswith(lines[0])
    first_samples = [tokens for _, sample, _, tokens, _ in whole if sample == 0]
    assert first_samples == [tokens for *_, tokens, _ in results(job("--json", *seeded)[1])]


def test_samples_as_text_are_numbered(job, command, checkpoint):
    assert sorted(re.findall(r"^\[(\d\.\d)\] ", job("--n", 2, "--shard", "1/3")[1], re.M)) == [
        *("1.0", "1.1", "4.0", "4.1")
    ]
    text = command("generate", checkpoint, "abab", *FLAGS)[1]
    with pytest.warns(match="greedy samples are all the same"):
        out = command("generate", checkpoint, "abab", *FLAGS, "--n", 2)[1]
    assert out == f"[0] {text}[1] {text}"


def test_the_summary_adds_up_the_results(job, tmp_path):
    (prompts := tmp_path / "prompts.txt").write_text("abab\nxyz xyz x\n" + "c" * 200)
    status, out, err = job("--json", "--prompts", prompts, "--temperature", 0)
    stats = [json.loads(line)["stats"] for line in out.splitlines()]
    tokens, steps, accepted, drafted = (
        sum(one[name] for one in stats) for name in ("tokens", "steps", "accepted", "drafted")
    )
    assert status == 1 and 0 < accepted < drafted
    assert re.fullmatch(
        rf"3 results, 1 failed; {tokens} tokens in .* a second, {tokens / steps:.2f} a step; "
        rf"{accepted} of {drafted} drafts accepted \({accepted / drafted:.0%}\)",
        err.splitlines()[-1],
    )
