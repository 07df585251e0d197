"""Recognises folders that go with a model but are none: draft heads and adapters."""

import re
from collections.abc import Mapping

from jspec._internal._types import Json
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_HEAD_KEYS = {
    "dflash_config",
    "draft_vocab_size",
    "eagle_config",
    "medusa_num_heads",
    "speculators_config",
    "speculators_model_type",
    "target_layer_ids",
}
_HEAD_CLASS = re.compile("eagle|medusa|dflash|dspark|draftmodel", re.IGNORECASE)
# Gemma 4's assistants, and the type of each one's layers.
ASSISTANTS = {"gemma4_assistant": "gemma4_text", "gemma4_unified_assistant": "gemma4_unified_text"}


def is_assistant(config: Mapping[str, Json]) -> bool:
    return str(config.get("model_type")) in ASSISTANTS


def is_draft_head(config: Mapping[str, Json]) -> bool:
    """Most heads say that they are a Llama or a Qwen, so `model_type` doesn't tell."""
    has_its_class = _HEAD_CLASS.search(str(config.get("architectures")))
    return bool(_HEAD_KEYS & config.keys() or has_its_class or is_assistant(config))


def holds_draft_head(source: Source) -> bool:
    return is_draft_head(source.read_json("config.json") or {})


def draft_head_error(source: Source) -> CheckpointError:
    return CheckpointError(
        f"{source} is a draft head, which reads another model's hidden states and can't run by "
        "itself: give the model that it was trained for, and this as its draft_model_uri (--draft)"
    )


def tokenizer_source(model: Source, adapter: Source | None) -> Source:
    """Trainers save the tokenizer with an adapter, as they may add tokens or a chat template."""
    return adapter if adapter is not None and adapter.find("tokenizer.json") else model


def own_adapter(source: Source) -> Source | None:
    """`source` itself if an adapter lies beside its weights, which transformers would apply."""
    if (config := source.read_json(ADAPTER_CONFIG)) is None:
        if source.outage_hiding(ADAPTER_CONFIG) and source.find(ADAPTER_WEIGHTS):
            source.refuse_if_hidden(ADAPTER_CONFIG)
        return None
    base = config.get("base_model_name_or_path") or source.name
    if source.folder is None and base != source.name:
        # transformers then takes the base's weights, and these often have the adapter merged in.
        raise CheckpointError(
            f"{source} holds a PEFT adapter for {base}, and any weights beside it may include it "
            f"already: give {base} as the model, and this as its adapter (--adapter)"
        )
    return source


def refuse_adapter(source: Source) -> None:
    if (adapter := source.read_json(ADAPTER_CONFIG)) is not None:
        base = adapter.get("base_model_name_or_path") or "its base model"
        raise CheckpointError(
            f"{source} is a PEFT adapter, not a whole model: give {base} as the model, and this as "
            "its adapter (--adapter)"
        )
