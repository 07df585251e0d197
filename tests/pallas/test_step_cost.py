"""What one step launches and allocates on accelerators. These are counts, so they don't flake."""

import concurrent.futures
import functools
import importlib.util
import itertools
import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import gpus, hlo
from tests.compiled_step import compile_step

pytestmark = [pytest.mark.compile, pytest.mark.usefixtures("optimized")]

LAYERS = 32
NEEDS_LIBTPU = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None, reason="libtpu is not installed"
)


@functools.cache
def on_h100(**settings):
    with jax.default_matmul_precision(None):
        return compile_step("H100", **settings)


def launches(*conditions, **settings):
    return on_h100(rows=1, **settings).program.launches("temperature", *conditions)


def test_the_free_drafters_add_few_launches_and_no_loop_of_unknown_length(record_property):
    added = len(launches(nodes=32, layers=LAYERS)) - len(launches(layers=LAYERS))
    record_property("launches", added)
    assert 0 < added <= 120


def test_top_k_with_top_p_adds_few_launches(record_property):
    added = len(launches("top_k", "top_p", layers=LAYERS)) - len(launches(layers=LAYERS))
    record_property("launches", added)
    assert 16 <= added <= 60  # each takes eight sweeps


@pytest.mark.parametrize("settings", [{}, {"nodes": 32}], ids=["plain", "tree"])
def test_each_layer_runs_the_attention_kernel_and_each_part_has_a_name(settings):
    launched = launches(**settings, layers=LAYERS)
    kernels = [one.scope for one in launched if "mosaic_gpu" in one.line]
    assert sum("jspec_tree_attention" in scope for scope in kernels) == LAYERS
    parts = {part for one in launched for part in one.scope.split("/")}
    assert {"score", "attention", "mlp", "logits", "verify", "commit"} <= parts
    assert not settings or {"draft", "Ngram", "Recycle"} <= parts


def test_a_large_batch_needs_little_memory_beside_its_cache(record_property):
    step = on_h100(rows=64)
    record_property("temporaries", step.temporaries)
    assert step.temporaries <= 0.25 and not step.cache_copies


def test_pages_add_few_launches(record_property):
    dense, paged = (
        on_h100(rows=64, **own).program.launches("temperature") for own in ({}, {"paged": True})
    )
    record_property("launches", len(paged) - len(dense))
    assert len(paged) - len(dense) <= 6  # of two layers; these list the pages of each tile


@pytest.mark.parametrize(
    "device", ["H100", "A100", "B200", pytest.param(gpus.TPU, marks=NEEDS_LIBTPU)]
)
def test_no_device_copies_the_cache(device):
    # Mosaic GPU assembles for one architecture in a process, and libtpu wants one to itself.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        for nodes, paged in itertools.product((1, 4), (False, True)):
            step = process.submit(compile_step, device, rows=48, nodes=nodes, paged=paged).result()
            assert not step.cache_copies, f"{nodes=}, {paged=}"


def test_a_copy_of_the_cache_would_be_seen():
    def guarded(weights, values):
        return weights @ jax.lax.optimization_barrier(jnp.where(jnp.isfinite(values), values, 0))

    values = np.ones((256, 128), np.float32)
    program = hlo.Program(gpus.compiled("H100", guarded, np.ones((8, 256), np.float32), values))
    assert program.copies_of(values.size)


def test_float32_over_bfloat16_weights_widens_no_matrix():
    step = on_h100(rows=1, nodes=8, compute_dtype="float32")
    instructions = [one for body in step.program.computations.values() for one in body]
    assert not [one for one in instructions if one.result.startswith("f32[4096,14336]")]
    assert not step.program.copies_of(4096 * 14336)
