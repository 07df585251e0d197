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


def placement(rope: Rope | None, positions: Array) -> tuple[Rotation | None, Array | None]:
    """The rotation for `positions` ([B, T]), and any [B, T, 1, 1] scale of the queries there."""
    if rope is None:
        return None, None
    if not rope.query_growth:
        return rotation(rope, positions), None
    spans = (positions // rope.trained_length).astype(jnp.float32)
    return rotation(rope, positions), 1 + rope.query_growth * jnp.log1p(spans)[..., None, None]


def rotate(x: Array, cos: Array, sin: Array) -> Array:
    if (size := 2 * cos.shape[-1]) < x.shape[-1]:
        return jnp.concatenate([rotate(x[..., :size], cos, sin), x[..., size:]], axis=-1)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    rotated = [first * cos - second * sin, second * cos + first * sin]
    return jnp.concatenate(rotated, axis=-1).astype(x.dtype)
