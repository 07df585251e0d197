"""SmolLM3: Llama, with no positions in some layers."""

import dataclasses

from jspec.models.checkpoints.architectures import llama
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.config import Config


def _configure(hf: HfConfig) -> Config:
    layers = [llama.attention_layer(hf, kind, hf.sliding_window) for kind in hf.layer_types]
    for index, layer in enumerate(layers):
        if not hf.no_rope_layers[index]:  # despite its name, 1 means that a layer has RoPE
            layers[index] = dataclasses.replace(layer, rope=None)
    return llama.configure(hf, layers)


SMOLLM3 = Architecture("SmolLM3ForCausalLM", _configure, llama.TENSORS)
