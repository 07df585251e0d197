"""The programs of one pass, in their order."""

import dataclasses
import itertools
from collections.abc import Iterable, Sequence
from typing import cast

import jax
import numpy as np
from jax.typing import ArrayLike

from jspec._program import Argument
from jspec.engine import constraints, scorer, scoring
from jspec.engine.compile import Rehearsal, shape_of
from jspec.engine.draft_state import Block, DraftState
from jspec.engine.drafting import Drafts
from jspec.engine.group import Group
from jspec.engine.launched import LaunchedPass
from jspec.engine.request import EngineRequest, power_of_two
from jspec.engine.scorer import PassShape
from jspec.engine.scoring import ScoreRequest
from jspec.engine.segments import PassContents

_USUAL_COLUMNS = 8  # of a `ScoreRequest`


@dataclasses.dataclass
class Launcher:
    """Launches one group's passes."""

    model: Argument
    group: Group
    state: DraftState | None

    def launch(
        self, contents: PassContents, shape: PassShape, drafts: Drafts, learning: Sequence[Block]
    ) -> LaunchedPass:
        group, pool, launched = self.group, self.group.pool, LaunchedPass(contents)
        static = {"scorer": pool.layout.scorer, "shape": shape}
        table = contents.segments(pool.layout.segments)
        inputs = group.lay_out(table)
        pool.cache, logits, pending = pool.run(
            scorer.forward, shape, self.model, pool.cache, pool.rows.tables, inputs, **static
        )
        kept: ArrayLike = np.ones(logits.shape[0], bool)
        if contents.decoding:
            bits = None
            if group.features.grammar:
                trees = contents.decoding, contents.nodes, drafts.on_host
                bits = constraints.masks(*trees, logits.shape[0], group.vocab_size)
            kept, launched.report, judged = group.verify(table, inputs, logits, bits)
        if pool.layout.scorer.always_keeps or max(contents.nodes, default=1) > 1:
            given = pool.cache, pool.rows.tables, inputs, pending, kept
            pool.cache = pool.run(scorer.keep, shape, self.model, *given, **static)
        first = 0
        for block in learning:
            assert self.state is not None
            launched.fed.append((block, self.state.learn(block, first, table, logits, judged)))
            first += len(block)
        if any(end > request.first_scored for request, _, end in contents.chunks):
            launched.scored = self._score(contents, logits)
        launched.logits = logits if launched.report is None else None
        return launched

    def _score(self, contents: PassContents, logits: jax.Array) -> scoring.ScoredTokens:
        scored = [chunk for chunk in contents.chunks if chunk.end > chunk.request.first_scored]
        requests = [cast(ScoreRequest, chunk.request) for chunk in scored]
        columns = power_of_two(max(_USUAL_COLUMNS, *(len(one.indices) for one in requests)))
        top = max(request.top_logprobs for request in requests)
        top = top and min(power_of_two(top), self.group.vocab_size)
        following, count = np.zeros((logits.shape[0], columns), np.int32), sum(contents.nodes)
        for request, (_, start, end) in zip(requests, scored, strict=True):
            first = request.first_scored
            piece = request.continuations[max(start - first, 0) : end - first]
            following[count : count + len(piece), : piece.shape[1]] = piece
            count += len(piece)
        pool = self.group.pool
        static = {"top_logprobs": top, "backend": pool.layout.sampler}
        return pool.run(scoring.score, (columns, top), logits, np.int32(count), following, **static)

    def hollow(self, rehearsal: Rehearsal) -> "Launcher":
        """As `Pool.hollow`."""
        model = jax.tree.map(shape_of, self.model)
        group = self.group.hollow(self.group.pool.hollow(rehearsal), rehearsal)
        return Launcher(model, group, self.state and self.state.hollow(group, model))

    def rehearse(self, shapes: Iterable[PassShape], request: EngineRequest, drafts: bool) -> None:
        """On a `hollow` one: steps of those shapes."""
        if drafts and self.state:
            self.state.catch_up([request])
            self.state.draft([request], np.zeros(self.group.pool.layout.rows, np.int64), 1)
        for shape, features in itertools.product(shapes, self.group.with_and_without_filters()):
            self.group.features, contents = features, PassContents([request], [1 + drafts], [])
            self.launch(contents, shape, Drafts([]), [[request]] * drafts)
