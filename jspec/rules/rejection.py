"""Speculative sampling, token by token."""

import jax.numpy as jnp
from jax import Array

from jspec._internal import _control
from jspec._internal._pytree import select, static, take
from jspec._internal._types import Carry
from jspec.rules.base import Rule, Ruling, Trial, descend
from jspec.rules.residual import Residual


class Rejection(Rule):
    """Rejection sampling (Leviathan et al., Chen et al.; Sequoia on trees).

    Lossless only if siblings were sampled from the draft logits and stand in draw order.

    Attributes:
        replacement: whether siblings were drawn with replacement.
    """

    replacement: bool = static(default=False)

    reads_draft_logits = True
    needs_sampled_drafts = True

    def judge(self, trial: Trial) -> Ruling:
        coins, final_coin = trial.coins()

        def visit(nodes: Array) -> tuple[Array, Residual]:
            def offer(residual: Residual) -> tuple[Residual, Array, Array]:
                child = residual.next_child(trial, nodes, self.replacement)
                passes = take(coins, child) < residual.ratio(trial, nodes, child)
                return residual, child, (child >= 0) & ~passes

            def reject(carry: Carry) -> Carry:
                residual, child, failed = carry
                rest, _ = residual.after_failure(trial, nodes, child, 1.0, self.replacement)
                return select(failed, offer(rest), carry)

            first = offer(Residual.at(trial, nodes))
            residual, child, _ = _control.while_loop(lambda carry: jnp.any(carry[2]), reject, first)
            return child, residual

        leaf, residuals = descend(trial, visit)
        return Ruling(leaf, take(residuals, leaf).sample(trial, leaf, final_coin), residuals.p.raw)
