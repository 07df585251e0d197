"""Runs the scheduler's plans on the device. It lasts for as long as the engine is busy."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future

from jspec._internal import _device
from jspec._internal._program import Argument
from jspec.engine.drafts.draft_programs import DraftOptions
from jspec.engine.drafts.planner import DraftPlanner, Experience
from jspec.engine.group import RequestGroup, on_device
from jspec.engine.kv.pool import Pool
from jspec.engine.kv.rows import join as join_row
from jspec.engine.launched import LaunchedStep, StepDrafts
from jspec.engine.layout import engine_model, usual_drafter
from jspec.engine.models import Models
from jspec.engine.passes.segments import into_passes
from jspec.engine.rehearsal import Rehearsal
from jspec.engine.request import BatchKey, EngineRequest, Features, StepOutput
from jspec.engine.scheduler import StepPlan


class Runner:
    """Launches a plan's passes, and reads their results a step later."""

    def __init__(self, models: Models, pool: Pool, experience: Experience) -> None:
        self._models, self.pool, self._experience = models, pool, experience
        self._compiler, self._scorer = pool.programs.compiler, pool.layout.scorer
        self._model = on_device(Argument.split(engine_model(models)))
        pool.wake(self._model, Argument.split(usual_drafter(models)))
        self._groups: dict[BatchKey, tuple[RequestGroup, DraftPlanner | None]] = {}
        self._finished_at, self._waited = 0.0, self._compiler.waited
        experience.tuner.begin_job()

    def launch(self, plan: StepPlan, drain: Callable[[], None]) -> LaunchedStep:
        """Queues a step, and doesn't wait for it. `drain` records those that are in flight."""
        began = self._compiler.clock()
        group, planner = self._groups.get(plan.key) or self._add_group(plan.key)
        newcomers, first_runs = [join.request for join in plan.joins], self._compiler.first_runs
        group.admit(newcomers, plan.started)
        is_first_job = not self.pool.programs.has(join_row, ())
        if is_first_job and newcomers and not newcomers[0].is_scored:
            self._compile_ahead(group, plan)
        for join in plan.joins:
            self.pool.join(join)
        self.pool.write_tables(plan.repaged)

        group.bind(plan.decoding)
        if group.is_bound:
            drain()
        drafts, size = StepDrafts(), group.most_trees
        if planner:
            planner.begin_step(plan)
        if planner and plan.decoding:
            is_ready = not planner.is_tuned or self._can_draft(group, planner, plan)
            drafts = planner.draft(plan, is_ready, drain)
        roots = (plan.decoding[first:][:size] for first in range(0, len(plan.decoding), size))

        passes = []
        for contents in into_passes(
            drafts.together or roots, drafts.nodes, plan.chunks, self._scorer, size
        ):
            passes.append(group.launch(contents, contents.shape(self._scorer), drafts))
            if planner and drafts.together:
                planner.runner.learn(passes[-1])
            passes[-1].start_fetching()
        for request in newcomers:
            request.began_at = request.began_at or began
        is_disturbed = self._compiler.first_runs > first_runs or bool(self._compiler.compiling)
        return LaunchedStep(
            plan, passes, drafts, group.sources, began, is_disturbed, group.is_bound
        )

    def outputs(self, step: LaunchedStep) -> list[StepOutput]:
        """Waits for it."""
        for launched in step.passes:
            launched.fetch()
        now = self._compiler.clock()
        seconds, self._finished_at = now - max(step.began, self._finished_at), now
        seconds = max(seconds - step.drafts.seconds - step.drafts.resume_seconds, 1e-9)
        decode_seconds = self._share_out_time(step, seconds)
        if planner := self._groups[step.plan.key][1]:
            self._experience.decode_seconds[planner.runner.options.block_size] += decode_seconds
            planner.record(step, seconds)
        version = self._models.version
        return [one for own in step.passes for one in own.outputs(step.sources, version)]

    def retain(self, keys: Iterable[BatchKey]) -> None:
        """Frees what it holds for any other key."""
        self._groups = {key: self._groups[key] for key in keys if key in self._groups}

    def warm_up(self, example: EngineRequest) -> None:
        """Compiles all for any number of such requests, of plain ones, and of scores."""
        counts, own = range(1, self.pool.layout.rows + 1), example.features
        shapes = sorted({shape for count in counts for shape in self._scorer.shapes_for(count)})
        each = dict.fromkeys([own, Features(), own | Features()])
        rehearsals = [self._rehearsal(example.key, features) for features in each]
        for rehearsal in rehearsals:
            rehearsal.steps(shapes, drafts=True)
        scoring = self._rehearsal(BatchKey(), Features())
        scoring.scores_and_rests()
        for rehearsal in (*rehearsals, scoring):
            for program in rehearsal.programs:
                self._compiler.wait(program)
        (now := Future[None]()).set_result(None)
        for rehearsal in rehearsals:
            rehearsal.note_prepared(shapes, now)

    def _add_group(self, key: BatchKey) -> tuple[RequestGroup, DraftPlanner | None]:
        group = RequestGroup(key, self._models, self._model, self.pool)
        speculation = group.speculation
        planner = DraftPlanner(group, speculation, self._experience) if speculation else None
        self._groups[key] = group, planner
        return group, planner

    def _rehearsal(
        self, key: BatchKey, features: Features, only: DraftOptions | None = None
    ) -> Rehearsal:
        return Rehearsal(key, features, self._models, self._model, self.pool, only)

    def _compile_ahead(self, group: RequestGroup, plan: StepPlan) -> None:
        """The largest program first, so that the others are traced while it compiles."""
        prefill = [
            one.shape(self._scorer) for one in into_passes([], {}, plan.chunks, self._scorer, 1)
        ]
        step = self._scorer.shape_for([1] * min(len(plan.started), group.most_trees), 0)
        self._rehearsal(plan.key, group.features).steps([*prefill[:1], step], drafts=False)

    def _can_draft(self, group: RequestGroup, planner: DraftPlanner, plan: StepPlan) -> bool:
        """Whether its programs are ready. If not, they are made while plain steps go on."""
        shapes, options = self._scorer.shapes_for(len(plan.decoding)), planner.runner.options
        futures = [group.programs.prepared.get((planner.runner.variant, x)) for x in shapes]
        # A short job would be over before they could repay their compiling.
        is_due = self._experience.decode_seconds[options.block_size] >= _device.plan().plain_seconds
        if None in futures and is_due:
            rehearsal = self._rehearsal(group.key, group.features, options)
            future = self._compiler.in_background("the drafter", lambda: rehearsal.drafts(shapes))
            rehearsal.note_prepared(shapes, future)
        return all(future and future.done() for future in futures)

    def _share_out_time(self, step: LaunchedStep, seconds: float) -> float:
        """Among the requests' timings. Returns the share that went to decoding."""
        plan, now = step.plan, self._finished_at
        waited, self._waited = self._compiler.waited - self._waited, self._compiler.waited
        for request in plan.started if waited else ():
            request.timings.compile_seconds += waited
        text = sum(end - start for _, start, end in plan.chunks)
        a_token = seconds / max(text + len(plan.decoding), 1)
        for request, start, end in plan.chunks:
            request.timings.prefill_seconds += a_token * (end - start)
        seconds += step.drafts.seconds + step.drafts.resume_seconds - a_token * text
        for request in plan.decoding:
            request.timings.decode_seconds += seconds
            if not request.emitted:
                request.timings.time_to_first_token = now - (request.began_at or now)
        return seconds if plan.decoding else 0.0
