"""An `Adapter` to and from PEFT's files."""

import contextlib
import json
import os
import re
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jax
import numpy as np
import safetensors.numpy

from jspec._internal._types import JsonObject
from jspec.encoded import as_array
from jspec.models.adapters.adapter import (
    OUTPUT_LAYER,
    Adapter,
    Factors,
    adapter_for,
    full_name,
    module_shapes,
    require_fit,
)
from jspec.models.checkpoints import shards, staging
from jspec.models.checkpoints.adapter import adapter_weights, without_peft_wrappers
from jspec.models.checkpoints.adapter_config import AdapterConfig
from jspec.models.checkpoints.companions import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.saving import in_first_process
from jspec.models.checkpoints.source import Source, as_source
from jspec.models.checkpoints.tensors import is_other_part, plain_name
from jspec.models.checkpoints.weight_files import entries_of, open_file
from jspec.models.protocol import Model, require_alive

_FACTOR = re.compile(r"(.+)\.lora_([AB])\.weight")
_COPY_OF_OUTPUT_LAYER = f"{OUTPUT_LAYER}.base_layer.weight"  # which PEFT adds unasked


def load_adapter(uri: str | os.PathLike[str] | Source, model: Model) -> Adapter:
    """Reads a PEFT LoRA adapter for `model`, in float32, to train further or to serve.

    Args:
        uri: a hub name, `name@revision`, or a folder.
        model: from `load`.

    Raises:
        CheckpointError: if it is damaged, is for another model, or holds more than LoRA on linear
            layers. `load(model, adapter=uri)` merges DoRA, embeddings, experts and whole modules.
    """
    source, known = as_source(uri), module_shapes(model)
    config, path = AdapterConfig(source), adapter_weights(source)
    parts: dict[str, dict[str, np.ndarray]] = {}
    alphas = {}
    with open_file(source, path) as file:
        for stored in entries_of(source, path):
            key = without_peft_wrappers(stored)
            if is_other_part(plain_name(key)):
                continue
            tensor, factor = file.get_tensor(stored).astype(np.float32), _FACTOR.fullmatch(key)
            if factor and (name := plain_name(factor[1])) in known:
                parts.setdefault(name, {})[factor[2]] = tensor
                alphas[name] = config.scale(factor[1]) * config.rank(factor[1])
                if (
                    tensor.ndim != 2
                    or config.rank(factor[1]) != tensor.shape["AB".index(factor[2])]
                ):
                    raise CheckpointError(f"{key} of {source} hasn't the rank that its config says")
            elif not (key == _COPY_OF_OUTPUT_LAYER and _is_output_layer(tensor, model)):
                raise CheckpointError(
                    f"the adapter {source} has {key}, which is no LoRA factor of a linear layer "
                    "of this model. If it was made for it, give it as adapter= while loading the "
                    "model, which merges it"
                )
    if not parts:
        raise CheckpointError(f"{ADAPTER_WEIGHTS} of {source} holds no tensors of a text model")
    if lacking := [name for name, own in parts.items() if len(own) < 2]:
        raise CheckpointError(f"the adapter {source} lacks a factor of {lacking[0]}")
    factors = {name: Factors(*jax.device_put((own["A"], own["B"]))) for name, own in parts.items()}
    adapter = adapter_for(model, factors, alphas)
    try:
        require_fit(model, adapter)
    except ValueError as error:
        raise CheckpointError(f"{source}: {error}") from None
    return adapter


def save_adapter(adapter: Adapter, folder: str | os.PathLike[str]) -> None:
    """Writes an adapter that PEFT and `load_adapter` open.

    If it is cut short, the folder holds the earlier adapter or the whole new one. With
    `jax.distributed` every process calls it, and the first one writes.

    Raises:
        ValueError: if the folder holds a model, or an adapter with parts that `load_adapter` leaves
            out, such as a vision model's.
    """
    if not isinstance(adapter, Adapter):
        raise TypeError(f"save_adapter takes an Adapter, got a {type(adapter).__name__}")
    require_alive("the adapter", adapter)
    folder = Path(folder).expanduser()

    def tensors() -> Iterator[tuple[str, np.ndarray]]:
        for name, factors in adapter.factors.items():
            module = f"base_model.model.{full_name(name, adapter.settings.prefix)}"
            for part, factor in zip("AB", factors, strict=True):
                yield f"{module}.lora_{part}.weight", np.ascontiguousarray(shards.on_host(factor))

    def write(tensors: Iterator[tuple[str, np.ndarray]]) -> None:
        _require_replaceable(folder)
        content = safetensors.numpy.save(dict(tensors), {"format": "pt"})
        with staging.replacing(folder, lambda: ["adapter_model.bin"]) as new:
            (new / ADAPTER_WEIGHTS).write_bytes(content)
            (new / ADAPTER_CONFIG).write_text(json.dumps(_config(adapter), indent=2) + "\n")

    in_first_process(write, tensors())


def _require_replaceable(folder: Path) -> None:
    if not folder.is_dir():
        if folder.exists():
            raise ValueError(f"{folder} is a file: an adapter is saved in a folder")
        return
    source, earlier = Source(folder), list[str]()
    if (folder / "config.json").exists():
        raise ValueError(
            f"{folder} holds a model, which would load with this adapter from then on: give "
            "the adapter a folder of its own"
        )
    with contextlib.suppress(CheckpointError), open_file(source, folder / ADAPTER_WEIGHTS) as file:
        earlier = file.keys()
    if lost := [name for name in earlier if is_other_part(plain_name(without_peft_wrappers(name)))]:
        raise ValueError(
            f"{folder} holds an adapter with parts that would be lost, such as {min(lost)}: choose "
            "another folder"
        )


def _config(adapter: Adapter) -> JsonObject:
    settings = adapter.settings
    ranks = {full_name(name, settings.prefix): len(x.a) for name, x in adapter.factors.items()}
    alphas = {
        full_name(name, settings.prefix): int(alpha) if alpha % 1 == 0 else alpha
        for name, alpha in settings.alphas
    }

    def exceptions(values: dict[str, Any]) -> dict[str, Any]:
        usual = statistics.mode(values.values())
        return {re.escape(name): value for name, value in values.items() if value != usual}

    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": settings.base_model,
        "r": statistics.mode(ranks.values()),
        "lora_alpha": statistics.mode(alphas.values()),
        "rank_pattern": exceptions(ranks),
        "alpha_pattern": exceptions(alphas),
        "target_modules": sorted(ranks),
        "fan_in_fan_out": settings.transposed,
        "bias": "none",
    }


def _is_output_layer(tensor: np.ndarray, model: Any) -> bool:
    """As far as 16 bits can tell."""
    own = shards.on_host(as_array(model.tables[1])).astype(np.float32)
    return own.shape == tensor.shape and np.allclose(own, tensor, rtol=2**-7, atol=1e-6)
