"""What a save would destroy in a folder, beyond the earlier model that it is meant to replace."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from jspec._internal._types import Json, JsonObject
from jspec.models.checkpoints import companions, shards
from jspec.models.checkpoints.architectures import ARCHITECTURES
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.formats import stated_quantization
from jspec.models.checkpoints.formats.compressed_tensors import SAVED_PARTS, unsaved_option
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.tensors import OLD_BUFFERS, plain_names
from jspec.models.checkpoints.weight_files import INDEX, SINGLE, open_file

# Those of every architecture, with 0 for each layer's and expert's number.
_MODULES = {
    name.format(0, expert=0)
    for architecture in ARCHITECTURES.values()
    for spelling in architecture.spellings
    for names in spelling.values()
    for name in names
}


def require_replaceable(folder: Path, widened: Collection[str]) -> None:
    """`widened` are the quantised matrices that the save can only write as plain ones."""
    if not folder.is_dir():
        if folder.exists():
            raise ValueError(f"{folder} is a file: a model is saved in a folder")
        return
    if held := _irreplaceable(folder, widened):
        raise ValueError(f"{folder} holds {held}: choose another folder")


def earlier_settings(folder: Path) -> JsonObject:
    """The folder's config.json. A damaged one may be replaced, so it counts as empty."""
    with contextlib.suppress(CheckpointError):
        return Source(folder).read_json("config.json") or {}
    return {}


def _irreplaceable(folder: Path, widened: Collection[str]) -> str | None:
    source, settings = Source(folder), earlier_settings(folder)
    if source.find(companions.ADAPTER_CONFIG):
        return "a PEFT adapter, which would be applied on top of the saved model"
    if companions.is_draft_head(settings):
        return "a draft head, which a model would overwrite"
    is_a_model = "model_type" in settings or source.find_any(SINGLE, INDEX)
    if source.find("config.json") and not is_a_model:
        return "a config.json that is no model's"

    tensors = _tensor_names(source, folder)
    if lost := [name for name in tensors if not _is_ever_saved(name)]:
        return f"a model with parts that would be lost, such as {min(lost)}"
    if option := _lost_option(stated_quantization(settings)):
        return f"a quantised model whose {option} would be lost"
    if lost := [name for name in widened if f"{name}_scale" in tensors]:
        return f"a quantised {min(lost)}, which could only be saved dequantised"
    return None


def _tensor_names(source: Source, folder: Path) -> set[str]:
    """From the headers alone, so that it also sees into checkpoints that jspec can't load."""
    stored = []
    for name in shards.weight_files_in(folder) - {INDEX}:
        with contextlib.suppress(CheckpointError), open_file(source, folder / name) as file:
            stored += file.keys()
    return set(plain_names(stored))


def _is_ever_saved(tensor: str) -> bool:
    name = re.sub(r"(?<=\.)\d+(?=\.)", "0", tensor)
    module, _, part = name.rpartition(".")
    is_part = module in _MODULES and part in ("bias", *SAVED_PARTS)
    return is_part or name in _MODULES or bool(OLD_BUFFERS.search(name))


def _lost_option(quantization: Json) -> str | None:
    if not quantization:
        return None
    return unsaved_option(quantization) if isinstance(quantization, dict) else "config"
