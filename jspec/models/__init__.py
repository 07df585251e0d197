"""Models: the protocol, checkpoints from Hugging Face, and wrappers for your own."""

from jspec.models.cache import write_cache
from jspec.models.checking import check
from jspec.models.checkpoints.loading import load
from jspec.models.checkpoints.source import CheckpointError
from jspec.models.function import from_function
from jspec.models.protocol import Inputs, Model, Scores
from jspec.models.weights import with_params

__all__ = [
    "CheckpointError",
    "Inputs",
    "Model",
    "Scores",
    "check",
    "from_function",
    "load",
    "with_params",
    "write_cache",
]
