"""transformers, which jspec uses for tokenizers and configs alone."""

import dataclasses
import importlib
import logging
from types import ModuleType
from typing import Any

from jspec._internal._types import JsonObject


def import_transformers() -> ModuleType:
    """Imports it without its warning that models need PyTorch, since jspec's don't."""

    def applies(record: logging.LogRecord) -> bool:
        return not record.getMessage().startswith("PyTorch was not found")

    logger = logging.getLogger("transformers")
    logger.addFilter(applies)
    try:
        return importlib.import_module("transformers")
    finally:
        logger.removeFilter(applies)


def parse_config(settings: JsonObject) -> Any:
    """With transformers' defaults filled in, and older spellings translated."""
    transformers = import_transformers()
    kind = transformers.CONFIG_MAPPING[settings["model_type"]]
    return transformers.AutoConfig.for_model(**_with_floats(settings, kind))


def _with_floats(settings: JsonObject, kind: type) -> JsonObject:
    """jq and JavaScript write 12.0 as 12, which transformers refuses where it wants a float."""
    settings = dict(settings)
    for field in dataclasses.fields(kind) if dataclasses.is_dataclass(kind) else ():
        if field.type in (float, float | None) and type(settings.get(field.name)) is int:
            settings[field.name] = float(settings[field.name])
    for name, part in getattr(kind, "sub_configs", {}).items():
        if isinstance(settings.get(name), dict):
            settings[name] = _with_floats(settings[name], part)
    return settings
