"""The time that a user waits for a whole job, compiling included.

python -m benchmarks.whole_jobs PROMPTS [new_process] [against_plain] [prefix] [stop_string]
python -m benchmarks.whole_jobs GSM8K_TEST few_shot --examples GSM8K_TRAIN
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import jspec
from benchmarks import common, engines, shapes
from benchmarks.common import smol
from benchmarks.worker import Worker, in_turns, with_programs_in
from jspec.cli.files.prompt_file import read_prompts
from jspec.text.tokenizer import load_tokenizer

JSPEC_SCRIPT = """
import jspec
print(jspec.LLM({model!r}).complete({ids}, 96, min_new_tokens=96))
"""
TRANSFORMERS_SCRIPT = """
import torch, transformers
transformers.AutoTokenizer.from_pretrained({model!r})
model = transformers.AutoModelForCausalLM.from_pretrained({model!r}, dtype=torch.{dtype})
settings = dict(max_new_tokens=96, min_new_tokens=96, do_sample=False)
print(model.generate(torch.tensor([{ids}]), **settings)[0, -96:].tolist())
"""


def prompt_ids(args) -> list[list[int]]:
    return common.prompt_ids(load_tokenizer(smol("135M")), args.prompts)


def new_process(args) -> None:
    """A script from its start to its exit. Medians over three prompts.

    transformers imports PyTorch wherever it is installed, even for a tokenizer, so jspec is also
    timed in `--python`, an environment with only what it needs.
    """

    def run(python: str, script: str, folder: str, **fields) -> tuple[float, bytes]:
        began, code = time.perf_counter(), script.format(model=smol("360M"), **fields)
        options = {"env": with_programs_in(folder), "capture_output": True, "check": True}
        printed = subprocess.run([python, "-c", code], **options).stdout
        return time.perf_counter() - began, printed

    pythons = {"beside PyTorch": sys.executable} | ({"alone": args.python} if args.python else {})
    rounds = []
    for ids in common.short(prompt_ids(args))[:3]:
        rounds.append(runs := {})
        for dtype, name in [("float32", "transformers"), ("bfloat16", "transformers, bfloat16")]:
            runs[name] = run(sys.executable, TRANSFORMERS_SCRIPT, "", ids=ids, dtype=dtype)
        for where, python in pythons.items():
            with tempfile.TemporaryDirectory() as folder:
                for turn in ("first", "second"):
                    runs[f"jspec {where}, {turn} run"] = run(python, JSPEC_SCRIPT, folder, ids=ids)
    rows = []
    for name in rounds[0]:
        seconds = statistics.median(runs[name][0] for runs in rounds)
        ratio = statistics.median(runs[name][0] / runs["transformers"][0] for runs in rounds)
        same = sum(runs[name][1] == runs["transformers"][1] for runs in rounds)
        rows.append([name, f"{seconds:.1f}", f"{ratio:.2f}", f"{same} of {len(rounds)}"])
    common.print_table(["script", "seconds", "of transformers' time", "same tokens"], rows)


def sharing_a_beginning(args, count: int, offset: int = 0) -> list[list[int]]:
    """Prompts with 500 tokens in common, then 20 of their own."""
    text = [token for ids in prompt_ids(args) for token in ids[24:]]
    return [text[offset:][:500] + text[1000 + 20 * n :][:20] for n in range(count)]


def against_plain(args) -> None:
    """Default settings against `drafter=None`, through jobs in an order that could mislead."""
    short = common.short(prompt_ids(args))
    sampled = {"temperature": 0.7, "seed": 0}
    jobs = {
        "one short question": lambda n: ([short[n % len(short)]], 96, {}),
        "twelve long prompts, 2 tokens each": lambda n: (sharing_a_beginning(args, 12, n), 2, {}),
        "8 samples a prompt": lambda n: (short[n % 5 :][:2], 64, {**sampled, "n": 8}),
        "batch 32": lambda n: ((short * 32)[:32], 48, {**sampled, "seed": n}),
    }
    names = list(jobs)
    order = [0, 0, 1, 2, 3, 0, 1, 3, 2, 0, 2, 1, 0, 3]
    # The prompts come round again, and their earlier answers would be an unfair help.
    settings = {"model": smol(args.size or "135M"), "batch_size": 32, "history_bytes": 0}
    seconds: dict[str, list] = {name: [] for name in names}
    with (
        Worker(**settings, drafter=args.drafter) as default,
        Worker(**settings, drafter=None) as plain,
    ):
        for turn, name in enumerate(names[index] for index in order):
            *job, call = jobs[name](turn)
            ours, theirs = in_turns([default, plain], turn, *job, **call)
            assert ours["ids"] == theirs["ids"]
            seconds[name].append((ours["seconds"], theirs["seconds"]))
    seconds["all"] = [np.sum([pair for pairs in seconds.values() for pair in pairs], 0)]
    rows = []
    for name, pairs in seconds.items():
        speeds = ", ".join(f"{theirs / ours:.2f}" for ours, theirs in pairs)
        rows.append([name, *(f"{total:.1f}" for total in np.sum(pairs, 0)), speeds])
    common.print_table(["job", "default, s", "plain, s", "speed, each time"], rows)


def prefix(args) -> None:
    llm = jspec.LLM(smol(args.size or "360M"))

    def seconds(count: int, offset: int) -> float:
        prompts = sharing_a_beginning(args, count, offset)
        return sum(one.stats.prefill_seconds for one in llm.generate(prompts, 1, progress=False))

    seconds(12, 0), seconds(1, 10)  # which compile
    one, twelve = np.median([[seconds(1, n), seconds(12, n + 50)] for n in (100, 200, 300)], 0)
    common.print_table(
        ["one prompt, s", "twelve, s", "ratio"],
        [[f"{one:.2f}", f"{twelve:.2f}", f"{twelve / one:.2f}"]],
    )


def stop_string(_) -> None:
    """A tiny random model, so that the host's share is as large as it can be."""
    model = shapes.tiny_llama()
    llm = jspec.LLM(model, tokenizer=smol("135M"), drafter=None)

    def seconds(**call) -> float:
        began = time.perf_counter()
        assert len(llm.complete([100], 8000, temperature=20.0, seed=0, **call)) == 8000
        return time.perf_counter() - began

    seconds()
    none, stop = np.median([[seconds(), seconds(stop="never said")] for _ in range(3)], 0)
    common.print_table(
        ["no stop, s", "a stop string, s", "ratio"],
        [[f"{none:.1f}", f"{stop:.1f}", f"{stop / none:.2f}"]],
    )


