"""Medusa's lossy rule."""

import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks, _control
from jspec._internal._checks import Numbers
from jspec._internal._pytree import put, take
from jspec._internal._types import Carry, PyTree
from jspec.logits import Softmax
from jspec.pallas.sweep import SUM
from jspec.rules.base import Rule, Ruling, Trial, blank_notes
from jspec.tree import ROOT, first_true


class Typical(Rule):
    """Typical acceptance, from Medusa. **Lossy** at any temperature above 0.

    A token passes if p(x) > min(epsilon, delta * exp(-entropy of p)). The longest passing path is
    kept, the likeliest of them if several tie, and the final token is sampled from p.

    Attributes:
        epsilon: a scalar or [B], from 0 to 1.
        delta: a scalar or [B], from 0 to 1.
    """

    epsilon: Array
    delta: Array

    def __init__(self, epsilon: Numbers, delta: Numbers) -> None:
        self._set(
            epsilon=_checks.fraction("epsilon", epsilon), delta=_checks.fraction("delta", delta)
        )

    def judge(self, trial: Trial) -> Ruling:
        tree, target = trial.tree, trial.target
        epsilon = _checks.per_row("epsilon", self.epsilon, len(trial.keys))
        delta = _checks.per_row("delta", self.delta, len(trial.keys))
        index = jnp.arange(tree.size)[None]

        def visit(carry: Carry) -> PyTree:
            nodes, likelihood, normalizers = carry
            softmax = target.softmax(nodes)
            (entropy,) = target.sweep(_entropy_terms, [SUM], nodes, softmax)
            bar = jnp.minimum(epsilon, delta * jnp.exp(-entropy))[:, None]
            log_p = target.log_prob(softmax, nodes, tree.tokens)
            passes = trial.children(nodes) & ((jnp.exp(log_p) > bar) | (log_p == 0))
            likelihood = jnp.where(passes, take(likelihood, nodes)[:, None] + log_p, likelihood)
            waiting = (likelihood > -jnp.inf) & (index > nodes[:, None]) & (nodes[:, None] >= 0)
            return first_true(waiting), likelihood, put(normalizers, nodes, softmax.raw)

        unreached = jnp.full(tree.tokens.shape, -jnp.inf, jnp.float32).at[:, ROOT].set(0.0)
        start = (trial.roots(), unreached, blank_notes(trial, target.normalizer))
        _, likelihood, normalizers = _control.while_loop(
            lambda carry: (carry[0] >= 0).any(), visit, start
        )
        depths = jnp.where(likelihood > -jnp.inf, tree.depths(), -1)
        deepest = depths == depths.max(1, keepdims=True)
        leaf = jnp.where(deepest, likelihood, -jnp.inf).argmax(1).astype(jnp.int32)
        token, _ = target.pick(leaf, trial.keys, trial.position + depths.max(1))
        return Ruling(leaf, token, normalizers)


def _entropy_terms(softmax: Softmax, ids: Array, logits: Array) -> list[Array]:
    log_p = softmax.log_prob(ids, logits)
    return [jnp.where(log_p > -jnp.inf, (0.0 - log_p) * jnp.exp(log_p), 0.0)]
