"""Granite, dense or with experts: Llama with four constant factors."""

import dataclasses

from jspec.models.checkpoints.architectures import llama
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.checkpoints.layout import WholeName
from jspec.models.config import Config, Routing

_MIXTURE = "layers.{}.block_sparse_moe"
_AS_PUBLISHED = {
    "mlp.experts.router": (f"{_MIXTURE}.router.layer",),
    "mlp.experts.up": (f"{_MIXTURE}.input_linear",),
    "mlp.experts.down": (f"{_MIXTURE}.output_linear",),
}
_AS_IN_MEMORY = {  # transformers', which trainers may save as they are
    "mlp.experts.router": (f"{_MIXTURE}.router",),
    "mlp.experts.up": (WholeName(f"{_MIXTURE}.experts.gate_up_proj"),),
    "mlp.experts.down": (WholeName(f"{_MIXTURE}.experts.down_proj"),),
}


def _dense(hf: HfConfig) -> Config:
    return llama.configure(
        hf,
        embedding_scale=float(hf.embedding_multiplier),
        attention_scale=float(hf.attention_multiplier),
        residual_scale=float(hf.residual_multiplier),
        logit_scale=1 / hf.logits_scaling,
    )


def _with_experts(hf: HfConfig) -> Config:
    dense = _dense(hf)
    return dataclasses.replace(
        dense,
        layers=tuple(dataclasses.replace(layer, routed=True) for layer in dense.layers),
        routing=Routing(hf.num_local_experts, hf.num_experts_per_tok, hf.intermediate_size),
    )


GRANITE = Architecture("GraniteForCausalLM", _dense, llama.TENSORS)
GRANITE_MOE = Architecture(
    "GraniteMoeForCausalLM", _with_experts, llama.TENSORS | _AS_PUBLISHED, other_names=_AS_IN_MEMORY
)
