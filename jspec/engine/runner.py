"""Runs the scheduler's plans on the device. It lasts for as long as the engine is busy."""

import copy
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future

import numpy as np

from jspec._program import Argument
from jspec.engine import segments
from jspec.engine.compile import Program, Rehearsal
from jspec.engine.drafting import Drafts, Experience, Speculator
from jspec.engine.group import Group, on_device
from jspec.engine.launched import LaunchedStep
from jspec.engine.launcher import Launcher
from jspec.engine.layout import engine_model, usual_drafter
from jspec.engine.pool import Pool
from jspec.engine.request import BatchKey, EngineRequest, Output
from jspec.engine.scheduler import StepPlan
from jspec.engine.segments import PassContents
from jspec.engine.weights import Models

# A job that decodes for less than this is over before a drafter could be compiled.
PLAIN_SECONDS = 1.0


class Runner:
    def __init__(self, models: Models, pool: Pool, experience: Experience) -> None:
        self._models, self.pool, self._experience = models, pool, experience
        self._compiler = pool.programs.compiler
        self._model = on_device(Argument.split(engine_model(models)))
        pool.wake(self._model, Argument.split(usual_drafter(models)))
        self._groups: dict[BatchKey, tuple[Launcher, Speculator | None]] = {}
        self._families = np.arange(pool.layout.rows, dtype=np.int64)  # each row's prompt, hashed
        self._finished_at, self._waited = 0.0, self._compiler.waited
        experience.tuner.begin_job()

    def launch(self, plan: StepPlan, drain: Callable[[], None]) -> LaunchedStep:
        """Queues a step, and doesn't wait for it. `drain` records those that are in flight."""
        launcher, speculator = self._group_for(plan.key)
        group, newcomers = launcher.group, [join.request for join in plan.joins]
        group.admit(newcomers, plan.started)
        if newcomers and not self.pool.programs.has_rehearsed:
            self._compile_ahead(launcher, plan)
        first_runs = self._compiler.first_runs
        for join in plan.joins:
            self.pool.join(join)
            self._families[join.request.row] = join.request.prompt_hash
        self.pool.write_tables(plan.repaged)

        drafts = Drafts.none(plan.decoding, group.most_trees, None)
        if speculator and launcher.state:
            launcher.state.current.difference_update(newcomers)
            launcher.state.current.intersection_update(plan.started)
            if plan.decoding:
                is_ready = not speculator.is_tuned or self._can_draft(launcher, plan)
                drafts = speculator.draft(plan, self._families, is_ready, drain)

        began, launched = self._compiler.clock(), []
        learns = drafts.has_drafted and (drafts.shape is None or drafts.shape.nodes > 1)
        pack = segments.packed(
            drafts.blocks, plan.chunks, self.pool.layout.scorer, group.most_trees
        )
        for contents, blocks in pack:
            shape = contents.shape(self.pool.layout.scorer)
            launched.append(launcher.launch(contents, shape, drafts, blocks * learns))
            launched[-1].start_fetching()
        for request in newcomers:
            request.began_at = request.began_at or began
        is_disturbed = self._compiler.first_runs > first_runs or bool(self._compiler.compiling)
        return LaunchedStep(
            plan, launched, drafts, group.sources, began, is_disturbed, group.features.grammar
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

    def warm_up(self, examples: Sequence[EngineRequest]) -> None:
        """Compiles all that any number of such requests could need."""
        layout, rehearsal = self.pool.layout, Rehearsal()
        counts = range(1, layout.rows + 1)
        by_count = {tuple(layout.scorer.shapes_for(count)) for count in counts}
        shapes = sorted(set().union(*by_count))
        for example in examples:
            if example.is_scored:
                hollow = self._new_group(example.key)[0].hollow(rehearsal)
                chunk = segments.Chunk(example, 0, example.length - 1)
                hollow.launch(
                    PassContents([], [], [chunk]), layout.scorer.shape_for([], 1), Drafts([]), []
                )
                continue
            launcher, _ = self._new_group(example.key)
            launcher.group.admit([example], [example])
            hollow = launcher.hollow(rehearsal)
            hollow.group.pool.rehearse(example, rests_too=True)
            hollow.rehearse(shapes, example, drafts=launcher.state is not None)
            if launcher.state:
                (traced := Future[list[Program]]()).set_result(rehearsal.programs)
                names = ((launcher.state.variant, own) for own in by_count)
                launcher.group.programs.prepared |= dict.fromkeys(names, traced)
        self._compiler.wait(rehearsal.programs)

    def _group_for(self, key: BatchKey) -> tuple[Launcher, Speculator | None]:
        if key not in self._groups:
            self._groups[key] = self._new_group(key)
        return self._groups[key]

    def _new_group(self, key: BatchKey) -> tuple[Launcher, Speculator | None]:
        group = Group(key, self._models, self.pool)
        if group.speculation is None:
            return Launcher(self._model, group, None), None
        speculator = Speculator(group, group.speculation, self._model, self._experience)
        return Launcher(self._model, group, speculator.state), speculator

    def _compile_ahead(self, launcher: Launcher, plan: StepPlan) -> None:
        """The largest program first, so that the others are traced while it compiles."""
        scorer, request = self.pool.layout.scorer, _stand_in(plan.joins[0].request)
        first = next(segments.packed([], plan.chunks, scorer, 1), None)
        hollow, decodes = launcher.hollow(Rehearsal()), not request.is_scored
        shapes = [first[0].shape(scorer)] if first else []
        if decodes:
            trees = min(len(plan.started), launcher.group.most_trees)
            hollow.rehearse([*shapes, scorer.shape_for([1] * trees, 0)], request, drafts=False)
        hollow.group.pool.rehearse(request, rests_too=False)
        self.pool.programs.has_rehearsed = True

    def _can_draft(self, launcher: Launcher, plan: StepPlan) -> bool:
        """Whether its programs are ready. If not, they are made while plain steps go on."""
        assert launcher.state is not None
        shapes = tuple(self.pool.layout.scorer.shapes_for(len(plan.decoding)))
        name, prepared = (launcher.state.variant, shapes), launcher.group.programs.prepared
        if name not in prepared or prepared[name].cancelled():
            if self._experience.decode_seconds < PLAIN_SECONDS:
                return False
            rehearsal, request = Rehearsal(), _stand_in(plan.decoding[0])
            hollow = launcher.hollow(rehearsal)

            def prepare() -> list[Program]:
                with plan.key.jax_settings.applied():
                    hollow.rehearse(shapes, request, drafts=True)
                return rehearsal.programs

            prepared[name] = self._compiler.in_background("the drafter", prepare)
        if not prepared[name].done():
            return False
        # If one has failed, running it will say why.
        return bool(prepared[name].exception()) or all(
            program.future.done() for program in prepared[name].result()
        )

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


def _stand_in(request: EngineRequest) -> EngineRequest:
    """For a rehearsal, which must change nothing of the real one, nor its pages or its parser."""
    stand_in = copy.copy(request)
    stand_in.page_table, stand_in.parser = None, None
    return stand_in