def few_shot(args) -> None:
    """The model writes the five worked examples itself, before anything is timed."""
    name, budget, stop = smol(args.size or "360M"), 256, "Question:"
    writer = jspec.LLM(name, drafter=None)
    questions = read_prompts(args.examples, "question")[:5]
    answers = writer.generate([[{"role": "user", "content": text}] for text in questions], 128)
    shots = "".join(
        f"Question: {question}\nAnswer: {' '.join(answer.text.split())}\n\n"
        for question, answer in zip(questions, answers, strict=True)
    )
    texts = [f"{shots}Question: {text}\nAnswer:" for text in read_prompts(args.prompts, "question")]
    tokenizer, prompts = writer.tokenizer, writer.tokenizer(texts).input_ids
    del writer
    with Worker(name) as worker:
        ours = worker.generate(prompts, budget, stop=stop)
    lengths = np.mean(list(map(len, prompts))), np.mean(list(map(len, ours["ids"])))
    print("Prompts average {:.0f} tokens, and answers {:.0f}.\n".format(*lengths))
    rows = [["jspec", f"{ours['seconds']:.0f}", "", ""]]
    for dtype, _, size in (peer.partition(":") for peer in args.peers):
        model = engines.transformers_model(name, dtype)
        began = time.perf_counter()
        theirs = engines.in_batches(model, tokenizer, prompts, budget, int(size), stop)
        seconds = time.perf_counter() - began
        same = sum(a == b[: len(a)] for a, b in zip(ours["ids"], theirs, strict=True))
        figures = f"{seconds:.0f}", f"{seconds / ours['seconds']:.2f}", f"{same} of {len(prompts)}"
        rows.append([f"transformers, {dtype}, batches of {size}", *figures])
    common.print_table(["", "seconds", "jspec's speed against it", "same tokens"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (new_process, against_plain, prefix, stop_string)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("parts", nargs="*", default=list(parts))
    parser.add_argument("--size", help="of SmolLM2, in place of the part's own")
    parser.add_argument("--drafter", choices=["auto", "self"], default="auto")
    parser.add_argument("--python", help="for new_process: one that has jspec and no PyTorch")
    parser.add_argument("--examples", help="the questions for few_shot's worked examples")
    peers = ["float32:4", "float32:8", "float32:24", "bfloat16:8"]
    parser.add_argument("--peers", nargs="*", default=peers, help="few_shot's DTYPE:BATCH")
    args = parser.parse_args()
    print(common.machine(), end="\n\n")
    for part in args.parts:
        (parts | {"few_shot": few_shot})[part](args)


if __name__ == "__main__":
    main()
