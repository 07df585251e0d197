"""The kernel for the updates of LoRA adapters. `models/adapters/low_rank.py` has its jnp twin."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec.cpu import library
from jspec.cpu.portable_products import RmsNorm
from jspec.cpu.products import bias_rows, steps_around


def add_low_rank(
    x: Array,
    norm: RmsNorm | None,
    live_rows: Array | None,
    slots: Array,
    factors: tuple[Array, Array, Array],
    shares: tuple[int, ...],
    bias: Array | None,
) -> Array:
    """[rows, outputs] in float32. `factors` are the downs, ups and ranks of `StackedFactors`."""
    (y,) = library.call(
        "jspec_add_low_rank",
        [(len(x), factors[1].shape[-1])],
        x.astype(jnp.float32),
        library.floats(norm.weight if norm else None, 1),
        library.count(live_rows, len(x)),
        bias_rows(bias),
        slots,
        *factors,
        np.array(shares, np.int32),
        steps=steps_around(x, norm, None),
    )
    return y
