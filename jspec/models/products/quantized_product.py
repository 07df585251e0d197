"""Products with a `Quantized` matrix that leave it narrow."""

import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _mesh
from jspec.cpu.library import CPU_KERNELS
from jspec.pallas import backends, examples, hopper_product
from jspec.pallas import quantized_product as kernel
from jspec.pallas.launch import only_on_cuda
from jspec.pallas.trial import tried_first
from jspec.quantized import Quantized, by_group

T = TypeVar("T")


def with_backend(model: T, backend: str) -> T:
    """The model, with `backend` set on each of its quantised matrices."""

    def is_quantized(node: object) -> bool:
        return isinstance(node, Quantized)

    if backend == CPU_KERNELS or (backend := backends.resolve(backend)) == "jnp":
        return model
    return jax.tree.map(
        lambda node: node.replace(backend=backend) if is_quantized(node) else node,
        model,
        is_leaf=is_quantized,
    )


def multiply(rows: Array, matrix: Quantized) -> Array:
    """`rows @ matrix.T`, summed in float32, in the type of `rows` ([R, inputs])."""
    fuses_in_xla = matrix.kind != "int4" and matrix.group == matrix.inputs and matrix.zeros is None
    has_kernel = backends.runs_attention(matrix.backend) and _mesh.mesh_of(rows, matrix) is None
    if has_kernel and hopper_product.covers(rows, matrix) and not fuses_in_xla:
        return _multiply(rows, matrix.replace(backend="jnp"), matrix.backend)
    return multiply_in_jnp(rows, matrix)


def multiply_in_jnp(rows: Array, matrix: Quantized) -> Array:
    """XLA fuses widening into a product, but not scaling, so the scales come after it."""
    groups = matrix.scales.shape[-2]
    if groups > 1 and 2 * len(rows) > matrix.group:  # the groups' sums would outgrow the matrix
        weights = matrix.replace(dtype=rows.dtype).decoded()
        total = jnp.einsum("ri,oi->ro", rows, weights, preferred_element_type=jnp.float32)
        return total.astype(rows.dtype)
    operands = by_group(rows, matrix.group), matrix.in_groups(rows.dtype)
    sums = jnp.einsum("rgi,ogi->gro", *operands, preferred_element_type=jnp.float32)
    return (sums * matrix.scales[:, None].astype(jnp.float32)).sum(0).astype(rows.dtype)


@tried_first(examples.quantized_product, examples.unsplit_quantized_product, tolerance=0.03)
def _multiply(rows: Array, matrix: Quantized, backend: str) -> Array:
    if backend == "jnp":
        return multiply_in_jnp(rows, matrix)
    fused = functools.partial(kernel.multiply, interpret=backend.startswith("interpret"))
    return only_on_cuda(backend, fused, multiply_in_jnp)(rows, matrix)
