"""What drafting hands to the target."""

import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, take
from jspec.drafters.calibration import Evidence
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import Request
from jspec.tree import NO_NODE, ResolvedTree, Tree


class Proposal(Pytree):
    """The best N nodes of a draft, best first. Any number of leading nodes is a tree too."""

    tree: Tree
    origins: Array  # [B, N] places in the draft
    sources: Array  # [B, N]
    path_probs: Array  # [B, N] the probability that the whole path to each node is accepted
    logits: Array | None  # [B, N, V]
    evidence: Evidence | None = None  # [B, N] if the probabilities were calibrated

    @classmethod
    def best_of(cls, draft: Draft, request: Request) -> "Proposal":
        tree, origins = draft.best(request.nodes, request.vocab_size, request.branching)
        sources, scores = take((draft.sources, draft.scores), origins)
        path_probs = jnp.where(tree.depths() >= 0, jnp.exp(scores), 0.0)
        evidence = take(draft.votes.evidence, origins) if draft.votes else None
        return cls(tree, origins, sources, path_probs, draft.logits_at(origins), evidence)

    def cut_to(self, counts: Array) -> "Proposal":
        """With padding in place of each row's nodes after its first `counts` ([B])."""
        tree = self.tree
        kept = jnp.arange(tree.size)[None] < counts[:, None]
        tree = ResolvedTree(
            tokens=tree.tokens,
            parents=jnp.where(kept, tree.parents, NO_NODE),
            longest_path=tree.longest_path,
            known_depths=jnp.where(kept, tree.depths(), -1),
            known_mask=jnp.where(
                kept[..., None], tree.mask(), jnp.eye(tree.size, dtype=bool)[None]
            ),
        )
        return self.replace(tree=tree)
