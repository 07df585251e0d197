"""Turns drafters' rough chances into the rates at which their guesses are really accepted.

Each drafter has a logistic regression for each depth, which is fitted as the steps go. It sees the
drafter's own estimate beside what earlier drafters made of the same node, so it also learns what
their agreement is worth. A node counts for the last drafter that had an opinion of it, since that
one's regression gives its final chance.
"""

import functools
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec import noise
from jspec._internal._pytree import Pytree, select
from jspec.context import Context

_FEATURES = 8  # as in `Votes._features`
_DEPTHS = 4  # deeper guesses share the last regression
_EXTREME = 1e-3  # chances count as no nearer than this to 0 and 1
_PRIOR_PRECISION = 4.0
_REMEMBERED = 2000  # guesses, by each regression


class Evidence(Pytree):
    """What the chances of some nodes were made from.

    Attributes:
        features: [..., F].
        voters: [...] the drafter whose regression took them, or -1.
    """

    features: Array
    voters: Array

    @classmethod
    def none(cls, *shape: int) -> Self:
        return cls(np.zeros((*shape, _FEATURES), np.float32), np.full(shape, -1, np.int32))  # type: ignore[arg-type]


class Calibration(Pytree):
    """The regressions of S drafters at D depths.

    Attributes:
        weights: [S, D, F].
        precision: [S, D, F, F] of the weights, without the prior's.
    """

    weights: Array
    precision: Array

    @classmethod
    def unfitted(cls, drafters: int) -> Self:
        """It leaves the rough chances as they are."""
        weights = np.zeros((drafters, _DEPTHS, _FEATURES), np.float32)
        weights[..., 1] = 1.0
        return cls(weights, np.zeros((*weights.shape, _FEATURES), np.float32))  # type: ignore[arg-type]

    def updated(self, evidence: Evidence, depths: Array, is_known: Array, is_right: Array) -> Self:
        """After one Newton step on [M] guesses, of which those that `is_known` count."""
        x, voters, depths = evidence.features, evidence.voters, _depth_index(depths)
        # One NaN would spread to every weight, and stay for as long as the `LLM` does.
        is_known &= jnp.isfinite(x).all(-1)
        x = jnp.where(is_known[:, None], x, 0.0)
        by_voter = jnp.where(is_known, voters, -1)[:, None] == jnp.arange(len(self.weights))[None]
        counts = by_voter[..., None] & (depths[:, None, None] == jnp.arange(_DEPTHS)[None, None])
        total = functools.partial(
            jnp.tensordot, counts.astype("f"), axes=(0, 0), precision="highest"
        )
        chances = jax.nn.sigmoid((x * self.weights[voters, depths]).sum(-1))
        errors = is_right.astype(jnp.float32) - chances
        # A sure guess has no curvature, so without the second term its miss would overshoot.
        curvature = jnp.maximum(chances * (1 - chances), errors**2 / 2)

        kept = _REMEMBERED / (_REMEMBERED + counts.sum(0, dtype=jnp.float32))
        gained = total(curvature[:, None, None] * x[..., None] * x[:, None])
        precision = kept[..., None, None] * self.precision + gained
        prior = _PRIOR_PRECISION * jnp.eye(_FEATURES, dtype=jnp.float32)[None, None]
        step = _solved(precision + prior, total(errors[:, None] * x))
        return self.replace(weights=self.weights + step, precision=precision)


