"""Compiles to machine code with no device. `make compile-gpu` sets up what this needs."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.cli.kernel_cases import cases
from jspec.drafters import Combined, DraftModel, Ngram, Recycle
from jspec.pallas.backends import has_triton
from tests import gpus, tiny

pytestmark = pytest.mark.compile
every_gpu = pytest.mark.parametrize("gpu", ["H100"] + ["A100"] * has_triton())


@pytest.fixture
def build(gpu, tmp_path, monkeypatch, optimized):
    """Compiles, and checks that the kernels are in the program and on H100 spill no registers."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def run(function, *arguments):
        program = gpus.compiled(gpu, function, *arguments)
        assert gpus.CALLS[gpu] in program.as_text()
        reports = "".join(path.read_text() for path in tmp_path.glob("*.ptxas"))
        assert set(re.findall(r"(\d+) bytes spill", reports)) <= {"0"}
        return program, reports

    return run


@every_gpu
@pytest.mark.parametrize("case", list(cases(2, 33, 50_257)), ids=lambda case: case.name)
def test_every_kernel_compiles(case, gpu, build):
    build(functools.partial(case.function, backend="pallas"), *case.arguments)


@every_gpu
def test_a_whole_generate_loop_compiles(gpu, build):
    def generate(target, prompts, sampling):
        drafter = Combined(Ngram(), Recycle(), DraftModel(target, width=4, nodes=16))
        arguments = {"max_new_tokens": 32, "drafter": drafter, "sampling": sampling}
        return jspec.generate(tiny.KEY, target, prompts, **arguments)

    target = jax.tree.map(lambda w: w.astype(jnp.bfloat16), tiny.decoder(vocab_size=4096))
    build(generate, target, np.ones((2, 9), np.int32), jspec.Sampling(1.0))


@every_gpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_default_rule_needs_little_memory_and_loads_widely(gpu, dtype, build, tmp_path):
    def verify(key, tree, logits, sampling):
        return jspec.verify(key, tree, logits, sampling=sampling)

    logits = np.zeros((8, 32, 128_256), dtype)
    tree = jspec.Tree.chain(np.zeros((8, 32), int))
    program, reports = build(verify, tiny.KEY, tree, logits, jspec.Sampling(1.0))
    assert program.memory_analysis().temp_size_in_bytes < 0.05 * logits.nbytes
    if gpu == "H100":
        assert "0 bytes spill stores" in reports
        sweeps = [path.read_text() for path in tmp_path.glob("jspec_sweep_slice*.ptx")]
        assert sweeps and all("ld.global.v4.b32" in ptx for ptx in sweeps)
