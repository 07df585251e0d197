"""What jspec must know of an architecture."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

from jspec._internal._types import JsonObject
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.layout import Names
from jspec.models.config import Config

HfConfig: TypeAlias = Any  # a config of transformers, which is imported only when it is needed
HEAD = "lm_head.weight"


@dataclasses.dataclass(frozen=True)
class Architecture:
    """How to read a config, and what the tensors are called.

    Attributes:
        class_name: of its causal language model in transformers.
        configure: raises a `CheckpointError` for an option that it doesn't implement.
        tensors: for each of the decoder's modules, the stored ones that fill it.
        prefix: of every stored name but the output layer's.
        transposed: whether the blocks' matrices are stored [in, out].
        other_names: entries that replace some of `tensors` in other checkpoints of its kind.
        per_layer: the settings that `per_layer_config` may change.
        respelled: the stored settings, in a form that transformers reads as they were meant.
    """

    class_name: str
    configure: Callable[[HfConfig], Config]
    tensors: Names
    prefix: str = "model."
    transposed: bool = False
    other_names: Names = dataclasses.field(default_factory=dict)
    per_layer: tuple[str, ...] = ()
    respelled: Callable[[JsonObject], JsonObject] = dict

    @property
    def spellings(self) -> list[dict[str, tuple[str, ...]]]:
        """The tables of names that its checkpoints may follow."""
        other = [{**self.tensors, **self.other_names}] if self.other_names else []
        return [dict(self.tensors), *other]

    @property
    def embedding(self) -> str:
        return f"{self.tensors['embedding'][0]}.weight"


def require(hf: HfConfig, name: str, *implemented: object) -> None:
    """Refuses an option that is stated with any other value."""
    if (value := getattr(hf, name, implemented[0])) not in implemented:
        raise CheckpointError(f"{name} = {value!r} is not supported")
