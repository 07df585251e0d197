"""Speculative rollouts for Tunix's reinforcement learning. Needs the extra `tunix`."""

import importlib.util

if importlib.util.find_spec("tunix") is None:
    raise ModuleNotFoundError(
        "Tunix is not installed: install jspec with its extra `tunix`, on Python 3.12 or later",
        name="tunix",
    )

from jspec.integrations.tunix.rollout import SpeculativeRollout
from jspec.integrations.tunix.sampler import SpeculativeSampler

__all__ = ["SpeculativeRollout", "SpeculativeSampler"]
