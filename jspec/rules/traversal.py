"""Speculative sampling that judges whole paths, leaves first."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _control
from jspec._internal._pytree import Pytree, put, select, static, take
from jspec._internal._types import PyTree
from jspec.rules.base import Rule, Ruling, Trial, blank_notes
from jspec.rules.residual import Residual
from jspec.tree import NO_NODE, ROOT


class _Search(Pytree):
    """A depth-first search, with its stack stored by node."""

    node: Array  # [B]
    failed_child: Array  # [B] the child that the search just came back from, or -1 on the way down
    done: Array  # [B]
    weights: Array  # [B, N]
    residuals: Residual  # [B, N]


class Traversal(Rule):
    """Traversal verification (Weng et al., arXiv 2505.12398), which keeps more than `Rejection`.

    On a chain it is block verification (Sun et al., arXiv 2403.10444). Lossless only if siblings
    were sampled from the draft logits and stand in draw order.

    Attributes:
        replacement: whether siblings were drawn with replacement.
    """

    replacement: bool = static(default=False)

    reads_draft_logits = True
    needs_sampled_drafts = True

    def judge(self, trial: Trial) -> Ruling:
        coins, final_coin = trial.coins()
        fresh = jax.jit(lambda nodes: Residual.at(trial, nodes))

        def arrive(search: _Search) -> tuple[Residual, Array]:
            """The residual and weight of the current node, from above or from a failed child."""
            node, back = search.node, search.failed_child >= 0
            stored = residual, weight = take((search.residuals, search.weights), node)

            def returned() -> PyTree:
                rest, mass = residual.after_failure(
                    trial, node, search.failed_child, weight, self.replacement
                )
                return rest, jnp.where(mass > 0, mass / (mass + (1 - weight)), 0.0)

            def if_any(rows: Array, compute: Callable[[], PyTree]) -> PyTree:
                return _control.cond((rows & ~search.done).any(), compute, lambda: stored)

            entered = if_any(~back, lambda: (fresh(node), weight))
            return select(back, if_any(back, returned), entered)

        def step(search: _Search) -> _Search:
            node = search.node
            residual, weight = arrive(search)
            child = residual.next_child(trial, node, self.replacement)
            child = jnp.where(weight > 0, child, NO_NODE)  # nothing below can be accepted
            child_weight = jnp.minimum(1.0, weight * residual.ratio(trial, node, child))
            accepted = (child < 0) & ((take(coins, node) < weight) | (node == ROOT))
            parent = jnp.where(accepted, node, take(trial.tree.parents, node))
            moved = _Search(
                node=jnp.where(child >= 0, child, parent),
                failed_child=jnp.where(child >= 0, NO_NODE, node),
                done=accepted,
                weights=put(put(search.weights, node, weight), child, child_weight),
                residuals=put(search.residuals, node, residual),
            )
            return select(search.done, search, moved)

        roots = trial.roots()
        start = _Search(
            roots, roots + NO_NODE, roots < 0, jnp.ones_like(coins), blank_notes(trial, fresh)
        )
        end = _control.while_loop(lambda search: ~search.done.all(), step, start)
        token = take(end.residuals, end.node).sample(trial, end.node, final_coin)
        return Ruling(end.node, token, end.residuals.p.raw)
