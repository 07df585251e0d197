"""Distributions over rows of logits, held as a few numbers a row instead of as probabilities."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec import _control, noise
from jspec._pytree import Pytree, align, static
from jspec.pallas.sweep import ARGMAX, LOG_SUM_EXP, SUM, Reducer, Terms, sweep
from jspec.sampling import Sampling, divisor, is_filtered


class Normalizer(Pytree):
    """Turns a row's logits into its raw log-softmax."""

    peak: Array
    log_total: Array

    @property
    def ok(self) -> Array:
        """False if the row holds NaN or +inf, or nothing but -inf."""
        return jnp.isfinite(self.log_total)

    def log_prob(self, logits: Array) -> Array:
        return logits - self.peak - self.log_total


class Softmax(Pytree):
    """Turns a row's logits into its distribution after temperature and filters."""

    raw: Normalizer
    temperature: Array
    floor: Array  # the lowest logit that the filters keep
    log_total: Array
    only: Array  # the one token of a greedy row, else -1

    def log_prob(self, ids: Array, logits: Array) -> Array:
        tempered = (logits - self.raw.peak) / self.temperature - self.log_total
        only = jnp.broadcast_to(self.only, ids.shape)  # kernels can't mix scalar and vector tests
        kept = (logits >= self.floor) & ((only < 0) | (only == ids))
        return jnp.where(kept, tempered, -jnp.inf)

    def prob(self, ids: Array, logits: Array) -> Array:
        return jnp.exp(self.log_prob(ids, logits))


