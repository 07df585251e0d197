"""A copy of the target as the network that grows a draft.

It reads the text in the target's cache, and writes nothing there. A node's state is its keys and
values in all layers, end to end in one vector, so that a pass stores them in one write.
"""

import math
from typing import TYPE_CHECKING, Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal._pytree import Pytree, static, take
from jspec._internal._types import PyTree
from jspec.drafters.growth import Frontier, Traits
from jspec.drafters.protocol import Request
from jspec.models import passes
from jspec.models.attention.cache import Path
from jspec.models.inputs import Inputs

if TYPE_CHECKING:
    from jspec.models.decoder import Decoder

Progress = dict[int, PyTree]  # the state of each recurrent layer, after the chain so far


class CopyNetwork(Pytree):
    model: "Decoder"
    request: Request
    width: int = static()
    traits: Traits = static()

    def recurrent_states(self) -> Progress:
        layers = enumerate(self.model.config.layers)
        return {index: self.request.cache[index] for index, layer in layers if layer.recurrent}

    def blank(self, places: int) -> Array:
        """Zeroed states for that many nodes."""
        size = 2 * sum(map(math.prod, self._heads.values()))
        shape = len(self.request.active), places, self._groups, size // self._groups
        return jnp.zeros(shape, self.model.compute_dtype)

    def room(self, progress: Progress) -> Array:
        return jnp.full(len(self.request.active), self.width)

    def expand(self, progress: Progress, frontier: Frontier) -> tuple[Progress, Array, Array]:
        from jspec.models.layers.attention_layer import AttentionPass  # which needs Flax

        earlier, cache = self._by_layer(frontier.scored.states), list(self.request.cache)
        for index, entry in enumerate(cache):
            is_attention = index in earlier
            cache[index] = (
                AttentionPass(entry, earlier[index]) if is_attention else progress.get(index)
            )
        inputs = self._inputs(frontier)
        scores = passes.score(self.model, inputs, cache)

        chain = Path.leading(inputs.slots[:, 0], inputs.real.sum(1, dtype=jnp.int32), self.width)
        progress = {index: scores.cache[index].keep(chain) for index in progress}
        new = [part[:, :, -self.width :] for index in earlier for part in scores.cache[index].new]
        shape = *inputs.tokens.shape, self._groups, -1
        by_node = [part.swapaxes(1, 2).reshape(shape) for part in new]
        states = jnp.concatenate(by_node, axis=3) if by_node else self.blank(self.width)
        return progress, scores.logits, states

    @property
    def _heads(self) -> dict[int, tuple[int, int]]:
        """The number and size of the key heads, in each layer that has keys of its own."""
        layers = enumerate(block.attention for block in self.model.blocks)
        return {
            index: (attention.config.kv_heads, attention.config.head_size)
            for index, attention in layers
            if attention and attention.kv_matrices
        }

    @property
    def _groups(self) -> int:
        """Of key heads. States keep them as an axis, so that a mesh can split it."""
        return math.gcd(*(count for count, _ in self._heads.values())) or 1

    def _by_layer(self, states: Array) -> dict[int, tuple[Array, Array]]:
        """Keys and values, [B, heads, M, size] each."""
        shapes = [shape for shape in self._heads.values() for _ in range(2)]
        ends = np.cumsum([math.prod(shape) // self._groups for shape in shapes], dtype=int)
        parts = (
            part.reshape(*states.shape[:2], *shape).swapaxes(1, 2)
            for shape, part in zip(shapes, jnp.split(states, ends, axis=3), strict=False)
        )
        return {index: (next(parts), next(parts)) for index in self._heads}

    def _inputs(self, frontier: Frontier) -> Inputs:
        context, real = self.request.context, frontier.nodes >= 0
        on_path = frontier.on_path & real[..., None]
        is_earlier = jnp.arange(on_path.shape[2])[None] < frontier.scored.count[:, None]
        # Other drafters' guesses let a node share a pass with its ancestors.
        ancestors = take(on_path.mT, jnp.maximum(frontier.places, 0)).mT & real[:, None]
        itself = jnp.eye(self.width, dtype=bool)[None]
        mask = jnp.concatenate([on_path & is_earlier[:, None], ancestors | itself], axis=2)
        settings: dict[str, Any] = {
            "real": real,
            "tentative": True,
            "backend": self.request.backend,
        }
        return Inputs.after(
            context.lengths - 1, frontier.tokens, mask, context.tokens.shape[1], **settings
        )