class Votes(Pytree):
    """What drafters have said of the P nodes of a `Draft`. Its methods take one row.

    Attributes:
        weights: [B, S, D, F] a `Calibration`'s, for each row.
        key_words: of each row's noise.
        position: [B] of the token after the root.
        temperature: [B].
        evidence: [B, P].
        own: [B, P] the estimates of the drafter whose turn it is, or 0.
        rough: [B, P] those, pooled with the earlier drafters'.
        earlier: [B, P] the chances before its turn.
    """

    weights: Array
    key_words: tuple[Array, Array]
    position: Array
    temperature: Array
    evidence: Evidence
    own: Array
    rough: Array
    earlier: Array

    @classmethod
    def start(cls, calibration: Calibration, context: Context) -> Self:
        """For a draft that holds only its roots."""
        batch = len(context.lengths)
        return cls(
            jnp.broadcast_to(calibration.weights, (batch, *calibration.weights.shape)),
            noise.key_words(context.keys),
            context.position,
            context.sampling.temperature,
            jax.tree.map(jnp.asarray, Evidence.none(batch, 1)),
            *jnp.zeros((3, batch, 1), jnp.float32),
        )

    def next_turn(self, chances: Array) -> Self:
        return self.replace(own=jnp.zeros_like(chances), earlier=chances)

    def with_more_nodes(self, count: int) -> Self:
        by_node = {name: getattr(self, name) for name in ("evidence", "own", "rough", "earlier")}
        new = dict.fromkeys(by_node, np.zeros(count, np.float32)) | {
            "evidence": Evidence.none(count)
        }
        return self.replace(**jax.tree.map(lambda *parts: jnp.concatenate(parts), by_node, new))

    def cast(self, is_voted: Array, own: Array, rough: Array) -> Self:
        own = jnp.where(is_voted, jnp.maximum(own, _EXTREME**2), self.own)
        return self.replace(own=own, rough=jnp.where(is_voted, rough, self.rough))

    def counted(
        self, source: int, tokens: Array, parents: Array, depths: Array
    ) -> tuple[Self, Array]:
        """With the evidence of the drafter `source`, and the chances of the nodes it voted on."""
        source = min(source, len(self.weights) - 1)  # a user's drafter may hide several
        features, voters = self._features(tokens, parents, depths), jnp.full_like(depths, source)
        chances = jax.nn.sigmoid((features * self.weights[source, _depth_index(depths)]).sum(-1))
        evidence = select(self.own > 0, Evidence(features, voters), self.evidence)
        return self.replace(evidence=evidence), chances

    def _features(self, tokens: Array, parents: Array, depths: Array) -> Array:
        by_parent = jnp.zeros_like(self.own).at[parents]
        orphans_apart = {"mode": "drop", "wrap_negative_indices": False}
        favorite = by_parent.max(self.own, **orphans_apart)[parents]  # type: ignore[arg-type]
        rivals = by_parent.add(self.earlier, **orphans_apart)[parents] - self.earlier  # type: ignore[arg-type]
        is_old = (self.earlier > 0).astype(jnp.float32)
        # The target's noise for a token is known already, and a lucky one wins more often.
        luck = noise.gumbel(*self.key_words, self.position + depths - 1, tokens)
        each = (
            jnp.ones_like(self.own),
            _log_odds(self.rough),
            _log_odds(self.own) / 2,
            jnp.log(jnp.clip(self.own / favorite, _EXTREME, 1.0)) / 2,
            is_old,
            is_old * _log_odds(self.earlier) / 2,
            jnp.log(jnp.clip(1 - rivals, 0.05, 1.0)),
            jnp.minimum(self.temperature, 1.0) * jnp.minimum(luck, 2.0),
        )
        return jnp.stack(each, axis=-1)


def _log_odds(chances: Array) -> Array:
    return jax.scipy.special.logit(jnp.clip(chances, _EXTREME, 1 - _EXTREME))


def _depth_index(depths: Array) -> Array:
    return jnp.clip(depths, 1, _DEPTHS) - 1


def _solved(matrix: Array, vector: Array) -> Array:
    """For [S, D] small positive definite matrices, with no call to a device's own library."""
    rows = jnp.concatenate([matrix, vector[..., None]], axis=-1)
    for pivot in range(vector.shape[-1]):
        row = rows[..., pivot, None, :] / rows[..., pivot, None, pivot, None]
        is_pivot = np.arange(vector.shape[-1]).reshape(1, 1, -1, 1) == pivot
        # Without the barrier, XLA would repeat all earlier rounds inside each one.
        rows = lax.optimization_barrier(
            jnp.where(is_pivot, row, rows - rows[..., pivot, None] * row)
        )
    return rows[..., -1]
