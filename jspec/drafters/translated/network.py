"""A draft model with its own tokenizer, as the network that grows a draft of the target's tokens.

A pass has a fixed number of lanes. Text that the model's cache lacks takes the first. Each node
then takes one for each piece of its spelling, and its children come from the logits of the last.
The root's only piece is the text's last. Pieces lie in the cache in the order of their lanes.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, put, static, take
from jspec._internal._types import Cache, PyTree
from jspec.drafters.growth import Frontier, Traits
from jspec.drafters.model_network import node_states
from jspec.drafters.protocol import Request
from jspec.drafters.translated.own_text import OwnText
from jspec.drafters.translated.translation import Translation
from jspec.models import passes
from jspec.models.inputs import Inputs
from jspec.models.protocol import Model
from jspec.tree import ROOT


class PiecesRead(Pytree):
    cache: Cache
    fed: Array  # [B] how many tokens of the draft's own text are in the cache
    owners: Array  # [B, M] for each slot after those, the place of its node, or -1


class TranslatedNetwork(Pytree):
    """A node's state is as in `ModelNetwork`."""

    model: Model
    translation: Translation
    text: OwnText
    request: Request
    width: int = static()
    lanes: int = static()
    capacity: int = static()

    @property
    def traits(self) -> Traits:
        vocabulary = self.translation.vocabulary(self.request.vocab_size)
        return Traits(vocabulary, room_taken=self._lengths)

    def room(self, progress: PiecesRead) -> Array:
        return self.lanes - self._behind(progress)

    def expand(self, progress: PiecesRead, frontier: Frontier) -> tuple[PiecesRead, Array, PyTree]:
        behind, used = self._behind(progress), (progress.owners >= 0).sum(1, dtype=jnp.int32)
        lane = jnp.arange(self.lanes, dtype=jnp.int32)[None]
        text = take(self.text.tokens, progress.fed[:, None] + lane)
        lengths = (frontier.nodes >= 0) * self._lengths(frontier.nodes, frontier.tokens)
        tokens, places, tree_mask = jax.vmap(self._lanes)(
            text, behind, lengths, progress.owners, frontier
        )
        start = progress.fed + used
        inputs = Inputs.after(
            progress.fed if self.width > 1 else start,
            tokens,
            tree_mask,
            self.capacity,
            start=start,
            real=(lane < behind[:, None]) | (places >= 0),
            backend=self.request.backend,
        )
        scores = passes.extend(self.model, inputs, progress.cache)
        logits = take(scores.logits, behind[:, None] + lengths.cumsum(1) - 1)
        slots = jnp.where(places >= 0, (used - behind)[:, None] + lane, -1)
        return (
            PiecesRead(scores.cache, progress.fed + behind, put(progress.owners, slots, places)),
            self.translation.logits(logits, self.request.vocab_size),
            node_states(self.model, scores.cache, self.width),
        )

    def _behind(self, progress: PiecesRead) -> Array:
        """[B] the lanes needed for text that is not yet in the draft model's KV cache."""
        return jnp.clip(self.text.lengths - 1 - progress.fed, 0, self.lanes) * self.request.active

    def _lengths(self, nodes: Array, tokens: Array) -> Array:
        """The lanes that nodes take. A spelling that is longer than a pass is cut short."""
        lengths = self.translation.lengths(self.translation.entries(tokens))
        return jnp.where(nodes == ROOT, 1, jnp.minimum(lengths, self.lanes))

    def _lanes(
        self, text: Array, behind: Array, lengths: Array, owners: Array, frontier: Frontier
    ) -> tuple[Array, Array, Array]:
        """For one row: the tokens, the places of their nodes or -1, and what each sees."""
        lane, entries = jnp.arange(self.lanes), self.translation.entries(frontier.tokens)
        pieces, rank = self.translation.spelled(entries, lengths, lane - behind)
        is_node, rank = (lane >= behind) & (rank < self.width), jnp.minimum(rank, self.width - 1)
        places = jnp.where(is_node, frontier.places[rank], -1)
        on_path = frontier.on_path[rank] & is_node[:, None]

        def sees(places: Array) -> Array:
            return on_path[:, places] & (places >= 0)[None]

        mask = jnp.tri(self.lanes, dtype=bool) & ((lane < behind)[None] | sees(places))
        mask |= jnp.eye(self.lanes, dtype=bool)
        if self.width > 1:
            mask = jnp.concatenate([sees(owners), mask], axis=1)
        return jnp.where(is_node & (frontier.nodes[rank] != ROOT), pieces, text), places, mask