class Logits(Pytree):
    """[B, N, V] logits and their [B] sampling settings.

    Methods read only the rows `nodes`, which is [B] or [B, R], and answer in that shape.
    """

    values: Array
    sampling: Sampling
    backend: str = static()

    def at(self, nodes: Array, tokens: Array) -> Array:
        """The float32 logit of each of `tokens` ([B, ...]) after its node."""
        nodes = jnp.broadcast_to(align(nodes, tokens), tokens.shape)
        read = jax.vmap(lambda rows, *index: rows.at[index].get(mode="clip"))
        return read(self.values, jnp.maximum(nodes, 0), jnp.maximum(tokens, 0)).astype(jnp.float32)

    def log_prob(self, softmax: Softmax, nodes: Array, tokens: Array) -> Array:
        """The log-probability of each of `tokens` ([B, ...]) under its node's `softmax`."""
        softmax = jax.tree.map(lambda scalar: align(scalar, tokens), softmax)
        return softmax.log_prob(tokens, self.at(nodes, tokens))

    def sweep(self, terms: Terms, reducers: list[Reducer], nodes: Array, params: Any = ()) -> Any:
        params = jax.tree.map(lambda param: _like(param, nodes), params)
        return sweep(terms, reducers, [self.values], nodes, params, self.backend)

    def normalizer(self, nodes: Array) -> Normalizer:
        (raw,) = self.sweep(lambda _, ids, logits: [logits], [LOG_SUM_EXP], nodes)
        return Normalizer(*raw)

    def softmax(self, nodes: Array) -> Softmax:
        raw, temperature = self.normalizer(nodes), _like(divisor(self.sampling), nodes)
        greedy = _like(self.sampling.temperature <= 0, nodes)
        floor = self.floor(nodes)
        total = self._mass_from(floor, nodes, raw.peak)
        only = _control.cond(
            greedy.any(),
            lambda: self.sweep(lambda _, ids, logits: [logits], [ARGMAX], nodes)[0],
            lambda: jnp.zeros_like(nodes),
        )
        log_total = jnp.where(greedy, 0.0, jnp.log(total))
        return Softmax(raw, temperature, floor, log_total, jnp.where(greedy, only, -1))

    def pick(self, nodes: Array, keys: Array, positions: Array) -> tuple[Array, Normalizer]:
        """The token that plain decoding emits at each output position, reading each row once."""

        def perturbed(params: Any, ids: Array, logits: Array) -> list[Array]:
            floor, temperature, noisy, key0, key1, position = params
            scores = logits / temperature + noisy * noise.gumbel(key0, key1, position, ids)
            return [jnp.where(logits >= floor, scores, -jnp.inf), logits]

        def sampled() -> Any:
            settings = (self.floor(nodes), divisor(self.sampling), noisy.astype(jnp.float32))
            params = (*settings, *noise.key_words(keys), positions)
            return self.sweep(perturbed, [ARGMAX, LOG_SUM_EXP], nodes, params)

        def greedy() -> Any:
            return self.sweep(lambda _, ids, logits: [logits, logits], [ARGMAX, LOG_SUM_EXP], nodes)

        noisy = self.sampling.temperature > 0
        tokens, raw = _control.cond(noisy.any(), sampled, greedy)
        return tokens, Normalizer(*raw)

    def floor(self, nodes: Array) -> Array:
        """The lowest logit that top-k, top-p and min-p keep. A filter that no row uses is free."""
        sampling, filtered = self.sampling, is_filtered(self.sampling)

        def tighten(used: Array, floor: Array, cut: Callable[[], Array]) -> Array:
            used &= filtered
            return _control.cond(
                used.any(),
                lambda: jnp.where(_like(used, nodes), jnp.fmax(floor, cut()), floor),
                lambda: floor,
            )

        def count_from(floor: Array) -> Array:
            def kept(floor: Array, ids: Array, logits: Array) -> list[Array]:
                return [jnp.where(logits >= floor, 1.0, 0.0)]

            return self.sweep(kept, [SUM], nodes, floor)[0]

        def top_k() -> Array:
            return _highest_floor(count_from, _like(sampling.top_k.astype(jnp.float32), nodes))

        def top_p(floor: Array) -> Array:
            peak = self.normalizer(nodes).peak
            goal = _like(sampling.top_p, nodes) * self._mass_from(floor, nodes, peak)
            return _highest_floor(lambda cut: self._mass_from(cut, nodes, peak), goal)

        def min_p() -> Array:
            gap = divisor(sampling) * jnp.log(sampling.min_p)
            return self.normalizer(nodes).peak + _like(gap, nodes)

        by_k = tighten(sampling.top_k > 0, jnp.full(nodes.shape, -jnp.inf, jnp.float32), top_k)
        by_p = tighten(sampling.top_p < 1, by_k, lambda: top_p(by_k))
        return tighten(sampling.min_p > 0, by_p, min_p)

    def _mass_from(self, floor: Array, nodes: Array, peak: Array) -> Array:
        def kept(params: Any, ids: Array, logits: Array) -> list[Array]:
            floor, peak, temperature = params
            return [jnp.where(logits >= floor, jnp.exp((logits - peak) / temperature), 0.0)]

        return self.sweep(kept, [SUM], nodes, (floor, peak, divisor(self.sampling)))[0]


def _like(values: Array, nodes: Array) -> Array:
    return jnp.broadcast_to(align(values, nodes), nodes.shape)


def _highest_floor(weight_from: Callable[[Array], Array], goal: Array) -> Array:
    """The highest float32 t with `weight_from(t) >= goal`, or NaN if there is none.

    Deciding its 32 bits one at a time is exact, and far cheaper than a sort.
    """
    sign = jnp.uint32(1 << 31)

    def to_float(rank: Array) -> Array:
        return lax.bitcast_convert_type(jnp.where(rank >= sign, rank ^ sign, ~rank), jnp.float32)

    def decide(bit: Array, rank: Array) -> Array:
        higher = rank | (sign >> jnp.asarray(bit).astype(jnp.uint32))
        return jnp.where(weight_from(to_float(higher)) >= goal, higher, rank)

    return to_float(_control.fori_loop(32, decide, jnp.zeros(goal.shape, jnp.uint32)))
