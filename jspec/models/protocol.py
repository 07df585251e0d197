"""What jspec asks of a model."""

from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jspec._pytree import Pytree


class Inputs(Pytree):
    """T new tokens for each of B rows, against a cache of S slots.

    Attributes:
        tokens: [B, T] ids inside the vocabulary.
        positions: [B, T] each token's place in its sequence. Siblings share one.
        slots: [B, T] where each token goes in the cache: consecutive, and always in range.
        mask: [B, T, S] the slots that each token attends to, its own among them. In slot order
            they hold positions 0, 1, 2 and so on.
    """

    tokens: Array
    positions: Array
    slots: Array
    mask: Array


class Scores(Pytree):
    """The result of one pass.

    Attributes:
        logits: [B, T, V] raw; `[b, t]` scores the token after `tokens[b, t]`.
        cache: the cache with the new tokens written.
    """

    logits: Array
    cache: Any


class Model(Protocol):
    """A causal language model with a cache: a pytree whose leaves are its weights.

    Every leaf of the cache is [B, ..., S, D], with the batch first and the slot second to last.
    That lets jspec move an accepted path into place, so a model needs no rollback. A model that
    can't score siblings also sets `branching = False`, and is given only chains.
    """

    @property
    def vocab_size(self) -> int:
        """V."""

    @property
    def max_length(self) -> int | None:
        """The most tokens in a prompt and its output together, if there is a limit."""

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The tokens that end a text."""

    def init_cache(self, batch: int, capacity: int) -> Any:
        """An empty cache of `capacity` slots for each of `batch` rows."""

    def score(self, inputs: Inputs, cache: Any) -> Scores:
        """Writes `inputs` to the cache and scores them.

        Prefill drops the logits, and XLA then never computes them.
        """


def require_model(name: str, model: Any) -> None:
    needed = ("vocab_size", "max_length", "eos_ids", "init_cache", "score")
    if missing := [member for member in needed if not hasattr(model, member)]:
        raise TypeError(
            f"{name} must follow jspec.models.Model, but a {type(model).__name__} has no "
            f"{missing[0]}: use jspec.models.load or jspec.models.from_function"
        )
    if jax.tree_util.all_leaves([model]):
        raise TypeError(f"{name} must be a pytree, so that its weights can be arguments")


def can_branch(model: Model) -> bool:
    return getattr(model, "branching", True)


def has_narrow_weights(model: Model) -> bool:
    return any(jnp.result_type(leaf).itemsize == 2 for leaf in jax.tree.leaves(model))
