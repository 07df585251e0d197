"""The formats of quantised checkpoints, by their `quant_method`."""

from collections.abc import Callable, Mapping

from jspec._internal._types import Json
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.formats.awq import Awq
from jspec.models.checkpoints.formats.base import QuantizationFormat, QuantizationOptions
from jspec.models.checkpoints.formats.compressed_tensors import CompressedTensors
from jspec.models.checkpoints.formats.fp8 import Fp8
from jspec.models.checkpoints.formats.gptq import Gptq
from jspec.models.checkpoints.source import Source

QUANTIZATION = "quantization_config"
_COMPRESSION = "compression_config"  # where early releases of compressed-tensors put it
QUANTIZATION_KEYS = QUANTIZATION, _COMPRESSION
FORMATS: dict[str, Callable[[QuantizationOptions], QuantizationFormat]] = {
    "fp8": Fp8,
    "compressed-tensors": CompressedTensors,
    "awq": Awq,
    "gptq": Gptq,
}


def stated_quantization(config: Mapping[str, Json]) -> Json:
    """`config` is the content of config.json."""
    text = config.get("text_config")
    stated = config.get(QUANTIZATION) or (isinstance(text, dict) and text.get(QUANTIZATION))
    if not stated and isinstance(early := config.get(_COMPRESSION), dict) and early:
        return {"quant_method": "compressed-tensors"} | early
    return stated


def format_of(source: Source, config: Mapping[str, Json]) -> QuantizationFormat | None:
    """None for plain weights."""
    if not (stated := stated_quantization(config)):
        return None
    options = QuantizationOptions(stated, f"{QUANTIZATION} of {source}")
    is_bitsandbytes = stated.get("load_in_4bit") or stated.get("load_in_8bit")  # older ones
    unnamed = "bitsandbytes" if is_bitsandbytes else "an unnamed method"
    method = str(options.get("quant_method", unnamed))
    if (form := FORMATS.get(method.lower().replace("_", "-"))) is None:
        raise CheckpointError(
            f"{source} is quantised with {method}, which is not supported. Supported: "
            f"{', '.join(FORMATS)}. Or load the original weights, with quantize='int4'"
        )
    return form(options)
