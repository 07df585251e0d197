"""Rotary position embeddings."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec.models.config import Rope

Rotation = tuple[Array, Array]


def rotation(rope: Rope, positions: Array) -> Rotation:
    """The cosines and sines for `positions` ([B, T]), as [B, T, 1, D / 2]."""
    frequencies = np.array(rope.frequencies, np.float32).reshape(1, 1, 1, -1)
    angles = positions[..., None, None].astype(jnp.float32) * frequencies
    return jnp.cos(angles) * rope.amplitude, jnp.sin(angles) * rope.amplitude


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    if (size := 2 * cos.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :size], cos, sin), x[..., size:]], axis=-1)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
