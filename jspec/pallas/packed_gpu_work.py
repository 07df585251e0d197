"""The work of a GPU's attention over a packed pass, listed once for all the layers of a kind.

A token's older positions are cut into *spans* at fixed positions. A *piece* is one span for a run
of adjacent tokens that find it in the same pages, as many as fill a tile of queries. Each piece
gives its tokens a partial result, and so do their recent positions.
"""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal._types import Ref
from jspec.pallas.online_softmax import BLOCK

_SHORTEST_SPAN = 8  # pages
# Spans grow with the position, so that the partial results of a long context take little memory.
_SPANS_IN_A_DOUBLING = 8


class Piece(NamedTuple):
    """Its tokens see, between them, the slots of `row` from `start` up to `stop`."""

    span: Array
    first_token: Array
    end_token: Array
    row: Array
    start: Array
    stop: Array

    @classmethod
    def at(cls, pieces: Ref, place: Array) -> "Piece":
        span, first_token, end_token, row, last_start, stop = (
            pieces[place, field] for field in range(len(cls._fields))
        )
        return cls(span, first_token, end_token, row, ~last_start, stop)

    @property
    def first_page(self) -> Array:
        return lax.div(self.start, jnp.int32(BLOCK))

    @property
    def end_page(self) -> Array:
        return lax.div(self.stop + (BLOCK - 1), jnp.int32(BLOCK))


class Older(NamedTuple):
    """The operands of the kernel for older positions. Q is T * G, and a tile of padding."""

    queries: Array  # [H, Q, D]
    keys: Ref  # [N, H, 64, D]
    values: Ref
    table: Array  # [R, width]
    starts: Array  # [Q] the first slot that each query sees
    stops: Array  # [Q] the slot after its last older one
    pieces: Array  # [S * T, 6] for `Piece.at`, the longest spans first
    piece_count: Array  # [1]


class Recent(NamedTuple):
    """The operands of the kernel for recent positions."""

    queries: Array  # [T * H * G, D], and a tile of padding
    keys: Ref
    values: Ref
    pages: Array  # [T, W], nearest first
    offsets: Array  # [T, W] in those pages
    counts: Array  # [T] how many of them each token sees, which is 0 for padding


class Partials(NamedTuple):
    """Where each token's partial results lie."""

    first_spans: Array  # [T]
    end_spans: Array  # [T]
    first_tokens: Array  # [S, T] of the piece that it is part of


def span_edges(width: int) -> np.ndarray:
    """[S + 1] in pages. Those of a narrower table begin those of a wider one."""
    edges = [0]
    while edges[-1] < width:
        doubling = 1 << max(edges[-1].bit_length() - 1, 0)
        edges.append(edges[-1] + max(doubling // _SPANS_IN_A_DOUBLING, _SHORTEST_SPAN))
    return np.array(edges, np.int32)


def list_pieces(
    table: Array, rows: Array, starts: Array, stops: Array, tile_tokens: int
) -> tuple[Array, Array, Partials]:
    """The pieces and their count, for tokens that see the slots from `starts` up to `stops`."""
    edges, tokens = span_edges(table.shape[1]), jnp.arange(len(rows), dtype=jnp.int32)[None]
    spans = jnp.arange(len(edges) - 1, dtype=jnp.int32)[:, None]
    span_starts, span_stops = BLOCK * edges[:-1, None], BLOCK * edges[1:, None]
    own_starts = jnp.maximum(starts[None], span_starts)
    own_stops = jnp.minimum(stops[None], span_stops)
    sees = own_starts < own_stops  # [S, T], as is all that follows

    # Two rows share only a span that both see whole, so no slot in a piece is unseen by all.
    whole = own_stops - own_starts == span_stops - span_starts
    is_shared = whole & _previous(whole) & _has_previous_pages(table[rows], edges)
    in_same_row = (rows == jnp.roll(rows, 1))[None]
    continues = sees & _previous(sees) & (in_same_row | is_shared)
    run_starts = lax.cummax(jnp.where(continues, 0, tokens), axis=1)
    first_tokens = tokens - (tokens - run_starts) % tile_tokens

    leads = sees & (first_tokens == tokens)
    counted = leads[::-1].ravel().cumsum(dtype=jnp.int32)
    places = jnp.where(sees, counted.reshape(sees.shape)[::-1] - 1, sees.size)
    # One scatter takes the highest of every field, so the start goes in inverted.
    fields = Piece(spans, first_tokens, tokens + 1, rows[None], ~own_starts, own_stops)
    entries = jnp.stack(jnp.broadcast_arrays(*fields), axis=-1)
    lowest = jnp.full((sees.size, len(fields)), np.iinfo(np.int32).min, jnp.int32)
    pieces = lowest.at[places].max(entries, mode="drop")

    first_spans = (span_stops <= starts[None]).sum(0, dtype=jnp.int32)
    partials = Partials(first_spans, first_spans + sees.sum(0, dtype=jnp.int32), first_tokens)
    return pieces, counted[-1:], partials


def _previous(by_token: Array) -> Array:
    return jnp.pad(by_token[:, :-1], ((0, 0), (1, 0)))


def _has_previous_pages(pages: Array, edges: np.ndarray) -> Array:
    """[S, T] whether a token's `pages` ([T, width]) in a span are those of the token before."""
    differs = (pages != jnp.roll(pages, 1, axis=0)).astype(jnp.int32)
    so_far = jnp.pad(differs.cumsum(1), ((0, 0), (1, 0)))[:, np.minimum(edges, pages.shape[1])]
    return (so_far[:, 1:] == so_far[:, :-1]).T
