"""jspec beside OpenVINO GenAI, for one stream and for 16.

    python -m venv build/openvino && build/openvino/bin/pip install openvino-genai optimum-intel
    python -m benchmarks.against_openvino run 135M PROMPTS --questions GSM8K_TRAIN
    python -m benchmarks.against_openvino run 1.7B PROMPTS
    python -m benchmarks.against_openvino report [RESULTS]

The modes take turns on each call. The first mode's tokens are float32's.
"""

import argparse
import functools
import time
import zlib
from pathlib import Path
from typing import NamedTuple

import jspec
from benchmarks import common, engines, openvino_peer
from benchmarks.common import smol
from jspec.cli.files.prompt_file import read_prompts
from jspec.text.tokenizer import load_tokenizer

ROWS, ONE_STREAM = 16, "one stream"
# The best of those tried on other prompts.
LOOKUP = {"max_ngram_size": 2, "num_assistant_tokens": 3}
CHAINS = {"f32": {"num_assistant_tokens": 3}, "bf16": {"num_assistant_tokens": 5}}


class Job(NamedTuple):
    name: str
    calls: list[list[list[int]]]  # the prompts of each
    n: int = 1
    temperature: float = 0.0


def jspec_side(model, **settings):
    llm = jspec.LLM(model, batch_size=ROWS, **settings)
    llm.warmup()

    def generate(prompts, budget, n, temperature) -> dict:
        began, cpu_began = time.perf_counter(), time.process_time()
        groups = llm.generate(prompts, budget, n=n, temperature=temperature, seed=0, progress=False)
        return {
            "ids": [one.token_ids for own in groups for one in own],
            "seconds": time.perf_counter() - began,
            "cpu_seconds": time.process_time() - cpu_began,
            "first_token": groups[0][0].stats.time_to_first_token,
        }

    return generate


def modes_for(args) -> dict:
    convert = functools.partial(
        openvino_peer.convert, environment=args.environment, folder=args.converted
    )
    model = convert(smol(args.size), "fp16")

    def theirs(precision, kv_cache, **more):
        settings = {"model": model, "precision": precision, "kv_cache": kv_cache, **more}
        return openvino_peer.Pipeline(args.environment, **settings)

    if args.size == "135M":
        return {
            "jspec, plain": jspec_side(smol("135M"), drafter=None),
            "jspec": jspec_side(smol("135M")),
            "OpenVINO float32": theirs("f32", "f32"),
            "OpenVINO float32, prompt lookup": theirs("f32", "f32", drafting=LOOKUP),
            "OpenVINO bfloat16, 8-bit cache": theirs("bf16", "u8"),
            "OpenVINO bfloat16, prompt lookup": theirs("bf16", "bf16", drafting=LOOKUP),
        }
    drafted = functools.partial(theirs, draft=convert(smol("135M"), "int8"))
    return {
        "jspec, 135M draft": jspec_side(smol(args.size), draft_model_uri=smol("135M")),
        "OpenVINO float32, 135M draft": drafted("f32", "f32", drafting=CHAINS["f32"]),
        "OpenVINO bfloat16, 135M draft": drafted("bf16", "bf16", drafting=CHAINS["bf16"]),
    }


def jobs_for(args, tokenizer) -> list[Job]:
    short = common.short(common.prompt_ids(tokenizer, args.prompts))
    jobs = [Job(ONE_STREAM, [[prompt] for prompt in short])]
    if args.questions:
        questions = read_prompts(args.questions, "question")[: 2 * ROWS + 3]
        ids = [common.chat_ids(tokenizer, question) for question in questions]
        jobs.append(Job(f"{ROWS} samples", [[prompt] for prompt in ids[2 * ROWS :]], ROWS, 0.7))
        jobs.append(Job(f"{ROWS} streams", [ids[:ROWS], ids[ROWS : 2 * ROWS]]))
    return [job._replace(calls=job.calls[: args.calls]) for job in jobs]


