"""The running requests that have one key: their settings and drafts, and the passes they take."""

import functools
from collections.abc import Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.typing import ArrayLike

from jspec._internal import _device, _mesh
from jspec._internal._program import Argument
from jspec.decode.proposal import Proposal
from jspec.drafters.calibration import Evidence
from jspec.engine import constraints
from jspec.engine.drafts.sharing import share_out
from jspec.engine.drafts.speculation import drafter_names
from jspec.engine.kv.pool import Pool
from jspec.engine.kv.rows import RowSettings
from jspec.engine.launched import LaunchedPass, StepDrafts
from jspec.engine.models import Models
from jspec.engine.passes.score_request import launch_scoring
from jspec.engine.passes.scorer import LaidOutPass, PassShape, forward, keep, observe
from jspec.engine.passes.segments import PassContents, lay_out
from jspec.engine.passes.verify import VerifyOptions, verify
from jspec.engine.request import BatchKey, EngineRequest, Features
from jspec.models.observed import unobserved
from jspec.models.protocol import can_branch, with_bans
from jspec.text.results import GRAMMAR
from jspec.tree import NO_NODE, ROOT, ResolvedTree

T = TypeVar("T")


class RequestGroup:
    """The running requests that have one `BatchKey`. It launches their passes.

    `model` is the target as the engine runs it.

    Attributes:
        speculation: for its rule.
        sources: the names of those that drafts may come from.
        programs: those that depend on its drafter, rule or processors.
        trees: the latest drafts of each row. A plain step reads only their roots.
        most_trees: in a pass.
        is_bound: whether a constraint binds the latest step, which needs the text on the host.
    """

    def __init__(self, key: BatchKey, models: Models, model: Argument, pool: Pool) -> None:
        self.key, self.model, self.pool = key, model, pool
        target, layout = models.target, pool.layout
        self.speculation = models.speculation_for(key.rule)
        drafter = self.speculation.drafter if self.speculation else None
        self.vocab_size, self._max_length = target.vocab_size, target.max_length
        self.branching, self.sources = can_branch(target), [*drafter_names(drafter), GRAMMAR]
        self.drafter, self.rule = on_device((Argument.split(drafter), key.rule))
        self.processors = on_device(with_bans(key.processors, unobserved(target)))
        self.programs = pool.programs.narrowed((self.drafter, self.rule, self.processors))

        nodes, depth = layout.tree_limits(drafter) if drafter else (1, 0)
        self.nodes = nodes if self.branching else depth + 1
        self.trees = _only_roots(layout.rows, self.nodes, depth + 1)
        if drafter and key.rule.reads_draft_logits:
            shape = (layout.rows, self.nodes, self.vocab_size)
            self.trees = self.trees.replace(logits=_mesh.blank_logits(shape, pool.rows.lengths))
        if drafter and not key.drafts_shape_output:
            self.trees = self.trees.replace(
                evidence=on_device(Evidence.none(layout.rows, self.nodes))
            )
        self.most_trees = min(layout.segments, layout.scorer.most_trees)
        if key.drafts_shape_output:  # each tree is verified at its full size
            self.most_trees = min(self.most_trees, layout.scorer.pass_tokens // self.nodes)

        # Where branches are cheap, one program serves any sampling settings.
        self._least_features = Features(filters=_device.plan().cheap_loops)
        self.features, self._members, self.is_bound = self._least_features, 0, False
        self.settings = self._on_host = RowSettings.empty(layout.rows, self.features)

    def admit(self, newcomers: list[EngineRequest], started: list[EngineRequest]) -> None:
        """Features that nobody needs any more stay, unless there is a program without them."""
        newcomers = newcomers if self._members else started  # who may have begun under another
        if newcomers or len(started) != self._members:
            self._members = len(started)
            wanted = functools.reduce(Features.__or__, {one.features for one in started})
            wanted |= self._least_features._replace(logprobs=wanted.logprobs)
            is_compiled = functools.partial(self.programs.has, verify)
            is_enough = self.features | wanted == self.features and is_compiled(self.features)
            if wanted != self.features and (is_compiled(wanted) or not is_enough):
                self.features, newcomers = wanted, started
                self._on_host = RowSettings.empty(self.pool.layout.rows, wanted)
        for request in newcomers:
            self._on_host.write(request)
        if newcomers:
            self.settings = self._on_host.sent()

    def bind(self, decoding: Sequence[EngineRequest]) -> None:
        longest_path = self.trees.tree.longest_path
        self.is_bound = self.features.grammar and constraints.bind(decoding, longest_path)

    def launch(self, contents: PassContents, shape: PassShape, drafts: StepDrafts) -> LaunchedPass:
        """The programs of one pass, in their order."""
        pool, layout, run = self.pool, self.pool.layout, self.programs.run
        scorer, segments = layout.scorer, contents.segments(layout.segments)
        if drafts.are_pooled:
            segments = run(share_out, (), self.trees, segments, np.int32(shape.width or self.nodes))
        sizes = {"size": scorer.pass_tokens, "recent": layout.recent, "vocab_size": self.vocab_size}
        inputs = run(lay_out, (), pool.rows, self.trees, segments, **sizes)
        given = self.model, pool.cache, LaidOutPass(inputs, pool.rows.tables, shape)
        requests = [*contents.decoding, *(chunk.request for chunk in contents.chunks)]
        bank_shape, adapters = pool.adapters.for_pass(requests, layout.rows)
        variant = (shape, bank_shape) if adapters else shape
        pool.cache, logits, pending, routes = pool.run(
            forward, variant, *given, *adapters, scorer=scorer
        )

        launched = LaunchedPass(contents, segments, logits)
        kept: ArrayLike = np.ones(scorer.pass_tokens, bool)
        if contents.nodes:
            bits = self._free_bits if self.features.grammar else None
            if self.is_bound:
                trees = contents.decoding, contents.nodes, drafts.on_host
                bits = constraints.masks(*trees, scorer.pass_tokens, self.vocab_size)
            pool.rows, kept, launched.report, launched.judged = run(
                verify,
                self.features,
                *(pool.rows, self.settings, self.trees, segments, inputs, logits),
                *(self.rule, self.processors, bits),
                options=VerifyOptions(
                    self.features, self._max_length, self.most_trees, layout.sampler
                ),
            )
        laid = LaidOutPass(inputs, pool.rows.tables, shape)
        outcome = laid, pending, kept
        if scorer.always_keeps or max(contents.nodes, default=1) > 1:
            pool.cache = pool.run(keep, shape, self.model, pool.cache, *outcome, scorer=scorer)
        if count := scorer.note_leaves:
            own, notes = pool.cache.pages[:-count], pool.cache.pages[-count:]
            notes = pool.run(observe, shape, self.model, notes, *outcome, scorer=scorer)
            pool.cache = pool.cache.replace(pages=own + notes)
        if routes is not None:
            pool.write_routes(laid, routes, kept)
        launched.scored = launch_scoring(contents, logits, pool.run, layout.sampler)
        return launched

    @functools.cached_property
    def _free_bits(self) -> ArrayLike:
        """A mask that allows every token."""
        size = self.pool.layout.scorer.pass_tokens
        return on_device(constraints.masks([], [], None, size, self.vocab_size))


def _only_roots(rows: int, nodes: int, longest_path: int) -> Proposal:
    def filled(value: float, dtype: type = np.int32) -> np.ndarray:
        return np.full((rows, nodes), value, dtype)

    depths, mask = filled(-1), np.tile(np.eye(nodes, dtype=bool), (rows, 1, 1))
    depths[:, ROOT] = 0
    tree = ResolvedTree(filled(0), filled(NO_NODE), longest_path, depths, mask)  # type: ignore[arg-type]
    return jax.device_put(Proposal(tree, filled(0), filled(-1), filled(0, np.float32), None))  # type: ignore[arg-type]


def on_device(tree: T) -> T:
    """With any NumPy arrays sent there once, rather than at every step."""
    return jax.tree.map(lambda x: jax.device_put(x) if isinstance(x, np.ndarray) else x, tree)
