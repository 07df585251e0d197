"""Experts, recurrent layers and borrowed keys, at real widths, compiled for an H100."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from benchmarks import shapes
from jspec.drafters import Combined, Ngram, Recycle
from jspec.models.checkpoints import configs
from jspec.models.checkpoints.source import Source
from jspec.models.decoder import Decoder
from jspec.pallas.backends import has_triton
from tests import compiled_step, gpus, hlo, tiny

pytestmark = [pytest.mark.compile, pytest.mark.usefixtures("optimized")]

# The widths are the defaults of transformers. The number counts the layers that suit the kernel.
FAMILIES = {
    "qwen3_5_moe_text": (
        {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
        1,
    ),
    "gemma4_text": (
        {
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
        },
        2,  # the heads of its full layers are too wide
    ),
}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_step_runs_the_kernel_and_has_no_loop_of_unknown_length(family, tmp_path):
    settings, kernels = FAMILIES[family]
    _, config, _ = configs.configure(Source(tmp_path), settings | {"model_type": family})
    shapes = jax.eval_shape(lambda: Decoder(config))
    model = jax.tree.map(lambda leaf: leaf.update(dtype=jnp.bfloat16), shapes)
    drafter = Combined(Ngram(), Recycle(), nodes=8)

    def init(model):
        prompts = np.ones((1, 8), int)
        return jspec.init(tiny.KEY, model, prompts, max_new_tokens=1000, drafter=drafter)

    def step(model, state):
        return jspec.step(model, state, drafter=drafter)

    with gpus.pretend("H100"):
        state = jax.eval_shape(init, model)
    with jax.default_matmul_precision(None), gpus.filter_sweeps(kept=False):
        launched = hlo.Program(gpus.compiled("H100", step, model, state, donate=1)).launches()
    scopes = [one.scope for one in launched if "mosaic_gpu" in one.line]
    assert sum("jspec_tree_attention" in scope for scope in scopes) == kernels


@pytest.mark.parametrize("gpu", ["H100"] + ["A100"] * has_triton())
def test_a_mixtures_pass_is_two_kernels_a_layer_that_read_the_experts_in_place(gpu):
    arguments = compiled_step.mixture_pass_arguments()
    with jax.default_matmul_precision(None):
        compiled = gpus.compiled(gpu, shapes.score_pass, *arguments, donate=1)
    scopes = [one.scope for one in hlo.Program(compiled).launches() if gpus.CALLS[gpu] in one.line]
    assert sum("jspec_grouped_product" in scope for scope in scopes) == 2 * compiled_step.LAYERS
    assert " while(" not in compiled.as_text()
    experts = arguments[0].blocks[0].mlp.experts
    assert not any(hlo.Program(compiled).copies_of(x.size) for x in (experts.up, experts.down))
