"""`save`. Flax is imported only when it is called."""

import collections
import dataclasses
import json
import os
import re
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import DTypeLike

from jspec._internal import _checks
from jspec._internal._types import HfTokenizer, JsonObject
from jspec.encoded import flatten, is_encoded
from jspec.models.checkpoints import overwriting, shards, staging
from jspec.models.checkpoints.architectures import ARCHITECTURES
from jspec.models.checkpoints.architectures.base import HEAD, Architecture
from jspec.models.checkpoints.configs import FORMAT_VERSION, GENERATION, MERGED_ADAPTER
from jspec.models.checkpoints.formats import QUANTIZATION
from jspec.models.checkpoints.fusing import Weight
from jspec.models.checkpoints.generation import stated_bans
from jspec.models.checkpoints.layout import TensorLayout
from jspec.models.checkpoints.loading import type_name
from jspec.models.checkpoints.stored import as_stored, quantization_config
from jspec.models.checkpoints.tensors import plain_name
from jspec.models.config import Config
from jspec.models.protocol import Model, require_alive
from jspec.models.weights.replacing import mismatch
from jspec.models.weights.requantizing import is_quantized_matrix

if TYPE_CHECKING:
    from jspec.models.decoder import Decoder

T = TypeVar("T")

SHARD_BYTES = 5 * 10**9
# Left from an earlier tokenizer, any of these would change the new one.
_TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "additional_chat_templates",
)


def save(
    model: Model,
    folder: str | os.PathLike[str],
    *,
    dtype: DTypeLike | None = None,
    tokenizer: HfTokenizer = None,
    shard_bytes: int = SHARD_BYTES,
) -> None:
    """Writes a checkpoint that `load` and transformers' `from_pretrained` open.

    If it is cut short, the folder holds the model that was there before, or the whole new one.
    With `jax.distributed` every process calls it, and the first one writes. A quantised model is
    written as compressed-tensors.

    Args:
        model: from `load`, with any weights.
        folder: made if need be. An earlier model in it is replaced, and other files stay.
        dtype: of the weights that aren't quantised; by default the model's.
        tokenizer: one of transformers', to be saved along with it.
        shard_bytes: the size above which the weights are split over several files.

    Raises:
        ValueError: if the folder holds a draft head, an adapter, or tensors or settings that
            would be lost, such as a vision model or the scales of activations.
    """
    decoder = _require_loaded(model)
    require_alive("model", decoder)
    if tokenizer is not None and not hasattr(tokenizer, "save_pretrained"):
        raise TypeError(
            f"only transformers' tokenizers can be saved, and a {type(tokenizer).__name__} has no "
            "save_pretrained: jspec.models.save(model, folder) writes the model alone"
        )
    shard_bytes = _checks.count("shard_bytes", shard_bytes, 1, 2**63)
    settings = json.loads(decoder.config.stored_settings)
    architecture = ARCHITECTURES[settings["model_type"]]
    leaves = flatten(decoder)[0]
    weights = _named_weights(decoder, architecture)
    widest = jnp.result_type(*{leaf.dtype for leaf in leaves})
    stored_type = jnp.dtype(type_name("dtype", widest if dtype is None else dtype))
    stored = [as_stored(*pair, stored_type) for pair in zip(weights, leaves, strict=True)]
    widened = [plain_name(name) for one in stored if one.is_widened for name in one.weight.sources]
    folder = Path(folder).expanduser()

    def superseded() -> set[str]:
        return shards.weight_files_in(folder).union(() if tokenizer is None else _TOKENIZER_FILES)

    def write(values: Iterator[list[np.ndarray]]) -> None:
        overwriting.require_replaceable(folder, widened)
        if widened:
            warnings.warn(
                f"{widened[0]} and {len(widened) - 1} more matrices are saved dequantised, since "
                "compressed-tensors can't hold them: the saved model is larger and slower",
                stacklevel=4,
            )
        new_settings = _settings(decoder.config, architecture, stored_type, folder)
        if quantization := quantization_config(stored):
            new_settings[QUANTIZATION] = quantization
        files = {"config.json": new_settings, GENERATION: _generation(decoder.config, tokenizer)}
        with staging.replacing(folder, superseded) as new:
            if tokenizer is not None:
                _save_tokenizer(tokenizer, new)
            for name, content in files.items():
                (new / name).write_text(json.dumps(content, indent=2) + "\n")
            shards.write_shards(new, [one.headers for one in stored], values, shard_bytes)

    in_first_process(write, (one.tensors() for one in stored))


