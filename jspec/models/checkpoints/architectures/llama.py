"""Llama, from which most others differ in a few settings."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from jspec.models.checkpoints import rope_scaling
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.config import Config, Layer

TENSORS = {
    "embedding": ("embed_tokens",),
    "attention_norm": ("layers.{}.input_layernorm",),
    "attention.qkv": tuple(f"layers.{{}}.self_attn.{part}_proj" for part in "qkv"),
    "attention.q_norm": ("layers.{}.self_attn.q_norm",),
    "attention.k_norm": ("layers.{}.self_attn.k_norm",),
    "attention.out": ("layers.{}.self_attn.o_proj",),
    "mlp_norm": ("layers.{}.post_attention_layernorm",),
    "mlp.up": ("layers.{}.mlp.gate_proj", "layers.{}.mlp.up_proj"),
    "mlp.down": ("layers.{}.mlp.down_proj",),
    "norm": ("norm",),
    "head": ("lm_head",),
}


def configure(hf: HfConfig, **changes: Any) -> Config:
    head_size = getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads
    window = changes.pop("window", None)
    default_kind = "sliding_attention" if window else "full_attention"

    stated_length = hf.max_position_embeddings

    def rope_parameters(kind: str) -> Mapping[str, Any]:
        return hf.rope_parameters.get(kind, hf.rope_parameters)

    def layer(kind: str) -> Layer:
        rotary = rope_scaling.from_parameters(rope_parameters(kind), head_size, stated_length)
        return Layer(rotary, window if kind == "sliding_attention" else None)

    kinds = getattr(hf, "layer_types", None) or [default_kind] * hf.num_hidden_layers
    lengths = [rope_scaling.context_length(rope_parameters(kind), stated_length) for kind in kinds]
    config = Config(
        vocab_size=hf.vocab_size,
        max_length=max(lengths, default=stated_length),
        hidden_size=hf.hidden_size,
        mlp_size=hf.intermediate_size,
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads or hf.num_attention_heads,
        head_size=head_size,
        layers=tuple(map(layer, kinds)),
        activation=getattr(hf, "hidden_activation", None) or hf.hidden_act,
        norm_epsilon=hf.rms_norm_eps,
        attention_scale=head_size**-0.5,
        tied_head=hf.tie_word_embeddings,
        qkv_bias=getattr(hf, "attention_bias", False),
        out_bias=getattr(hf, "attention_bias", False),
        mlp_bias=getattr(hf, "mlp_bias", False),
    )
    return dataclasses.replace(config, **changes)


LLAMA = Architecture("LlamaForCausalLM", configure, TENSORS)
