"""Speculative decoding for JAX: faster generation, the same tokens."""

import importlib
from typing import TYPE_CHECKING, Any

from jspec._internal import _fork  # noqa: F401, since it must see every fork

if TYPE_CHECKING:
    from jspec import drafters, heads, models, processors, rules, schedules, sgl
    from jspec.decode import Finish, Generation, State, StepInfo, generate, init, step
    from jspec.engine.stats import EngineStats
    from jspec.llm import LLM
    from jspec.llm.handle import RequestHandle
    from jspec.llm.info import ModelInfo
    from jspec.llm.scores import ScoreHandle
    from jspec.noise import gumbel_noise
    from jspec.pallas.trial import KernelError
    from jspec.sampling import Sampling
    from jspec.text.results import Completion, Delta, GenerationError, Score, Stats
    from jspec.text.trees import DraftNode, DraftTree, DraftTrees
    from jspec.tree import Tree
    from jspec.verification import Verdict, verify

__version__ = "0.4.0"

__all__ = [
    "LLM",
    "Completion",
    "Delta",
    "DraftNode",
    "DraftTree",
    "DraftTrees",
    "EngineStats",
    "Finish",
    "Generation",
    "GenerationError",
    "KernelError",
    "ModelInfo",
    "RequestHandle",
    "Sampling",
    "Score",
    "ScoreHandle",
    "State",
    "Stats",
    "StepInfo",
    "Tree",
    "Verdict",
    "drafters",
    "generate",
    "gumbel_noise",
    "heads",
    "init",
    "models",
    "processors",
    "rules",
    "schedules",
    "sgl",
    "step",
    "verify",
]

# Names load on first use, so that `jspec --help` doesn't wait for JAX.
_HOMES = {
    "decode": ("Finish", "Generation", "State", "StepInfo", "generate", "init", "step"),
    "engine.stats": ("EngineStats",),
    "llm": ("LLM",),
    "noise": ("gumbel_noise",),
    "pallas.trial": ("KernelError",),
    "sampling": ("Sampling",),
    "llm.handle": ("RequestHandle",),
    "llm.info": ("ModelInfo",),
    "llm.scores": ("ScoreHandle",),
    "text.results": ("Completion", "Delta", "GenerationError", "Score", "Stats"),
    "text.trees": ("DraftNode", "DraftTree", "DraftTrees"),
    "tree": ("Tree",),
    "verification": ("Verdict", "verify"),
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        for home, names in _HOMES.items():
            if name in names:
                return getattr(importlib.import_module(f"jspec.{home}"), name)
        if name in __all__:
            return importlib.import_module(f"jspec.{name}")
        raise AttributeError(f"module 'jspec' has no attribute {name!r}")

    def __dir__() -> list[str]:
        return __all__
