"""Proof that the kernels are what runs."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from benchmarks import shapes
from jspec.cli.check.kernel_cases import cases
from jspec.pallas import launch, packed_on_tpu
from jspec.pallas.backends import has_triton, paged_attention_compiler, resolve
from tests import backends, compiled_step, gpus, tiny

CASES = list(cases(2, 5, 2100))
GPUS = ["H100"] + ["A100"] * has_triton()


def kernel_calls(function, *arguments):
    text = str(jax.make_jaxpr(function)(*arguments))
    return text.count("pallas_call") + text.count("mpmd_map") + text.count("core_map")


@pytest.mark.many_cases
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_each_backend_runs_what_it_says(case):
    def on(backend):
        return functools.partial(case.function, backend=backend)

    assert kernel_calls(on("jnp"), *case.arguments) == 0
    for backend in [*backends.KERNELS, "interpret-tpu"]:
        assert (kernel_calls(on(backend), *case.arguments) > 0) == case.runs_on(backend)
    for gpu in GPUS:
        with gpus.pretend(gpu):
            expected = case.runs_on("auto")
            reads_pages = case.name.startswith(("paged", "packed", "experts"))
            is_twin = reads_pages and paged_attention_compiler("auto") == "triton"
        text = gpus.lowered(gpu, on("auto"), *case.arguments)
        assert (("triton" if is_twin else gpus.CALLS[gpu]) in text and "jspec_" in text) == expected
    has_tpu_kernel = case.name.startswith(("packed", "experts")) and "D=64" not in case.name
    text = gpus.lowered(gpus.TPU, on("auto"), *case.arguments)
    assert ("tpu_custom_call" in text) == has_tpu_kernel


def test_a_pass_lowered_for_a_tpu_runs_the_kernel_and_gathers_nothing_from_the_pool():
    pool = "tensor<{}x{}x{}x{}xbf16>".format(*compiled_step.POOL)

    def lowered(backend):
        score = functools.partial(shapes.score_pass, backend=backend)
        text = gpus.lowered(gpus.TPU, score, *compiled_step.pass_arguments())
        return text, [x for x in text.splitlines() if "stablehlo.gather" in x and pool in x]

    text, gathers = lowered("auto")
    assert "jspec_packed_attention_tpu" in text and not gathers and lowered("jnp")[1]


def test_a_mixtures_pass_lowered_for_a_tpu_loops_only_to_search_for_tiles():
    with gpus.pretend(gpus.TPU):
        traced = jax.jit(shapes.score_pass).trace(*compiled_step.mixture_pass_arguments())
        text = traced.lower(lowering_platforms=("tpu",)).as_text()
    loops = [function for function in text.split("func.func ") if "stablehlo.while" in function]
    assert text.count("call @gmm") == 2  # which the layers share
    assert all("searchsorted" in function.partition("(")[0] for function in loops)


def test_an_llm_can_run_only_its_attention_in_the_tpu_interpreter(monkeypatch, races):
    sizes = {"vocab_size": 64, "hidden_size": 16, "mlp_size": 16, "heads": 2, "kv_heads": 1}
    model = shapes.random_llama(1, sizes | {"head_size": 128})
    model, interpreted = jax.tree.map(lambda leaf: leaf.astype(jnp.float32), model), []
    interpreter = packed_on_tpu.tpu_interpreter
    monkeypatch.setattr(
        packed_on_tpu, "tpu_interpreter", lambda: interpreted.append(1) or interpreter()
    )

    def logprobs(backend):
        settings = {"tokenizer": tiny.Ids(), "drafter": None, "pass_tokens": 16}
        # The interpreter copies the whole pool at each call.
        with jspec.LLM(model, backend=backend, kv_cache_bytes=2**20, **settings) as llm:
            return llm.score([[3, 1, 4]], [[1, 5, 9, 2]], progress=False)[0].logprobs

    np.testing.assert_allclose(logprobs("interpret-tpu"), logprobs("jnp"), atol=1e-4)
    assert interpreted


@pytest.mark.many_cases
@pytest.mark.parametrize("gpu", GPUS)
def test_generate_has_both_kernels_and_no_callback_on_a_gpu(gpu):
    def generate(target, prompts):
        drafter = jspec.drafters.DraftModel(target, width=2)
        return jspec.generate(tiny.KEY, target, prompts, max_new_tokens=4, drafter=drafter)

    with jax.default_matmul_precision(None):
        text = gpus.lowered(gpu, generate, tiny.decoder(), np.ones((2, 3), np.int32))
    assert "HIGHEST" in text  # float32 weights mean float32 products
    assert gpus.CALLS[gpu] in text and "jspec_sweep_slice" in text and "jspec_walk_picks" in text
    assert "callback" not in text


@pytest.mark.slow
@pytest.mark.parametrize("gpu", GPUS)
def test_kernels_lower_under_vmap_and_shard_map(gpu):
    def verify(tokens, logits):
        return jspec.verify(tiny.KEY, jspec.Tree.chain(tokens), logits)

    whole = jax.sharding.PartitionSpec()
    rows = jax.sharding.PartitionSpec("x")

    @functools.partial(jax.shard_map, in_specs=whole, out_specs=rows)
    def nested(*arguments):
        return jax.vmap(verify)(*jax.lax.pcast(arguments, "x", to="varying"))

    text = gpus.lowered(gpu, nested, np.ones((2, 3, 4), np.int32), np.ones((2, 3, 4, 300), "f"))
    assert gpus.CALLS[gpu] in text


def test_pallas_never_falls_back():
    with jax.default_device("cpu"), pytest.raises(ValueError, match="needs an NVIDIA GPU"):
        resolve("pallas")


def test_the_race_detector_can_fail():
    from jax.experimental.pallas import mosaic_gpu as plgpu

    from jspec._internal import _private

    def racing(out):
        out[0] = jax.lax.axis_index("thread")

    kernel = plgpu.kernel(
        racing,
        out_type=jax.ShapeDtypeStruct((1,), jnp.int32),
        num_threads=2,
        thread_name="thread",
        interpret=_private.race_detecting_interpreter(),
    )
    with launch.watch_for_races() as found:
        jax.jit(kernel)().block_until_ready()
    assert found


def test_the_tpus_race_detector_can_fail():
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import tpu as pltpu

    def racing(source, out, arrival):
        copy = pltpu.make_async_copy(source, out, arrival)
        copy.start()
        out[...] = jnp.zeros(out.shape)
        copy.wait()

    kernel = pl.pallas_call(
        racing,
        jax.ShapeDtypeStruct((8, 128), jnp.float32),
        in_specs=[pl.BlockSpec(memory_space=pl.ANY)],
        scratch_shapes=[pltpu.SemaphoreType.DMA],
        interpret=launch.tpu_interpreter(),
    )
    with launch.watch_for_races() as found:
        jax.jit(kernel)(np.ones((8, 128), "f")).block_until_ready()
    assert found
