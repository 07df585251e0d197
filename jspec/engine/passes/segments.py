"""From a step's trees and chunks of text to passes, and from a pass to its flat list of tokens."""

import dataclasses
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _mesh
from jspec.decode.proposal import Proposal
from jspec.engine.kv.rows import Rows
from jspec.engine.passes.scorer import PassShape, Scorer
from jspec.engine.request import EngineRequest
from jspec.engine.scheduler import Chunk
from jspec.models.packed import PackedInputs, count_through_last

_AT_ROOT = -1  # a tree's start, which only the device may know yet

RowBlock = Sequence[EngineRequest]  # requests that draft together, or must share a pass


@dataclasses.dataclass
class PassContents:
    """Trees come first, so their logits lie where their tokens do."""

    blocks: list[RowBlock] = dataclasses.field(default_factory=list)
    nodes: list[int] = dataclasses.field(default_factory=list)  # in each of their requests' trees
    chunks: list[Chunk] = dataclasses.field(default_factory=list)

    @property
    def decoding(self) -> list[EngineRequest]:
        return [request for block in self.blocks for request in block]

    @property
    def text_tokens(self) -> int:
        return sum(chunk.end - chunk.start for chunk in self.chunks)

    def shape(self, scorer: Scorer) -> PassShape:
        return scorer.shape_for(self.nodes, self.text_tokens)

    def segments(self, size: int) -> np.ndarray:
        """[4, S] the fields of `Segments`."""
        table, trees = np.zeros((len(Segments._fields), size), np.int32), len(self.nodes)
        table[0, :trees], table[1, :trees] = [one.row for one in self.decoding], self.nodes
        table[2, :trees] = _AT_ROOT
        for place, (request, start, end) in enumerate(self.chunks, trees):
            table[:, place] = request.row, end - start, start, request.first_scored - start
        return table


class Segments(NamedTuple):
    """[S] each. Those in use come first."""

    rows: Array
    counts: Array  # of tokens
    starts: Array
    unscored: Array  # the leading tokens whose logits aren't wanted

    @property
    def offsets(self) -> Array:
        return self.counts.cumsum(dtype=jnp.int32) - self.counts

    @property
    def are_trees(self) -> Array:
        return self.starts == _AT_ROOT


def into_passes(
    blocks: Iterable[RowBlock],
    nodes: Mapping[EngineRequest, int],
    chunks: Iterable[Chunk],
    scorer: Scorer,
    most_trees: int,
) -> list[PassContents]:
    """A request that isn't in `nodes` has only its root. Text fills the room that trees leave."""
    passes, room = list[PassContents](), 0
    for block in blocks:
        counts = [nodes.get(request, 1) for request in block]
        if sum(counts) > room or len(passes[-1].nodes) + len(counts) > most_trees:
            passes, room = [*passes, PassContents()], scorer.pass_tokens
        passes[-1].blocks.append(block)
        passes[-1].nodes += counts
        room -= sum(counts)
    for request, start, end in chunks:
        while start < end:
            if not room or scorer.chunk_alone:
                passes, room = [*passes, PassContents()], scorer.chunk_alone or scorer.pass_tokens
            count = min(end - start, room)
            passes[-1].chunks.append(Chunk(request, start, start + count))
            start, room = start + count, room - count
    return passes


def lay_out(
    rows: Rows, trees: Proposal, table: Array, *, size: int, recent: int, vocab_size: int
) -> PackedInputs:
    """`table` is from `PassContents.segments`, and `trees` has the latest drafts of all R rows."""
    segments, tree, token = Segments(*table), trees.tree, jnp.arange(size, dtype=jnp.int32)
    ends = segments.offsets + segments.counts
    last = (segments.counts > 0).sum(dtype=jnp.int32) - 1
    segment = jnp.minimum((token[:, None] >= ends[None]).sum(1, dtype=jnp.int32), last)
    is_live = (segments.counts > 0) & rows.running[segments.rows]
    starts = jnp.where(segments.are_trees, rows.lengths[segments.rows] - 1, segments.starts)

    row, start, place = segments.rows[segment], starts[segment], token - segments.offsets[segment]
    is_draft, node = segments.are_trees[segment] & (place > 0), jnp.minimum(place, tree.size - 1)
    depth = jnp.where(is_draft, tree.depths()[row, node], place)
    real = (token < ends[last]) & is_live[segment] & (depth >= 0)
    tokens = jnp.where(is_draft, tree.tokens[row, node], rows.tokens[row, start + place])

    # Node n lies n slots after its root.
    depths_back = depth[:, None] - jnp.arange(recent, dtype=jnp.int32)[None]
    is_there = tree.mask()[row, node, None] & (tree.depths()[row, None] == depths_back[..., None])
    ancestors = jnp.where(is_there, jnp.arange(tree.size)[None, None], 0).sum(-1, dtype=jnp.int32)
    slots = start[:, None] + jnp.where(
        is_draft[:, None] & (depths_back > 0), ancestors, depths_back
    )

    is_wanted = (token < ends[last]) & (place >= segments.unscored[segment])
    wanted = jnp.argsort(~is_wanted).astype(jnp.int32)
    inputs = PackedInputs(
        tokens=jnp.where(real, jnp.clip(tokens, 0, vocab_size - 1), 0),
        rows=row,
        positions=jnp.where(real, start + depth, -1),
        recent=jnp.maximum(slots, 0),
        segments=segment,
        segment_rows=jnp.where(is_live, segments.rows, -1),
        segment_offsets=segments.offsets,
        wanted=wanted,
        wanted_count=count_through_last((is_wanted & real)[wanted]),
    )
    return _mesh.replicate(inputs, _mesh.mesh_of(rows))
