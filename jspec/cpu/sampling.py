"""The kernels that read rows of logits. Their jnp twins are the methods of `Logits`.

They read the rows `logits[b, nodes[b]]`, where `nodes` is [B] or [B, R], and answer in its shape.
A row's results are the same to the bit whatever the other rows and the number of threads.
"""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import Array

from jspec import noise
from jspec._internal._pytree import take
from jspec.cpu import library
from jspec.sampling import Sampling


def normalize(logits: Array, nodes: Array) -> Sequence[Array]:
    """The fields of `Logits.normalizer`: the peak, and the log of the total below it."""
    return _read_rows("jspec_normalize", logits, nodes, floats=2, integers=0)


def softmax(logits: Array, nodes: Array, sampling: Sampling) -> Sequence[Array]:
    """As `normalize`, and then the `floor`, `log_total` and `only` of `Logits.softmax`."""
    settings = _settings(sampling, len(nodes))
    return _read_rows("jspec_softmax", logits, nodes, *settings, floats=4, integers=1)


def pick(
    logits: Array, nodes: Array, sampling: Sampling, keys: Array, positions: Array
) -> Sequence[Array]:
    """As `normalize`, and then the token of `Logits.pick`. `positions` are shaped like `nodes`."""
    operands = *_settings(sampling, len(nodes)), *_noise_operands(keys, positions)
    return _read_rows("jspec_pick", logits, nodes, *operands, floats=2, integers=1)


def top_tokens(scores: Array, count: int) -> tuple[Array, Array]:
    """`lax.top_k`."""
    rows = scores.reshape(-1, scores.shape[-1]).astype(jnp.float32)
    shapes, shape = [(len(rows), count)], (*scores.shape[:-1], count)
    best, tokens = library.call("jspec_top_tokens", shapes, rows, integer_shapes=shapes)
    return best.reshape(shape).astype(scores.dtype), tokens.reshape(shape)


def gumbel_at(keys: Array, positions: Array, token_ids: Array) -> Array:
    """As `noise.gumbel_at`."""
    words, columns = _noise_operands(keys, positions)
    shape, ids = (*columns.shape, len(token_ids)), token_ids.astype(jnp.int32)
    (gumbel,) = library.call("jspec_gumbel", [shape], words, columns, ids)
    return gumbel.reshape(*positions.shape, len(token_ids))


def _read_rows(
    handler: str, logits: Array, nodes: Array, *operands: Array, floats: int, integers: int
) -> list[Array]:
    columns = nodes.reshape(len(nodes), -1).astype(jnp.int32)
    if logits.dtype != jnp.float32:  # only the rows that are read are widened
        logits = take(logits, columns).astype(jnp.float32)
        columns = jnp.indices(columns.shape, jnp.int32)[1]
    shapes = [columns.shape]
    results = library.call(
        handler, shapes * floats, logits, columns, *operands, integer_shapes=shapes * integers
    )
    return [result.reshape(nodes.shape) for result in results]


def _settings(sampling: Sampling, batch: int) -> list[Array]:
    settings = sampling.temperature, sampling.top_k, sampling.top_p, sampling.min_p
    return [jnp.broadcast_to(setting, batch) for setting in settings]


def _noise_operands(keys: Array, positions: Array) -> tuple[Array, Array]:
    words = jax.random.key_data(noise.row_keys(keys, len(positions)))
    return words, positions.reshape(len(positions), -1).astype(jnp.int32)
