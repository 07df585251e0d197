"""Compiles ahead, by launching steps on a pool that has shapes for arrays."""

import concurrent.futures
import itertools
from collections.abc import Sequence
from concurrent.futures import Future

import jax
import numpy as np

from jspec._internal import _device
from jspec._internal._program import Argument
from jspec.engine.compile import Program, shape_of
from jspec.engine.drafts.draft_programs import DraftOptions
from jspec.engine.drafts.planner import DraftPlanner, Experience
from jspec.engine.drafts.tuner import DraftBudget
from jspec.engine.group import RequestGroup
from jspec.engine.kv.pool import PAGES_AT_ONCE, Join, Pool
from jspec.engine.launched import StepDrafts
from jspec.engine.layout import usual_drafter
from jspec.engine.models import Models
from jspec.engine.passes.score_request import Pair, score_requests
from jspec.engine.passes.scorer import PassShape
from jspec.engine.passes.segments import PassContents
from jspec.engine.request import BatchKey, EngineRequest, Features
from jspec.engine.scheduler import Chunk


class Rehearsal:
    """For requests with one key and these features. It holds no weights and no KV cache.

    Attributes:
        programs: all that it has started compiling.
    """

    def __init__(
        self,
        key: BatchKey,
        features: Features,
        models: Models,
        model: Argument,
        real: Pool,
        only: DraftOptions | None,
    ) -> None:
        """It drafts in blocks of every size that the planner may use, or with `only` in one."""
        self.programs: list[Program] = []
        self._pool, prompt = real.for_rehearsal(self.programs), np.zeros(1, np.int32)
        self._models = jax.tree.map(shape_of, (model, Argument.split(usual_drafter(models))))
        self._pool.wake(*self._models)
        self._request = EngineRequest(prompt=prompt, budget=1, key=key, features=features, row=0)
        group = self._group = RequestGroup(key, models, model, self._pool)
        group.admit([self._request], [self._request])
        speculation, group.speculation = group.speculation, None
        planner = DraftPlanner(group, speculation, Experience(None)) if speculation else None
        runners = planner.runners if planner else []
        self._runners = [runner for runner in runners if only in (None, runner.options)]
        group.model, group.drafter = jax.tree.map(shape_of, (group.model, group.drafter))

    def steps(self, shapes: Sequence[PassShape], drafts: bool) -> None:
        """Of those shapes, and all that a request needs to join."""
        group, request, runners = self._group, self._request, self._runners if drafts else []
        for runner in runners:
            runner.catch_up([request])
            runner.draft([request], 1, DraftBudget(1))
        pooled = StepDrafts(are_pooled=bool(runners) and not _device.plan().cheap_loops)
        # No sampling setting may compile anything later.
        either = dict.fromkeys([group.features.filters, _device.plan().cheap_loops, True])
        for shape, filters in itertools.product(shapes, either):
            group.features = group.features._replace(filters=filters)
            launched = group.launch(PassContents([[request]], [2 if runners else 1]), shape, pooled)
            for runner in runners:
                runner.learn(launched)
        self._pool.join(Join(request, None, [(0, 0)] * len(self._pool.size.pages), request.prompt))
        self._pool.write_tables([request])
        self._pool.save_state(request.row)
        for leaf in self._pool.route_pages:
            self._pool.take_pages(leaf, np.zeros(PAGES_AT_ONCE, np.int32))

    def drafts(self, shapes: Sequence[PassShape]) -> None:
        """For another thread. It waits for the programs; if one fails, drafting will say why."""
        with self._group.key.jax_settings.applied():
            self.steps(shapes, drafts=True)
        concurrent.futures.wait([program.future for program in self.programs])

    def note_prepared(self, shapes: Sequence[PassShape], when: Future[None]) -> None:
        for runner in self._runners:
            self._group.programs.prepared.update({(runner.variant, x): when for x in shapes})

    def scores_and_rests(self) -> None:
        (request,) = score_requests([Pair(self._request.prompt, self._request.prompt)])
        contents, group = PassContents(chunks=[Chunk(request, 0, 1)]), self._group
        group.launch(contents, contents.shape(self._pool.layout.scorer), StepDrafts())
        self._pool.rest()
        self._pool.wake(*self._models)
