"""Decides whether a step drafts, and how many nodes each request gets."""

import dataclasses
import itertools
import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jspec import _device, _memory
from jspec.decode.proposal import Proposal
from jspec.drafters.combined import members
from jspec.drafters.network_drafter import NetworkDrafter
from jspec.drafters.protocol import observer_of, reads_cache
from jspec.engine import constraints
from jspec.engine.draft_programs import DraftOptions
from jspec.engine.draft_state import DraftState, SharedMemory
from jspec.engine.estimates import Shape
from jspec.engine.group import Group
from jspec.engine.launched import Drafts
from jspec.engine.request import EngineRequest
from jspec.engine.scheduler import StepPlan
from jspec.engine.speculation import Speculation
from jspec.engine.tuner import Choice, Tuner

logger = logging.getLogger("jspec")

_PLAIN_STEPS = 16  # in a row, before drafting counts as off
_EXACT_ROWS = 16  # beyond this, the tuner takes similar numbers of rows for one


class Experience:
    """What the engine has learned about drafting, from job to job.

    Attributes:
        decode_seconds: that it has spent on steps.
        off_because: why the latest steps had no drafts, or None.
    """

    def __init__(self, speculation: Speculation | None) -> None:
        drafters = members(speculation.drafter if speculation else None)
        self.tuner = Tuner(any(isinstance(one, NetworkDrafter) for one in drafters))
        self.memory, self.decode_seconds = SharedMemory(), 0.0
        self.off_because = None if speculation else "the LLM has no drafter"
        self._plain_steps = _PLAIN_STEPS

    def note_step(self, why_plain: str | None) -> None:
        self._plain_steps = self._plain_steps + 1 if why_plain else 0
        reason = why_plain if self._plain_steps >= _PLAIN_STEPS else None
        if reason != self.off_because:
            logger.info("drafting is %s", f"off: {reason}" if reason else "on")
        self.off_because = reason


