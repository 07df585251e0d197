"""Grows a draft with passes of a model, best nodes first.

The model appears once in the program, inside a loop. A pass has a fixed number of lanes: text that
the model's cache lacks takes the first, and the likeliest unscored nodes take the rest.
"""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec import _control, _device
from jspec._pytree import Pytree, put, static, take
from jspec.context import penalize
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import Request
from jspec.drafters.ranking import pick_children, sample_children
from jspec.models import cache as caches
from jspec.models.protocol import Inputs, Model
from jspec.tree import NO_NODE, ROOT

USUAL_HIT_RATE = 0.7
_MAX_CHILDREN = 8


class Progress(Pytree):
    draft: Draft
    cache: Any
    cursor: Array  # [B] the next free slot
    scored: Array  # [B, M] the node in each slot from the root's on, or -1
    favorites: Array  # [B, M] the first child that each of them was given
    passes: Array  # [B] the passes that have expanded a node


class Growth(Pytree):
    model: Model
    request: Request
    passes: Array  # [B] each row's allowance
    hit_rate: Array  # [B]
    pass_cost: Array
    most_passes: int = static()
    width: int = static()
    sampled: bool = static()

    @property
    def root_slot(self) -> Array:
        return self.request.context.lengths - 1

    @property
    def children(self) -> int:
        return min(self.width, _MAX_CHILDREN, self.request.vocab_size)

    @property
    def lanes(self) -> int:
        """A second lane carries the text after a fully accepted chain, and saves a pass.

        For one row on a CPU, though, one token is much cheaper than two.
        """
        return self.width if _device.is_cpu() and len(self.passes) == 1 else max(self.width, 2)

    def run(self, draft: Draft, cache: Any, fed: Array, slots: int) -> Progress:
        batch, first_new = draft.tokens.shape
        draft = draft._reserve(self.most_passes * self.width * self.children)
        keeps_logits = self.request.wants_logits and draft.logits is None
        if keeps_logits:
            shape = (batch, self.most_passes * self.width, self.request.vocab_size)
            draft = draft.replace(logits=jnp.zeros(shape, jnp.float32))

        def plan(progress: Progress) -> tuple[Progress, Array, Array]:
            return progress, *self.frontier(progress)

        def one_pass(carry: Any) -> Any:
            return plan(self.expand(carry[0], carry[1], first_new, keeps_logits))

        none = jnp.full((batch, slots), NO_NODE, jnp.int32)
        start = plan(Progress(draft, cache, fed, none, none, jnp.zeros_like(fed)))
        return _control.while_loop(lambda carry: carry[2], one_pass, start)[0]

    def frontier(self, progress: Progress) -> tuple[Array, Array]:
        """The [B, width] nodes to expand next, or -1, and whether that is worth a pass."""
        draft, scores = progress.draft, progress.draft._scores()
        index = jnp.arange(scores.shape[1])[None]
        if not self.request.branching:
            scores = draft._best_chain(scores)
        # Only nodes that rank above the tree's last one leave room for a child.
        ranked, _ = lax.top_k(scores, min(self.request.nodes, scores.shape[1]))
        cut = ranked[:, -1:] if ranked.shape[1] == self.request.nodes else -jnp.inf
        unscored = ~(progress.scored[:, None] == index[..., None]).any(-1)
        allowed = self.request.active & (progress.passes < self.passes)
        eligible = unscored & (scores > cut) & (draft._depths() < draft.depth) & allowed[:, None]
        if self.width == 1:  # stay on a chain, where a node's slot is its position
            last = take(progress.scored, progress.cursor - self.root_slot - 1)
            eligible &= draft.parents == jnp.where(progress.passes > 0, last, NO_NODE)[:, None]
        best, nodes = lax.top_k(jnp.where(eligible, scores, -jnp.inf), self.width)
        nodes = jnp.where(best > -jnp.inf, nodes, NO_NODE)

        # A pass gains the new children's chances, less those of the nodes that they push out.
        below = draft.parents[:, None] == nodes[..., None]
        covered = jnp.where(below, draft.chances[:, None], 0.0).max(-1)
        found = jnp.exp(best) * self.hit_rate[:, None] * (1 - covered)
        gain = jnp.maximum(found - jnp.exp(cut), 0.0).sum()
        price = self.pass_cost * self.request.active.sum(dtype=jnp.float32)
        return nodes, (nodes >= 0).any() & (gain >= price)

    def expand(
        self, progress: Progress, frontier: Array, first_new: int, keeps_logits: bool
    ) -> Progress:
        draft, cursor, request = progress.draft, progress.cursor, self.request
        lane = jnp.arange(self.lanes, dtype=jnp.int32)[None]
        slots = cursor[:, None] + lane
        behind = jnp.clip(self.root_slot - cursor, 0, self.lanes)
        rank = jnp.arange(self.width, dtype=jnp.int32)[None]
        frontier = jnp.where(behind[:, None] + rank < self.lanes, frontier, NO_NODE)
        places = jnp.where(frontier >= 0, (cursor + behind - self.root_slot)[:, None] + rank, -1)
        scored = put(progress.scored, places, frontier)

        # [B, width, M]: the slots on each node's path, counted from the root's.
        holds = scored[:, None] == jnp.arange(draft.tokens.shape[1])[None, :, None]
        on_path = take(draft._path_sum(holds.astype(jnp.int8)), frontier) > 0

        # Lanes that hold no node are plain causal text; those past it write to free slots.
        lanes = jnp.where(frontier >= 0, behind[:, None] + rank, -1)
        capacity = jax.tree.leaves(progress.cache)[0].shape[-2]
        text = (
            take(request.context.tokens, slots),
            slots,
            jnp.arange(capacity)[None, None] <= slots[..., None],
        )
        drafts = (
            take(draft.tokens, frontier),
            self.root_slot[:, None] + take(draft._depths(), frontier),
            caches.visible(self.root_slot, on_path, capacity),
        )
        tokens, positions, mask = put(text, lanes, drafts)
        scores = caches.score(self.model, Inputs(tokens, positions, slots, mask), progress.cache)

        paths = jnp.where(
            on_path & (scored > ROOT)[:, None], take(draft.tokens, scored)[:, None], -1
        )
        logits = _fit_vocabulary(take(scores.logits, lanes), request.vocab_size)
        logits = penalize(logits, request.context, paths)
        if self.sampled:
            children = sample_children(logits, places, request, self.children)
        else:
            trust = jnp.minimum(self.hit_rate / USUAL_HIT_RATE, 0.95)
            children, draft = pick_children(logits, frontier, draft, request, self.children, trust)
        batch = len(frontier)
        draft = draft._write(
            first_new + progress.passes * self.width * self.children,
            children.tokens.reshape(batch, -1),
            jnp.repeat(frontier, self.children, axis=1),
            jnp.where(frontier[..., None] >= 0, children.chances, 0.0).reshape(batch, -1),
        )
        if keeps_logits:
            draft = draft.replace(
                logits=put(draft.logits, places, logits),
                logit_rows=put(draft.logit_rows, frontier, places),
            )
        expanded = (frontier >= 0).sum(1, dtype=jnp.int32)
        return Progress(
            draft=draft,
            cache=scores.cache,
            cursor=cursor + behind + expanded,
            scored=scored,
            favorites=put(progress.favorites, places, children.tokens[..., 0]),
            passes=progress.passes + jnp.minimum(expanded, 1),
        )


def _fit_vocabulary(logits: Array, size: int) -> Array:
    """Models that share a tokenizer may still pad their output layers differently."""
    missing = max(size - logits.shape[-1], 0)
    return jnp.pad(logits[..., :size], ((0, 0), (0, 0), (0, missing)), constant_values=-jnp.inf)
