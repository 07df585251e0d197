"""A product in which each tile of rows has its own matrix, out of a stack of experts'.

A row's sums have one order wherever it lies, so its result doesn't depend on its neighbours.
"""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array

from jspec._internal import _device
from jspec.encoded import Adjusted, Matrix, as_array
from jspec.models.products import portable_grouped_product as portable
from jspec.pallas import backends, examples, hopper_product
from jspec.pallas import grouped_product as kernels
from jspec.pallas.launch import only_on
from jspec.pallas.trial import tried_first

_LEAST_TILE = 16  # rows; what a GPU's product and a TPU's 16-bit layout need


class GroupedKernel(NamedTuple):
    """One way to `multiply` on an accelerator.

    Attributes:
        serves: whether a backend asks for it, on the current device.
        covers: whether it is written for these rows and this stack, as that is stored.
        multiply: takes the operands, and `interpret`.
        platform: that it is compiled for. There it is first tried against jnp.
        most_rows: in a tile.
    """

    serves: Callable[[str], bool]
    covers: Callable[[Array, Matrix], bool]
    multiply: Callable[..., Array]
    platform: str
    most_rows: int


# The first that serves the backend is taken.
KERNELS = {
    "hopper": GroupedKernel(
        serves=backends.runs_attention,
        covers=hopper_product.covers,
        multiply=kernels.multiply_on_hopper,
        platform="cuda",
        most_rows=hopper_product.MOST_TOKENS,
    ),
    "triton": GroupedKernel(
        serves=lambda backend: backends.paged_attention_compiler(backend) == "triton",
        covers=kernels.triton_covers,
        multiply=kernels.multiply_on_triton,
        platform="cuda",
        most_rows=64,
    ),
    "tpu": GroupedKernel(
        serves=backends.runs_tpu_kernels,
        covers=kernels.tpu_covers,
        multiply=kernels.multiply_on_tpu,
        platform="tpu",
        most_rows=256,
    ),
}


def tile_size(tokens: int, usual_load: float, backend: str) -> int:
    """Rows in a tile, for a pass in which an expert gets `usual_load` of `tokens` on average."""
    if kernel := _kernel_for(backend):
        # Few experts then need a second tile, which reads their weights again.
        wanted = 1 << (math.ceil(2 * usual_load) - 1).bit_length()
        return min(max(wanted, _LEAST_TILE), kernel.most_rows)
    return min(tokens, max(_device.plan().free_tokens, int(usual_load)))


def multiply(rows: Array, matrix: Matrix, owners: Array, loads: Array, backend: str) -> Array:
    """[rows, outputs] in the type of `rows`. A tile with no load may hold anything afterwards.

    Args:
        rows: [tiles * size, inputs].
        matrix: [experts, outputs, inputs].
        owners: [tiles] each one's expert, ascending.
        loads: [tiles] how many leading rows of each matter. Tiles with none come last.
        backend: picks one of `KERNELS`, or jnp.
    """
    if isinstance(matrix, Adjusted):
        return _multiply_adjusted(rows, matrix, owners, loads, backend)
    if kernel := _kernel_for(backend):
        # Writing out a stack that the kernel can't read costs less than a loop over its experts.
        stack = matrix if kernel.covers(rows, matrix) else as_array(matrix).astype(rows.dtype)
        if kernel.covers(rows, stack):
            return _multiply_in_pallas(kernel, rows, stack, owners, loads, backend)
    return portable.multiply(rows, matrix, owners, loads)


def _multiply_adjusted(
    rows: Array, matrix: Adjusted, owners: Array, loads: Array, backend: str
) -> Array:
    """Its corrections are small enough to be gathered for each tile."""
    ordered = tiles = rows.reshape(len(loads), -1, rows.shape[1])
    if matrix.order is not None:
        ordered = jnp.take_along_axis(tiles, matrix.order[owners, None], axis=2)
    product = multiply(ordered.reshape(rows.shape), matrix.base, owners, loads, backend)
    if matrix.low_rank is None:
        return product
    up, down = (factor[owners].astype(rows.dtype) for factor in matrix.low_rank)
    return product + (tiles @ down.mT @ up.mT).reshape(product.shape)


def _kernel_for(backend: str) -> GroupedKernel | None:
    return next((kernel for kernel in KERNELS.values() if kernel.serves(backend)), None)


@tried_first(examples.grouped_product, tolerance=0.03)
def _multiply_in_pallas(
    kernel: GroupedKernel, rows: Array, matrix: Matrix, owners: Array, loads: Array, backend: str
) -> Array:
    """The trial calls this with "jnp" for what to expect, and after the kernel has failed."""
    fused = functools.partial(kernel.multiply, interpret=backend.startswith("interpret"))
    either = only_on(kernel.platform, backend, fused, portable.multiply)
    product = (portable.multiply if backend == "jnp" else either)(rows, matrix, owners, loads)
    # XLA fuses this into whatever reads the product.
    return jnp.where(jnp.repeat(loads > 0, len(rows) // len(loads))[:, None], product, 0)
