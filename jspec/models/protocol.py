"""What jspec asks of a model."""

import inspect
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree
from jspec._internal._types import Cache, PyTree
from jspec.encoded import flatten
from jspec.models.inputs import Inputs
from jspec.processors import Bans, Processors


class Scores(Pytree):
    """The result of one pass.

    Attributes:
        logits: [B, T, V] raw; `[b, t]` scores the token after `tokens[b, t]`.
        cache: the cache with the new tokens written. A model that defines `keep_path` may return
            anything here, for that to turn into a cache.
        taps: [B, T, M, H] the hidden states at the M of `Inputs.taps`, if there are any.
    """

    logits: Array
    cache: Cache
    taps: Array | None = None


class Model(Protocol):
    """A causal language model with a cache: a pytree whose leaves are its weights.

    The model owns its cache. If every leaf is [B, ..., S, D], jspec moves an accepted path into
    place itself. These optional members say otherwise:

    - `cache_axes`: a `CacheAxes` for all leaves, or a pytree of them that follows the cache.
    - `keep_path(cache, path)`: turns `Scores.cache` into the cache that holds only a `Path` of the
      pass's tokens. It follows every pass, and a recurrent state needs it.
    - `take_row(cache, row, single)`: the cache with `single`, a cache of one row, at index `row`.
    - `branching = False`: the model can't score siblings, and is given only chains.

    To be read by a draft head, it follows `TappedModel`.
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

    def init_cache(self, batch: int, capacity: int) -> Cache:
        """An empty cache of `capacity` slots for each of `batch` rows."""

    def score(self, inputs: Inputs, cache: Cache) -> Scores:
        """Writes `inputs` to the cache and scores them.

        Prefill drops the logits, and XLA then never computes them.
        """


class TappedModel(Model, Protocol):
    """A model that a draft head can read. It returns `Scores.taps` when `Inputs.taps` asks."""

    @property
    def layer_count(self) -> int:
        """The highest tap."""

    @property
    def embedding_matrix(self) -> Array:
        """[V, H]."""

    @property
    def output_matrix(self) -> Array:
        """[V, H], which turns the final hidden state into logits."""


def require_model(name: str, model: object) -> None:
    needed = ("vocab_size", "max_length", "eos_ids", "init_cache", "score")
    if missing := [member for member in needed if not hasattr(model, member)]:
        raise TypeError(
            f"{name} must follow jspec.models.Model, but a {type(model).__name__} has no "
            f"{missing[0]}: use jspec.models.load or jspec.models.from_function"
        )
    if jax.tree_util.all_leaves([model]):
        raise TypeError(f"{name} must be a pytree, so that its weights can be arguments")
    require_alive(name, model)


def require_alive(name: str, weights: PyTree) -> None:
    """JAX's own error for a donated array says neither whose it was, nor what to do."""
    arrays = (leaf for leaf in jax.tree.leaves(weights) if isinstance(leaf, Array))
    if any(not isinstance(array, jax.core.Tracer) and array.is_deleted() for array in arrays):
        raise ValueError(
            f"weights of {name} were deleted, most likely by being donated to a jitted function: "
            "use those that it returned, and give them to an LLM with set_params"
        )


def defines(model: Model, member: str) -> bool:
    """Ignores attributes that a wrapper forwards, since its cache may differ from the inner one."""
    return inspect.getattr_static(model, member, None) is not None


def can_branch(model: Model) -> bool:
    return getattr(model, "branching", True)


def with_bans(processors: Processors, model: Model) -> Processors:
    """The caller's processors, then the bans from a loaded model's generation_config.json."""
    bans = model.bans if defines(model, "bans") else None  # type: ignore[attr-defined]
    return processors.then(bans) if isinstance(bans, Bans) else processors


def has_low_precision(model: Model) -> bool:
    """Whether it has 16-bit weights or activations."""
    types = [leaf.dtype for leaf in flatten(model)[0] if hasattr(leaf, "dtype")]
    types.append(jnp.dtype(getattr(model, "compute_dtype", None) or jnp.float32))
    return any(dtype.itemsize == 2 for dtype in types)
