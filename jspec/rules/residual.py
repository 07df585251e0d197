"""What is left of the target's distribution at a node after some children have failed.

Since ((p - a·q)+ - b·q)+ = (p - (a + b)·q)+, any run of failures leaves (p - c·q)+ for a single
number c. So a residual is a few scalars, and a tree of them needs no [B, N, V] array.
"""

from typing import Self

import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, select
from jspec.logits import Logits, Softmax
from jspec.pallas.sweep import LOG_SUM_EXP, SUM, draw, sweep
from jspec.rules.base import Trial, token_of
from jspec.tree import NO_NODE, first_true


class Residual(Pytree):
    """R = (p - c·q)+ / mass, and Q = q / unused over the tokens not yet drawn. Leaves are [B]."""

    p: Softmax
    q: Softmax
    log_c: Array
    mass: Array
    log_unused: Array  # a log, since at low temperatures the first child holds nearly all of q
    tried: Array  # the last child that failed, or -1

    @classmethod
    def at(cls, trial: Trial, nodes: Array) -> Self:
        p, q = trial.target.softmax(nodes), _draft(trial).softmax(nodes)
        zero = jnp.zeros_like(p.floor)
        return cls(p, q, zero - jnp.inf, zero + 1, zero, jnp.full_like(nodes, NO_NODE))

    def next_child(self, trial: Trial, nodes: Array, replacement: bool) -> Array:
        """The next child in draw order, or -1. One that q can't have drawn is passed over."""
        log_q = _draft(trial).log_prob(self.q, nodes, trial.tree.tokens)
        drawn = (log_q > -jnp.inf) & self.q.raw.ok[:, None]
        if not replacement:
            drawn &= ~trial.repeats()
        later = jnp.arange(trial.tree.size)[None] > self.tried[:, None]
        eligible = (drawn | self._greedy[:, None]) & self.p.raw.ok[:, None]
        return first_true(trial.children(nodes) & later & eligible)

    def ratio(self, trial: Trial, nodes: Array, child: Array) -> Array:
        """R(x) / Q(x) for the child's token x; at temperature 0, whether x is the argmax."""
        token = token_of(trial, child)
        p = jnp.exp(trial.target.log_prob(self.p, nodes, token))
        log_q = _draft(trial).log_prob(self.q, nodes, token)
        left = jnp.maximum(p - jnp.exp(self.log_c + log_q), 0.0) / self.mass
        ratio = jnp.where(left > 0, left * jnp.exp(self.log_unused - log_q), 0.0)
        return jnp.where(self._greedy, p, ratio)

    def after_failure(
        self, trial: Trial, nodes: Array, child: Array, weight: Array | float, replacement: bool
    ) -> tuple[Self, Array]:
        """The residual (weight·R - Q)+ normalised, and its mass before normalising.

        If no mass is left, R stays as it was.
        """
        log_c = jnp.logaddexp(self.log_c, jnp.log(self.mass / weight) - self.log_unused)
        log_c = jnp.minimum(log_c, 1e38)  # finite, so that adding a log q of -inf is no NaN
        arrays = [trial.target.values, _draft(trial).values]
        backend, params = trial.target.backend, self.replace(log_c=log_c)
        if replacement:
            (mass,) = sweep(lambda *args: [_excess(*args)], [SUM], arrays, nodes, params, backend)
            log_unused = self.log_unused
        else:
            so_far = jnp.arange(trial.tree.size)[None] <= child[:, None]
            arrays.append(trial.token_mask(trial.children(nodes) & so_far))
            mass, unused = sweep(_both, [SUM, LOG_SUM_EXP], arrays, nodes, params, backend)
            log_unused = jnp.add(*unused)
        unchanged = self.replace(log_unused=log_unused, tried=child)
        reduced = unchanged.replace(log_c=log_c, mass=mass)
        residual = select((mass > 0) & ~self._greedy, reduced, unchanged)
        return residual, jnp.where(self._greedy, 1.0, weight * mass / self.mass)

    def sample(self, trial: Trial, nodes: Array, coins: Array) -> Array:
        arrays = [trial.target.values, _draft(trial).values]
        return draw(_excess, arrays, nodes, self, coins, trial.target.backend)[0]

    @property
    def _greedy(self) -> Array:
        return self.p.only >= 0


def _draft(trial: Trial) -> Logits:
    assert trial.draft is not None, "verify checks this"
    return trial.draft


def _excess(residual: Residual, ids: Array, target: Array, draft: Array) -> Array:
    log_taken = residual.log_c + residual.q.log_prob(ids, draft)
    # The comparison also drops the NaN of an unusable draft row, where c is 0.
    taken = jnp.where(log_taken > -jnp.inf, jnp.exp(log_taken), 0.0)
    return jnp.maximum(residual.p.prob(ids, target) - taken, 0.0)


def _both(residual: Residual, ids: Array, target: Array, draft: Array, used: Array) -> list[Array]:
    unused = jnp.where(used > 0, -jnp.inf, residual.q.log_prob(ids, draft))
    return [_excess(residual, ids, target, draft), unused]
