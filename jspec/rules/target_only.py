"""SGLang's rule, which needs no draft probabilities."""

import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks, _control
from jspec._internal._checks import Numbers
from jspec._internal._pytree import take
from jspec.logits import Softmax
from jspec.pallas.sweep import draw
from jspec.rules.base import Rule, Ruling, Trial, descend
from jspec.tree import first_true


class TargetOnly(Rule):
    """One coin a node picks among its children by their target probability.

    Lossless for any tree while both thresholds are 1.

    Attributes:
        threshold_single: a child at least this likely is accepted outright.
        threshold_acc: the children's probabilities are divided by this before the coin.
    """

    threshold_single: Array
    threshold_acc: Array

    def __init__(self, threshold_single: Numbers = 1.0, threshold_acc: Numbers = 1.0) -> None:
        self._set(
            threshold_single=_checks.fraction("threshold_single", threshold_single),
            threshold_acc=_checks.fraction("threshold_acc", threshold_acc),
        )

    def judge(self, trial: Trial) -> Ruling:
        target, batch = trial.target, len(trial.keys)
        single = _checks.per_row("threshold_single", self.threshold_single, batch)[:, None]
        scale = _checks.per_row("threshold_acc", self.threshold_acc, batch)[:, None]
        coins, final_coin = trial.coins()
        distinct = ~trial.repeats()

        def visit(nodes: Array) -> tuple[Array, Softmax]:
            softmax = target.softmax(nodes)
            probs = jnp.exp(target.log_prob(softmax, nodes, trial.tree.tokens))
            probs = jnp.where(trial.children(nodes) & distinct, probs, 0.0)
            by_coin = take(coins, nodes)[:, None] < probs.cumsum(1) / jnp.maximum(scale, 1e-9)
            return first_true((probs > 0) & (by_coin | (probs >= single))), softmax

        leaf, softmaxes = descend(trial, visit)
        softmax = take(softmaxes, leaf)

        def sample(rejected: Array) -> tuple[Array, Array]:
            arrays = [target.values, trial.token_mask(rejected)]
            return draw(_weights, arrays, leaf, softmax, final_coin, target.backend)

        rejected = trial.children(leaf)
        token, left = sample(rejected)
        # Rounding can reject children that hold all the mass.
        token = _control.cond(
            (left == 0).any(), lambda: sample(rejected & (left > 0)[:, None])[0], lambda: token
        )
        return Ruling(leaf, token, softmaxes.raw)


def _weights(softmax: Softmax, ids: Array, logits: Array, rejected: Array) -> Array:
    return jnp.where(rejected > 0, 0.0, softmax.prob(ids, logits))
