"""What drafting hands to the target."""

import jax
import jax.numpy as jnp
from jax import Array

from jspec._pytree import Pytree, take
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import Request
from jspec.tree import ResolvedTree, Tree


class Proposal(Pytree):
    """The best N nodes of a draft, best first. Any number of leading nodes is a tree too."""

    tree: Tree
    origins: Array  # [B, N] places in the draft
    sources: Array  # [B, N]
    path_probs: Array  # [B, N] the probability that the whole path to each node is accepted
    logits: Array | None  # [B, N, V]

    @classmethod
    def best_of(cls, draft: Draft, request: Request) -> "Proposal":
        tree, origins = draft.best(request.nodes, request.vocab_size, request.branching)
        sources, scores = take((draft.sources, draft.scores), origins)
        path_probs = jnp.where(tree.depths() >= 0, jnp.exp(scores), 0.0)
        return cls(tree, origins, sources, path_probs, draft.logits_at(origins))

    def leading(self, nodes: int) -> "Proposal":
        cut = jax.tree.map(lambda leaf: leaf[:, :nodes], self)
        tree, longest_path = cut.tree, min(self.tree.longest_path, nodes)
        known = tree.depths(), tree.mask()[..., :nodes]
        return cut.replace(tree=ResolvedTree(tree.tokens, tree.parents, longest_path, *known))
