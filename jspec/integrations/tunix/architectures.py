"""The `Config` under which jspec's decoder computes what a Tunix model does."""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from tunix.models.gemma.model import Gemma
from tunix.models.gemma3.model import Gemma3
from tunix.models.llama3.model import Llama3
from tunix.models.qwen2.model import Qwen2
from tunix.models.qwen3.model import Qwen3
from tunix.models.qwen3p5.model import LayerType, Qwen3p5

from jspec._internal._types import TunixModule
from jspec.integrations.tunix import lora
from jspec.models.config import Config, DeltaRuleConfig, Layer, Rope, Routing

_MAX_LENGTH = 2**20  # Tunix's models state no limit
# These two don't take the base of their rotary frequencies from a config, even if it has one.
_LLAMA_ROPE_BASE = 1_000_000
_GEMMA_ROPE_BASE = 10_000


def config_of(model: TunixModule) -> Config:
    """Raises a ValueError that names what is unsupported, if anything is."""
    family = lora.base_class(model)
    if family not in _FAMILIES:
        raise ValueError(
            f"jspec can't roll out a {family.__module__}.{family.__name__}. It supports Tunix's "
            f"own {', '.join(known.__name__ for known in _FAMILIES)}"
        )
    return _FAMILIES[family](model)


def _llama(model: Llama3) -> Config:
    return _llama_like(model.config, _LLAMA_ROPE_BASE, tied_head=model.config.weight_tying)


def _qwen2(model: Qwen2) -> Config:
    own = model.config
    return _llama_like(own, own.rope_theta, tied_head=own.use_tied_embedding, qkv_bias=True)


def _qwen3(model: Qwen3) -> Config:
    own = model.config
    config = _llama_like(own, own.rope_theta, tied_head=own.use_tied_embedding, qk_norm=True)
    if own.num_experts is None:
        return config
    return dataclasses.replace(
        config,
        layers=tuple(dataclasses.replace(layer, routed=True) for layer in config.layers),
        routing=Routing(own.num_experts, own.num_experts_per_tok, own.hidden_dim),
    )


def _qwen3_5(model: Qwen3p5) -> Config:
    own = model.config
    by_kind = {
        LayerType.FULL_ATTENTION: Layer(_rope(own.rotary_dim, own.rope_theta)),
        LayerType.LINEAR_ATTENTION: Layer(recurrent=True),
    }
    return dataclasses.replace(
        _llama_like(own, own.rope_theta, tied_head=own.use_tied_embedding, qk_norm=True),
        layers=tuple(by_kind[kind] for kind in own.layer_types),
        norm_offset=float(own.use_norm_offset),
        attention_gate=own.attn_output_gate,
        delta=DeltaRuleConfig(
            key_heads=own.linear_num_key_heads,
            value_heads=own.linear_num_value_heads,
            key_size=own.linear_key_head_dim,
            value_size=own.linear_value_head_dim,
            conv_size=own.linear_conv_kernel_dim,
        ),
    )


def _gemma(model: Gemma) -> Config:
    own = model.config
    if own.use_post_attn_norm != own.use_post_ffw_norm:
        raise ValueError("jspec needs use_post_attn_norm and use_post_ffw_norm to be equal")
    rope = _rope(own.head_dim, _GEMMA_ROPE_BASE)
    return _gemma_like(
        own,
        layers=tuple(Layer(rope, layer.attn.sliding_window_size) for layer in model.layers),
        attention_scale=own.head_dim**-0.5,
        output_norms=own.use_post_attn_norm,
        attention_cap=own.attn_logits_soft_cap,
        logit_cap=own.final_logit_softcap,
    )


def _gemma3(model: Gemma3) -> Config:
    own = model.config
    if own.vision_config is not None:
        raise ValueError("jspec can't roll out a Gemma3 with a vision_config: make it text_only")

    def layer(attention: TunixModule) -> Layer:
        rope = _rope(own.head_dim, attention.rope_base_frequency, attention.rope_scale_factor)
        return Layer(rope, attention.sliding_window_size)

    return _gemma_like(
        own,
        layers=tuple(layer(one.attn) for one in model.layers),
        attention_scale=model.layers[0].attn.query_pre_attn_scalar,
        output_norms=True,
        qk_norm=True,
    )


def _llama_like(own: Any, rope_base: float, **fields: Any) -> Config:
    return _sized_like(
        own,
        vocab_size=own.vocab_size,
        layers=(Layer(_rope(own.head_dim, rope_base)),) * own.num_layers,
        activation="silu",
        norm_epsilon=own.norm_eps,
        attention_scale=own.head_dim**-0.5,
        **fields,
    )


def _gemma_like(own: Any, **fields: Any) -> Config:
    return _sized_like(
        own,
        vocab_size=own.num_embed,
        activation="gelu_pytorch_tanh",
        norm_epsilon=1e-6,
        norm_offset=1.0,
        embedding_scale=own.embed_dim**0.5,
        tied_head=True,
        **fields,
    )


def _sized_like(own: Any, **fields: Any) -> Config:
    return Config(
        max_length=_MAX_LENGTH,
        hidden_size=own.embed_dim,
        mlp_size=own.hidden_dim,
        heads=own.num_heads,
        kv_heads=own.num_kv_heads,
        head_size=own.head_dim,
        **fields,
    )


def _rope(head_size: int, base: float, slowdown: float = 1.0) -> Rope:
    frequencies = float(base) ** -(np.arange(0, head_size, 2) / head_size) / slowdown
    return Rope(tuple(frequencies.tolist()))


_FAMILIES: dict[type, Callable[[TunixModule], Config]] = {
    Llama3: _llama,
    Qwen2: _qwen2,
    Qwen3: _qwen3,
    Qwen3p5: _qwen3_5,
    Gemma: _gemma,
    Gemma3: _gemma3,
}
