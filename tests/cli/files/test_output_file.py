import errno
import json
import os

import filelock
import pytest

from jspec.cli.files.job import Job
from jspec.cli.files.output_file import OutputFile, as_line

PROMPTS = ["a", "b", "c"]
FINGERPRINTS = [Job(PROMPTS, {}).fingerprint(index, 0) for index in range(3)]
LINES = [json.dumps({"index": n, "fingerprint": mark}) for n, mark in enumerate(FINGERPRINTS)]
FIRST, SECOND, THIRD = (f"{line}\n".encode() for line in LINES)


def opened(path, **job):
    return OutputFile(str(path), Job(PROMPTS, {}, **job))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "out.jsonl"


def test_a_second_job_is_refused_until_the_first_has_ended(path, tmp_path):
    (tmp_path / "link").symlink_to(path)
    with opened(path) as first:
        for name in (path, tmp_path / "link"):
            with pytest.raises(ValueError, match="another job is writing"):
                opened(name)
        first.append(LINES[0])
    with opened(path) as second:
        assert second.done == {(0, None)}


def test_without_locks_a_job_stops_once_another_has_written(path, monkeypatch):
    def unsupported(descriptor, blocking):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock, "lock_descriptor", unsupported)
    path.write_bytes(FIRST + SECOND[:9])
    with pytest.warns(UserWarning, match=r"out\.jsonl can't be locked \(No locks available\)"):
        slow, quick = opened(path), opened(path)
    with slow, quick:
        quick.append(LINES[1])
        with pytest.raises(ValueError, match="something else has written"):
            slow.append(LINES[1])
        quick.append(LINES[2])
    assert path.read_bytes() == FIRST + SECOND + THIRD


@pytest.mark.parametrize("zeros", [0, 4096])
def test_a_file_cut_at_any_byte_resumes(zeros, path):
    for size in range(len(FIRST + SECOND) + 1):
        left = (FIRST + SECOND)[:size] + bytes(zeros)
        path.write_bytes(left)
        with opened(path) as output:
            assert output.done == {(index, None) for index in range(left.count(b"}"))}
            assert path.read_bytes() == left
            for line in LINES[len(output.done) :]:
                output.append(line)
        assert path.read_bytes() == FIRST + SECOND + THIRD


@pytest.mark.parametrize(
    "line",
    [
        b"[" * 100_000 + b"\n",
        b'{"index": 1, "prompt": "a prompt file, given by mistake"}',
        SECOND.strip() + THIRD.strip(),
        SECOND[:14] + THIRD.strip(),
        bytes(9) + SECOND,
    ],
    ids=["deep", "foreign", "two records", "a record after a cut one", "a hole"],
)
def test_a_line_that_is_no_record_is_named_and_left_alone(line, path):
    path.write_bytes(FIRST + line)
    with pytest.raises(ValueError, match=r"out\.jsonl, line 2 is damaged"):
        opened(path)
    assert path.read_bytes() == FIRST + line


@pytest.mark.parametrize("index", [1, -1, 3])
def test_another_jobs_record_is_refused(index, path):
    path.write_text(json.dumps({"index": index, "fingerprint": FINGERPRINTS[2]}))
    with pytest.raises(ValueError, match="line 1 is no result of these prompts"):
        opened(path)


def test_samples_with_fields_that_look_like_a_record_resume_from_any_byte(path):
    fields = {"earlier": json.loads(LINES[1]), "quoted": LINES[1]}
    records = [{"index": 0, "sample": sample, **fields} for sample in range(2)]
    lines = [as_line(record, FINGERPRINTS[0]) for record in records]
    assert json.loads(lines[1]) == records[1] | {"fingerprint": FINGERPRINTS[0]}
    whole = "".join(f"{line}\n" for line in lines)
    for size in range(len(whole) - 1):
        path.write_text(whole[:size])
        with opened(path, n=2) as output:
            for sample, line in enumerate(lines):
                if (0, sample) not in output.done:
                    output.append(line)
        assert path.read_text() == whole


@pytest.mark.parametrize(
    ("saved", "job", "run"),
    [
        ({"shard": "0/4"}, {"shard": (0, 2)}, "--shard 0/4, not 0/2"),
        ({"shard": "0/2"}, {"shard": (1, 2)}, "--shard 0/2, not 1/2"),
        ({}, {"shard": (0, 2)}, "no --shard"),
        ({}, {"n": 2}, "no --n"),
        ({"sample": 0}, {}, "--n"),
        ({"sample": 2}, {"n": 2}, "a larger --n"),
    ],
)
def test_a_result_of_another_split_or_number_of_samples_is_refused(saved, job, run, path):
    path.write_text(as_line({"index": 0, **saved}, FINGERPRINTS[0]))
    with pytest.raises(ValueError, match=f"line 1 is from a run with {run}"):
        opened(path, **job)


def test_a_file_that_was_joined_twice_is_refused(path):
    path.write_bytes((FIRST + SECOND) * 2)
    with pytest.raises(ValueError, match="line 3 repeats an earlier result"):
        opened(path)


def test_a_stated_seed_must_be_the_one_that_was_drawn(path):
    path.write_text(as_line({"index": 0, "seed": 5}, Job(PROMPTS, {}).fingerprint(0, 5)))
    for seed in (None, 5):
        with opened(path, seed=seed) as output:
            assert output.seeds[0].seed == 5
    with pytest.raises(ValueError, match="line 1 is no result of these prompts"):
        opened(path, seed=0)


def test_earlier_failures_still_count(path):
    path.write_bytes(FIRST + SECOND.replace(b"}", b', "finish_reason": "error"}'))
    with opened(path) as output:
        assert (output.done, output.failures) == ({(0, None), (1, None)}, 1)


def test_devices_and_pipes_are_written_to_and_never_read():
    reader, writer = os.pipe()
    with open(reader, "rb") as pipe:
        with opened(f"/dev/fd/{writer}") as output:
            os.close(writer)
            output.append(LINES[0])
        assert pipe.read() == FIRST
    with opened(os.devnull) as one, opened(os.devnull) as other:
        one.append(LINES[0])
        assert not other.done


@pytest.mark.parametrize("name", ["/dev/stdout", "-"])
def test_standard_output_may_go_to_a_log_that_holds_other_lines(name, capfd, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.write(1, b"before\n")  # pytest sends it to a file
    with opened(name) as output:
        output.append(LINES[0])
    os.write(1, b"after\n")
    assert capfd.readouterr().out == f"before\n{LINES[0]}\nafter\n"


@pytest.mark.parametrize(
    ("name", "cause"), [("/dev/full", "No space"), (".", "Is a directory"), ("no/out", "No such")]
)
def test_a_place_that_takes_no_results_is_refused_by_name(name, cause):
    with pytest.raises(OSError, match=f"results to {name}: {cause}"), opened(name) as output:
        output.append(LINES[0])
