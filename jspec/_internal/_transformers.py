"""transformers, which jspec uses for tokenizers and configs alone."""

import importlib
import logging
from types import ModuleType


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
