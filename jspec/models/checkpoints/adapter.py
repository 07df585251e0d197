"""A checkpoint's tensors with a PEFT LoRA adapter merged in, each as it is read."""

import dataclasses
import functools
import re
from collections.abc import Collection
from pathlib import Path

import numpy as np

from jspec.models.checkpoints.adapter_config import AdapterConfig
from jspec.models.checkpoints.codes import Codes
from jspec.models.checkpoints.companions import ADAPTER_WEIGHTS
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source
from jspec.models.checkpoints.tensors import Tensors, is_other_part, plain_name, unwrapped
from jspec.models.checkpoints.weight_files import entries_of, open_file

_WRAPPER = re.compile(r"^(.*?\.)?base_model\.model\.")
_ADAPTER_NAME = re.compile(r"(?<=\.)(lora_\w+|modules_to_save)\.default\b")
# transformers stacks all the experts' matrices in these, which files may store apart.
_STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_FACTOR = re.compile(r"(.+)\.lora_(?:(embedding_)?([AB])|magnitude_vector)(?:\.weight)?")
# PEFT's copies of the base model's own weights, which differ from those if the vocabulary grew.
_BASE_COPY = re.compile(r"\.(base_layer|original_module)(?=\.)")
_EXPERTS = re.compile(r"(.+\.experts)((?:\.base_layer)*)\.weight")
_TRAINED_COPY = re.compile(r"\.modules_to_save(?=\.)")


def adapter_weights(source: Source) -> Path:
    if (path := source.find(ADAPTER_WEIGHTS)) is None:
        missing = (
            f"{source} has an adapter's config but no {ADAPTER_WEIGHTS}, and jspec never "
            "unpickles adapter_model.bin"
        )
        raise source.why_missing(ADAPTER_WEIGHTS, missing)
    return path


def without_peft_wrappers(stored: str) -> str:
    return _ADAPTER_NAME.sub(r"\1", _WRAPPER.sub("", unwrapped(stored)))


