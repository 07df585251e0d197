"""Qwen2 and Qwen3."""

from jspec.models.checkpoints.architectures import llama
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.config import Config


def _qwen2(hf: HfConfig) -> Config:
    return llama.configure(hf, window=hf.sliding_window, qkv_bias=True, out_bias=False)


def _qwen3(hf: HfConfig) -> Config:
    return llama.configure(hf, window=hf.sliding_window, qk_norm=True)


QWEN2 = Architecture("Qwen2ForCausalLM", _qwen2, llama.TENSORS)
QWEN3 = Architecture("Qwen3ForCausalLM", _qwen3, llama.TENSORS)
