"""The decoder's passes for a trainer. Their memory, a gradient's too, is linear in the length."""

from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _device, _mesh, _program
from jspec._internal._pytree import select
from jspec.encoded import EncodedMatrix, Matrix, is_encoded
from jspec.models.inputs import FINAL
from jspec.models.training.texts import Texts, TextView

if TYPE_CHECKING:
    from jspec.models.decoder import Decoder

Given = tuple[Array, Array | None, Array | None]  # as from `checked_texts`


@_program.program(static_argnames=["taps"])
def tapped_states(model: "Decoder", given: Given, *, taps: tuple[int, ...]) -> Array:
    """[B, L, M, H] at the M `taps`, which are as in `Inputs.taps`."""
    texts = Texts.of(*given)
    _, states = _read(model, texts, taps)
    assert states is not None
    return texts.scattered(_spoilt_if_unread(model, texts, states))


def final_states(model: "Decoder", given: Given) -> Array:
    return tapped_states(model, given, taps=(FINAL,))[:, :, 0]


@_program.program()
def logits(model: "Decoder", given: Given) -> Array:
    texts = Texts.of(*given)
    x, _ = _read(model, texts, ())
    with model.matmul_precision():
        return model.output_layer(texts.scattered(x), model.tables[1])


@_program.program()
def logprobs(
    model: "Decoder", given: Given, temperature: Array, routes: Array | None, kept: Array | None
) -> Array:
    texts = Texts.of(*given)
    routes, kept = jax.tree.map(texts.gathered, (routes, kept))
    x, _ = _read(model, texts, (), routes)
    divisors = jnp.where(temperature > 0, temperature, 1)[:, None, None]
    table, mesh = model.tables[1], _mesh.mesh_of(model)
    wide_table = table if isinstance(table, EncodedMatrix) else table.astype(jnp.float32)

    @jax.checkpoint
    def of_chunk(chunk: tuple[Array, Array, Array | None]) -> Array:
        before, tokens, kept = _mesh.constrain(chunk, mesh, [_mesh.DATA])
        own_table = table if is_encoded(table) else _summed_in(lax.stop_gradient(table), wide_table)
        return _log_softmax_at(model.output_layer(before, own_table) / divisors, tokens, kept)

    batch, length = texts.tokens.shape
    shards = _mesh.shards(mesh, _mesh.split(mesh, _mesh.DATA, batch)) if mesh else 1
    count = -(-length // max(_device.plan().logit_rows * shards // batch, 1))

    def in_chunks(array: Array) -> Array:
        array = jnp.pad(array, [(0, 0), (0, -length % count), *[(0, 0)] * (array.ndim - 2)])
        return array.reshape(batch, count, -1, *array.shape[2:]).swapaxes(0, 1)

    with model.matmul_precision():
        chunks = lax.map(
            of_chunk, jax.tree.map(in_chunks, (jnp.roll(x, 1, axis=1), texts.tokens, kept))
        )
    values = chunks.swapaxes(0, 1).reshape(batch, -1)[:, :length]
    values = jnp.where(texts.positions > 0, values, 0)
    return texts.scattered(_spoilt_if_unread(model, texts, values))


def _log_softmax_at(logits: Array, tokens: Array, kept: Array | None) -> Array:
    # Unlike a gather, this needs no other device's part of the vocabulary.
    is_chosen = lax.broadcasted_iota(jnp.int32, logits.shape, 2) == tokens[..., None]
    chosen, log_total = jnp.where(is_chosen, logits, 0).sum(-1), jax.nn.logsumexp(logits, axis=-1)
    if kept is None:
        return chosen - log_total
    has_none = (kept < 0).all(-1)
    listed = jnp.take_along_axis(logits, jnp.maximum(kept, 0), axis=-1)
    among_kept = jax.nn.logsumexp(listed, axis=-1, where=(kept >= 0) | has_none[..., None])
    is_kept = (kept == tokens[..., None]).any(-1)
    return chosen - jnp.where(has_none, log_total, jnp.where(is_kept, among_kept, jnp.inf))


def _read(
    model: "Decoder", texts: Texts, taps: tuple[int, ...], routes: Array | None = None
) -> tuple[Array, Array | None]:
    """The last block's output, and the states at `taps`."""
    tokens, positions = _mesh.constrain(
        (texts.tokens, texts.positions), _mesh.mesh_of(model), [_mesh.DATA]
    )
    views = {layer: TextView.of(positions, layer) for layer in dict.fromkeys(model.config.layers)}
    with model.matmul_precision():
        x, _, states, _ = model.run_layers(
            tokens, positions, views, [None] * model.layer_count, taps, routes
        )
    return x, states


def _spoilt_if_unread(model: "Decoder", texts: Texts, values: Array) -> Array:
    """Under `jit` nothing can refuse an unknown id or too long a text, so those get NaN."""
    is_known = (texts.tokens >= 0) & (texts.tokens < model.vocab_size)
    is_read = is_known & (texts.positions < model.max_length)
    return select(is_read, values, jnp.full_like(values, jnp.nan))


@jax.custom_jvp
def _summed_in(table: Matrix, wide_table: Array) -> Matrix:
    """`table`, whose gradient goes to its float32 twin: 16 bits can't sum hundreds of chunks."""
    return table


_summed_in.defjvps(None, lambda tangent, table, *_: tangent.astype(table.dtype))
