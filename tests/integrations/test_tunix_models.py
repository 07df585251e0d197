"""jspec's decoder gives the logits of Tunix's models. Run with `make test-tunix`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

pytest.importorskip("tunix")

import qwix
from flax import nnx
from jax.sharding import Mesh
from jax.sharding import PartitionSpec as P
from tunix import RolloutConfig
from tunix.models.gemma import model as gemma
from tunix.models.gemma3 import model as gemma3
from tunix.models.llama3 import model as llama3
from tunix.models.qwen2 import model as qwen2
from tunix.models.qwen3 import model as qwen3
from tunix.models.qwen3p5 import model as qwen3p5
from tunix.rl.common import align_routed_experts

from jspec.integrations.tunix import SpeculativeRollout
from jspec.integrations.tunix.lora import adapter_of
from jspec.models import with_adapter

pytestmark = [pytest.mark.tunix, pytest.mark.usefixtures("tunixs_settings")]

VOCAB, PAD, BOS, EOS = 30, 0, 1, 2
SIZES = {"num_layers": 2, "embed_dim": 16, "hidden_dim": 24, "head_dim": 8}
SIZES |= {"num_heads": 4, "num_kv_heads": 2}
LLAMA = SIZES | {"vocab_size": VOCAB, "rope_theta": 50, "norm_eps": 1e-2}
GEMMA = SIZES | {"num_embed": VOCAB, "sliding_window_size": 3}
GEMMA2 = GEMMA | {
    "attention_types": (gemma.AttentionType.LOCAL_SLIDING, gemma.AttentionType.GLOBAL),
    "use_post_attn_norm": True,
    "use_post_ffw_norm": True,
    "attn_logits_soft_cap": 2.0,
    "final_logit_softcap": 3.0,
}
GEMMA3 = GEMMA | {
    "num_layers": 6,  # the sixth is the first without a window
    "local_base_frequency": 20,
    "global_base_frequency": 300,
    "global_scale_factor": 4.0,
    "query_pre_attn_norm": (
        gemma3.QueryPreAttentionNormalisation.BY_ONE_OVER_SQRT_EMBED_DIM_DIV_NUM_HEADS
    ),
    "param_dtype": jnp.float32,
}
QWEN3_5 = LLAMA | {
    "full_attention_interval": 2,
    "partial_rotary_factor": 0.5,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 6,
    "dtype": jnp.float32,
    "param_dtype": jnp.float32,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2}
FAMILIES = {
    "llama3": (llama3.Llama3, llama3.ModelConfig, LLAMA),
    "qwen2": (qwen2.Qwen2, qwen2.ModelConfig, LLAMA),
    "qwen3": (qwen3.Qwen3, qwen3.ModelConfig, LLAMA),
    "qwen3.5": (qwen3p5.Qwen3p5, qwen3p5.ModelConfig, QWEN3_5),
    "gemma": (gemma.Gemma, gemma.ModelConfig, GEMMA2),
    "gemma3": (gemma3.Gemma3, gemma3.ModelConfig, GEMMA3),
}
TOKENS = np.random.default_rng(0).integers(0, VOCAB, (2, 9))


@pytest.fixture
def tunixs_settings():
    """Tunix broadcasts across ranks, on threads of its own too."""
    jax.config.update("jax_numpy_rank_promotion", "allow")
    yield
    jax.config.update("jax_numpy_rank_promotion", "raise")


class Letters:
    """A tokenizer of a to z, with _ for padding, ^ for the start and $ for the end."""

    SYMBOLS = "_^$ abcdefghijklmnopqrstuvwxyz"

    def encode(self, text):
        return [self.SYMBOLS.index(symbol) for symbol in text]

    def decode(self, ids):
        return "".join(self.SYMBOLS[token] for token in ids)

    def pad_id(self):
        return PAD

    def bos_id(self):
        return BOS

    def eos_id(self):
        return EOS


def randomize(model, kind=nnx.Param, seed=0):
    """Tunix starts some weights at 0 or 1, where a mix-up would change nothing."""
    rng = np.random.default_rng(seed)

    def random(leaf):
        values = 0.3 * rng.standard_normal(leaf.shape) + 0.7 * (leaf.ndim == 1)
        return jax.device_put(values.astype(leaf.dtype))

    nnx.update(model, jax.tree.map(random, nnx.state(model, kind)))
    return model


def tiny(family="qwen3", seed=0, **changes):
    model, config, fields = FAMILIES[family]
    shapes = nnx.eval_shape(lambda: model(config(**fields | changes), rngs=nnx.Rngs(0)))
    return randomize(shapes, seed=seed)


def with_lora(model, *rules):
    everywhere = qwix.LoraRule(module_path=".*_proj|.*_einsum|lm_head", rank=2, alpha=3.0)
    provider = qwix.LoraProvider([*rules, everywhere])
    return qwix.apply_lora_to_model(model, provider, **model.get_model_input(), rngs=nnx.Rngs(0))


def mesh_of(first=0, **axes):
    axes = axes or {"fsdp": 1, "tp": 1}
    devices = jax.devices()[first:][: np.prod(list(axes.values()))]
    return Mesh(np.reshape(devices, list(axes.values())), tuple(axes))


def rollout_of(model, mesh=None, config=None, **settings):
    return SpeculativeRollout(
        rollout_actor=model,
        tokenizer=Letters(),
        mesh=mesh or mesh_of(),
        rollout_config=config or RolloutConfig(),
        **settings,
    )


@nnx.jit
def tunixs_logits(model):
    batch, length = TOKENS.shape
    positions = jnp.broadcast_to(jnp.arange(length), TOKENS.shape)
    causal = jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
    return model(jnp.asarray(TOKENS), positions, None, causal)[0]


@jax.jit
def jspecs_logits(decoder):
    return decoder(TOKENS)


def assert_same_logits(rollout, model, tolerance=1e-4):
    decoder = rollout.llm.model
    for name in rollout.llm.adapters:
        decoder = with_adapter(decoder, rollout.llm._client.weights.adapters.find(name).weights)
    np.testing.assert_allclose(jspecs_logits(decoder), tunixs_logits(model), atol=tolerance)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("llama3", {}),
        ("llama3", {"weight_tying": True}),
        ("qwen2", {}),
        ("qwen2", {"use_tied_embedding": True}),
        ("qwen3", {}),
        ("qwen3", {"use_tied_embedding": True}),
        ("qwen3", EXPERTS),
        ("qwen3.5", {}),
        ("gemma", {}),
        ("gemma", {"use_post_attn_norm": False, "use_post_ffw_norm": False, "num_kv_heads": 4}),
        ("gemma3", {}),
    ],
    ids=str,
)
def test_logits_equal_tunixs(family, changes):
    model = tiny(family, **changes)
    # Through Gemma 3's six layers, one ulp in each weight already moves Tunix's logits by 6e-5.
    assert_same_logits(rollout_of(model), model, 5e-4 if family == "gemma3" else 1e-4)


@pytest.mark.parametrize("family", ["qwen2", "qwen3.5", "gemma"])
def test_each_adapter_has_the_scale_of_its_own_rule_and_an_update_copies_no_weight(family):
    base = tiny(family)
    first = qwix.LoraRule(module_path="layers/0/.*_(proj|einsum)", rank=3, alpha=1.0)
    only_einsums = qwix.LoraRule(module_path="layers/1/.*/.*", op_names=["einsum"], rank=1, alpha=2)
    model = with_lora(base, first, only_einsums)
    rollout = rollout_of(model)
    embedding = rollout.llm.model.embedding[...]
    randomize(model, nnx.LoRAParam)
    rollout.update_params(nnx.state(model, nnx.LoRAParam), (nnx.LoRAParam,))
    assert_same_logits(rollout, model)
    assert rollout.llm.model.embedding[...] is embedding
    adapted = with_adapter(rollout.llm.model, adapter_of(model, rollout.llm.model))
    np.testing.assert_allclose(jspecs_logits(adapted), tunixs_logits(model), atol=1e-4)
    assert not np.allclose(tunixs_logits(model), tunixs_logits(base), atol=0.1)


@pytest.mark.parametrize(
    ("stored", "computed", "data_type", "expected", "tolerance"),
    [
        ("bfloat16", "float32", None, ("bfloat16", "float32"), 1e-4),
        ("float32", "bfloat16", None, ("bfloat16", "bfloat16"), 0.2),
        ("float32", "float32", "bfloat16", ("bfloat16", "bfloat16"), 0.2),
    ],
)
def test_it_computes_in_the_models_type_or_the_configs(
    stored, computed, data_type, expected, tolerance
):
    model = tiny(param_dtype=jnp.dtype(stored), dtype=jnp.dtype(computed))
    rollout = rollout_of(model, config=RolloutConfig(data_type=data_type))
    decoder = rollout.llm.model
    assert (decoder.embedding.dtype.name, decoder.compute_dtype.name) == expected
    assert_same_logits(rollout, model, tolerance)


def test_an_adapter_too_small_for_bfloat16_weights_still_counts():
    model = randomize(with_lora(tiny(param_dtype=jnp.bfloat16)), nnx.LoRAParam)
    nnx.update(model, jax.tree.map(lambda factor: factor / 32, nnx.state(model, nnx.LoRAParam)))
    assert_same_logits(rollout_of(model), model)


def test_heads_are_split_over_the_axis_tp_wherever_it_stands():
    model, mesh = tiny("qwen2"), mesh_of(tp=2, fsdp=2)
    rollout = rollout_of(model, mesh)
    assert_same_logits(rollout, model)
    block = rollout.llm.model.blocks[0]
    sharding = block.attention.qkv.weight[...].sharding
    assert sharding.spec == P("model", None)
    assert block.mlp.down.weight[...].sharding.spec == P(None, "model")
    assert sharding.mesh.devices.tolist() == mesh.devices.T.tolist()


def test_a_mixtures_routes_line_up_with_the_tokens_that_tunix_trains_on():
    model, config = tiny(**EXPERTS), RolloutConfig(max_tokens_to_generate=5, max_prompt_length=8)
    config.return_routed_experts = True
    rollout = rollout_of(model, mesh_of(tp=2), config, drafter=None)
    assert rollout.llm.model.blocks[0].mlp.experts.up[...].sharding.spec == P("model")
    output = rollout.generate(["abc", "de_fg"], config)
    aligned = align_routed_experts(output.routed_experts, list(map(len, output.tokens)), 8, 5)

    for prompt, tokens, routes in zip(
        output.left_padded_prompt_tokens, output.tokens, aligned, strict=True
    ):
        text = np.append(prompt, tokens)[:12]
        layer, real = model.layers[0], text[text != PAD][None]
        x, causal = model.embedder.encode(real), jnp.tri(real.size, dtype=bool)[None]
        x += layer.attn(layer.input_layernorm(x), jnp.arange(real.size)[None], None, causal)[1]
        _, chosen = jax.lax.top_k(layer.mlp.router(layer.post_attention_layernorm(x)), 2)
        np.testing.assert_array_equal(routes[: len(text)][text != PAD, 0], chosen[0])
        assert (routes[:8][prompt == PAD] == -1).all() and (routes[12] == -1).all()


def test_an_empty_mesh_means_one_device():
    model = tiny()
    rollout = rollout_of(model, Mesh(np.empty((), object), ()))
    assert_same_logits(rollout, model)
    assert rollout.llm.model.embedding[...].devices() == {jax.devices()[0]}


def subclassed():
    class Mine(qwen3.Qwen3):
        pass

    return nnx.eval_shape(lambda: Mine(qwen3.ModelConfig(**LLAMA), rngs=nnx.Rngs(0)))


def with_own_adapter():
    model = tiny()
    model.layers[0].mlp.up_proj = nnx.LoRALinear(16, 24, lora_rank=2, rngs=nnx.Rngs(0))
    return model


def quantised():
    rule = qwix.LoraRule(module_path=".*up_proj", rank=2, alpha=2.0, weight_qtype=jnp.int8)
    return with_lora(tiny(), rule)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (subclassed, r"a \S+\.Mine\. It supports Tunix's own Llama3, Qwen2, Qwen3, Qwen3p5, Gemma"),
        (lambda: tiny("gemma", use_post_ffw_norm=False), "use_post_ffw_norm"),
        (with_own_adapter, "adapter layers/0/mlp/up_proj/lora/lora_a"),
        (quantised, "quantised"),
    ],
)
def test_what_the_decoder_cannot_compute_is_refused_by_name(make, cause):
    model = make()
    with pytest.raises(ValueError, match=cause):
        rollout_of(model)


def test_a_gemma3_that_sees_images_is_refused():
    model = tiny("gemma3")
    model.config.vision_config = gemma3.vision.SigLIPConfig()
    with pytest.raises(ValueError, match="vision_config"):
        rollout_of(model)