def run(args) -> None:
    tokenizer = load_tokenizer(smol(args.size))
    jobs, modes = jobs_for(args, tokenizer), modes_for(args)
    peers = [mode for mode in modes.values() if isinstance(mode, openvino_peer.Pipeline)]
    machine = f"{common.machine()}, OpenVINO GenAI {peers[0].version}"
    (path := args.results / f"{args.size}.jsonl").unlink(missing_ok=True)
    for job in jobs:
        # Prompt lookup refuses several samples, and slows 16 streams.
        own = {x: mode for x, mode in modes.items() if job.name == ONE_STREAM or "lookup" not in x}
        warm_up = [common.chat_ids(tokenizer, f"Count from {n}.") for n in range(len(job.calls[0]))]
        for mode in own.values():  # pages the weights in, and lets OpenVINO make its kernels
            mode(warm_up, 8, job.n, job.temperature)
        for prompts in job.calls:
            call = prompts, args.tokens, job.n, job.temperature
            runs = {label: summarized(mode(*call), args.cpu_time) for label, mode in own.items()}
            record = {"job": job.name, "is_greedy": not job.temperature, "machine": machine}
            common.append_record(path, record | {"runs": runs})
    for peer in peers:
        peer.close()
    report(args)


def summarized(run: dict, by_cpu_time: bool) -> dict:
    times = ["cpu_seconds"] if by_cpu_time else ["seconds", "first_token"]
    return {
        "tokens": sum(map(len, run["ids"])),
        **{name: round(run[name], 3) for name in times},
        "checksums": [zlib.crc32(repr(ids).encode()) for ids in run["ids"]],
    }


def report(args) -> None:
    header = ["model", "job", "mode", "tokens/s", "after the first token", "float32's tokens"]
    rows = []
    for path in sorted(args.results.glob("*.jsonl")):
        records = common.load_records(path)
        for job in dict.fromkeys(record["job"] for record in records):
            own = [record for record in records if record["job"] == job]
            rows += [[path.stem, job, label, *cells(own, label)] for label in own[0]["runs"]]
    common.print_table(header, rows)


def cells(records: list[dict], label: str) -> list[str]:
    runs = [record["runs"][label] for record in records]
    sums = {key: sum(run[key] for run in runs) for key in runs[0] if key != "checksums"}
    same = [
        ours == reference
        for record, run in zip(records, runs, strict=True)
        for ours, reference in zip(
            run["checksums"], next(iter(record["runs"].values()))["checksums"], strict=True
        )
    ]
    agreement = f"{sum(same)} of {len(same)}" if records[0]["is_greedy"] else ""
    if "cpu_seconds" in sums:
        return [f"{sums['tokens'] / sums['cpu_seconds']:.1f} (CPU time)", "", agreement]
    decoding = (sums["tokens"] - len(runs)) / (sums["seconds"] - sums["first_token"])
    is_alone = records[0]["job"] == ONE_STREAM
    return [f"{sums['tokens'] / sums['seconds']:.1f}", f"{decoding:.1f}" * is_alone, agreement]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    commands = parser.add_subparsers(required=True)
    (running := commands.add_parser("run")).set_defaults(command=run)
    add = running.add_argument
    add("size", choices=("135M", "1.7B"))
    add("prompts", help="a prompt file, whose short prompts are run one at a time")
    add("--questions", help="GSM8K's, for 16 samples and 16 streams")
    add("--tokens", type=int, default=engines.NEW_TOKENS)
    add("--calls", type=int, help="the most in each job")
    add("--cpu-time", action="store_true", help="count that, as on one core that others use too")
    add("--environment", type=Path, default=Path("build/openvino"))
    add("--converted", type=Path, default=Path("build/openvino-models"))
    add("--results", type=Path, default=Path("build/results/openvino"))
    (reporting := commands.add_parser("report")).set_defaults(command=report)
    reporting.add_argument("results", nargs="?", type=Path, default=common.RESULTS / "openvino")
    args = parser.parse_args()
    args.command(args)


if __name__ == "__main__":
    main()
