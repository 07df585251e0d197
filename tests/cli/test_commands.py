import json
import os
import re
import signal
import subprocess
import sys

import numpy as np
import pytest

import jspec
from jspec.cli import shared
from jspec.cli.check import command as check
from jspec.cli.check import kernel_cases, same_bits
from jspec.cli.parser import make_parser
from jspec.cli.terminal import printable
from jspec.cpu import library
from tests.engine.inside import force

UNSEEDED = ["--max-new-tokens", "40", "--temperature", "2", "--no-tune", "--batch-size", "2"]
SAMPLED = [*UNSEEDED, "--seed", "0"]


@pytest.fixture(scope="module")
def llm(checkpoint):
    return jspec.LLM(checkpoint, tune=False)


def test_generate_applies_the_chat_template_unless_told_not_to(command, checkpoint, llm):
    for flags, prompt in [([], "<user>hi<assistant>"), (["--no-chat-template"], "hi")]:
        status, out, _ = command("generate", checkpoint, *SAMPLED, *flags, "hi", "--json")
        assert (status, json.loads(out)["token_ids"]) == (
            0,
            llm.complete(prompt, 40, temperature=2, seed=0),
        )


def test_text_cannot_control_the_terminal_in_any_mode(command, checkpoint, llm):
    text = llm.generate("<user>hi<assistant>", 40, temperature=2, seed=0).text
    assert re.search(r"[\x00-\x08\x0b-\x1f]", text)
    assert printable("\x1b[2J\x9b\r[b]\n") == "\\x1b[2J\\x9b\\x0d[b]\n"
    assert command("generate", checkpoint, "hi", *SAMPLED)[1] == printable(text) + "\n"

    greedy = ["generate", checkpoint, "hi", "--no-tune", "--max-new-tokens", 90]
    coloured = command(*greedy, "--show-drafts")[1]
    assert "\x1b[36m" in coloured
    assert re.sub(r"\x1b\[\d+m", "", coloured) == command(*greedy)[1]


def test_draft_trees_follow_the_text_or_join_the_json(command, checkpoint, monkeypatch):
    monkeypatch.setattr(jspec.LLM, "warmup", lambda _: None)  # which --no-tune doesn't need
    greedy = ["generate", checkpoint, "hi", "--no-tune", "--max-new-tokens", 90]
    out = command(*greedy, "--draft-trees")[1]
    assert out.startswith(command(*greedy)[1] + "\nstep 0: ") and "\x1b" not in out
    record = json.loads(command(*greedy, "--draft-trees", "--json")[1])
    outcomes = [one["outcome"] for tree in record["draft_trees"] for one in tree["drafts"]]
    assert outcomes.count("accepted") == record["stats"]["accepted"] == out.count("%  accepted") > 0
    assert not {"draft_trees", "kept_tokens"} & {*json.loads(command(*greedy, "--json")[1])}


def test_text_with_no_seed_names_the_one_that_repeats_it(command, checkpoint, llm):
    _, out, err = command("generate", checkpoint, "hi", *UNSEEDED)
    seed = int(re.fullmatch(r"drew the seed (\d+)\n", err)[1])
    text = llm.generate("<user>hi<assistant>", 40, temperature=2, seed=seed).text
    assert out == printable(text) + "\n"


def test_an_interrupted_job_resumes_to_the_same_results(command, checkpoint, tmp_path):
    prompts, output = tmp_path / "prompts.txt", tmp_path / "out.jsonl"
    prompts.write_text("a\nb\n" + "c" * 200 + "\nd\ne\n")
    arguments = ["generate", checkpoint, "--prompts", prompts, "--output", output, *UNSEEDED]

    def results():
        records = map(json.loads, output.read_text().splitlines())
        return sorted((record["index"], record["token_ids"]) for record in records)

    status, _, err = command(*arguments)
    assert status == 1 and "prompt 2 failed: the prompt is too long" in err
    whole, lines = results(), output.read_bytes().splitlines(keepends=True)
    assert len(whole) == 5
    for kept in (b"".join(lines[:3]) + lines[3][:25], b"".join(lines[:3])[:-1]):
        output.write_bytes(kept)
        assert "3 of 5" in command(*arguments)[2]
        assert results() == whole and output.read_bytes().startswith(b"".join(lines[:3]))

    before = output.read_bytes()
    status, _, err = command(*arguments, "--seed", 1)
    assert status == 2 and "choose another --output" in err and output.read_bytes() == before
    assert command(*arguments[:5], prompts)[0] == 2 and prompts.read_text().endswith("e\n")


