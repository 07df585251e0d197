"""Qwen3 with mixtures of experts."""

import dataclasses

from jspec.models.checkpoints.architectures import llama
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.checkpoints.layout import WholeName
from jspec.models.config import Config, Routing

ROUTER = {"mlp.experts.router": ("layers.{}.mlp.gate",)}
EXPERTS_APART = {
    "mlp.experts.up": tuple(f"layers.{{}}.mlp.experts.{{expert}}.{x}_proj" for x in ("gate", "up")),
    "mlp.experts.down": ("layers.{}.mlp.experts.{expert}.down_proj",),
}
EXPERTS_STACKED = {
    "mlp.experts.up": (WholeName("layers.{}.mlp.experts.gate_up_proj"),),
    "mlp.experts.down": (WholeName("layers.{}.mlp.experts.down_proj"),),
}


def _configure(hf: HfConfig) -> Config:
    def is_routed(index: int) -> bool:
        is_due = (index + 1) % hf.decoder_sparse_step == 0
        return hf.num_experts > 0 and is_due and index not in hf.mlp_only_layers

    kind = llama.SLIDING if hf.sliding_window else llama.FULL
    layer = llama.attention_layer(hf, kind, hf.sliding_window)
    layers = [dataclasses.replace(layer, routed=is_routed(n)) for n in range(hf.num_hidden_layers)]
    routing = None
    if hf.num_experts:
        sizes = hf.num_experts, hf.num_experts_per_tok, hf.moe_intermediate_size
        routing = Routing(*sizes, normalized=hf.norm_topk_prob)
    return llama.configure(hf, layers, qk_norm=True, routing=routing)


QWEN3_MOE = Architecture(
    "Qwen3MoeForCausalLM",
    _configure,
    llama.TENSORS | ROUTER | EXPERTS_APART,
    other_names=EXPERTS_STACKED,
)
