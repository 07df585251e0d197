"""Gemma 4, dense or with experts."""

import dataclasses

from jspec.models.checkpoints.architectures import gemma, llama
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig, require
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.layout import WholeName
from jspec.models.config import Config, Layer, Routing

_TENSORS = gemma.TENSORS | {
    "scale": (WholeName("layers.{}.layer_scalar"),),
    "layer_inputs.embedding": ("embed_tokens_per_layer",),
    "layer_inputs.projection": ("per_layer_model_projection",),
    "layer_inputs.norm": ("per_layer_projection_norm",),
    "input_mixer.gate": ("layers.{}.per_layer_input_gate",),
    "input_mixer.out": ("layers.{}.per_layer_projection",),
    "input_mixer.norm": ("layers.{}.post_per_layer_input_norm",),
    "side.experts.router": ("layers.{}.router.proj",),
    "side.experts.up": (WholeName("layers.{}.experts.gate_up_proj"),),
    "side.experts.down": (WholeName("layers.{}.experts.down_proj"),),
    "side.router_scale": (WholeName("layers.{}.router.scale"),),
    "side.expert_scales": (WholeName("layers.{}.router.per_expert_scale"),),
    "side.input_norm": ("layers.{}.pre_feedforward_layernorm_2",),
    "side.output_norm": ("layers.{}.post_feedforward_layernorm_2",),
    "side.dense_norm": ("layers.{}.post_feedforward_layernorm_1",),
}
_EXPERTS_APART = {  # as quantised checkpoints have them
    "side.experts.up": tuple(f"layers.{{}}.experts.{{expert}}.{x}_proj" for x in ("gate", "up")),
    "side.experts.down": ("layers.{}.experts.{expert}.down_proj",),
}


def _configure(hf: HfConfig) -> Config:
    require(hf, "use_bidirectional_attention", None, "vision")
    if not hasattr(hf, "per_layer_config"):
        raise CheckpointError("Gemma 4 needs a newer transformers: pip install -U transformers")
    layer_input_size = getattr(hf, "hidden_size_per_layer_input", 0)
    if layer_input_size:
        require(hf, "vocab_size_per_layer_input", hf.vocab_size)
    routing = None
    if getattr(hf, "enable_moe_block", False):
        sizes = hf.num_experts, hf.top_k_experts, hf.moe_intermediate_size
        routing = Routing(*sizes, beside_mlp=True)
    return llama.configure(
        hf.per_layer_config[0],
        [_layer(hf, index, routing is not None) for index in range(hf.num_hidden_layers)],
        attention_scale=1.0,
        embedding_scale=hf.hidden_size**0.5,
        qk_norm=True,
        value_norm=True,
        output_norms=True,
        block_scales=True,
        layer_input_size=layer_input_size,
        routing=routing,
        logit_cap=hf.final_logit_softcapping,
    )


def _layer(hf: HfConfig, index: int, routed: bool) -> Layer:
    own, kind = hf.per_layer_config[index], hf.layer_types[index]
    keys_from, owners = None, hf.num_hidden_layers - hf.num_kv_shared_layers
    if index >= owners:  # it borrows from the last layer of its kind that has keys of its own
        lenders = [n for n in range(owners) if hf.layer_types[n] == kind]
        if not lenders:
            raise CheckpointError(f"num_kv_shared_layers leaves no {kind} layer with its own keys")
        keys_from = lenders[-1]
    is_wide = hf.use_double_wide_mlp and keys_from is not None
    return dataclasses.replace(
        llama.attention_layer(own, kind, hf.sliding_window),
        routed=routed,
        keys_from=keys_from,
        keys_are_values=hf.attention_k_eq_v and kind == llama.FULL,
        head_size=own.head_dim,
        kv_heads=own.num_key_value_heads,
        mlp_size=hf.intermediate_size * (2 if is_wide else 1),
    )


GEMMA4 = Architecture(
    "Gemma4ForCausalLM",
    _configure,
    _TENSORS,
    other_names=_EXPERTS_APART,
    per_layer=("head_dim", "num_key_value_heads"),
)
GEMMA4_UNIFIED = dataclasses.replace(GEMMA4, class_name="Gemma4UnifiedForCausalLM")
