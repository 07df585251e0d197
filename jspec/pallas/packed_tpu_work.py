"""The work of the TPU's attention over a packed pass, listed once for all the layers of a kind.

The pass is cut into *tiles* of adjacent tokens, and a row's slots into *blocks* at fixed positions.
Of a row's tokens in a tile, the first fetches the older blocks for all. It also fetches them for
the next rows, as far as those have the same pages.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jspec._internal._operands import Pass

PAGE_SLOTS = 64
BLOCK_PAGES = 8
BLOCK_SLOTS = BLOCK_PAGES * PAGE_SLOTS
_EVERY_SLOT = np.iinfo(np.int32).max


class Fetches(NamedTuple):
    """Each token fetches its row's slots from its start up to its stop. Entry T is for no token."""

    starts: Array  # [T + 1]
    stops: Array  # [T + 1]
    upcoming: Array  # [T + 1] the first token from this one on that fetches anything

    @classmethod
    def between(cls, starts: Array, stops: Array) -> "Fetches":
        tokens = jnp.arange(len(starts) + 1, dtype=jnp.int32)
        starts, stops = jnp.pad(starts, (0, 1)), jnp.pad(stops, (0, 1))
        upcoming = lax.cummin(jnp.where(starts < stops, tokens, tokens[-1]), reverse=True)
        return cls(starts, stops, upcoming)


class TileWork(NamedTuple):
    """It lies in scalar memory."""

    recent: Fetches  # from the lowest of a token's recent slots to the highest
    recent_counts: Array  # [T]
    older: Fetches
    shared: Array  # [T + 1] below this slot, a token takes the blocks that the one before it takes


def tile_tokens(group: int) -> int:
    """Their queries for one key head fill whole registers, which hold 16 rows of bfloat16."""
    return 8 if group % 8 == 0 else 16


def whole_tiles(given: Pass) -> Pass:
    """With padding at its end."""

    def padded(array: Array, filler: int = 0) -> Array:
        widths = [(0, -len(array) % tile_tokens(given.group))] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=filler)

    return given._replace(
        queries=padded(given.queries),
        rows=padded(given.rows),
        positions=padded(given.positions, -1),
        recent=padded(given.recent),
    )


def tile_pages(given: Pass) -> Array:
    """[tiles, tokens, width] each token's pages. The whole table wouldn't fit scalar memory."""
    rows = given.rows.reshape(-1, tile_tokens(given.group))
    return given.table.at[rows].get(mode="clip")


def recent_slots(given: Pass, window: int | None, count: int) -> Array:
    """[T, count], nearest first. One that a token doesn't see is its own, whose value is finite."""
    slots = jnp.pad(given.recent, ((0, 0), (0, count - given.recent.shape[1])))
    is_seen = jnp.arange(count)[None] < given.recent_counts(window)[:, None]
    return jnp.where(is_seen, slots, slots[:, :1])


def list_work(given: Pass, window: int | None) -> TileWork:
    """For a pass of whole tiles."""
    counts, slots = given.recent_counts(window), recent_slots(given, window, given.recent.shape[1])
    lowest, highest = slots.min(1), slots.max(1)
    recent = Fetches.between(lowest, jnp.where(counts > 0, highest + 1, lowest))
    pages = tile_pages(given)
    by_tile = (x.reshape(pages.shape[:2]) for x in (given.rows, *given.older_slots(window)))
    starts, stops, shared = (x.ravel() for x in jax.vmap(_share_blocks)(pages, *by_tile))
    return TileWork(recent, counts, Fetches.between(starts, stops), jnp.pad(shared, (0, 1)))


def _share_blocks(
    pages: Array, rows: Array, starts: Array, stops: Array
) -> tuple[Array, Array, Array]:
    """What each token of one tile fetches, and what it shares, given the slots that it sees."""
    tokens, sees = jnp.arange(len(rows)), starts < stops
    in_same_row = (rows[:, None] == rows[None]) & sees[None]
    row_starts = jnp.where(in_same_row, starts[None], _EVERY_SLOT).min(1)
    row_stops = jnp.where(in_same_row, stops[None], 0).max(1)
    leads = sees & (in_same_row.argmax(1) == tokens)

    previous = jnp.where(sees[None] & (tokens[None] < tokens[:, None]), tokens[None], -1).max(1)
    columns = jnp.arange(pages.shape[1])[None]
    same_pages = jnp.where(pages == pages[previous], pages.shape[1], columns).min(1)
    same_blocks = jnp.minimum(same_pages // BLOCK_PAGES, row_stops[previous] // BLOCK_SLOTS)
    # Otherwise its first blocks would come after its later ones.
    starts_no_sooner = row_starts >= row_starts[previous]
    shared = jnp.where(leads, same_blocks * BLOCK_SLOTS * starts_no_sooner, _EVERY_SLOT)
    shared = jnp.where(previous >= 0, shared, 0)
    return jnp.maximum(row_starts, shared), jnp.where(leads, row_stops, 0), shared
