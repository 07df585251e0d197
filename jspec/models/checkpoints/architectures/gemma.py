"""Gemma 2 and 3."""

from typing import Any

from jspec.models.checkpoints.architectures import llama
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.config import Config

TENSORS = llama.TENSORS | {
    "attention_output_norm": ("layers.{}.post_attention_layernorm",),
    "mlp_norm": ("layers.{}.pre_feedforward_layernorm",),
    "mlp_output_norm": ("layers.{}.post_feedforward_layernorm",),
}


def _gemma(hf: HfConfig, **changes: Any) -> Config:
    if getattr(hf, "use_bidirectional_attention", False):
        raise CheckpointError("use_bidirectional_attention is set, so this is no causal model")
    return llama.configure(
        hf,
        window=hf.sliding_window,
        attention_scale=hf.query_pre_attn_scalar**-0.5,
        embedding_scale=hf.hidden_size**0.5,
        norm_offset=1.0,
        output_norms=True,
        logit_cap=hf.final_logit_softcapping,
        **changes,
    )


def _gemma2(hf: HfConfig) -> Config:
    return _gemma(hf, attention_cap=hf.attn_logit_softcapping)


def _gemma3(hf: HfConfig) -> Config:
    return _gemma(hf, qk_norm=True)


GEMMA2 = Architecture("Gemma2ForCausalLM", _gemma2, TENSORS)
GEMMA3 = Architecture("Gemma3ForCausalLM", _gemma3, TENSORS)
