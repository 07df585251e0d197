"""Decides whether a step drafts, and how many nodes each request gets."""

import functools
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from jspec._internal import _device, _memory
from jspec.decode.proposal import Proposal
from jspec.drafters.combined import members
from jspec.drafters.network_drafter import NetworkDrafter
from jspec.drafters.protocol import Drafter, observer_of, reads_cache
from jspec.engine import constraints
from jspec.engine.drafts import sharing
from jspec.engine.drafts.draft_programs import DraftOptions
from jspec.engine.drafts.draft_runner import DrafterMemory, DraftRunner
from jspec.engine.drafts.speculation import Speculation
from jspec.engine.drafts.tuner import DraftBudget, StepSizes, Tuner
from jspec.engine.group import RequestGroup
from jspec.engine.launched import LaunchedStep, StepDrafts
from jspec.engine.request import EngineRequest
from jspec.engine.scheduler import StepPlan

logger = logging.getLogger("jspec")

_PLAIN_STEPS = 16  # in a row, before drafting counts as off
_CPU_BLOCK = 8  # rows
_CPU_BLOCK_DEPTH = 7  # since so many rows leave a CPU little room for drafts


class Experience:
    """What the engine has learned about drafting, from job to job.

    Attributes:
        decode_seconds: that it has spent on steps, by the size of block that would draft for them.
        off_because: why the latest steps had no drafts, or None.
    """

    def __init__(self, speculation: Speculation | None) -> None:
        drafters = members(speculation.drafter if speculation else None)
        self.tuner = Tuner(any(isinstance(one, NetworkDrafter) for one in drafters))
        self.memory, self.decode_seconds = DrafterMemory(), defaultdict[int, float](float)
        self.off_because = None if speculation else "the LLM has no drafter"
        self._plain_steps = _PLAIN_STEPS

    def note_step(self, why_plain: str | None) -> None:
        self._plain_steps = self._plain_steps + 1 if why_plain else 0
        reason = why_plain if self._plain_steps >= _PLAIN_STEPS else None
        if reason != self.off_because:
            logger.info("drafting is %s", f"off: {reason}" if reason else "on")
        self.off_because = reason


