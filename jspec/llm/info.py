"""What a program needs to know about an `LLM`'s model, without its weights."""

import dataclasses

from jspec.engine.passes.routes import routes_shape
from jspec.models.protocol import Model


@dataclasses.dataclass(frozen=True)
class ModelInfo:
    """The target of an `LLM`. New weights change none of this.

    Attributes:
        name: its checkpoint's, if it has one.
        vocab_size: the tokens that it has logits for.
        max_length: its context, or None if it has no limit.
        eos_ids: the tokens that end a text.
        has_experts: whether it has routes for `return_routed_experts`.
    """

    name: str | None
    vocab_size: int
    max_length: int | None
    eos_ids: tuple[int, ...]
    has_experts: bool


def info_of(model: Model) -> ModelInfo:
    name = getattr(getattr(model, "config", None), "name", None) or None
    has_experts = routes_shape(model) is not None
    return ModelInfo(name, model.vocab_size, model.max_length, tuple(model.eos_ids), has_experts)
