"""The choices for each kind of device, all run on this one."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from benchmarks import shapes
from jspec._internal import _device
from jspec.drafters import Combined, DraftModel, Ngram, Recycle
from jspec.engine.pass_size import usual_pass_tokens
from jspec.models import passes
from jspec.models.layers.basic import project
from tests import gpus, tiny

every_plan = pytest.mark.parametrize(
    "plan", [_device.CPU, _device.ACCELERATOR], ids=["cpu", "accelerator"]
)


def test_the_plans_differ_in_every_choice_so_that_running_both_covers_all():
    cpu, accelerator = map(dataclasses.asdict, (_device.CPU, _device.ACCELERATOR))
    assert [name for name in cpu if cpu[name] == accelerator[name]] == ["page_size"]
    with jax.default_device("cpu"):
        assert _device.plan() is _device.CPU
    with gpus.pretend("H100"):
        assert _device.plan() is _device.ACCELERATOR


@pytest.mark.slow
def test_an_accelerators_step_gives_plain_decodings_tokens(use_plan):
    model = tiny.decoder(window=100, layers=1)
    prompts, lengths = tiny.prompts([3, 120])
    keys, settings = jax.random.split(tiny.KEY), {"temperature": 0.9, "top_k": 7, "top_p": 0.8}
    rows = zip(prompts, lengths, keys, strict=True)
    expected = [tiny.plain(model, ids[:n], 20, key, **settings) for ids, n, key in rows]

    use_plan(_device.ACCELERATOR)
    drafter = Combined(Ngram(), Recycle(), DraftModel(model, 3, width=2), nodes=12)
    arguments = {"max_new_tokens": 20, "drafter": drafter, "sampling": jspec.Sampling(**settings)}
    state = jax.eval_shape(lambda: jspec.init(keys, model, prompts, lengths, **arguments))
    assert state.cache[0][0].shape[2] == 256
    out = jspec.generate(keys, model, prompts, lengths, **arguments)
    assert tiny.rows(out) == expected and (out.steps <= 7).all()


def test_an_accelerators_defaults(use_plan, checkpoint, draft_checkpoint):
    def defaults():
        llm = jspec.LLM(checkpoint, draft_model_uri=draft_checkpoint)
        width = llm.speculative_sampling.drafter.drafters[-1].width
        batch_size = llm._client.engine.worker.settings.batch_size
        return batch_size, width, usual_pass_tokens(llm._target, batch_size)

    use_plan(_device.CPU)
    assert defaults() == (8, 4, 64)
    use_plan(_device.ACCELERATOR)
    assert defaults() == (64, 8, 256)


@every_plan
def test_float32_over_bfloat16_weights_loses_no_bits(plan, use_plan):
    use_plan(plan)
    rng = np.random.default_rng(0)
    x, matrix = (
        rng.standard_normal((2, 3, 64), "f"),
        rng.standard_normal((5, 64)).astype(jnp.bfloat16),
    )
    got = jax.jit(project)(x, matrix)
    assert got.dtype == np.float32
    np.testing.assert_allclose(got, np.float64(x) @ np.float64(matrix).T, atol=4e-6, rtol=0)


@pytest.mark.slow
def test_compute_dtype_gives_the_float32_models_tokens_at_half_the_weights(checkpoint):
    def load(**types):
        return jspec.models.load(checkpoint, "bfloat16", **types)

    def generate(model):
        prompts = tiny.prompts([5] * 4)
        return jspec.generate(
            tiny.KEY, model, *prompts, max_new_tokens=40, sampling=jspec.Sampling(1.0)
        )

    mixed = load(compute_dtype="float32")
    assert {leaf.dtype.name for leaf in jax.tree.leaves(mixed)} == {"bfloat16"}
    got, wide = generate(mixed), generate(jax.tree.map(lambda w: w.astype("float32"), load()))
    assert tiny.rows(got) == tiny.rows(wide)
    np.testing.assert_allclose(got.logprobs, wide.logprobs, atol=2e-5)
    ids = np.arange(20)
    assert np.abs(tiny.forward(load(), ids) - tiny.forward(mixed, ids)).max() > 1e-2

    with jax.default_matmul_precision(None):
        texts = [
            gpus.lowered("H100", lambda model: model(ids[None]), one) for one in (mixed, load())
        ]
    assert ["HIGHEST" in text for text in texts] == [True, False]
    with pytest.raises(ValueError, match="compute_dtype must be one of"):
        load(compute_dtype="int8")


@pytest.mark.slow
@pytest.mark.parametrize("compute_dtype", ["bfloat16", "float32"])
@pytest.mark.parametrize("nodes", [1, 4])
def test_a_cpu_widens_neither_bfloat16_weights_nor_the_cache(nodes, compute_dtype, optimized):
    sizes = {"vocab_size": 1000, "hidden_size": 256, "mlp_size": 640, "heads": 4, "kv_heads": 2}
    model = shapes.abstract_llama(1, sizes | {"head_size": 64, "compute_dtype": compute_dtype})
    cache = jax.eval_shape(lambda model: model.init_cache(1, 300), model)

    def read(model, cache, tokens, start):
        inputs = passes.tree_inputs(model, jspec.Tree.chain(tokens), start, 300)
        return passes.extend(model, inputs, cache)

    arguments = model, cache, np.zeros((1, nodes), np.int32), np.zeros(1, np.int32)
    with jax.default_matmul_precision(None):
        text = jax.jit(read, donate_argnums=1).lower(*arguments).compile().as_text()
    assert "bf16[1280,256]" in text and "f32[1280,256]" not in text
    assert "f32[1,2,300,64]" in text and "bf16[1,2,300,64]" not in text
