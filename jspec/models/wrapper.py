"""What a model that is built around another has in common with it."""

from jspec._internal._pytree import Pytree
from jspec.models.protocol import Model, can_branch


class ModelWrapper(Pytree):
    model: Model

    @property
    def vocab_size(self) -> int:
        return self.model.vocab_size

    @property
    def max_length(self) -> int | None:
        return self.model.max_length

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self.model.eos_ids

    @property
    def branching(self) -> bool:
        return can_branch(self.model)
