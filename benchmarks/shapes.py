"""Decoders of a given shape, with no checkpoint."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

from jspec.models.config import Config, Layer, Rope
from jspec.models.decoder import Decoder

LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "mlp_size": 14_336,
    "heads": 32,
    "kv_heads": 8,
    "head_size": 128,
}


def abstract_llama(layers: int, sizes: dict = LLAMA_3_8B, **changes) -> Decoder:
    """Its weights are bfloat16 shapes."""
    pairs = sizes["head_size"] // 2
    rope = Rope(tuple(500_000.0 ** (-n / pairs) for n in range(pairs)))
    config = Config(
        **sizes,
        max_length=131_072,
        layers=(Layer(rope),) * layers,
        activation="silu",
        norm_epsilon=1e-5,
        attention_scale=sizes["head_size"] ** -0.5,
        tied_head=False,
        **changes,
    )
    shapes = jax.eval_shape(lambda: Decoder(config))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.bfloat16), shapes)


@functools.partial(jax.jit, static_argnames="shape")
def normal(key: jax.Array, shape: tuple[int, ...], scale: float = 1.0) -> jax.Array:
    return (scale * jax.random.normal(key, shape)).astype(jnp.bfloat16)


def random_llama(layers: int, sizes: dict) -> Decoder:
    """In bfloat16. Its weights are made on the device."""
    keys = (jax.random.key(seed) for seed in itertools.count())

    def weight(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        if leaf.ndim == 1:
            return jnp.ones(leaf.shape, leaf.dtype)
        return normal(next(keys), leaf.shape, leaf.shape[1] ** -0.5)

    return jax.tree.map(weight, abstract_llama(layers, sizes))


def tiny_llama() -> Decoder:
    """With random weights, and so small that the host's share is as large as it can be."""
    sizes = {"vocab_size": 4096, "hidden_size": 32, "mlp_size": 64, "heads": 2, "kv_heads": 1}
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: jax.device_put(rng.standard_normal(leaf.shape, "f")),
        abstract_llama(1, sizes | {"head_size": 16}),
    )
