"""`packed_attention` in jnp, for any device and type. It makes no copy of the pool."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _control, _device
from jspec._internal._operands import NO_PEAK, Pass, Scoring
from jspec.models.attention.paged import gather_by_head, scatter_by_head


class PartialSoftmax(NamedTuple):
    """Attention over some keys, in float32, not yet normalised. Over none it is (NO_PEAK, 0, 0)."""

    peak: Array  # [T, heads] the highest score
    total: Array  # [T, heads] the sum of the weights, exp(score - peak)
    output: Array  # [T, heads, D] the sum of the weighted values

    @classmethod
    def empty(cls, queries: Array) -> "PartialSoftmax":
        zeros = jnp.zeros_like(queries, jnp.float32)
        return cls(zeros[..., 0] + NO_PEAK, zeros[..., 0], zeros)

    def merge(self, other: "PartialSoftmax") -> "PartialSoftmax":
        """Over the keys of both. If one is empty, this is the other to the bit."""
        peak = jnp.maximum(self.peak, other.peak)
        own, others = jnp.exp(self.peak - peak), jnp.exp(other.peak - peak)
        output = self.output * own[..., None] + other.output * others[..., None]
        return PartialSoftmax(peak, self.total * own + other.total * others, output)

    def result(self) -> Array:
        return self.output / jnp.where(self.total == 0, 1, self.total)[..., None]


class RoundShape(NamedTuple):
    """A round of the loop over older keys is some pieces, each a tile of tokens against a chunk."""

    pieces: int
    tokens: int
    slots: int

    @classmethod
    def of(cls, given: Pass) -> "RoundShape":
        usual = _SMALL_ROUNDS if _device.plan().cheap_loops else _LARGE_ROUNDS
        page_size = given.keys.shape[2]
        slots = max(usual.slots // page_size, 1) * page_size
        return cls(usual.pieces, min(usual.tokens, len(given.rows)), slots)


# Every tile has one shape, or its bits could differ. A larger one would gather less for a prefill,
# but write more scores for a row that has one token.
_SMALL_ROUNDS = RoundShape(pieces=1, tokens=8, slots=128)
_LARGE_ROUNDS = RoundShape(pieces=16, tokens=8, slots=512)  # where one may wait for the host


def write_slots(pool: Array, table: Array, rows: Array, slots: Array, values: Array) -> Array:
    """Puts `values` ([M, H, D]) in those of `slots` ([M]) that aren't negative."""
    pages, offsets = _locate(pool, table, rows, slots)
    pages = jnp.where(slots >= 0, pages, len(pool))
    return scatter_by_head(pool, pages, offsets, values.swapaxes(0, 1), "drop")


def move_slots(pool: Array, table: Array, rows: Array, sources: Array, targets: Array) -> Array:
    values = gather_by_head(pool, *_locate(pool, table, rows, sources)).swapaxes(0, 1)
    return write_slots(pool, table, rows, targets, values)


def attend(given: Pass, scoring: Scoring) -> Array:
    softmax = _attend_older(given, scoring).merge(_attend_recent(given, scoring))
    return softmax.result().astype(given.queries.dtype)


def _attend_recent(given: Pass, scoring: Scoring) -> PartialSoftmax:
    """Over each token's last W positions, as one block that is gathered for it."""
    slots = given.recent[:, : scoring.window]
    visible = jnp.arange(slots.shape[1])[None] < given.recent_counts(scoring.window)[:, None]
    place = _locate(given.keys, given.table, given.rows[:, None], slots)
    keys, values = (gather_by_head(pool, *place) for pool in (given.keys, given.values))
    softmax = _attend_blocks(given.queries[:, None], keys, values, visible[:, None], scoring)
    return PartialSoftmax(*(part[:, 0] for part in softmax))


def _attend_older(given: Pass, scoring: Scoring) -> PartialSoftmax:
    """Over the positions before those, in chunks at fixed slots, which merge in ascending order."""
    queries, (length, recent) = given.queries, given.recent.shape
    if scoring.window is not None and scoring.window <= recent:
        return PartialSoftmax.empty(queries)
    shape, (begins, ends) = RoundShape.of(given), given.older_slots(scoring.window)
    tiles = TokenTiles.cut(given.rows, begins, ends, shape)
    chunk_pages = shape.slots // given.keys.shape[2]

    def absorb_round(index: Array, softmax: PartialSoftmax) -> PartialSoftmax:
        tile, chunk = tiles.pieces(index * shape.pieces + jnp.arange(shape.pieces))
        starts = jnp.minimum(tile, length - shape.tokens)
        tokens = starts[:, None] + jnp.arange(shape.tokens)[None]
        slots = (chunk[:, None] * shape.slots + jnp.arange(shape.slots)[None])[:, None]
        visible = (begins[tokens][..., None] <= slots) & (slots < ends[tokens][..., None])
        visible &= (tiles.of_token[tokens] == tile[:, None])[..., None]

        columns = chunk[:, None] * chunk_pages + jnp.arange(chunk_pages)[None]
        pages = given.table.at[tiles.rows[tile][:, None], columns].get(mode="clip")
        keys, values = (
            lax.collapse(gather_by_head(x, pages), 2, 4) for x in (given.keys, given.values)
        )
        pieces = _attend_blocks(queries[tokens], keys, values, visible, scoring)
        return _control.fori_loop(shape.pieces, functools.partial(_absorb, pieces, starts), softmax)

    return _control.fori_loop(tiles.rounds(shape), absorb_round, PartialSoftmax.empty(queries))


