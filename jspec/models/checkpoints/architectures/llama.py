"""Llama, from which most others differ in a few settings."""

import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from jspec._internal._types import Json
from jspec.models.checkpoints import rope_scaling
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig, require
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.config import Config, Layer

FULL, SLIDING = "full_attention", "sliding_attention"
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


def configure(
    hf: HfConfig, layers: Sequence[Layer] | None = None, window: int | None = None, **changes: Any
) -> Config:
    """Llama's config with `changes`. By default the layers follow `layer_types` and `window`."""
    require(hf, "is_causal", True, None)
    head_size, stated_length = _head_size(hf), hf.max_position_embeddings
    kinds = getattr(hf, "layer_types", None) or [SLIDING if window else FULL] * hf.num_hidden_layers
    if layers is None:
        layers = [attention_layer(hf, kind, window) for kind in kinds]
    lengths = [rope_scaling.context_length(_rope(hf, kind), stated_length) for kind in kinds]
    config = Config(
        vocab_size=hf.vocab_size,
        max_length=max(lengths, default=stated_length),
        hidden_size=hf.hidden_size,
        mlp_size=getattr(hf, "intermediate_size", 0),  # absent where every layer has experts
        heads=hf.num_attention_heads,
        kv_heads=hf.num_key_value_heads or hf.num_attention_heads,
        head_size=head_size,
        layers=tuple(layers),
        activation=getattr(hf, "hidden_activation", None) or hf.hidden_act,
        norm_epsilon=hf.rms_norm_eps,
        attention_scale=head_size**-0.5,
        tied_head=hf.tie_word_embeddings,
        qkv_bias=getattr(hf, "attention_bias", False),
        out_bias=getattr(hf, "attention_bias", False),
        mlp_bias=getattr(hf, "mlp_bias", False),
    )
    return dataclasses.replace(config, **changes)


def attention_layer(hf: HfConfig, kind: str, window: int | None) -> Layer:
    window = window if known_kind(kind, (FULL, SLIDING)) == SLIDING else None
    parameters, length = _rope(hf, kind), hf.max_position_embeddings
    return Layer(rope_scaling.from_parameters(parameters, _head_size(hf), length), window)


def known_kind(kind: str, known: Collection[str]) -> str:
    if kind not in known:
        raise CheckpointError(f"{kind!r} in layer_types is not supported")
    return kind


def _head_size(hf: HfConfig) -> int:
    return getattr(hf, "head_dim", None) or hf.hidden_size // hf.num_attention_heads


def _rope(hf: HfConfig, kind: str) -> Mapping[str, Json]:
    return hf.rope_parameters.get(kind, hf.rope_parameters)


LLAMA = Architecture("LlamaForCausalLM", configure, TENSORS)