@dataclasses.dataclass
class _Update:
    """What is added to one matrix."""

    module: str  # as PEFT's patterns see it
    transposed: bool  # whether the matrix is stored [in, out]
    stored: dict[str, str] = dataclasses.field(default_factory=dict)  # "A", "B" and "magnitude"
    experts: int = 0  # whose factors lie side by side, if it is for a stack of them
    expert: int | None = None  # if the matrix is only one's
    part: tuple[int, int] = (0, 1)  # of the outputs, and how many parts there are

    def factors(self, a: np.ndarray, b: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """[..., outputs, rank] and [..., rank, inputs]."""
        if not self.experts:
            return b, a
        b = np.split(b, self.part[1])[self.part[0]]
        a, b = a.reshape(self.experts, -1, a.shape[1]), b.reshape(len(b), -1, self.experts)
        chosen = slice(None) if self.expert is None else self.expert
        return np.moveaxis(b, 2, 0)[chosen], a[chosen]


class Adapted:
    """The `Readable` tensors of the adapted model.

    Args:
        base: the model's own.
        source: the adapter.
        tied: two names for one of the base's tensors, of which it stores the first; or none.
            PEFT adapts each use by itself, so both are listed if the adapter changes either.
        transposed: whether the blocks' matrices are stored [in, out].
    """

    def __init__(
        self, base: Tensors, source: Source, tied: tuple[str, ...], transposed: bool
    ) -> None:
        self._base, self._source, self._config = base, source, AdapterConfig(source)
        path = adapter_weights(source)
        self._path, self._tied = path, tied
        self._top_modules = {name.partition(".")[0] for name in (*base.shapes, *tied)}
        self._stored_shapes = {name: one.shape for name, one in entries_of(source, path).items()}
        if not self._stored_shapes:
            raise CheckpointError(f"{ADAPTER_WEIGHTS} of {source} holds no tensors")
        self._updates: dict[str, _Update] = {}
        self._replacements: dict[str, str] = {}
        self._read_factor = functools.lru_cache(8)(self._read_own)  # experts share theirs
        for stored in self._stored_shapes:
            self._index(stored, transposed)
        for name in [name for name in self._updates if _EXPERTS.fullmatch(name)]:
            self._updates |= self._by_matrix(name, self._updates.pop(name))

        self.shapes = {name: shape for name, shape in base.shapes.items() if name not in tied[1:]}
        if self._is_untied():
            self.shapes |= dict.fromkeys(tied, base.shapes[tied[0]])
        self._require_known(self._updates.keys() | self._replacements.keys())
        for name, stored in self._replacements.items():
            self.shapes[name] = self._stored_shapes[stored]
        for name, update in self._updates.items():
            self._require_fit(update, self.shapes[name])
        unchanged = base.dtypes.keys() - self._updates.keys() - self._replacements.keys()
        self.dtypes = {n: base.dtypes[n] if n in unchanged else np.float32 for n in self.shapes}
        # An embedding's update is the transpose of a matrix's, and is merged.
        merged = {name for name, one in self._updates.items() if one.transposed != transposed}
        narrow = self.shapes.keys() - self._replacements.keys() - merged
        self.kinds = {name: kind for name, kind in base.kinds.items() if name in narrow}

    def __str__(self) -> str:
        return f"{self._base} with the adapter {self._source}"

    def read(self, name: str) -> np.ndarray:
        if name in self._replacements:
            tensor = self._read_own(self._replacements[name])
        else:
            tensor = self._base.read(self._tied[0] if name in self._tied else name)
        if (update := self._updates.get(name)) is None:
            return tensor
        merged = np.matmul(*self._factors(update))
        merged += tensor.T if update.transposed else tensor
        if "magnitude" in update.stored:
            merged *= self._stretches(update, merged)
        return merged.T if update.transposed else merged

    def read_codes(self, name: str) -> Codes:
        """Merging would round the update away, so it stays beside the codes."""
        codes = self._base.read_codes(name)
        if (update := self._updates.get(name)) is None:
            return codes
        up, down = self._factors(update)
        codes = dataclasses.replace(codes, low_rank=(up, down))
        if "magnitude" not in update.stored:
            return codes
        stretches = self._stretches(update, codes.values())
        scales = codes.scales.astype(np.float32) * stretches
        return dataclasses.replace(codes, scales=scales, low_rank=(up * stretches, down))

    def _factors(self, update: _Update) -> tuple[np.ndarray, np.ndarray]:
        a, b = (self._read_factor(update.stored[part]) for part in "AB")
        return update.factors(a, self._config.scale(update.module) * b)

    def _stretches(self, update: _Update, merged: np.ndarray) -> np.ndarray:
        """[outputs, 1] DoRA's factors, which give each output's row its learned norm."""
        lengths = self._read_factor(update.stored["magnitude"]).ravel()
        return (lengths / np.linalg.norm(merged, axis=1))[:, None]

    def _read_own(self, stored: str) -> np.ndarray:
        with open_file(self._source, self._path) as file:
            return file.get_tensor(stored).astype(np.float32, copy=False)

    def _index(self, stored: str, blocks_transposed: bool) -> None:
        key = self._without_wrappers(stored)
        name = plain_name(key)
        if is_other_part(name):
            return
        if factor := _FACTOR.fullmatch(key):
            module, is_embedding, part = factor.groups()
            is_in_block = any(piece.isdigit() for piece in module.split("."))
            is_parameter = self._config.targets_parameter(f"{module}.weight")
            tensor = f"{module}.weight" if is_parameter else module
            blank = _Update(tensor, blocks_transposed and is_in_block)
            update = self._updates.setdefault(f"{plain_name(module)}.weight", blank)
            update.stored[part or "magnitude"] = stored
            update.transposed |= bool(is_embedding)
        elif _BASE_COPY.search(name):
            name = _BASE_COPY.sub("", name)
            for use in self._tied if name in self._tied else [name]:
                self._replacements.setdefault(use, stored)
        else:
            self._replacements[_TRAINED_COPY.sub("", name)] = stored

    def _without_wrappers(self, stored: str) -> str:
        """Wrappers may stand before PEFT's own prefix, and between that and the model."""
        key = without_peft_wrappers(stored)
        parts = key.split(".")
        endings = (".".join(parts[first:]) for first in range(len(parts)))

        def is_inside(ending: str) -> bool:
            name = plain_name(ending)
            return name.partition(".")[0] in self._top_modules or is_other_part(name)

        return next(filter(is_inside, endings), key)

    def _by_matrix(self, name: str, update: _Update) -> dict[str, _Update]:
        """PEFT wraps the experts once for each stack that it adapts, the last one outermost."""
        found = _EXPERTS.fullmatch(name)
        assert found is not None
        owner, module = found[1], _BASE_COPY.sub("", f"{update.module}.")
        stacks = [one for one in _STACKS if self._config.targets_parameter(module + one)][::-1]
        if (depth := found[2].count(".")) >= len(stacks):
            return {name: update}  # which is then refused as unknown
        stack = stacks[depth]
        update = dataclasses.replace(update, module=module + stack)
        if shape := self._base.shapes.get(f"{owner}.{stack}"):
            return {f"{owner}.{stack}": dataclasses.replace(update, experts=shape[0])}
        router = self._base.shapes.get(f"{owner.removesuffix('experts')}gate.weight", (1,))
        parts, experts = _STACKS[stack], router[0]
        return {
            f"{owner}.{expert}.{part}.weight": dataclasses.replace(
                update, experts=experts, expert=expert, part=(place, len(parts))
            )
            for expert in range(experts)
            for place, part in enumerate(parts)
        }

    def _is_untied(self) -> bool:
        changed = {*self._updates, *self._replacements} & set(self._tied)
        return bool(changed) and not (self._config.keeps_tie and changed == {self._tied[0]})

    def _require_known(self, names: Collection[str]) -> None:
        if unknown := sorted(set(names) - self.shapes.keys()):
            raise CheckpointError(
                f"the adapter {self._source} changes {unknown[0]}, which {self._base} lacks: "
                "was it made for another model?"
            )

    def _require_fit(self, update: _Update, shape: tuple[int, ...]) -> None:
        matrix = shape[-2:] if update.experts else shape
        outputs, *inputs = matrix[::-1] if update.transposed else matrix
        rank = self._config.rank(update.module) * (update.experts or 1)
        expected = {"A": (rank, *inputs), "B": (outputs * update.part[1], rank)}
        if self._config.has_magnitudes:
            expected["magnitude"] = (outputs,)
        found = {part: self._stored_shapes[stored] for part, stored in update.stored.items()}
        if found != expected:
            raise CheckpointError(
                f"the adapter {self._source} has {found} for {update.module}, but its config and "
                f"{self._base} imply {expected}: was it made for another model?"
            )
