"""Runs the scheduler's plans on the device. It lasts for as long as the engine is busy."""

import itertools
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jspec import _device
from jspec._program import Argument
from jspec.engine.drafting import Experience, Speculator
from jspec.engine.group import Group, on_device
from jspec.engine.launched import Drafts, LaunchedStep
from jspec.engine.layout import engine_model, usual_drafter
from jspec.engine.models import Models
from jspec.engine.pool import Join, Pool
from jspec.engine.request import BatchKey, EngineRequest, Features, Output
from jspec.engine.rows import join as join_row
from jspec.engine.scheduler import Chunk, StepPlan
from jspec.engine.scorer import PassShape
from jspec.engine.scoring import Pair, score_requests
from jspec.engine.segments import PassContents, packed

# A job that decodes for less than this is over before a drafter could be compiled.
PLAIN_SECONDS = 1.0
_DRAFTERS_COMPILING = 2  # times as long as the target's


class Runner:
    def __init__(self, models: Models, pool: Pool, experience: Experience) -> None:
        self._models, self.pool, self._experience = models, pool, experience
        self._compiler, self._scorer = pool.programs.compiler, pool.layout.scorer
        self._model = on_device(Argument.split(engine_model(models)))
        pool.wake(self._model, usual_drafter(models))
        self._groups: dict[BatchKey, tuple[Group, Speculator | None]] = {}
        self._finished_at, self._waited = 0.0, self._compiler.waited
        experience.tuner.begin_job()

    def launch(self, plan: StepPlan, drain: Callable[[], None]) -> LaunchedStep:
        """Queues a step, and doesn't wait for it. `drain` records those that are in flight."""
        if plan.key not in self._groups:
            self._groups[plan.key] = self._new_group(plan.key, self.pool, self._experience)
        group, speculator = self._groups[plan.key]
        newcomers, first_runs = [join.request for join in plan.joins], self._compiler.first_runs
        group.admit(newcomers, plan.started)
        if newcomers and not (self.pool.programs.has(join_row, ()) or newcomers[0].is_scored):
            self._compile_ahead(group, plan)
        for join in plan.joins:
            self.pool.join(join)
        self.pool.write_tables(plan.repaged)

        drafts, size = Drafts(), group.most_trees
        if speculator:
            speculator.state.current &= set(plan.started).difference(newcomers)
        if speculator and plan.decoding:
            is_ready = not speculator.is_tuned or self._can_draft(group, speculator, plan)
            drafts = speculator.draft(plan, is_ready, drain)
        roots = (plan.decoding[first:][:size] for first in range(0, len(plan.decoding), size))

        began, passes = self._compiler.clock(), []
        for contents in packed(
            drafts.blocks or roots, drafts.nodes, plan.chunks, self._scorer, size
        ):
            passes.append(group.launch(contents, contents.shape(self._scorer), drafts.on_host))
            if speculator and drafts.blocks:
                speculator.state.learn(passes[-1])
            passes[-1].start_fetching()
        for request in newcomers:
            request.began_at = request.began_at or began
        is_disturbed = self._compiler.first_runs > first_runs or bool(self._compiler.compiling)
        return LaunchedStep(
            plan, passes, drafts, group.sources, began, is_disturbed, group.features.grammar
        )

    def outputs(self, step: LaunchedStep) -> list[Output]:
        """Waits for it."""
        for launched in step.passes:
            launched.fetch()
        now = self._compiler.clock()
        seconds, self._finished_at = now - max(step.began, self._finished_at), now
        self._share_out_time(step, seconds)
        if (summary := step.summary(max(seconds, 1e-9))) is not None:
            self._experience.tuner.record(summary)
        version = self._models.version
        return [one for own in step.passes for one in own.outputs(step.sources, version)]

    def retain(self, keys: Iterable[BatchKey]) -> None:
        """Frees what it holds for any other key."""
        self._groups = {key: self._groups[key] for key in keys if key in self._groups}

    def warm_up(self, example: EngineRequest) -> None:
        """Compiles all for any number of such requests, of plain ones, and of scores."""
        counts, own = range(1, self.pool.layout.rows + 1), example.features
        shapes = sorted({shape for count in counts for shape in self._scorer.shapes_for(count)})
        pool = self._rehearsal_pool()
        for features in dict.fromkeys([own, Features(), own | Features()]):
            self._rehearse(pool, example.key, features, shapes, drafts=True)
        (scored,) = score_requests([Pair(example.prompt, example.prompt)])
        contents = PassContents(chunks=[Chunk(scored, 0, 1)])
        group = Group(scored.key, self._models, self._model, pool)
        group.launch(contents, contents.shape(self._scorer))
        pool.rest()
        pool.wake(self._model, usual_drafter(self._models))
        for program in pool.programs.rehearsed or ():
            self._compiler.wait(program)

    def _new_group(
        self, key: BatchKey, pool: Pool, experience: Experience
    ) -> tuple[Group, Speculator | None]:
        group = Group(key, self._models, self._model, pool)
        if group.speculation is None:
            return group, None
        return group, Speculator(group, group.speculation, experience)

    def _compile_ahead(self, group: Group, plan: StepPlan) -> None:
        """The largest program first, so that the others are traced while it compiles."""
        prefill = [one.shape(self._scorer) for one in packed([], {}, plan.chunks, self._scorer, 1)]
        step = self._scorer.shape_for([1] * min(len(plan.started), group.most_trees), 0)
        shapes = [*prefill[:1], step]
        self._rehearse(self._rehearsal_pool(), plan.key, group.features, shapes, drafts=False)

    def _can_draft(self, group: Group, speculator: Speculator, plan: StepPlan) -> bool:
        """Whether its programs are ready. If not, they are made while plain steps go on."""
        shapes, features = self._scorer.shapes_for(len(plan.decoding)), group.features
        names = {(speculator.state.variant, shape) for shape in shapes}

        def prepare() -> None:
            with group.key.jax_settings.applied():
                self._rehearse(self._rehearsal_pool(), group.key, features, shapes, drafts=True)

        # On a CPU compiling slows the steps, so they must first have taken as long as it will.
        cost = _DRAFTERS_COMPILING * self._compiler.waited if _device.is_cpu() else 0.0
        is_due = self._experience.decode_seconds >= max(PLAIN_SECONDS, cost)
        if is_due and not names <= group.programs.prepared:
            group.programs.prepared.update(names)  # if it fails, drafting will say why
            self._compiler.in_background("the drafter", prepare)
        return names <= group.programs.prepared and not self._compiler.compiling

    def _rehearsal_pool(self) -> Pool:
        pool = self.pool.for_rehearsal()
        pool.wake(self._model, usual_drafter(self._models))
        return pool

    def _rehearse(
        self,
        pool: Pool,
        key: BatchKey,
        features: Features,
        shapes: Sequence[PassShape],
        drafts: bool,
    ) -> None:
        """Starts compiling all that such steps run, by launching them on a pool of mere shapes."""
        request = EngineRequest(
            prompt=np.zeros(1, np.int32), budget=1, key=key, features=features, row=0
        )
        group, speculator = self._new_group(key, pool, Experience(None))
        group.admit([request], [request])
        if state := speculator.state if speculator and drafts else None:
            state.catch_up([request])
            state.draft([request], wanted=1)
            group.programs.prepared.update((state.variant, shape) for shape in shapes)
        # No sampling setting may compile anything later.
        either = dict.fromkeys([group.features.filters, _device.plan().cheap_loops, True])
        for shape, filters in itertools.product(shapes, either):
            group.features = group.features._replace(filters=filters)
            launched = group.launch(PassContents([[request]], [2 if state else 1]), shape)
            if state:
                state.learn(launched)
        pool.join(Join(request, None, [(0, 0)] * len(pool.size.pages), request.prompt))
        pool.write_tables([request])
        pool.save_state(request.row)

    def _share_out_time(self, step: LaunchedStep, seconds: float) -> None:
        plan, now = step.plan, self._finished_at
        waited, self._waited = self._compiler.waited - self._waited, self._compiler.waited
        for request in plan.started if waited else ():
            request.timings.compile_seconds += waited
        text = sum(end - start for _, start, end in plan.chunks)
        a_token = seconds / max(text + len(plan.decoding), 1)
        for request, start, end in plan.chunks:
            request.timings.prefill_seconds += a_token * (end - start)
        seconds += step.drafts.seconds + step.drafts.resume_seconds - a_token * text
        self._experience.decode_seconds += seconds * bool(plan.decoding)
        for request in plan.decoding:
            request.timings.decode_seconds += seconds
            if not request.emitted:
                request.timings.time_to_first_token = now - (request.began_at or now)
