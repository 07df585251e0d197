"""The rotary frequencies that a config asks for."""

import math
from collections.abc import Mapping

import numpy as np

from jspec._internal._types import Json
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.config import Rope


def with_stated_base(config: Mapping[str, Json]) -> dict[str, Json]:
    """Keeps `rope_theta` where `rope_scaling` was added by hand beside `rope_parameters`.

    transformers would replace the one by the other, and fall back on its default base.
    """
    parameters, scaling = config.get("rope_parameters"), config.get("rope_scaling")
    if isinstance(parameters, dict) and "rope_theta" in parameters and scaling:
        return {"rope_theta": parameters["rope_theta"], **config}
    return dict(config)


def from_parameters(parameters: Mapping[str, Json], head_size: int, max_length: int) -> Rope:
    """Reads the `rope_parameters` of a transformers config."""
    kind, theta = parameters.get("rope_type", "default"), parameters["rope_theta"]
    rotated_share = parameters.get("partial_rotary_factor", 1.0)
    if rotated_share != 1.0 and kind != "proportional":
        raise CheckpointError(f"partial_rotary_factor is not supported with rope_type {kind!r}")
    for name, value in parameters.items():
        if isinstance(value, float) and not math.isfinite(value):
            raise CheckpointError(f"the RoPE setting {name} is {value}")
    if not (isinstance(theta, int | float) and theta > 0):
        raise CheckpointError(f"rope_theta must be a positive number, got {theta!r}")
    # float32 throughout, as the checkpoints were trained: late positions magnify any difference.
    exponents = np.arange(0, head_size, 2, dtype=np.float32) / np.float32(head_size)
    base = 1 / (theta ** exponents.astype(np.float64)).astype(np.float32)
    trained_length = parameters.get("original_max_position_embeddings") or max_length
    factor = parameters.get("factor") or max_length / trained_length

    # Each scaling slows a share of every frequency by `factor`.
    amplitude = 1.0
    slowed: np.ndarray | float
    if kind == "default":
        slowed = 0.0
    elif kind == "linear":
        slowed = 1.0
    elif kind == "proportional":  # only the fastest pairs turn
        base[int(rotated_share * head_size // 2) :] = 0
        slowed, factor = 1.0, parameters.get("factor", 1.0)
    elif kind == "llama3":
        turns = trained_length * base / (2 * math.pi)
        low, high = parameters["low_freq_factor"], parameters["high_freq_factor"]
        slowed = np.clip((high - turns) / (high - low), 0, 1)
    elif kind == "yarn":
        slowed = _yarn_ramp(parameters, head_size, trained_length)
        amplitude = _yarn_amplitude(parameters, factor)
    else:
        raise CheckpointError(
            f"RoPE scaling {kind!r} is not supported; linear, llama3, proportional and yarn are"
        )
    frequencies = base * (1 - slowed) + base / factor * slowed
    return Rope(tuple(frequencies.astype(np.float32).tolist()), amplitude)


def context_length(parameters: Mapping[str, Json], max_length: int) -> int:
    """Qwen has YaRN added to a config with `max_position_embeddings` left as it was."""
    if parameters.get("rope_type") != "yarn":
        return max_length
    trained_length = parameters.get("original_max_position_embeddings") or max_length
    return max(max_length, int(trained_length * (parameters.get("factor") or 1)))


def _yarn_ramp(parameters: Mapping[str, Json], head_size: int, trained_length: int) -> np.ndarray:
    def pair_with(turns: float) -> float:
        wavelength = trained_length / (2 * math.pi * turns)
        return head_size / 2 * math.log(wavelength, parameters["rope_theta"])

    first = pair_with(parameters.get("beta_fast") or 32)
    last = pair_with(parameters.get("beta_slow") or 1)
    if parameters.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, head_size - 1)
    return np.clip((np.arange(head_size // 2) - first) / max(last - first, 1e-3), 0, 1)


def _yarn_amplitude(parameters: Mapping[str, Json], factor: float) -> float:
    def boost(strength: float) -> float:
        return 1 + 0.1 * strength * math.log(max(factor, 1))

    if parameters.get("attention_factor") is not None:
        return parameters["attention_factor"]
    if parameters.get("mscale") and parameters.get("mscale_all_dim"):
        return boost(parameters["mscale"]) / boost(parameters["mscale_all_dim"])
    return boost(1.0)
