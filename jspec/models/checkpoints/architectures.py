"""Each supported architecture: how to read its config, and what its tensors are called."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jspec.models.checkpoints import rope_scaling
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.config import Config, Layer


@dataclasses.dataclass(frozen=True)
class Architecture:
    """`tensors` maps each of the decoder's modules to the checkpoint modules that fill it."""

    configure: Callable[[Any], Config]
    tensors: Mapping[str, tuple[str, ...]]
    transposed: bool = False  # whether the blocks' matrices are stored [in, out]


def _llama_like(hf: Any, **changes: Any) -> Config:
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


def _gemma(hf: Any, **changes: Any) -> Config:
    if getattr(hf, "use_bidirectional_attention", False):
        raise CheckpointError("use_bidirectional_attention is set, so this is no causal model")
    return _llama_like(
        hf,
        window=hf.sliding_window,
        attention_scale=hf.query_pre_attn_scalar**-0.5,
        embedding_scale=hf.hidden_size**0.5,
        norm_offset=1.0,
        output_norms=True,
        logit_cap=hf.final_logit_softcapping,
        **changes,
    )


def _gpt2(hf: Any) -> Config:
    if hf.scale_attn_by_inverse_layer_idx:
        raise CheckpointError("scale_attn_by_inverse_layer_idx is not supported")
    head_size = hf.n_embd // hf.n_head
    return Config(
        vocab_size=hf.vocab_size,
        max_length=hf.n_positions,
        hidden_size=hf.n_embd,
        mlp_size=hf.n_inner or 4 * hf.n_embd,
        heads=hf.n_head,
        kv_heads=hf.n_head,
        head_size=head_size,
        layers=(Layer(),) * hf.n_layer,
        activation=hf.activation_function,
        norm_epsilon=hf.layer_norm_epsilon,
        attention_scale=head_size**-0.5 if hf.scale_attn_weights else 1.0,
        tied_head=hf.tie_word_embeddings,
        gated_mlp=False,
        layer_norm=True,
        qkv_bias=True,
        out_bias=True,
        mlp_bias=True,
        learned_positions=True,
    )


_LLAMA = {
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
_GEMMA = _LLAMA | {
    "attention_output_norm": ("layers.{}.post_attention_layernorm",),
    "mlp_norm": ("layers.{}.pre_feedforward_layernorm",),
    "mlp_output_norm": ("layers.{}.post_feedforward_layernorm",),
}
_GPT2 = {
    "embedding": ("wte",),
    "positions": ("wpe",),
    "attention_norm": ("h.{}.ln_1",),
    "attention.qkv": ("h.{}.attn.c_attn",),
    "attention.out": ("h.{}.attn.c_proj",),
    "mlp_norm": ("h.{}.ln_2",),
    "mlp.up": ("h.{}.mlp.c_fc",),
    "mlp.down": ("h.{}.mlp.c_proj",),
    "norm": ("ln_f",),
    "head": ("lm_head",),
}

# By `model_type` in config.json.
ARCHITECTURES = {
    "gpt2": Architecture(_gpt2, _GPT2, transposed=True),
    "llama": Architecture(_llama_like, _LLAMA),
    "mistral": Architecture(lambda hf: _llama_like(hf, window=hf.sliding_window), _LLAMA),
    "qwen2": Architecture(
        lambda hf: _llama_like(hf, window=hf.sliding_window, qkv_bias=True, out_bias=False), _LLAMA
    ),
    "qwen3": Architecture(
        lambda hf: _llama_like(hf, window=hf.sliding_window, qk_norm=True), _LLAMA
    ),
    "gemma2": Architecture(lambda hf: _gemma(hf, attention_cap=hf.attn_logit_softcapping), _GEMMA),
    "gemma3_text": Architecture(lambda hf: _gemma(hf, qk_norm=True), _GEMMA),
}