class Speculator:
    """Drafts for one group.

    Attributes:
        is_tuned: whether the clock has a say. Processes have different ones, and must all agree.
    """

    def __init__(self, group: Group, speculation: Speculation, experience: Experience) -> None:
        self._group, self._speculation, self._experience = group, speculation, experience
        self._clock, self._tokens = (
            group.programs.compiler.clock,
            group.pool.layout.scorer.pass_tokens,
        )
        self.is_tuned = speculation.tune and jax.process_count() == 1
        self._has_fixed_size = not (self.is_tuned or speculation.automatic)
        drafters = members(speculation.drafter)
        widths = [one.width for one in drafters if isinstance(one, NetworkDrafter)]
        self._is_free = speculation.automatic and not widths
        # A block's trees fit in one pass, and so does each pass of its draft network.
        fitting = self._tokens // (group.nodes if self._has_fixed_size else max(widths, default=1))
        block_size = (
            1 if _device.plan().pays_for_padding else max(min(fitting, group.most_trees), 1)
        )
        options = DraftOptions(group.pool.layout, block_size, speculation.automatic)
        # What it learned in other calls may shape only the speed, never the output.
        memory = SharedMemory() if group.key.drafts_shape_output else experience.memory
        self.state = DraftState(group, options, memory)

        # A head never falls behind, nor does a drafter that reads the target's cache.
        lagging = _memory.size_of([one for one in drafters if not reads_cache(one)])
        lagging -= _memory.size_of(observer_of(speculation.drafter))
        self._share_of_target = max(lagging, 0) / max(_memory.size_of(group.model), 1)

    def draft(self, plan: StepPlan, is_ready: bool, drain: Callable[[], None]) -> Drafts:
        """`drain` waits for the steps in flight, so that drafting can be timed by itself."""
        decoding, shapes = plan.decoding, self._shapes(len(plan.decoding))
        shape, is_firm = self._choose(plan, shapes) if is_ready else Choice(shapes[0])
        # Where loops are cheap the device is the host's own, and waiting for it costs nothing.
        looks = _device.plan().cheap_loops or bool(self._speculation.scheduler)
        looks |= self._group.features.grammar
        revises = looks and self._speculation.automatic and not is_firm and len(shapes) > 1
        if shape.nodes > 1 or (revises and self._is_free):
            if looks:
                drain()
            drafts = self._drafted(decoding, shape, shapes if revises else (), looks)
        else:
            drafts = Drafts(shape)
            self.state.current.clear()
        is_plain = drafts.shape == shapes[0]
        self._experience.note_step(self._why_plain(shapes, is_ready) if is_plain else None)
        return drafts if self.is_tuned else dataclasses.replace(drafts, shape=None)

    def _drafted(
        self, decoding: Sequence[EngineRequest], shape: Shape, others: Sequence[Shape], looks: bool
    ) -> Drafts:
        """If it `looks` at the drafts, one of the `others` may turn out to suit them better."""
        size, began = self.state.options.block_size, self._clock()
        ordered = sorted(decoding, key=lambda request: request.row)
        blocks = [list(own) for _, own in itertools.groupby(ordered, lambda one: one.row // size)]
        for block in blocks:
            self.state.catch_up(block)
        if looks:
            self.state.wait()
        caught_up = self._clock()
        found = [self.state.draft(block, shape.nodes) for block in blocks]
        drafts = Drafts(shape, blocks, resume_seconds=caught_up - began)
        if looks:
            each = zip(blocks, jax.device_get(found), strict=True)
            path_probs = np.concatenate([x[[one.row % size for one in own]] for own, x in each])
            if self._group.features.grammar:
                drafts.on_host, path_probs = self._held_to_grammars(ordered)
            if others:
                drafts.shape = shape = self._experience.tuner.revise(
                    others, path_probs.clip(0).mean(0)
                )
            drafts.seconds = self._clock() - caught_up
        else:  # all get the same share
            path_probs = np.tile(1 / np.arange(1, shape.nodes + 1), (len(ordered), 1))
        drafts.nodes = dict(zip(ordered, self._likeliest(path_probs, shape), strict=True))
        return drafts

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

    def _choose(self, plan: StepPlan, shapes: list[Shape]) -> Choice:
        if self.is_tuned:
            resume_seconds = self._resume_seconds(plan.decoding)
            return self._experience.tuner.choose(shapes, plan.steps_left, resume_seconds)
        if not self._speculation.automatic:
            return Choice(Shape(shapes[0].rows, self._group.nodes))
        if not _device.plan().pays_for_padding:
            return Choice(shapes[-1])
        free = _device.plan().free_tokens
        return Choice(max(one for one in shapes if one.nodes == 1 or one.rows * one.nodes <= free))

    def _shapes(self, requests: int) -> list[Shape]:
        """Those that could pay, from a plain step up."""
        plan, most = _device.plan(), self._group.nodes
        if plan.pays_for_padding:
            sizes = {most, *(2**n for n in range(most.bit_length()))}
            sizes = {size for size in sizes if size <= 2 or requests * size <= 4 * plan.free_tokens}
        else:
            sizes = {1, min(-(-self._tokens // requests), most)}
        unit = 1 << (requests // _EXACT_ROWS).bit_length()
        return [Shape(requests // unit * unit, size) for size in sorted(sizes)]

    def _likeliest(self, path_probs: np.ndarray, shape: Shape) -> list[int]:
        """Nodes go to the best guesses of any request. `path_probs` are -1 at padding."""
        budget = len(path_probs) * shape.nodes
        if not (_device.plan().pays_for_padding or self._has_fixed_size):
            budget = min(budget, max(self._tokens, len(path_probs)))  # what a pass has anyway
        # Each entry becomes the best from there on, so that a tree's leading nodes are chosen.
        ranks = np.maximum.accumulate(path_probs[:, ::-1], axis=1)[:, ::-1].copy()
        ranks[:, 0] = 2.0
        chosen = np.argsort(-ranks, axis=None, kind="stable")[:budget]
        chosen = chosen[ranks.ravel()[chosen] >= 0]
        return np.bincount(chosen // ranks.shape[1], minlength=len(ranks)).tolist()

    def _resume_seconds(self, decoding: Sequence[EngineRequest]) -> float:
        """A guess, from the pace at which the target prefilled these prompts."""
        if not self._share_of_target or not (stale := set(decoding) - self.state.current):
            return 0.0
        chunk = _device.plan().prefill_chunk
        missed = sum(max(request.length - request.drafted, chunk) for request in stale)
        seconds = sum(request.timings.prefill_seconds for request in decoding)
        read = sum(len(request.prompt) - (request.cached_tokens or 0) for request in decoding)
        return self._share_of_target * missed * seconds / max(read, chunk)

    def _why_plain(self, shapes: list[Shape], is_ready: bool) -> str:
        if not is_ready:
            return "the drafter's programs are not compiled yet; warmup compiles them"
        if len(shapes) == 1 or not self.is_tuned:
            return f"{shapes[0].rows} rows leave the device no room for drafts"
        return f"plain steps have been faster at a batch size of {shapes[0].rows}"
