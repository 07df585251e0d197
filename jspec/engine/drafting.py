"""Decides whether a step drafts, and how many nodes each request gets."""

import dataclasses
import logging
from collections.abc import Callable, Sequence

import jax
import numpy as np

from jspec import _device, _memory
from jspec._program import Argument
from jspec.decode.proposal import Proposal
from jspec.drafters.combined import members
from jspec.drafters.network_drafter import NetworkDrafter
from jspec.drafters.protocol import observer_of, reads_cache
from jspec.engine import constraints
from jspec.engine.draft_programs import DraftOptions
from jspec.engine.draft_state import Block, DraftState, SharedMemory
from jspec.engine.estimates import Shape
from jspec.engine.group import Group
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


@dataclasses.dataclass
class Drafts:
    """What a step is to score.

    Attributes:
        blocks: the requests that drafted together, with the nodes of each one's tree.
        shape: for the tuner, or None if that had no say.
        has_drafted: whether the drafter ran, even if none of its drafts is to be scored.
        on_host: the trees, if a grammar needed them there.
        seconds: that drafting took, if the host waited for it.
    """

    blocks: list[tuple[Block, list[int]]]
    shape: Shape | None = None
    has_drafted: bool = False
    on_host: Proposal | None = None
    seconds: float = 0.0
    resume_seconds: float = 0.0

    @classmethod
    def none(cls, decoding: Sequence[EngineRequest], size: int, shape: Shape | None) -> "Drafts":
        runs = (decoding[first : first + size] for first in range(0, len(decoding), size))
        return cls([(run, [1] * len(run)) for run in runs], shape)


