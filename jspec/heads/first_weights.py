"""The weights that a new head starts from."""

import functools

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _mesh
from jspec.heads.config import EagleOptions, HeadConfig
from jspec.heads.head import Head
from jspec.heads.loading import blank
from jspec.models.layers.attention_layer import Attention
from jspec.models.layers.basic import unit_rms

_LOGIT_SPREAD = 2.0
_STATE_SHARE = 0.1  # of the values, beside the embedding
_RIDGE = 1e-3


@functools.partial(jax.jit, static_argnames="config")
@_mesh.partitioned
def first_weights(key: Array, embedding: Array, output: Array, *, config: HeadConfig) -> Head:
    """From the target's two [V, H] tables."""
    shapes = blank(config)
    scored = slice(None) if shapes.vocabulary is None else shapes.vocabulary
    embedded, rows = embedding[scored].astype(jnp.float32), output[scored].astype(jnp.float32)

    def random(index: int, shape: tuple[int, ...]) -> Array:
        return jax.random.normal(jax.random.fold_in(key, index), shape) * shape[-1] ** -0.5

    def first(index: int, name: str, shape: tuple[int, ...]) -> Array:
        if name == "output.value":
            return rows
        if name == "norm.weight.value":
            return jnp.full(shape, _LOGIT_SPREAD / jnp.sqrt(rows.var(0).sum() + 1e-12))
        if name.startswith(("markov.table", "selector.predecessors")):  # like tokens start alike
            table = embedded if len(embedded) == shape[0] else embedding.astype(jnp.float32)
            table = table @ random(index, (shape[1], table.shape[1])).T
            return (table - table.mean(0, keepdims=True)) / (table.std() + 1e-12)
        if name.startswith(("markov.readout", "selector.successors", "confidence")):
            return jnp.zeros(shape)
        return random(index, shape) if len(shape) == 2 else jnp.ones(shape)

    named, structure = jax.tree.flatten_with_path(shapes)
    names = [jax.tree_util.keystr(path, simple=True, separator=".") for path, _ in named]
    leaves = [
        first(n, names[n], leaf.shape).astype(jnp.float32) for n, (_, leaf) in enumerate(named)
    ]
    head = jax.tree.unflatten(structure, leaves)
    if isinstance(config.options, EagleOptions):
        _start_copying(head.blocks[0].attention, embedded, rows)
    return head


def _start_copying(attention: Attention, embedded: Array, rows: Array) -> None:
    """Makes the attention predict whichever token it attends to, with all heads looking alike.

    Much of any answer repeats earlier text. From random weights a head would have to learn to copy
    token by token, and from these it need only learn where to look.
    """
    config, size = attention.config, embedded.shape[1]
    embedded, width = unit_rms(embedded, config.norm_epsilon), config.heads * config.head_size
    mean = embedded.mean(0)
    # What all embeddings share says nothing of a token.
    reads = jnp.eye(width, size) @ (jnp.eye(size) - jnp.outer(mean, mean) / (mean @ mean + 1e-12))

    # The least-squares map from a token's value to its row of the output layer.
    values = embedded @ reads.T
    gram = values.T @ values
    gram += (_RIDGE * jnp.trace(gram) / width + 1e-12) * jnp.eye(width)
    writes = jnp.linalg.solve(gram, values.T @ (rows - rows.mean(0, keepdims=True))).T
    scale = jnp.sqrt(jnp.square(values).sum() / (jnp.square(values @ writes.T).sum() + 1e-12))
    attention.out.weight.set_value(scale * writes)

    qkv = attention.qkv.weight[...].reshape(config.heads, 3, config.head_size, 2 * size)
    qkv = qkv.at[:, :2].set(qkv[:1, :2]).at[:, 2].multiply(_STATE_SHARE)
    qkv = qkv.at[:, 2, :, :size].set(reads.reshape(config.heads, config.head_size, size))
    attention.qkv.weight.set_value(qkv.reshape(-1, 2 * size))
