"""Reads a head's config.json, and refuses any option that nothing reads."""

from collections.abc import Collection, Mapping
from typing import Any

from jspec._internal._types import Json
from jspec.models.checkpoints.errors import CheckpointError

# Families nest their options in these, and later ones have the last word.
_SECTIONS = ("transformer_layer_config", "eagle_config", "dflash_config", "spec_config")

# Labels, settings of the training, copies of the target's, and what the tensors show too.
_HARMLESS = """
    _attn_implementation _attn_implementation_autoset _name_or_path _torchspec_version algorithm
    architectures attention_bias attention_dropout auto_map bos_token_id confidence_head_alpha
    confidence_head_with_markov decoder_sparse_step draft_num_hidden_layers draft_vocab_size dtype
    embed_requires_grad enable_confidence_head eos_token_id has_no_defaults_at_init
    initializer_range max_anchors max_window_layers mlp_bias model_type num_anchors
    num_aux_hidden_states
    num_hidden_layers num_speculative_tokens output_router_logits pad_token_id pretraining_tp
    router_aux_loss_coef schema_version speculators_config speculators_version step_loss_decay
    swa_window_size target_model_name_or_path target_model_type tie_word_embeddings torch_dtype
    transformers_version trim_loss_positions ttt_length use_cache use_sliding_window use_swa
"""

# Options of variants that jspec doesn't run, and the values at which they change nothing.
_PLAIN_AT = {
    "attention_mode": ("gqa", "mha"),
    "partial_rotary_factor": (1.0,),
    "projector_type": ("dspark", "dflash2"),
    "pure_draft_prefix_len": (0,),
    "rope_is_neox_style": (True,),
    "shift_label": (False,),
    "use_aux_hidden_state": (True,),
    "use_input_layernorm_in_first_layer": (True,),
    "use_last_layernorm": (True,),
    "use_mrope": (False,),
    "use_mtp_layernorm": (False,),
}

_PARTIAL = "partial_rotary_factor"
_REQUIRED: Any = object()


class StoredSettings:
    """The config's sections, merged. A null counts as absent."""

    def __init__(self, stored: Mapping[str, Json], overrides: Mapping[str, Json] | None = None):
        self.stored, self._values, self._read = stored, dict[str, Json](), {*_SECTIONS}
        for section in (stored, *(stored.get(name) or {} for name in _SECTIONS)):
            if not isinstance(section, Mapping):
                raise CheckpointError(f"a section must be a JSON object, got {section!r}")
            self._values |= {name: value for name, value in section.items() if value is not None}
        # So that it is refused, ignored and overridden as any other option is.
        for name in ("rope_parameters", "rope_scaling"):
            rope = self._values.get(name)
            if (
                isinstance(rope, dict)
                and _PARTIAL in rope
                and rope.get("rope_type") != "proportional"
            ):
                self._values[name] = rope = dict(rope)
                self._values[_PARTIAL] = rope.pop(_PARTIAL)
        self._values = {
            name: value
            for name, value in {**self._values, **(overrides or {})}.items()
            if value is not None
        }

    def __contains__(self, name: str) -> bool:
        return name in self._values

    def get(self, name: str, kind: type, default: Json = _REQUIRED) -> Json:
        self._read.add(name)
        if name not in self._values:
            if default is _REQUIRED:
                raise CheckpointError(f"{name} is missing")
            return default
        value = self._values[name]
        if type(value) is not kind and (type(value), kind) != (int, float):
            raise CheckpointError(f"{name} must be of type {kind.__name__}, got {value!r}")
        return kind(value)

    def size(self, name: str, default: Json = _REQUIRED) -> int:
        if (value := self.get(name, int, default)) < 1:
            raise CheckpointError(f"{name} must be at least 1, got {value}")
        return value

    def refuse_unread(self, ignore: Collection[str]) -> None:
        for name in sorted(self._values.keys() - self._read - {*_HARMLESS.split(), *ignore}):
            if (value := self._values[name]) not in _PLAIN_AT.get(name, ()):
                raise CheckpointError(
                    f"the option {name} = {value!r} is not supported. If the head was trained "
                    f"without it, pass ignore=[{name!r}] to jspec.heads.load"
                )
