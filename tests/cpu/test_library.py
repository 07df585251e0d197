import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from jspec.cpu import library

needs_kernels = pytest.mark.skipif(not shutil.which("c++"), reason="no compiler")


@pytest.fixture
def reloaded():
    library.instruction_sets.cache_clear(), library.instruction_set.cache_clear()
    yield
    library.instruction_sets.cache_clear(), library.instruction_set.cache_clear()


@needs_kernels
def test_the_kernels_were_built_and_the_best_that_the_cpu_has_is_chosen(monkeypatch, reloaded):
    monkeypatch.delenv(library.VARIABLE, raising=False)
    assert library.instruction_set() == library.instruction_sets()[-1]
    if (info := Path("/proc/cpuinfo")).exists():
        flags = {"avx2": "avx2", "avx512": "avx512vl", "avx512_bf16": "avx512_bf16"}
        for name, flag in flags.items():
            assert (name in library.instruction_sets()) == (flag in info.read_text().split())


@needs_kernels
def test_a_variable_forces_a_lower_instruction_set_or_none(monkeypatch, reloaded):
    def chosen(value):
        monkeypatch.setenv(library.VARIABLE, value)
        library.instruction_set.cache_clear()
        return library.instruction_set()

    assert chosen(library.instruction_sets()[0].upper()) == library.instruction_sets()[0]
    assert chosen("jnp") is None
    with pytest.raises(ValueError, match=r"JSPEC_CPU must be one of jnp, .*; got 'avx1024'"):
        chosen("avx1024")


@pytest.mark.parametrize(("content", "reason"), [(None, "C\\+\\+ compiler"), (b"?", "don't load")])
def test_without_the_library_it_says_so_once(content, reason, tmp_path, monkeypatch, reloaded):
    monkeypatch.setattr(library, "PATH", tmp_path / "libkernels.so")
    if content:
        library.PATH.write_bytes(content)
    with pytest.warns(UserWarning, match=reason) as warned:
        assert [library.instruction_set(), library.instruction_set()] == [None, None]
    assert len(warned) == 1


THREADED = """
import concurrent.futures, resource, sys, jax, numpy as np
from jspec._internal import _memory
from jspec._internal._operands import AttentionSettings
from jspec.cpu import attention, matrices, products

rng = np.random.default_rng(0)
x, weights = np.float32(rng.integers(-9, 9, (5, 512))), np.float32(rng.integers(-9, 9, (999, 512)))

def is_right(device):
    matrix = matrices.pack(weights, "float32", jax.sharding.make_single_device_sharding(device))
    results = [products.multiply(products.Product(x + n, matrix)) for n in range(300)]
    return all(np.array_equal(got, (x + n) @ weights.T) for n, got in enumerate(results))

def attend(pages):
    page, new = np.zeros((1, 8, 1024, 16), np.float32), np.zeros((1, 8, 1, 16), np.float32)
    queries, visible = np.zeros((1, 48, 8, 16), np.float32), np.ones((1, 48, 1), bool)
    places = np.zeros((1, pages), int), np.zeros((1, 48), int), np.array([pages * 1024])
    arrays = queries, (new, new), visible, (page, page), *places
    attention.attend(*arrays, AttentionSettings(1, None, 2)).block_until_ready()

if sys.platform == "linux":  # elsewhere the limit may not hold
    resource.setrlimit(resource.RLIMIT_AS, (2**37, resource.getrlimit(resource.RLIMIT_AS)[1]))
    try:
        attend(2**20)  # each thread wants 200 GB for its scores
        sys.exit("it fitted")
    except jax.errors.JaxRuntimeError as error:
        assert isinstance(_memory.as_memory_error(error), MemoryError), error

with concurrent.futures.ThreadPoolExecutor(6) as threads:
    assert all(threads.map(is_right, jax.devices("cpu")))
"""


@pytest.mark.slow
@needs_kernels
def test_many_callers_share_xlas_threads_which_survive_a_lack_of_memory():
    """The other tests run with XLA's threads turned off. Here there are more of them than cores."""
    flags = {"XLA_FLAGS": "", "JAX_NUM_CPU_DEVICES": "6"}
    subprocess.run(
        [sys.executable, "-c", THREADED], env=os.environ | flags, check=True, timeout=300
    )
