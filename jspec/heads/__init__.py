"""Draft heads: small networks that guess from the target's hidden states."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jspec.heads.creating import common_tokens, create
    from jspec.heads.head import Head
    from jspec.heads.loading import load
    from jspec.heads.saving import save
    from jspec.heads.training import train
    from jspec.heads.training.losses import loss
    from jspec.heads.training.optimizers import optimizer

__all__ = ["Head", "common_tokens", "create", "load", "loss", "optimizer", "save", "train"]

# Names load on first use, since they need Flax.
_HOMES = {
    "Head": "head",
    "common_tokens": "creating",
    "create": "creating",
    "load": "loading",
    "loss": "training.losses",
    "optimizer": "training.optimizers",
    "save": "saving",
    "train": "training",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module 'jspec.heads' has no attribute {name!r}")
        return getattr(importlib.import_module(f"jspec.heads.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
