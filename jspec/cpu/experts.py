"""All of a layer's experts in one call, which reads only those that its live tokens chose."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal._pytree import Pytree, static
from jspec.cpu import library, products
from jspec.cpu.matrices import PackedMatrix


class Mixing(Pytree):
    """`residual` plus, for each token's experts, `gates * down(activation(up(norm(x))))`.

    Rows past the `live_rows` of `up` hold anything afterwards.

    Attributes:
        x: [N, H].
        up: [E, 2F, H], as for a `Product` with a gate.
        down: [E, H, F].
        chosen: [N, K]. A negative one adds nothing.
        gates: [N, K].
        activation: one of `products.GATES`.
    """

    x: Array
    up: PackedMatrix
    down: PackedMatrix
    chosen: Array
    gates: Array
    norm: products.RmsNorm | None
    residual: Array | None
    activation: str = static()


@jax.jit
def mix(given: Mixing) -> Array:
    x, norm = given.x, given.norm
    (y,) = library.call(
        "jspec_mix_experts",
        [x.shape],
        x.astype(jnp.float32),
        library.floats(norm.weight if norm else None, 1),
        library.count(given.up.live_rows, len(x)),
        library.floats(given.residual, 2),
        given.chosen.astype(jnp.int32),
        given.gates.astype(jnp.float32),
        *products.operands_of(given.up),
        *products.operands_of(given.down),
        steps=products.steps_around(x, norm, given.activation),
        expert_size=np.int64(given.down.shape[-1]),
    )
    return y.astype(x.dtype)
