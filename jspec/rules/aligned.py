"""A rule that trades fidelity for speed."""

import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks
from jspec._internal._checks import Numbers
from jspec._internal._pytree import take
from jspec._internal._types import PyTree
from jspec.logits import Logits
from jspec.rules.base import Rule, Ruling, Trial, descend, token_of
from jspec.rules.coupled import follow_pick
from jspec.sampling import divisor
from jspec.tree import first_true


class Aligned(Rule):
    """`Coupled`, but a node's first child x also passes if p(x) / q(x) >= alignment.

    Lossy below 1. Greedy rows take p and q at temperature 1, and without draft logits q is 1.

    Attributes:
        alignment: a scalar or [B] from 0 to 1. Lower values keep more drafts.
    """

    alignment: Array

    reads_draft_logits = True

    def __init__(self, alignment: Numbers) -> None:
        self._set(alignment=_checks.fraction("alignment", alignment))

    def judge(self, trial: Trial) -> Ruling:
        alignment = _checks.per_row("alignment", self.alignment, len(trial.keys))

        def visit(nodes: Array) -> PyTree:
            child, notes = follow_pick(trial, nodes)
            first = first_true(trial.children(nodes))
            log_ratio = _soft_log_prob(trial.target, nodes, token_of(trial, first))
            possible = log_ratio > -jnp.inf
            if trial.draft is not None:
                log_q = _soft_log_prob(trial.draft, nodes, token_of(trial, first))
                log_ratio -= jnp.where(jnp.isnan(log_q), 0.0, log_q)
            close = possible & (alignment < 1) & (log_ratio >= jnp.log(alignment))
            return jnp.where((child < 0) & close, first, child), notes

        leaf, (picks, normalizers) = descend(trial, visit)
        return Ruling(leaf, take(picks, leaf), normalizers)


def _soft_log_prob(logits: Logits, nodes: Array, tokens: Array) -> Array:
    """With temperature 1 in place of greedy; NaN for an unusable row."""
    logits = logits.replace(sampling=logits.sampling.replace(temperature=divisor(logits.sampling)))
    softmax = logits.softmax(nodes)
    return jnp.where(softmax.raw.ok, logits.log_prob(softmax, nodes, tokens), jnp.nan)
