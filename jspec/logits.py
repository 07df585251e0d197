"""Distributions over rows of logits, held as a few numbers a row instead of as probabilities."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec import noise
from jspec._internal import _control, _device
from jspec._internal._pytree import Pytree, align, static
from jspec._internal._types import PyTree
from jspec.cpu import sampling as cpu_kernels
from jspec.cpu.library import CPU_KERNELS
from jspec.pallas.sweep import ARGMAX, LOG_SUM_EXP, SUM, SUMS, Reducer, Terms, sweep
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
    `backend` is a resolved backend, or `CPU_KERNELS`. With `always_noisy`, `pick` makes the noise
    even if every row is greedy, and so needs no branch.
    """

    values: Array
    sampling: Sampling
    backend: str = static()
    always_noisy: bool = static(default=False)

    def at(self, nodes: Array, tokens: Array) -> Array:
        """The float32 logit of each of `tokens` ([B, ...]) after its node."""
        nodes = jnp.broadcast_to(align(nodes, tokens), tokens.shape)
        read = jax.vmap(lambda rows, *index: rows.at[index].get(mode="clip"))
        return read(self.values, jnp.maximum(nodes, 0), jnp.maximum(tokens, 0)).astype(jnp.float32)

    def log_prob(self, softmax: Softmax, nodes: Array, tokens: Array) -> Array:
        """The log-probability of each of `tokens` ([B, ...]) under its node's `softmax`."""
        softmax = jax.tree.map(lambda scalar: align(scalar, tokens), softmax)
        return softmax.log_prob(tokens, self.at(nodes, tokens))

    def sweep(
        self, terms: Terms, reducers: list[Reducer], nodes: Array, params: PyTree = ()
    ) -> PyTree:
        params = jax.tree.map(lambda param: _like(param, nodes), params)
        return sweep(terms, reducers, [self.values], nodes, params, self.backend)

    def normalizer(self, nodes: Array) -> Normalizer:
        if self.backend == CPU_KERNELS:
            return Normalizer(*cpu_kernels.normalize(self.values, nodes))
        (raw,) = self.sweep(lambda _, ids, logits: [logits], [LOG_SUM_EXP], nodes)
        return Normalizer(*raw)

    def unfiltered(self, nodes: Array) -> Softmax:
        """The plain softmax, whatever the settings."""
        raw = self.normalizer(nodes)
        return _keeping_all(raw, jnp.ones_like(raw.peak), raw.log_total)

    def tempered(self, nodes: Array) -> Softmax:
        """After temperature and before the filters. Greedy rows get the plain softmax."""
        if self.backend == CPU_KERNELS:
            return self.replace(sampling=Sampling(divisor(self.sampling))).softmax(nodes)
        raw, temperature = self.normalizer(nodes), _like(divisor(self.sampling), nodes)
        total = self._mass_from(jnp.full_like(temperature, -jnp.inf), nodes, raw.peak)
        return _keeping_all(raw, temperature, jnp.log(total))

    def softmax(self, nodes: Array) -> Softmax:
        temperature = _like(divisor(self.sampling), nodes)
        if self.backend == CPU_KERNELS:
            peak, log_total, *kept = cpu_kernels.softmax(self.values, nodes, self.sampling)
            return Softmax(Normalizer(peak, log_total), temperature, *kept)
        raw = self.normalizer(nodes)
        greedy = _like(self.sampling.temperature <= 0, nodes)
        floor = self.floor(nodes)
        total = self._mass_from(floor, nodes, raw.peak)
        only = _control.when(
            "greedy",
            greedy,
            lambda: self.sweep(lambda _, ids, logits: [logits], [ARGMAX], nodes)[0],
            lambda: jnp.zeros_like(nodes),
        )
        log_total = jnp.where(greedy, 0.0, jnp.log(total))
        return Softmax(raw, temperature, floor, log_total, jnp.where(greedy, only, -1))

    def pick(self, nodes: Array, keys: Array, positions: Array) -> tuple[Array, Normalizer]:
        """The token that plain decoding emits at each output position, reading each row once."""
        if self.backend == CPU_KERNELS:
            operands = self.values, nodes, self.sampling, keys, _like(positions, nodes)
            peak, log_total, tokens = cpu_kernels.pick(*operands)
            return tokens, Normalizer(peak, log_total)

        def perturbed(params: PyTree, ids: Array, logits: Array) -> list[Array]:
            floor, temperature, noisy, key0, key1, position = params
            scores = logits / temperature + noisy * noise.gumbel(key0, key1, position, ids)
            return [jnp.where(logits >= floor, scores, -jnp.inf), logits]

        def sampled() -> PyTree:
            settings = (self.floor(nodes), divisor(self.sampling), noisy.astype(jnp.float32))
            params = (*settings, *noise.key_words(keys), positions)
            return self.sweep(perturbed, [ARGMAX, LOG_SUM_EXP], nodes, params)

        def greedy() -> PyTree:
            return self.sweep(lambda _, ids, logits: [logits, logits], [ARGMAX, LOG_SUM_EXP], nodes)

        noisy = self.sampling.temperature > 0
        tokens, raw = _control.when("temperature", noisy | self.always_noisy, sampled, greedy)
        peak, log_total = raw
        overflows = jnp.isinf(peak / _like(divisor(self.sampling), nodes))  # all would tie
        return tokens, Normalizer(peak, jnp.where(overflows, jnp.nan, log_total))

    def floor(self, nodes: Array) -> Array:
        """The lowest logit that top-k, top-p and min-p keep. A filter that no row uses is free."""
        sampling, filtered = self.sampling, is_filtered(self.sampling)
        keeps_all = jnp.full(nodes.shape, -jnp.inf, jnp.float32)
        if self.backend == CPU_KERNELS:
            return _control.when(
                "filters", filtered, lambda: self.softmax(nodes).floor, lambda: keeps_all
            )

        def tighten(name: str, used: Array, floor: Array, cut: Callable[[], Array]) -> Array:
            used &= filtered
            return _control.when(
                name,
                used,
                lambda: jnp.where(_like(used, nodes), jnp.fmax(floor, cut()), floor),
                lambda: floor,
            )

        def top_k() -> Array:
            count = _like(sampling.top_k.astype(jnp.float32), nodes)
            return self._highest_floor(nodes, lambda _, logits: 1.0, (), count)

        def top_p(floor: Array) -> Array:
            peak = self.normalizer(nodes).peak
            goal = _like(sampling.top_p, nodes) * self._mass_from(floor, nodes, peak)
            goal = jnp.maximum(goal, 1.0)  # the top token's mass, lest a tiny top_p underflow
            return self._highest_floor(nodes, _mass, (peak, divisor(sampling)), goal)

        def min_p() -> Array:
            gap = divisor(sampling) * jnp.log(sampling.min_p)
            return self.normalizer(nodes).peak + _like(gap, nodes)

        by_k = tighten("top_k", sampling.top_k > 0, keeps_all, top_k)
        by_p = tighten("top_p", sampling.top_p < 1, by_k, lambda: top_p(by_k))
        return tighten("min_p", sampling.min_p > 0, by_p, min_p)

    def _mass_from(self, floor: Array, nodes: Array, peak: Array) -> Array:
        def kept(params: PyTree, ids: Array, logits: Array) -> list[Array]:
            return [jnp.where(logits >= params[0], _mass(params[1:], logits), 0.0)]

        return self.sweep(kept, [SUM], nodes, (floor, peak, divisor(self.sampling)))[0]

    def _highest_floor(
        self,
        nodes: Array,
        weigh: Callable[[PyTree, Array], Array | float],
        params: PyTree,
        goal: Array,
    ) -> Array:
        """The highest float32 at or above which the weights reach `goal`, or NaN if there is none.

        Each sweep tries evenly spaced floors, and so decides a few of the answer's 32 bits. That
        is exact, and far cheaper than a sort.
        """
        plan = _device.plan()
        bits, tried = plan.threshold_bits, 2**plan.threshold_bits - 1

        def above_each(scalars: PyTree, ids: Array, logits: Array) -> list[list[Array]]:
            lowest, spacing, own = scalars
            logits = jnp.where(logits == 0, 0.0, logits)  # -0.0 would rank below 0.0
            ranks = _flip_negatives(lax.bitcast_convert_type(logits, jnp.int32))
            weights, floors = (
                weigh(own, logits),
                [lowest + (n + 1) * spacing for n in range(tried)],
            )
            return [[jnp.where(ranks >= floor, weights, 0.0) for floor in floors]]

        @jax.jit  # traced once for all the rounds
        def narrow(bounds: tuple[Array, Array]) -> tuple[Array, Array]:
            lowest, spacing = bounds
            (weights,) = self.sweep(above_each, [SUMS], nodes, (lowest, spacing, params))
            passed = (weights >= goal[..., None]).sum(-1, dtype=jnp.int32)
            return lowest + passed * spacing, lax.shift_right_logical(spacing, jnp.int32(bits))

        # These sums wrap round, so a spacing of 2**31 works although int32 reads it as negative.
        bounds = jnp.full_like(nodes, -(2**31)), jnp.ones_like(nodes) << (32 - bits)
        rounds, unroll = 32 // bits, not plan.cheap_loops
        rank, _ = _control.fori_loop(rounds, lambda _, bounds: narrow(bounds), bounds, unroll)
        return lax.bitcast_convert_type(_flip_negatives(rank), jnp.float32)


def _keeping_all(raw: Normalizer, temperature: Array, log_total: Array) -> Softmax:
    floor, only = jnp.full_like(log_total, -jnp.inf), jnp.full(log_total.shape, -1, jnp.int32)
    return Softmax(raw, temperature, floor, log_total, only)


def _like(values: Array, nodes: Array) -> Array:
    return jnp.broadcast_to(align(values, nodes), nodes.shape)


def _mass(params: PyTree, logits: Array) -> Array:
    peak, temperature = params
    return jnp.exp((logits - peak) / temperature)


def _flip_negatives(bits: Array) -> Array:
    """Between a float32's bits and an int32 that has the floats' order, either way."""
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
