"""A draft model as the network that grows a draft.

A pass has a fixed number of lanes. Text that the model's cache lacks takes the first, and nodes
take the rest. The node in place p lies in the cache p slots after the root.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, select, static, take
from jspec._internal._types import Cache, PyTree
from jspec.drafters.growth import Frontier, Traits
from jspec.drafters.protocol import Request
from jspec.models import passes
from jspec.models.attention import cache as caches
from jspec.models.attention.cache import CacheAxes, Path
from jspec.models.attention.paged import map_cache
from jspec.models.inputs import Inputs
from jspec.models.protocol import Model
from jspec.models.weights.packing import is_packed


class ModelProgress(Pytree):
    cache: Cache
    fed: Array  # [B] how many tokens of the text are in the cache; it may lag, and catches up


class ModelNetwork(Pytree):
    """A node's state is the recurrent part of the cache, as it was after that node."""

    model: Model
    request: Request
    width: int = static()
    lanes: int = static()
    capacity: int = static()
    traits: Traits = static()

    def room(self, progress: ModelProgress) -> Array:
        return self.lanes - self._behind(progress)

    def expand(
        self, progress: ModelProgress, frontier: Frontier
    ) -> tuple[ModelProgress, Array, PyTree]:
        behind, count = self._behind(progress), frontier.scored.count
        text = take(
            self.request.context.tokens, progress.fed[:, None] + jnp.arange(self.lanes)[None]
        )
        tokens, real, tree_mask = jax.vmap(self._lanes)(text, behind, frontier)
        start = progress.fed + count
        inputs = Inputs.after(
            progress.fed if self.width > 1 else start,
            tokens,
            tree_mask,
            self.capacity,
            start=start,
            real=real,
            backend=self.request.backend,
        )
        scores = passes.extend(self.model, inputs, progress.cache)
        logits = take(scores.logits, behind[:, None] + jnp.arange(self.width)[None])
        states = node_states(self.model, scores.cache, self.width)
        return ModelProgress(scores.cache, progress.fed + behind), logits, states

    def _behind(self, progress: ModelProgress) -> Array:
        """[B] the lanes needed for text that is not yet in the draft model's KV cache."""
        return jnp.clip(self.request.context.lengths - 1 - progress.fed, 0, self.lanes)

    def _lanes(self, text: Array, behind: Array, frontier: Frontier) -> tuple[Array, Array, Array]:
        """For one row: the tokens, which of them are real, and what each sees."""
        lane = jnp.arange(self.lanes)
        rank = jnp.clip(lane - behind, 0, self.width - 1)
        is_node = (lane - behind == rank) & (frontier.nodes[rank] >= 0)
        on_path = frontier.on_path[rank] & is_node[:, None]
        text_before = lane[None] < jnp.minimum(lane, behind)[:, None]
        # Other drafters' guesses let a node share a pass with its ancestors.
        ancestors = on_path[:, frontier.places[rank]] & is_node[None]
        mask = jnp.eye(self.lanes, dtype=bool) | text_before | ancestors
        if self.width > 1:
            is_earlier = jnp.arange(on_path.shape[1]) < frontier.scored.count
            mask = jnp.concatenate([on_path & is_earlier[None], mask], axis=1)
        return jnp.where(is_node, frontier.tokens[rank], text), is_node | (lane < behind), mask


def node_states(model: Model, cache: Cache, count: int) -> PyTree:
    """The leaves of `cache` that have no slots, `count` times over: [B, count, ...]."""

    def leaf(array: Array, axes: CacheAxes) -> Array | None:
        if axes.slot is not None:
            return None
        assert axes.batch is not None, "DraftModel checks this"
        return jnp.moveaxis(array, axes.batch, 0)[:, None].repeat(count, axis=1)

    return map_cache(leaf, cache, caches.axes_of(model, cache))


def keep_places(model: Model, cache: Cache, states: PyTree, path: Path) -> Cache:
    """`cache` with only the nodes whose places are on `path`."""
    if is_packed(model) and caches.has_only_slots(model):
        return caches.keep_path(model, cache, path)  # a paged cache has a kernel for this

    def leaf(array: Array, axes: CacheAxes, by_place: Array | None) -> Array:
        if by_place is None:
            return path.move(array, axes)
        assert axes.batch is not None, "DraftModel checks this"
        kept = select(
            path.lengths > 0, take(by_place, path.last), jnp.moveaxis(array, axes.batch, 0)
        )
        return jnp.moveaxis(kept, 0, axes.batch)

    return map_cache(leaf, cache, caches.axes_of(model, cache), states)
