"""Mistral."""

from jspec.models.checkpoints.architectures import llama
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.config import Config


def _mistral(hf: HfConfig) -> Config:
    return llama.configure(hf, window=hf.sliding_window)


MISTRAL = Architecture("MistralForCausalLM", _mistral, llama.TENSORS)
