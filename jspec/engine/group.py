"""The running requests that have one key: their settings and drafts, and how they are verified."""

import copy
import functools
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec import _device
from jspec._program import Argument
from jspec.decode.proposal import Proposal
from jspec.engine.compile import Rehearsal, Run, shape_of
from jspec.engine.pool import Pool
from jspec.engine.request import BatchKey, EngineRequest, Features
from jspec.engine.rows import RowSettings
from jspec.engine.segments import lay_out
from jspec.engine.speculation import GRAMMAR, drafter_names
from jspec.engine.verify import Judged, Report, VerifyOptions, verify
from jspec.engine.weights import Models
from jspec.models.observed import unobserved
from jspec.models.packed import PackedInputs
from jspec.models.protocol import can_branch, with_bans
from jspec.tree import NO_NODE, ROOT, ResolvedTree

T = TypeVar("T")


class Group:
    """
    Attributes:
        speculation: for its rule.
        sources: the names of those that drafts may come from.
        trees: the latest drafts of each row. A plain step reads only their roots.
        most_trees: in a pass.
        run: runs a program that depends on its drafter, rule or processors.
    """

    def __init__(self, key: BatchKey, models: Models, pool: Pool) -> None:
        self.key, self.pool, target = key, pool, models.target
        self.speculation = models.speculation_for(key.rule)
        drafter = self.speculation.drafter if self.speculation else None
        self.vocab_size, self._max_length = target.vocab_size, target.max_length
        self.branching, self.sources = can_branch(target), [*drafter_names(drafter), GRAMMAR]
        self.drafter, self.rule = on_device((Argument.split(drafter), Argument.split(key.rule)))
        self.processors = on_device(with_bans(key.processors, unobserved(target)))
        self.programs = pool.programs.compiler.programs_for(
            (self.drafter, self.rule, self.processors), pool.programs
        )
        self.run: Run = self.programs.run

        depth = min(drafter.depth, drafter.nodes - 1) if drafter else 0
        self.nodes = drafter.nodes if drafter and self.branching else depth + 1
        self.trees = _only_roots(pool.layout.rows, self.nodes, depth + 1)
        if drafter and key.rule.reads_draft_logits:
            shape = (pool.layout.rows, self.nodes, self.vocab_size)
            self.trees = self.trees.replace(logits=jnp.zeros(shape, jnp.float32))
        self.most_trees = min(pool.layout.segments, pool.layout.scorer.most_trees)
        if key.drafts_shape_output:  # each tree is verified at its full size
            self.most_trees = min(self.most_trees, pool.layout.scorer.pass_tokens // self.nodes)

        # Where branches are cheap, one program serves any sampling settings.
        self._least_features = Features(filters=_device.plan().cheap_loops)
        self.features, self._members = self._least_features, 0
        self._on_host = RowSettings.empty(pool.layout.rows, self.features)
        self.settings = self._on_host

    def admit(self, newcomers: list[EngineRequest], started: list[EngineRequest]) -> None:
        """Features that nobody needs any more stay, unless there is a program without them."""
        if newcomers or len(started) != self._members:
            self._members = len(started)
            wanted = functools.reduce(Features.__or__, {one.features for one in started})
            wanted |= self._least_features._replace(logprobs=wanted.logprobs)
            is_enough = self.features | wanted == self.features and self._can_verify(self.features)
            if wanted != self.features and (self._can_verify(wanted) or not is_enough):
                self.features, newcomers = wanted, started
                self._on_host = RowSettings.empty(self.pool.layout.rows, wanted)
        for request in newcomers:
            self._on_host.write(request)
        if newcomers:
            self.settings = self._on_host.sent()

    def with_and_without_filters(self) -> list[Features]:
        """No sampling setting may compile anything later, so both are compiled together."""
        either = {self.features.filters, self._least_features.filters, True}
        return [self.features._replace(filters=filters) for filters in sorted(either)]

    def lay_out(self, segments: np.ndarray) -> PackedInputs:
        layout = self.pool.layout
        sizes = {"size": layout.scorer.pass_tokens, "recent": layout.recent}
        arguments = self.pool.rows, self.trees, segments
        return self.run(lay_out, (), *arguments, **sizes, vocab_size=self.vocab_size)

    def verify(
        self, segments: np.ndarray, inputs: PackedInputs, logits: Array, bits: np.ndarray | None
    ) -> tuple[Array, Report, Judged]:
        pool = self.pool
        options = VerifyOptions(
            self.features, self._max_length, self.most_trees, pool.layout.sampler
        )
        pool.rows, kept, report, judged = self.run(
            verify,
            self.features,
            *(pool.rows, self.settings, self.trees, segments, inputs, logits),
            *(self.rule, self.processors, bits),
            options=options,
        )
        return kept, report, judged

    def hollow(self, pool: Pool, rehearsal: Rehearsal) -> "Group":
        """As `Pool.hollow`."""
        hollow = copy.copy(self)
        hollow.pool, hollow.run = pool, rehearsal.of(self.programs)
        hollow.trees, hollow.drafter = jax.tree.map(shape_of, (self.trees, self.drafter))
        return hollow

    def _can_verify(self, features: Features) -> bool:
        return self.programs.find(verify, features) is not None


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
