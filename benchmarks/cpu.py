"""What the CPU kernels give: a step against the memory's speed, against jnp, and peak memory.

python -m benchmarks.cpu PROMPTS PART ...
"""

import argparse
import concurrent.futures
import os
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import jspec
from benchmarks import common
from benchmarks.common import smol
from benchmarks.worker import with_programs_in
from jspec.cli.files.prompt_file import read_prompts
from jspec.cpu.matrices import PackedMatrix
from jspec.encoded import flatten
from jspec.models.checkpoints.source import Source


def step(args):
    """Plain steps, and two threads that only read the same weights, in turns."""
    llm = jspec.LLM(smol("1.7B"), drafter=None)
    words = [np.asarray(x.words) for x in flatten(llm._target)[0] if isinstance(x, PackedMatrix)]
    halves = list(zip(*(np.array_split(one.ravel(), 2) for one in words), strict=True))

    def read_seconds():
        with concurrent.futures.ThreadPoolExecutor(2) as threads:
            began = time.perf_counter()
            list(threads.map(lambda parts: [part.max() for part in parts], halves))
            return time.perf_counter() - began

    llm.warmup()
    pairs = []
    for prompt in common.short(common.prompt_ids(llm.tokenizer, args.prompts)) * 2:
        reads = [read_seconds() for _ in range(4)]
        stats = llm.generate(prompt, 16, eos_ids=[]).stats
        reads += [read_seconds() for _ in range(4)]
        pairs.append((stats.decode_seconds / stats.steps, statistics.mean(reads)))
    steps, reads = np.median(pairs, axis=0)
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    rate = sum(one.nbytes for one in words) / reads / 1e9
    common.print_table(
        ["a plain step, ms", "reading the weights, ms", "GB/s", "ratio"],
        [[f"{1e3 * steps:.0f}", f"{1e3 * reads:.0f}", f"{rate:.0f}", f"{ratio:.2f}"]],
    )


def against_jnp(args):
    """Prefill and batches, with the kernels and without, in turns."""
    llms = [
        jspec.LLM(smol("360M"), drafter=None, batch_size=64, prefix_bytes=0, backend=backend)
        for backend in ("auto", "jnp")
    ]
    prompts = common.prompt_ids(llms[0].tokenizer, args.prompts)
    jobs = {f"prefill of {max(map(len, prompts))} tokens": (max(prompts, key=len), 1)}
    jobs |= {f"a step of {rows} rows": (min(prompts, key=len), rows) for rows in (1, 8, 64)}

    def milliseconds(llm, name, prompt, rows):
        is_prefill = name.startswith("prefill")
        stats = llm.generate(prompt, 1 if is_prefill else 8, n=rows, eos_ids=[])[0].stats
        return 1e3 * (stats.prefill_seconds if is_prefill else stats.decode_seconds / stats.steps)

    table = []
    for name, job in jobs.items():
        runs = [[milliseconds(llm, name, *job) for llm in llms] for _ in range(4)]
        ours, theirs = np.median(runs[1:], axis=0)
        table.append([name, f"{ours:.0f}", f"{theirs:.0f}", f"{theirs / ours:.2f}x"])
    common.print_table(["360M", "kernels, ms", "jnp, ms", "speed"], table)


def memory(args):
    """The peak resident size of the whole command, with nothing compiled before."""
    prompt, table = min(read_prompts(args.prompts), key=len), []
    cases = {
        "the free drafters": (["1.7B"], "--quantize-draft=off"),
        "the 135M": (["1.7B", "135M"], f"--draft={smol('135M')}"),
        "itself": (["1.7B"], "--draft=self"),
    }
    for name, (sizes, flag) in cases.items():
        command = [args.python, "-m", "jspec", "generate", smol("1.7B"), prompt, flag]
        with tempfile.TemporaryDirectory() as folder:
            quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            process = subprocess.Popen(command, env=with_programs_in(folder), **quiet)
            _, status, usage = os.wait4(process.pid, 0)
        assert status == 0
        stored = sum(Source(smol(size)).find("model.safetensors").stat().st_size for size in sizes)
        peak = usage.ru_maxrss * 1024
        table.append([name, f"{stored / 1e9:.2f}", f"{peak / 1e9:.2f}", f"{peak / stored:.2f}"])
    common.print_table(["the 1.7B with", "checkpoints, GB", "peak, GB", "ratio"], table)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (step, against_jnp, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    parser.add_argument("parts", nargs="+", choices=list(parts))
    parser.add_argument("--python", default=sys.executable, help="for memory: another environment")
    args = parser.parse_args()
    print(common.machine(), end="\n\n")
    for name in args.parts:
        parts[name](args)
