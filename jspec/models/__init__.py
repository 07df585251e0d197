"""Models: the protocol, checkpoints from Hugging Face, and wrappers for your own."""

from jspec.models.attention import tree_attention
from jspec.models.cache import CacheAxes, Path, write_cache
from jspec.models.checking import check
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.loading import load
from jspec.models.checkpoints.saving import save
from jspec.models.function import from_function
from jspec.models.inputs import Inputs
from jspec.models.observed import Kept, Observer
from jspec.models.protocol import Model, Scores, TappedModel
from jspec.models.quantizing import dequantize, quantize
from jspec.models.weights import with_params

__all__ = [
    "CacheAxes",
    "CheckpointError",
    "Inputs",
    "Kept",
    "Model",
    "Observer",
    "Path",
    "Scores",
    "TappedModel",
    "check",
    "dequantize",
    "from_function",
    "load",
    "quantize",
    "save",
    "tree_attention",
    "with_params",
    "write_cache",
]