class DraftPlanner:
    """Plans one group's drafts, and has a `DraftRunner` make them.

    Attributes:
        is_tuned: whether the clock has a say. Processes have different ones, and must all agree.
        runners: one for each size of block that it drafts in.
        runner: the one in use.
    """

    def __init__(
        self, group: RequestGroup, speculation: Speculation, experience: Experience
    ) -> None:
        self._group, self._speculation, self._experience = group, speculation, experience
        self._clock = group.programs.compiler.clock
        self._tokens = group.pool.layout.scorer.pass_tokens
        self.is_tuned = speculation.tune and jax.process_count() == 1
        self._has_fixed_size = not (self.is_tuned or speculation.automatic)
        drafters = members(speculation.drafter)
        self._sizes = sharing.step_sizes(group.pool.layout)
        # What it learned in other calls may shape only the speed, never the output.
        memory = DrafterMemory() if group.key.drafts_shape_output else experience.memory
        self.runners = [DraftRunner(group, each, memory) for each in self._options(drafters)]
        self.runner = self.runners[0]

        # A head never falls behind, nor does a drafter that reads the target's cache.
        lagging = _memory.size_of([one for one in drafters if not reads_cache(one)])
        lagging -= _memory.size_of(observer_of(speculation.drafter))
        self._share_of_target = max(lagging, 0) / max(_memory.size_of(group.model), 1)

    def begin_step(self, plan: StepPlan) -> None:
        """Picks the runner whose blocks serve these requests soonest."""
        before, self.runner = (
            self.runner,
            min(self.runners, key=lambda x: x.work_for(plan.decoding)),
        )
        if self.runner is not before:
            before.current.clear()
        self.runner.current &= set(plan.started).difference(join.request for join in plan.joins)

    def draft(self, plan: StepPlan, is_ready: bool, drain: Callable[[], None]) -> StepDrafts:
        """`drain` waits for the steps in flight, so that drafting can be timed by itself."""
        rows = len(plan.decoding)
        sizes = StepSizes(*(each[: rows * self._group.nodes] for each in self._sizes))
        if is_ready and (budget := self._budget(plan, sizes)):
            self._experience.note_step(None)
            return self._drafted(plan.decoding, budget, sizes, drain)
        self.runner.current.clear()
        self._experience.note_step(self._why_plain(rows, is_ready))
        return StepDrafts()

    def record(self, step: LaunchedStep, seconds: float) -> None:
        """Once it has been fetched."""
        if self.is_tuned and step.plan.decoding:
            self._experience.tuner.record(self._sizes, step.summary(seconds))

    def _options(self, drafters: Sequence[Drafter]) -> Iterator[DraftOptions]:
        group = self._group
        options = functools.partial(DraftOptions, group.pool.layout, self._speculation.automatic)
        networks = [one for one in drafters if isinstance(one, NetworkDrafter)]
        if not _device.plan().pays_for_padding:
            # A pass of a block's network is no larger than the target's.
            width = max((one.width for one in networks), default=1)
            fitting = self._tokens // (group.nodes if self._has_fixed_size else width)
            yield options(max(min(fitting, group.most_trees), 1))
            return
        yield options(1)
        # Cheap drafters spend most of a row's time on calls and small ops, which a block shares.
        is_cheap = self._speculation.automatic and all(map(observer_of, networks))
        if self.is_tuned and is_cheap and group.most_trees >= _CPU_BLOCK // 2:
            yield options(_CPU_BLOCK, _CPU_BLOCK_DEPTH)

    def _budget(self, plan: StepPlan, sizes: StepSizes) -> DraftBudget | None:
        rows = len(plan.decoding)
        if self.is_tuned:
            resume_seconds = self._resume_seconds(plan.decoding)
            job = plan.steps_left, resume_seconds, self.runner.work_for(plan.decoding)
            return self._experience.tuner.choose(rows, sizes, *job)
        if self._has_fixed_size:
            return DraftBudget(rows * self._group.nodes)
        device = _device.plan()
        free = device.free_tokens if device.pays_for_padding else self._tokens
        return DraftBudget(min(free, len(sizes.work))) if free > rows else None

    def _drafted(
        self,
        decoding: Sequence[EngineRequest],
        budget: DraftBudget,
        sizes: StepSizes,
        drain: Callable[[], None],
    ) -> StepDrafts:
        # Where loops are cheap the device is the host's own, and waiting for it costs nothing.
        must_wait = bool(self._speculation.scheduler) or self._group.is_bound
        if waits := must_wait or _device.plan().cheap_loops:
            drain()
        began, ordered = self._clock(), sorted(decoding, key=lambda request: request.row)
        blocks = self.runner.blocks_of(ordered)
        for block in blocks:
            self.runner.catch_up(block)
        if waits:
            self.runner.wait()
        caught_up = self._clock()
        wanted = (
            min(budget.tokens - len(ordered) + 1, self._group.nodes) if budget.is_firm else None
        )
        found = [self.runner.draft(block, wanted, budget) for block in blocks]
        # A fixed size may decide the output, so nothing about such a block may be done twice.
        together = blocks if self._has_fixed_size else [[request] for request in ordered]
        drafts = StepDrafts(together, self.runner.work_for(ordered))
        if waits:
            path_probs = self.runner.by_request(blocks, found)
            if self._group.is_bound:
                drafts.on_host, path_probs = self._held_to_grammars(ordered)
            nodes = self._likeliest(path_probs, budget, sizes)
            drafts.seconds, drafts.resume_seconds = self._clock() - caught_up, caught_up - began
            self._experience.tuner.record_resume(drafts.resume_seconds)
        elif self._has_fixed_size:
            nodes = [self._group.nodes] * len(ordered)
        else:
            nodes = sharing.evenly(len(ordered), budget.tokens, self._tokens, self._group.nodes)
            drafts.are_pooled = True
        drafts.nodes = dict(zip(ordered, nodes, strict=True))
        return drafts

    def _likeliest(
        self, path_probs: np.ndarray, budget: DraftBudget, sizes: StepSizes
    ) -> list[int]:
        """`path_probs` are -1 at padding."""
        # Each entry becomes the best from there on, so that a tree's leading nodes are chosen.
        falling = np.maximum.accumulate(path_probs[:, ::-1], axis=1)[:, ::-1]
        tokens = budget.tokens if budget.is_firm else self._experience.tuner.revise(sizes, falling)
        return sharing.likeliest(falling, min(tokens, (falling >= 0).sum())).tolist()

    def _held_to_grammars(self, requests: list[EngineRequest]) -> tuple[Proposal, np.ndarray]:
        group = self._group
        trees = jax.tree.map(np.array, group.trees.replace(logits=None))
        # Other rules may need the tree as it was drawn. Its forbidden drafts are merely rejected.
        if not group.key.drafts_shape_output:
            source = len(members(self._speculation.drafter))
            constraints.fit(trees, requests, source, group.branching)
            group.trees = jax.device_put(jax.tree.map(np.copy, trees))
        path_probs = np.where(trees.tree.depths() >= 0, trees.path_probs, -1)
        return trees, path_probs[[request.row for request in requests]]

    def _resume_seconds(self, decoding: Sequence[EngineRequest]) -> float:
        """A guess, from the pace at which the target prefilled these prompts."""
        if not self._share_of_target or not (stale := set(decoding) - self.runner.current):
            return 0.0
        chunk = _device.plan().prefill_chunk
        missed = sum(max(request.length - request.drafted, chunk) for request in stale)
        seconds = sum(request.timings.prefill_seconds for request in decoding)
        read = sum(len(request.prompt) - (request.cached_tokens or 0) for request in decoding)
        return self._share_of_target * missed * seconds / max(read, chunk)

    def _why_plain(self, rows: int, is_ready: bool) -> str:
        if not is_ready:
            return "the drafter's programs are not compiled yet; warmup compiles them"
        if not self.is_tuned:
            return f"{rows} rows leave the device no room for drafts"
        return "plain steps have been faster"