def test_the_output_is_locked_while_the_model_loads(command, tmp_path, monkeypatch):
    arguments = ["generate", "model", "hi", "--output", tmp_path / "out"]
    second = []

    def load(*_, **__):
        monkeypatch.setattr(shared, "LLM", jspec.LLM)
        second.extend(command(*arguments))
        raise KeyboardInterrupt

    monkeypatch.setattr(shared, "LLM", load)
    assert command(*arguments)[0] == 130
    assert second[0] == 2 and "another job is writing" in second[2]


def test_a_field_and_the_templates_options_reach_the_model(command, checkpoint, llm, tmp_path):
    (tmp_path / "tasks.csv").write_text("id,question\n1,hi\n")
    options = json.dumps({"chat_template": "{{ messages[0].content + end }}", "end": "?"})
    flags = ["--field", "question", "--chat-template-kwargs", options, "--json", *SAMPLED]
    _, out, _ = command("generate", checkpoint, "--prompts", tmp_path / "tasks.csv", *flags)
    assert json.loads(out)["token_ids"] == llm.complete("hi?", 40, temperature=2, seed=0)


def test_every_flag_has_help_with_its_default():
    commands = make_parser()._subparsers._group_actions[0].choices
    actions = [action for parser in commands.values() for action in parser._actions]
    flags = [action for action in actions if action.option_strings and action.dest != "help"]
    flags = [flag for flag in flags if not flag.required]
    assert flags and [flag.dest for flag in flags if "(default: " not in (flag.help or "")] == []
    stated = {flag.dest: re.search(r"default: (\d*)", flag.help)[1] for flag in flags}
    for name, value in vars(jspec.Sampling()).items():
        assert float(stated[name]) == value, name


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["./missing", "hi"], "model not found"),
        (["MODEL", ""], "prompt is empty"),
        (["MODEL", "x" * 200], "too long"),
        (["MODEL", "hi", "--top-p", "0.5"], "give a temperature"),
        (["MODEL", "hi", "--max-tokens", "3"], "use --max-new-tokens"),
        (["MODEL", "hi", "--k", "3"], "draft"),
        (["MODEL", "hi", "--max-new-tokens", "many"], "invalid int"),
        (["MODEL", "--prompts", "missing.txt"], "missing.txt"),
        (["MODEL", "hi", "--prompts", "x"], "not both"),
        (["MODEL", "hi", "--field", "x"], "give --prompts too"),
        (["MODEL", "hi", "--chat-template-kwargs", "[]"], "must be a JSON object"),
        (["./missing", "hi", "--n", "0"], "n must be"),
        (["./missing", "hi", "--shard", "0/2"], "--shard splits a file"),
        (["./missing", "--prompts=x", "--shard=0/2", "--alignment=.5", "--k=3"], "--scheduler 0"),
    ],
)
def test_a_mistake_gets_one_line(arguments, message, command, checkpoint):
    status, out, err = command("generate", *(checkpoint if a == "MODEL" else a for a in arguments))
    assert (status, out, err.count("\n")) == (2, "", 1) and message in err


@pytest.mark.slow
def test_bench_has_a_row_for_each_drafter(command, checkpoint, tmp_path, monkeypatch):
    force(monkeypatch, [2])
    prompts = tmp_path / "prompts.txt"
    prompts.write_text("hi")
    status, out, _ = command("bench", checkpoint, "--max-new-tokens", 4, "--prompts", prompts)
    assert status == 0
    assert re.findall(r"^(\w+).* 1 of 1$", out, re.M) == ["plain", "Ngram", "Recycle", "all"]
    assert re.search(r"^plain .* 1.00x +1.00 to 1.00 +1.00 +0 +0 ", out, re.M)
    assert re.search(r"^Recycle .*x +[\d.]+ to [\d.]+ +[\d.]+ +[1-9]\d* +\d+ ", out, re.M)
    rows = re.findall(r"^(plain|Recycle)((?: +[\d.]+){7})$", out, re.M)
    times = {name: list(map(float, cells.split())) for name, cells in rows}
    assert times["plain"][0] == 0 < min(times["Recycle"])
    assert sum(times["Recycle"][:5]) == pytest.approx(times["Recycle"][5], abs=0.03)
    assert re.search(r"^(Ngram|Recycle) +1 +[1-9]\d* +\d+% +\d+%$", out, re.M)


