"""Decoders of a given shape, with no checkpoint."""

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


def tiny_llama() -> Decoder:
    """With random weights, and so small that the host's share is as large as it can be."""
    sizes = {"vocab_size": 4096, "hidden_size": 32, "mlp_size": 64, "heads": 2, "kv_heads": 1}
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: jax.device_put(rng.standard_normal(leaf.shape, "f")),
        abstract_llama(1, sizes | {"head_size": 16}),
    )
