"""What a step or a pass launches and allocates on accelerators. Counts don't flake."""

import concurrent.futures
import functools
import importlib.util
import multiprocessing

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tests import gpus, hlo
from tests.compiled_step import LAYERS, POOL, compile_pass, compile_step

pytestmark = [pytest.mark.compile, pytest.mark.usefixtures("optimized")]

NEEDS_LIBTPU = pytest.mark.skipif(
    importlib.util.find_spec("libtpu") is None, reason="libtpu is not installed"
)


@functools.cache
def on_h100(**settings):
    with jax.default_matmul_precision(None):
        return compile_step("H100", **settings)


def launches(*conditions, **settings):
    return on_h100(rows=1, filters=True, **settings).program.launches("temperature", *conditions)


def test_the_free_drafters_add_few_launches_and_no_loop_of_unknown_length(record_property):
    added = len(launches(nodes=32)) - len(launches())
    record_property("launches", added)
    assert 0 < added <= 120


def test_a_tree_adds_next_to_no_launches_to_each_layer(record_property):
    plain, tree = (
        sum(bool({"attention", "mlp"} & {*one.scope.split("/")}) for one in launches(**settings))
        for settings in ({}, {"nodes": 32})
    )
    record_property("launches", (plain, tree))
    assert 0 < tree <= plain + 2 * LAYERS


def test_top_k_with_top_p_adds_few_launches(record_property):
    added = len(launches("top_k", "top_p")) - len(launches())
    record_property("launches", added)
    assert 16 <= added <= 60  # each takes eight sweeps


@pytest.mark.parametrize("settings", [{}, {"nodes": 32}], ids=["plain", "tree"])
def test_each_layer_runs_the_attention_kernel_and_each_part_has_a_name(settings):
    launched = launches(**settings)
    kernels = [one.scope for one in launched if "mosaic_gpu" in one.line]
    assert sum("jspec_tree_attention" in scope for scope in kernels) == LAYERS
    parts = {part for one in launched for part in one.scope.split("/")}
    assert {"score", "attention", "mlp", "logits", "verify", "commit"} <= parts
    assert not settings or {"draft", "Ngram", "Recycle"} <= parts


def test_a_large_batch_needs_little_memory_beside_its_cache(record_property):
    step = on_h100(rows=64)
    record_property("temporaries", step.temporaries)
    assert step.temporaries <= 0.25 and not step.cache_copies


def test_a_pass_runs_the_kernels_and_neither_copies_nor_gathers_the_pool():
    with jax.default_matmul_precision(None):
        step = compile_pass("H100")
    kernels = [one.scope for one in step.program.launches() if "mosaic_gpu" in one.line]
    assert sum("jspec_packed_attention" in scope for scope in kernels) == 3 * LAYERS
    assert not step.cache_copies and not step.program.gathers_from(POOL)


def test_trees_copy_neither_a_dense_cache_nor_pages():
    assert not on_h100(rows=1, filters=True, nodes=32).cache_copies
    assert not on_h100(rows=48, nodes=4, paged=True).cache_copies


# On GPUs other than Hopper, a dense cache takes the same jnp, so they share its two paths out.
@pytest.mark.parametrize(
    ("device", "steps"),
    [
        ("A100", [{"nodes": 1}]),
        ("B200", [{"nodes": 4}]),
        pytest.param(gpus.TPU, [{}, {"nodes": 4}, {"nodes": 4, "paged": True}], marks=NEEDS_LIBTPU),
    ],
)
def test_no_other_device_copies_the_cache(device, steps):
    # Mosaic GPU assembles for one architecture in a process, and libtpu wants one to itself.
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        whole_pass = process.submit(compile_pass, device).result()
        assert not whole_pass.cache_copies and not whole_pass.program.gathers_from(POOL)
        for settings in steps:
            step = process.submit(compile_step, device, rows=48, **settings).result()
            assert not step.cache_copies, settings


def test_a_gather_of_the_pool_would_be_seen():
    pool, pages = jax.ShapeDtypeStruct(POOL, jnp.bfloat16), np.zeros(4, np.int32)
    assert hlo.Program(gpus.compiled("H100", lambda x, at: x[at], pool, pages)).gathers_from(POOL)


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
