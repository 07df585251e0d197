"""`jspec check`."""

import argparse
import functools
import math
import timeit
from collections.abc import Callable, Iterable, Sequence

import jax

from jspec import models
from jspec._internal import _device
from jspec._internal._types import PyTree
from jspec.cli.check import cpu_cases, same_bits
from jspec.cli.check.kernel_cases import Case, cases
from jspec.cli.terminal import printable
from jspec.cpu import library
from jspec.pallas.backends import has_triton, resolve, runs_tpu_kernels
from jspec.pallas.launch import watch_for_races
from jspec.pallas.trial import KernelError, agree

_ON_GPU = [(1, 32, 128_256), (8, 8, 50_257), (256, 16, 32_000)]  # B, N, V
_ON_CPU = [(1, 8, 1024), (3, 5, 301)]
_INTERPRETED = [(2, 4, 300)]
# The hidden size, the vocabulary, and the tokens that prompts share.
_MODEL_ON_ACCELERATOR, _MODEL_ON_CPU = (2048, 32_000, 1100), (128, 1000, 150)
_ANSWER_TOKENS = 48


def run(args: argparse.Namespace) -> int:
    device, mismatches = _device.current().device_kind, 0
    if _device.is_cpu():
        mismatches += _check_cpu()
    if resolve("auto") == "auto":
        print(f"Running the kernels on {device}.")
        backends, sizes = ["pallas"], _ON_GPU
    else:
        on_tpu = runs_tpu_kernels("pallas")
        print(
            f"The device is {device}, so the {'GPU' if on_tpu else 'GPU and TPU'} kernels run in "
            "interpreters, whose times say nothing about hardware."
        )
        backends = ["interpret", "interpret-mosaic"] if has_triton() else ["interpret-mosaic"]
        sizes = _INTERPRETED
        backends.append("pallas" if on_tpu else "interpret-tpu")
    mismatches += _table(cases, "B, N, V", sizes, backends)
    mismatches += _check_same_bits(args.model)
    print(f"{mismatches} mismatches." if mismatches else "Everything agrees.")
    return 1 if mismatches else 0


def _check_same_bits(uri: str | None) -> int:
    """Prints a line for each way to run the same requests, and returns how many differ."""
    width, vocab_size, shared = _MODEL_ON_CPU if _device.is_cpu() else _MODEL_ON_ACCELERATOR
    dtype = "bfloat16" if _device.is_cpu() else None  # an accelerator keeps the checkpoint's own
    model = models.load(uri, dtype=dtype) if uri else same_bits.random_decoder(width, vocab_size)
    prompts = same_bits.random_prompts(model.vocab_size, min(shared, model.max_length // 2))
    print(f"The same bits as each request alone, from {printable(uri or 'a random model')}:\n")
    mismatches = 0
    for way, answers, logprobs in same_bits.compare_ways(model, prompts, _ANSWER_TOKENS):
        verdict = f"NO: {answers} answers and {logprobs} logprobs differ"
        mismatches += bool(answers or logprobs)
        print(f"{way:<60}{verdict if answers or logprobs else 'yes'}", flush=True)
    print()
    return mismatches


def _check_cpu() -> int:
    if (chosen := library.instruction_set()) is None:
        print("The CPU kernels are not in use: models run on jnp.\n")
        return 0
    print(f"The CPU kernels use {chosen}, of {', '.join(library.instruction_sets())}.")
    return _table(cpu_cases.cases, "B, N, width", _ON_CPU, [library.CPU_KERNELS])


def _table(
    cases: Callable[..., Iterable[Case]],
    size_names: str,
    sizes: Sequence[tuple[int, ...]],
    backends: Sequence[str],
) -> int:
    """Prints a line for each comparison, and returns how many failed."""
    print(
        f"\n{'case':<40}{size_names:<20}{'backend':<18}{'agrees':<8}{'kernel ms':>10}{'jnp ms':>9}"
    )
    mismatches = 0
    for size in sizes:
        for case in cases(*size):
            expected, jnp_ms = measure(case, "jnp")
            for backend in filter(case.runs_on, backends):
                fault, kernel_ms = compare(case, backend, expected)
                agrees = fault is None
                mismatches += not agrees
                print(
                    f"{case.name:<40}{size!s:<20}{backend:<18}{'yes' if agrees else 'NO':<8}"
                    f"{kernel_ms:>10.3f}{jnp_ms:>9.3f}",
                    flush=True,
                )
                if fault:
                    print(f"    {printable(fault)}")
    print()
    return mismatches


def compare(case: Case, backend: str, expected: PyTree) -> tuple[str | None, float]:
    """What is wrong with the kernel, if anything, and its milliseconds."""
    try:
        with watch_for_races() as races:
            got, milliseconds = measure(case, backend)
    except KernelError as error:
        return str(error), math.nan
    if not agree(got, expected, case.tolerance):
        return "its results differ from jnp's", milliseconds
    return next(iter(races), None), milliseconds


def measure(case: Case, backend: str) -> tuple[PyTree, float]:
    function = jax.jit(functools.partial(case.function, backend=backend))
    arguments = jax.device_put(case.arguments)

    def call() -> PyTree:
        return jax.block_until_ready(function(*arguments))

    result, repeats = call(), 1 if backend.startswith("interpret") else 10
    return result, 1e3 * min(timeit.repeat(call, number=1, repeat=repeats))