def _save_tokenizer(tokenizer: HfTokenizer, folder: Path) -> None:
    try:
        tokenizer.save_pretrained(folder)
    except Exception as error:  # the tokenizers library raises plain Exceptions
        if not (code := re.search(r"os error (\d+)", str(error))):
            raise
        name = str(folder / "tokenizer.json")
        raise OSError(int(code[1]), os.strerror(int(code[1])), name) from error


def in_first_process(write: Callable[[Iterator[T]], None], values: Iterator[T]) -> None:
    """Fetching an array is a collective, so every process fetches all, even if writing fails."""
    is_written = False
    try:
        if jax.process_index() == 0:
            write(values)
            is_written = True
    finally:
        if jax.process_count() > 1:
            collections.deque(values, maxlen=0)
            is_written = bool(multihost_utils.broadcast_one_to_all(np.int32(is_written)))
    if not is_written:
        raise OSError("the first process could not save the model: its own error says why")


def _require_loaded(model: Model) -> "Decoder":
    from jspec.models.decoder import Decoder

    if not (isinstance(model, Decoder) and model.config.stored_settings):
        raise TypeError(
            f"save takes a model that came from jspec.models.load, and this {type(model).__name__} "
            "didn't: heads have jspec.heads.save, and Orbax saves any other pytree"
        )
    return model


def _named_weights(model: "Decoder", architecture: Architecture) -> list[Weight]:
    """Checked against the config, since a model's attributes can be set to anything."""
    blank = model.blank(model.config)
    expected, given = _shapes(blank), _shapes(model)
    if given != expected:
        missing, unknown = sorted(expected - given), sorted(given - expected)
        raise ValueError(f"to suit its config, the model {mismatch('weight', missing, unknown)}")
    # compressed-tensors has no stacks of experts.
    is_quantized = any(map(is_quantized_matrix, flatten(model)[0]))
    apart = [names for names in architecture.spellings if is_quantized and "{expert}" in str(names)]
    layout = TensorLayout(
        blank, model.config, [*apart, architecture.tensors][0], architecture.transposed
    )

    def prefixed(names: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name if name == HEAD else architecture.prefix + name for name in names)

    return [dataclasses.replace(one, sources=prefixed(one.sources)) for one in layout.weights]


def _shapes(model: "Decoder") -> set[str]:
    return {
        f"{jax.tree_util.keystr(path[:-1], simple=True, separator='.')}{list(np.shape(leaf))}"
        for path, leaf in jax.tree.leaves_with_path(model, is_encoded)
    }


def _settings(
    config: Config, architecture: Architecture, dtype: np.dtype, folder: Path
) -> JsonObject:
    settings = json.loads(config.stored_settings) | {
        "architectures": [architecture.class_name],
        "vocab_size": config.vocab_size,
        "tie_word_embeddings": config.tied_head,
        "dtype": dtype.name,
        "jspec_format_version": FORMAT_VERSION,
    }
    if config.has_adapter:
        settings[MERGED_ADAPTER] = True
    if "torch_dtype" in settings:  # the older spelling
        settings["torch_dtype"] = dtype.name
    if settings.get("auto_map") != overwriting.earlier_settings(folder).get("auto_map"):
        settings.pop("auto_map", None)  # it names code that isn't in this folder
    return settings


def _generation(config: Config, tokenizer: HfTokenizer) -> JsonObject:
    if config.stored_generation:
        generation = json.loads(config.stored_generation)
    else:  # config.json stood in for the file, and will no longer
        settings = json.loads(config.stored_settings)
        generation = {name: settings.get(name) for name in ("bos_token_id", "pad_token_id")}
        generation |= stated_bans(config.bans)
    generation.setdefault("eos_token_id", list(config.eos_ids) or None)
    turn_end = tokenizer.eos_token_id if getattr(tokenizer, "chat_template", None) else None
    if turn_end is not None and turn_end not in config.eos_ids:  # where an `LLM` ends a chat
        generation["eos_token_id"] = [*config.eos_ids, turn_end]
    return generation
