"""What the adapter_config.json of PEFT means."""

import math
import re
from collections.abc import Mapping

from jspec._internal._types import Json
from jspec.models.checkpoints.companions import ADAPTER_CONFIG
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source

_IMPLEMENTED = {
    "peft_type",
    "r",
    "lora_alpha",
    "rank_pattern",
    "alpha_pattern",
    "use_rslora",
    "use_dora",
    "init_lora_weights",
    "ensure_weight_tying",
    "target_parameters",
}
_SHOWN_BY_THE_TENSORS = {
    "bias",
    "exclude_modules",
    "fan_in_fan_out",
    "layers_pattern",
    "layers_to_transform",
    "modules_to_save",
    "modules_to_tie",
    "target_modules",
    "target_modules_to_tie",
}
_WITHOUT_EFFECT = {
    "auto_mapping",
    "base_model_name_or_path",
    "corda_config",
    "eva_config",
    "inference_mode",
    "loftq_config",
    "lora_dropout",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
    "task_type",
}
# The others, such as PiSSA, change the base model's weights too, and the adapter lacks that change.
_HARMLESS_STARTS = (True, False, "gaussian", "eva", "orthogonal")
_DEFAULT_RANK = _DEFAULT_ALPHA = 8


class AdapterConfig:
    """An option that is set and unknown is refused, since PEFT gains new variants often."""

    def __init__(self, source: Source) -> None:
        self._source, stored = source, source.read_json(ADAPTER_CONFIG)
        if stored is None:
            missing = f"adapter not found: {source} has no {ADAPTER_CONFIG}"
            raise source.why_missing(ADAPTER_CONFIG, missing)
        self._stored = stored
        if stored.get("peft_type") != "LORA":
            raise self._unsupported("peft_type", "only LORA adapters can be loaded")
        if stored.get("init_lora_weights", True) not in _HARMLESS_STARTS:
            advice = "save it with PEFT's path_initial_model_for_weight_conversion"
            raise self._unsupported("init_lora_weights", f"it may change the base model: {advice}")
        for name in sorted(stored.keys() - _IMPLEMENTED - _SHOWN_BY_THE_TENSORS - _WITHOUT_EFFECT):
            if stored[name]:
                raise self._unsupported(name, "merge it with PEFT's merge_and_unload()")
        self.has_magnitudes = bool(stored.get("use_dora"))
        self.keeps_tie = bool(stored.get("ensure_weight_tying"))

    def targets_parameter(self, name: str) -> bool:
        targets = self._stored.get("target_parameters") or ()
        return any(f".{name}".endswith(f".{target}") for target in targets)

    def rank(self, module: str) -> float:
        return self._number_for(module, "r", "rank_pattern", _DEFAULT_RANK)

    def scale(self, module: str) -> float:
        alpha = self._number_for(module, "lora_alpha", "alpha_pattern", _DEFAULT_ALPHA)
        rank = self.rank(module)
        return alpha / (math.sqrt(rank) if self._stored.get("use_rslora") else rank)

    def _number_for(self, module: str, name: str, patterns: str, default: int) -> float:
        """The first pattern that matches whole parts at the end of `module` decides."""
        by_pattern: Mapping[str, Json] = self._stored.get(patterns) or {}
        try:
            found = [key for key in by_pattern if re.fullmatch(rf"(.*\.)?(?:{key})", module)]
            value = by_pattern[found[0]] if found else self._stored.get(name, default)
        except (re.error, TypeError) as error:
            raise CheckpointError(f"{patterns} of {self._source} is damaged: {error}") from None
        if type(value) not in (int, float) or not math.isfinite(value):
            setting = patterns if found else name
            raise CheckpointError(f"{setting} of {self._source} must be a number, got {value!r}")
        return value

    def _unsupported(self, name: str, advice: str) -> CheckpointError:
        setting = f"{name} = {self._stored.get(name)!r}"
        return CheckpointError(
            f"the adapter {self._source} has the unsupported {setting}; {advice}"
        )
