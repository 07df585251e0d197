"""What jspec must know of an architecture."""

import dataclasses
from collections.abc import Callable
from typing import Any, TypeAlias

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
    """

    class_name: str
    configure: Callable[[HfConfig], Config]
    tensors: Names
    prefix: str = "model."
    transposed: bool = False

    @property
    def embedding(self) -> str:
        return f"{self.tensors['embedding'][0]}.weight"