@pytest.mark.slow
def test_check_says_what_it_ran_and_fails_on_a_mismatch(command, monkeypatch):
    sound = list(kernel_cases.cases(2, 4, 300))[-2:]
    monkeypatch.setattr(check, "cases", lambda *size: sound)
    monkeypatch.setattr(check, "_ON_CPU", [(3, 5, 45)])
    status, out, _ = command("check")
    assert status == 0 and re.search("interpreters|Running the kernels on", out)
    if used := library.instruction_set():
        assert f"The CPU kernels use {used}" in out and re.search("KV cache .* cpu +yes", out)
    ways = re.findall(r"^(?:in one batch|from score|after|with [1-9]).* yes$", out, re.M)
    assert len(ways) == 5
    monkeypatch.setattr(check, "_ON_CPU", [])
    differing = [same_bits.Comparison("a way", 0, 3)]
    monkeypatch.setattr(same_bits, "compare_ways", lambda *_: differing)
    wrong = kernel_cases.Case("wrong", lambda x, backend: x + (backend != "jnp"), (np.ones(2),))
    sound.append(wrong)
    status, out, _ = command("check")
    assert status == 1 and re.search("(?s)wrong .* NO.*a way +NO.* 3 logprobs differ", out)


def test_help_does_not_wait_for_jax():
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jspec", "generate", "--help"],
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0 and "--draft URI" in run.stdout and " jax" not in run.stderr


@pytest.mark.slow
def test_a_closed_pipe_and_ctrl_c_end_quietly_and_a_second_run_compiles_nothing(
    checkpoint, tmp_path
):
    def start(*arguments):
        environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path)}
        environment.pop("JAX_COMPILATION_CACHE_DIR", None)
        flags = ["--plain", "--batch-size", "1", "--json", *arguments]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        return subprocess.Popen(
            [sys.executable, "-m", "jspec", "generate", checkpoint, *flags],
            env=environment,
            **pipes,
        )

    def programs():
        return {path.name: path.stat().st_ino for path in tmp_path.glob("jspec/programs/*")}

    with start("hi") as first:
        first.stdout.close()
        assert (first.wait(), first.stderr.read()) == (141, b"")
    compiled = programs()
    (tmp_path / "many.txt").write_text("hello\n" * 2000)
    # A background job ignores SIGINT, and its children would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with start("--prompts", tmp_path / "many.txt") as second:
        json.loads(second.stdout.readline())
        second.send_signal(signal.SIGINT)
        assert second.communicate()[1].strip() == b"jspec: interrupted"
    assert second.returncode == 130
    assert compiled and programs().items() >= compiled.items()  # none was written again


def test_ctrl_c_does_not_wait_for_a_compilation():
    script = (
        "import threading, jspec.cli as cli\n"
        "def compiling():\n"
        "    threading.Thread(target=threading.Event().wait).start(); raise KeyboardInterrupt\n"
        "cli._prepare_libraries = compiling; raise SystemExit(cli.main())"
    )
    assert subprocess.run([sys.executable, "-c", script, "check"], timeout=60).returncode == 130


def test_formats_biases_and_top_logprobs(command, checkpoint, tmp_path):
    schema = tmp_path / "schema.json"
    schema.write_text('{"enum": ["é", "ü"]}', encoding="utf-8-sig")
    arguments = ["generate", checkpoint, "hi", "--no-tune", "--json", "--top-logprobs", 2]
    arguments += ["--logprobs", "processed", "--logit-bias", '{"65": 50}']  # 65 is b
    arguments += ["--temperature", 1]
    assert json.loads(command(*arguments, "--json-schema", schema)[1])["text"] in ('"é"', '"ü"')
    record = json.loads(command(*arguments, "--regex", "[ab]{3}")[1])
    assert (record["text"], list(record["top_logprobs"][0])) == ("bbb", ["65", "64"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--regex", "("], "regex can't be used"),
        (["--json-schema", "absent.json"], "can't read absent.json"),
        (["--json-schema", '{"type": 1}'], "json_schema can't be used"),
        (["--logit-bias", '{"a": 1}'], "must be token ids"),
        (["--top-logprobs", "1"], "only in JSON"),
    ],
)
def test_a_bad_constraint_is_refused_before_the_model_loads(command, flags, message):
    status, _, err = command("generate", "no/such-model", "hi", *flags)
    assert status == 2 and message in err
