"""Qwen3.5, dense or with experts. Most of its layers are recurrent."""

from jspec.models.checkpoints import rope_scaling
from jspec.models.checkpoints.architectures import llama, qwen3_moe
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig, require
from jspec.models.checkpoints.layout import WholeName
from jspec.models.config import Config, DeltaRuleConfig, Layer, Routing

_DELTA = "layers.{}.linear_attn."
_SHARED = "layers.{}.mlp.shared_expert"
_DENSE = llama.TENSORS | {
    "delta.qkv": (_DELTA + "in_proj_qkv",),
    "delta.convolution": (_DELTA + "conv1d",),
    "delta.gates": tuple(f"{_DELTA}in_proj_{part}" for part in "zba"),
    "delta.log_decay_speeds": (WholeName(_DELTA + "A_log"),),
    "delta.decay_biases": (WholeName(_DELTA + "dt_bias"),),
    "delta.norm": (_DELTA + "norm",),
    "delta.out": (_DELTA + "out_proj",),
}
_MIXTURE = qwen3_moe.ROUTER | {
    "mlp.shared.up": (_SHARED + ".gate_proj", _SHARED + ".up_proj"),
    "mlp.shared.down": (_SHARED + ".down_proj",),
    "mlp.shared_gate": (_SHARED + "_gate",),
}


def _configure(hf: HfConfig, routing: Routing | None = None) -> Config:
    require(hf, "attn_output_gate", True)
    require(hf, "output_gate_type", "swish", "silu")
    # For text, the three axes of its multimodal RoPE hold the same position.
    parameters = dict(hf.rope_parameters)
    rotated = int(hf.head_dim * parameters.pop("partial_rotary_factor", 1.0))
    rope = rope_scaling.from_parameters(parameters, rotated, hf.max_position_embeddings)
    by_kind = {
        llama.FULL: Layer(rope, routed=routing is not None),
        "linear_attention": Layer(recurrent=True, routed=routing is not None),
    }
    delta = DeltaRuleConfig(
        key_heads=hf.linear_num_key_heads,
        value_heads=hf.linear_num_value_heads,
        key_size=hf.linear_key_head_dim,
        value_size=hf.linear_value_head_dim,
        conv_size=hf.linear_conv_kernel_dim,
    )
    return llama.configure(
        hf,
        [by_kind[llama.known_kind(kind, by_kind)] for kind in hf.layer_types],
        qk_norm=True,
        norm_offset=1.0,
        attention_gate=True,
        delta=delta,
        routing=routing,
    )


def _with_experts(hf: HfConfig) -> Config:
    require(hf, "norm_topk_prob", True)
    require(hf, "mlp_only_layers", [])
    require(hf, "decoder_sparse_step", 1)
    sizes = hf.num_experts, hf.num_experts_per_tok, hf.moe_intermediate_size
    return _configure(hf, Routing(*sizes, shared_size=hf.shared_expert_intermediate_size))


QWEN3_5 = Architecture("Qwen3_5ForCausalLM", _configure, _DENSE)
QWEN3_5_MOE = Architecture(
    "Qwen3_5MoeForCausalLM",
    _with_experts,
    _DENSE | _MIXTURE | qwen3_moe.EXPERTS_STACKED,
    other_names=qwen3_moe.EXPERTS_APART,
)
