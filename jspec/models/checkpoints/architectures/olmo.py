"""OLMo 2 and 3, which normalise what attention and the MLP return, and not what they read."""

from jspec._internal._types import JsonObject
from jspec.models.checkpoints.architectures import llama
from jspec.models.checkpoints.architectures.base import Architecture, HfConfig
from jspec.models.config import Config

_TENSORS = llama.TENSORS | {
    "attention_output_norm": ("layers.{}.post_attention_layernorm",),
    "mlp_output_norm": ("layers.{}.post_feedforward_layernorm",),
}
del _TENSORS["attention_norm"], _TENSORS["mlp_norm"]
_USUAL_BASE = 500_000.0


def _olmo2(hf: HfConfig, window: int | None = None) -> Config:
    return llama.configure(
        hf,
        window=window,
        input_norms=False,
        output_norms=True,
        qk_norm=True,
        qk_norm_spans_heads=True,
    )


def _olmo3(hf: HfConfig) -> Config:
    return _olmo2(hf, hf.sliding_window)


def _with_rope_by_layer(settings: JsonObject) -> JsonObject:
    """One base serves all layers, and a scaling only the full ones.

    Given those for the model as a whole, transformers would lose the one or the other.
    """
    rest = dict(settings)
    stated, scaling = rest.pop("rope_parameters", None) or {}, rest.pop("rope_scaling", None) or {}
    base = {"rope_theta": stated.get("rope_theta", rest.pop("rope_theta", _USUAL_BASE))}
    if not stated.keys() & {llama.FULL, llama.SLIDING}:
        stated = {llama.FULL: stated}
    full, sliding = (stated.get(kind) or {} for kind in (llama.FULL, llama.SLIDING))
    by_layer = {llama.FULL: base | full | scaling, llama.SLIDING: base | sliding}
    for own in by_layer.values():
        own["rope_type"] = own.pop("type", own.get("rope_type", "default"))
    return rest | {"rope_parameters": by_layer}


OLMO2 = Architecture("Olmo2ForCausalLM", _olmo2, _TENSORS)
OLMO3 = Architecture("Olmo3ForCausalLM", _olmo3, _TENSORS, respelled=_with_rope_by_layer)
