"""What the attention kernels share: a softmax that takes its keys a block at a time."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jspec._internal._operands import NO_PEAK
from jspec._internal._types import Index, Ref

BLOCK = 64  # queries, and keys, in one tensor-core product
HEAD_SIZES = (64, 128, 256)
MAX_COLUMNS = 128  # of the output in one warpgroup; more would spill registers
_RING_BYTES = 64 * 1024  # small enough for two blocks of threads to share a multiprocessor

Features = Callable[[Index], Array]  # loads some features of a block of queries or keys


class Attended(NamedTuple):
    """Attention over some of the keys, as a kernel writes it."""

    outputs: Ref
    log_totals: Ref  # in base 2, by which it is merged with that over other keys


class Rings(NamedTuple):
    """On Hopper, blocks of keys and values on their way from global memory."""

    keys: Ref  # [stages, 64, D]
    values: Ref  # [stages, 64, columns]
    keys_ready: Ref
    values_ready: Ref

    @classmethod
    def types(cls, queries: Array, copies: int = 1) -> "Rings":
        """`copies` fill one block."""
        from jax.experimental.pallas import mosaic_gpu as plgpu

        size, dtype = queries.shape[-1], queries.dtype
        stages = max(_RING_BYTES // (2 * BLOCK * size * dtype.itemsize), 2)
        ready = plgpu.Barrier(num_arrivals=copies, num_barriers=stages)
        keys, values = (
            plgpu.SMEM((stages, BLOCK, n), dtype) for n in (size, min(size, MAX_COLUMNS))
        )
        return cls(keys, values, ready, ready)


class RunningSoftmax(NamedTuple):
    """Attention over the keys so far, in base 2. A hidden block changes no bit."""

    peak: Array  # [Q] the highest exponent
    total: Array  # [Q] of the weights
    output: Array  # [Q, columns] the sum of the weighted values

    @classmethod
    def empty(cls, queries: int, columns: int) -> "RunningSoftmax":
        zeros = jnp.zeros(queries, jnp.float32)
        return cls(zeros + NO_PEAK, zeros, jnp.zeros((queries, columns), jnp.float32))

    def absorb(
        self, exponents: Array, add_values: Callable[[Array, Array], Array]
    ) -> "RunningSoftmax":
        """`add_values(weights, output)` is `output + weights @ values`."""
        peak = jnp.maximum(self.peak, exponents.max(1))
        weights, decay = jnp.exp2(exponents - by_query(peak, exponents)), jnp.exp2(self.peak - peak)
        output = add_values(weights, self.output * by_query(decay, self.output))
        return RunningSoftmax(peak, self.total * decay + weights.sum(1), output)

    def result(self) -> tuple[Array, Array]:
        """The output, and the logarithm of the total by which it is merged with others."""
        total = jnp.where(self.total == 0, 1.0, self.total)  # the query saw nothing
        output = self.output * by_query(1 / total, self.output)
        return output, self.peak + jnp.log(total) * math.log2(math.e)


def takes(queries: Array, keys: Array, values: Array) -> bool:
    """Whether the tensor cores take these types and this size of head."""
    types = {array.dtype.name for array in (queries, keys, values)}
    return types in ({"bfloat16"}, {"float16"}) and queries.shape[-1] in HEAD_SIZES


def by_query(vector: Array, like: Array) -> Array:
    return lax.broadcast_in_dim(vector, like.shape, [0])


def load(ref: Ref, layout: Any) -> Array:
    """On Hopper, straight from global memory into the registers of the threads that use it."""
    from jax.experimental.pallas import mosaic_gpu as plgpu

    return plgpu.load(ref, layout=layout, optimized=False)  # type: ignore[call-arg]


def multiply_keys_on_hopper(queries: Ref | Array, keys: Ref) -> Array:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def multiply(accumulator: Ref) -> Array:
        plgpu.wgmma(accumulator, queries, keys.transpose((1, 0)))
        return accumulator[...]

    return pl.run_scoped(multiply, plgpu.ACC((BLOCK, BLOCK), jnp.float32))


def add_values_on_hopper(values: Ref, weights: Array, output: Array) -> Array:
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    def add(accumulator: Ref) -> None:
        plgpu.wgmma(accumulator, weights.astype(values.dtype), values)

    return pl.run_state(add)(plgpu.ACC.init(output))


def clear_values_on_hopper(ring: Ref, stage: Array, start: Array | int, stop: Array) -> None:
    """Outside the slots from `start` up to `stop`, since a weight of 0 times NaN would be NaN."""
    from jax.experimental import pallas as pl
    from jax.experimental.pallas import mosaic_gpu as plgpu

    @pl.when((start > 0) | (stop < BLOCK))
    def clear() -> None:
        values = ring[stage]
        slots = lax.broadcasted_iota(jnp.int32, values.shape, 0)
        ring[stage] = jnp.where((slots >= start) & (slots < stop), values, jnp.zeros_like(values))
        plgpu.commit_smem()


def multiply_keys_on_triton(queries: Features, keys: Features, size: int) -> Array:
    """A few of the `size` features at a time, or the widest heads would spill registers."""
    from jax.experimental import pallas as pl

    def add_products(index: Array, products: Array) -> Array:
        span = pl.ds(index * BLOCK, BLOCK)
        own = jnp.dot(queries(span), keys(span).T, preferred_element_type=jnp.float32)
        return products + own

    products = jnp.zeros((BLOCK, BLOCK), jnp.float32)
    return lax.fori_loop(jnp.int32(0), jnp.int32(size // BLOCK), add_products, products)


def add_values_on_triton(values: Array, weights: Array, output: Array) -> Array:
    mixed = jnp.dot(weights.astype(values.dtype), values, preferred_element_type=jnp.float32)
    return output + mixed
