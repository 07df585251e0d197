"""Mistral, Ministral and Ministral 3."""

import dataclasses

from jspec.models.checkpoints.architectures import llama
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.config import Config


def _mistral(hf: HfConfig) -> Config:
    return llama.configure(hf, window=hf.sliding_window)


def _ministral3(hf: HfConfig) -> Config:
    kind = llama.SLIDING if hf.sliding_window else llama.FULL
    layer = llama.attention_layer(hf, kind, hf.sliding_window)
    assert layer.rope is not None
    rope = dataclasses.replace(
        layer.rope,
        query_growth=hf.rope_parameters["llama_4_scaling_beta"],
        trained_length=hf.rope_parameters["original_max_position_embeddings"],
    )
    return llama.configure(hf, [dataclasses.replace(layer, rope=rope)] * hf.num_hidden_layers)


MISTRAL = Architecture("MistralForCausalLM", _mistral, llama.TENSORS)
MINISTRAL = Architecture("MinistralForCausalLM", _mistral, llama.TENSORS)
MINISTRAL3 = Architecture("Ministral3ForCausalLM", _ministral3, llama.TENSORS)
