"""Models: the protocol, checkpoints from Hugging Face, and wrappers for your own."""

from jspec.models.adapters.adapter import Adapter, create_adapter, with_adapter
from jspec.models.attention.cache import CacheAxes, Path, write_cache
from jspec.models.attention.tree_attention import tree_attention
from jspec.models.checking import check
from jspec.models.checkpoints.adapter_files import load_adapter, save_adapter
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.loading import load
from jspec.models.checkpoints.saving import save
from jspec.models.function import from_function
from jspec.models.inputs import Inputs
from jspec.models.observed import Kept, Observer
from jspec.models.protocol import Model, Scores, TappedModel
from jspec.models.weights.quantizing import dequantize, quantize
from jspec.models.weights.replacing import with_params

__all__ = [
    "Adapter",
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
    "create_adapter",
    "dequantize",
    "from_function",
    "load",
    "load_adapter",
    "quantize",
    "save",
    "save_adapter",
    "tree_attention",
    "with_adapter",
    "with_params",
    "write_cache",
]