class TokenTiles(NamedTuple):
    """Runs of a row's tokens that share each gather. A tile has the number of its first token."""

    of_token: Array  # [T], or -1 for a token with no older keys
    rows: Array  # [T] of each tile
    end_chunks: Array  # [T] after the last that it sees
    last_pieces: Array  # [T] how many pieces it and the tiles before it have

    @classmethod
    def cut(cls, rows: Array, begins: Array, ends: Array, shape: RoundShape) -> "TokenTiles":
        """Each token sees its row's slots from `begins` up to `ends`."""
        tokens, has_keys = jnp.arange(len(rows)), begins < ends
        run_starts = ((rows[:, None] == rows[None]) & has_keys[None]).argmax(1)
        of_token = jnp.where(has_keys, tokens - (tokens - run_starts) % shape.tokens, -1)
        members = tokens[:, None] == of_token[None]

        def highest(values: Array) -> Array:
            return jnp.where(members, values[None], 0).max(1)

        end_chunks = highest(-(-ends // shape.slots))
        first_chunks = jnp.where(members, begins[None] // shape.slots, end_chunks[:, None]).min(1)
        return cls(of_token, highest(rows), end_chunks, jnp.cumsum(end_chunks - first_chunks))

    def rounds(self, shape: RoundShape) -> Array:
        return -(-self.last_pieces[-1] // shape.pieces)

    def pieces(self, numbers: Array) -> tuple[Array, Array]:
        """The tile and the chunk of each. Past the last piece, these are chunks that none sees."""
        tile = (self.last_pieces[None, :-1] <= numbers[:, None]).sum(1)
        return tile, self.end_chunks[tile] - (self.last_pieces[tile] - numbers)


def _absorb(
    pieces: PartialSoftmax, starts: Array, index: Array, softmax: PartialSoftmax
) -> PartialSoftmax:
    """Merges one piece into its tokens. It is empty for those that belong to another tile."""
    piece, start = PartialSoftmax(*(part[index] for part in pieces)), starts[index]
    before = (lax.dynamic_slice_in_dim(part, start, len(piece.peak)) for part in softmax)
    update = functools.partial(lax.dynamic_update_slice_in_dim, start_index=start, axis=0)
    return jax.tree.map(update, softmax, PartialSoftmax(*before).merge(piece))


def _attend_blocks(
    queries: Array, keys: Array, values: Array, visible: Array, scoring: Scoring
) -> PartialSoftmax:
    """B blocks, each on its own.

    Args:
        queries: [B, Q, heads, D]. The result has the same leading axes.
        keys: [H, B, S, D].
        values: [H, B, S, D], finite wherever one of the block's queries sees them.
        visible: [B, Q, S].
        scoring: of the products.
    """
    blocks, count, _, size = queries.shape
    grouped = queries.reshape(blocks, count, len(keys), -1, size)
    product = functools.partial(jnp.einsum, preferred_element_type=jnp.float32)
    products = product("bqhgd,hbsd->hbqgs", grouped, keys.astype(queries.dtype))
    scores = jnp.where(visible[None, :, :, None], scoring.settings.scores(products), -jnp.inf)
    peak = jnp.maximum(scores.max(-1), NO_PEAK)
    weights = jnp.exp(scores - peak[..., None])
    values = jnp.where(visible.any(1)[None, :, :, None], values.astype(queries.dtype), 0)
    output = product("hbqgs,hbsd->hbqgd", weights.astype(queries.dtype), values)
    parts = peak, weights.sum(-1), output
    return PartialSoftmax(*(lax.collapse(jnp.moveaxis(part, 0, 2), 2, 4) for part in parts))


def _locate(pool: Array, table: Array, rows: Array, slots: Array) -> tuple[Array, Array]:
    """The page of each slot, and its offset there."""
    columns, offsets = jnp.divmod(jnp.maximum(slots, 0), pool.shape[2])
    return table.at[rows, columns].get(mode="clip"), offsets