class Speculator:
    """
    Attributes:
        is_tuned: whether the clock has a say. Processes have different ones, and must all agree.
    """

    def __init__(
        self, group: Group, speculation: Speculation, model: Argument, experience: Experience
    ) -> None:
        self._group, self._speculation, self._experience = group, speculation, experience
        self._clock = group.programs.compiler.clock
        self.is_tuned = speculation.tune and jax.process_count() == 1
        options = DraftOptions(group.pool.layout, self._block_size(), speculation.automatic)
        # What it learned in other calls may shape only the speed, never the output.
        memory = SharedMemory() if group.key.drafts_shape_output else experience.memory
        self.state = DraftState(group, model, options, memory)

        drafters = members(speculation.drafter)
        self._is_free = speculation.automatic and not any(
            isinstance(one, NetworkDrafter) for one in drafters
        )
        # A head never falls behind, nor does a drafter that reads the target's cache.
        lagging = _memory.size_of([one for one in drafters if not reads_cache(one)])
        lagging -= _memory.size_of(observer_of(speculation.drafter))
        self._share_of_target = max(lagging, 0) / max(_memory.size_of(model), 1)

    def draft(
        self, plan: StepPlan, families: np.ndarray, is_ready: bool, drain: Callable[[], None]
    ) -> Drafts:
        """`drain` waits for the steps in flight, so that drafting can be timed by itself."""
        decoding, shapes = plan.decoding, self._shapes(len(plan.decoding))
        choice = self._choose(plan, shapes) if is_ready else Choice(shapes[0])
        # Where loops are cheap the device is the host's own, and waiting for it costs nothing.
        looks = _device.plan().cheap_loops or bool(self._speculation.scheduler)
        looks |= self._group.features.grammar
        revises = looks and self.is_tuned and not choice.firm and self._speculation.automatic
        drafts = Drafts.none(decoding, self._group.most_trees, choice.shape)
        if choice.shape.nodes > 1 or (revises and self._is_free and len(shapes) > 1):
            if looks:
                drain()
            drafts = self._drafted(decoding, families, choice.shape, shapes * revises, looks)

        if drafts.shape and drafts.shape.nodes > 1:
            self._experience.note_step(None)
        else:
            self.state.current.clear()
            self._experience.note_step(self._why_plain(len(decoding), shapes, is_ready))
        return drafts if self.is_tuned else dataclasses.replace(drafts, shape=None)

    def _drafted(
        self,
        decoding: Sequence[EngineRequest],
        families: np.ndarray,
        shape: Shape,
        alternatives: list[Shape],
        looks: bool,
    ) -> Drafts:
        group, size, began = self._group, self.state.options.block_size, self._clock()
        by_index: dict[int, list[EngineRequest]] = {}
        for request in decoding:
            by_index.setdefault(request.row // size, []).append(request)
        blocks = list(by_index.values())
        for block in blocks:
            self.state.catch_up(block)
        if looks:
            self.state.wait()
        caught_up = self._clock()
        found = [self.state.draft(block, families, shape.nodes) for block in blocks]
        drafts = Drafts([], shape, True, resume_seconds=caught_up - began)

        ordered = [request for block in blocks for request in block]
        if not looks:
            counts = self._shared_equally(len(ordered), shape)
        else:
            each = zip(blocks, jax.device_get(found), strict=True)
            path_probs = np.concatenate([x[[one.row % size for one in own]] for own, x in each])
            if group.features.grammar:
                drafts.on_host, path_probs = self._held_to_grammars(ordered)
            if alternatives:
                # A drafter with a state must learn what became of its draft.
                sizes = [one for one in alternatives if one.nodes > 1 or self._is_free]
                drafts.shape = shape = self._experience.tuner.revise(
                    sizes, path_probs.clip(0).mean(0)
                )
            counts = self._likeliest(path_probs, shape)
            drafts.seconds = self._clock() - caught_up
        nodes = iter(counts)
        drafts.blocks = [(block, [next(nodes) for _ in block]) for block in blocks]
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
        plan, tokens = _device.plan(), self._group.pool.layout.scorer.pass_tokens
        most = min(self._group.nodes, tokens)
        if plan.pays_for_padding:
            sizes = {most, *(2**n for n in range(most.bit_length()))}
            sizes = {size for size in sizes if size <= 2 or requests * size <= 4 * plan.free_tokens}
        else:
            sizes = {1, min(-(-tokens // requests), most)}
        unit = 1 << (requests // _EXACT_ROWS).bit_length()
        return [Shape(requests // unit * unit, size) for size in sorted(sizes)]

    def _budget(self, requests: int, shape: Shape) -> int:
        """The nodes of all trees together. Drafts get only the room that a pass has anyway."""
        plan, tokens = _device.plan(), self._group.pool.layout.scorer.pass_tokens
        is_unbounded = plan.pays_for_padding or self._has_fixed_size
        wanted = requests * shape.nodes
        return wanted if is_unbounded else min(wanted, max(tokens, requests))

    def _shared_equally(self, requests: int, shape: Shape) -> list[int]:
        each, more = divmod(self._budget(requests, shape), requests)
        return [each + (place < more) for place in range(requests)]

    def _likeliest(self, path_probs: np.ndarray, shape: Shape) -> list[int]:
        """Nodes go to the best guesses of any request. `path_probs` are -1 at padding."""
        path_probs = path_probs[:, : self._group.pool.layout.scorer.pass_tokens]
        # Each entry becomes the best from there on, so that a tree's leading nodes are chosen.
        ranks = np.maximum.accumulate(path_probs[:, ::-1], axis=1)[:, ::-1].copy()
        ranks[:, 0] = 2.0
        chosen = np.argsort(-ranks, axis=None, kind="stable")[: self._budget(len(ranks), shape)]
        chosen = chosen[ranks.ravel()[chosen] >= 0]
        return np.bincount(chosen // ranks.shape[1], minlength=len(ranks)).tolist()

    @property
    def _has_fixed_size(self) -> bool:
        return not (self.is_tuned or self._speculation.automatic)

    def _block_size(self) -> int:
        """A block's trees fit in one pass, and so does each pass of its draft network."""
        if _device.plan().pays_for_padding:
            return 1
        widths = [
            one.width
            for one in members(self._speculation.drafter)
            if isinstance(one, NetworkDrafter)
        ]
        tokens_a_row = self._group.nodes if self._has_fixed_size else max(widths, default=1)
        fitting = self._group.pool.layout.scorer.pass_tokens // tokens_a_row
        return max(min(fitting, self._group.most_trees), 1)

    def _resume_seconds(self, decoding: Sequence[EngineRequest]) -> float:
        """A guess, from the pace at which the target prefilled these prompts."""
        if not self._share_of_target or not (stale := set(decoding) - self.state.current):
            return 0.0
        chunk = _device.plan().prefill_chunk
        missed = sum(max(request.length - request.drafted, chunk) for request in stale)
        seconds = sum(request.timings.prefill_seconds for request in decoding)
        read = sum(len(request.prompt) - (request.cached_tokens or 0) for request in decoding)
        return self._share_of_target * missed * seconds / max(read, chunk)

    def _why_plain(self, requests: int, shapes: list[Shape], is_ready: bool) -> str:
        if not is_ready:
            return "the drafter's programs are not compiled yet; warmup compiles them"
        if len(shapes) == 1 or not self.is_tuned:
            return f"{requests} rows leave the device no room for drafts"
        return f"plain steps have been faster at a batch size of {shapes[0].rows}"
