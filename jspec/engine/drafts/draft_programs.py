"""The drafter's programs. Each takes one block: G neighbouring rows that draft together.

Between programs a block's state is apart from the drafter's `Shared` memory, which all blocks use
in turn, and from a draft model's pages, which lie in the pool.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _mesh
from jspec._internal._pytree import take
from jspec._internal._types import DrafterState, PyTree
from jspec.decode import Finish, State, stepping
from jspec.decode.proposal import Proposal
from jspec.decode.start import first_request
from jspec.decode.stepping import StepOptions
from jspec.drafters import Combined, Ngram
from jspec.drafters import protocol as drafters
from jspec.drafters.calibration import Calibration, Evidence
from jspec.drafters.combined import map_members, members
from jspec.drafters.model_network import ModelProgress
from jspec.drafters.protocol import (
    Drafter,
    Memory,
    Outcome,
    PackedLogits,
    Prices,
    Shared,
    is_shared,
)
from jspec.engine.compile import donating
from jspec.engine.drafts.history import LEAD
from jspec.engine.kv.rows import Rows, RowSettings
from jspec.engine.layout import EngineLayout
from jspec.engine.passes.paged import as_arrays
from jspec.engine.passes.scorer import KVCache, Tables
from jspec.engine.passes.segments import Segments
from jspec.engine.passes.verify import Judged
from jspec.models.attention.paged import FULL, Paged
from jspec.models.observed import NotedCache, Observers
from jspec.models.protocol import Model
from jspec.processors import Processors
from jspec.rules import Rule
from jspec.tree import MAX_NODES, NO_TOKEN
from jspec.verification import Verdict


class HeldState(NamedTuple):
    """All of the drafter's state that a program may change."""

    block: DrafterState
    memory: Memory
    pages: list[Array]


class DraftInputs(NamedTuple):
    """What all of them read."""

    rows: Rows
    settings: RowSettings
    rule: Rule

    def text(self, block: Array) -> State:
        rows, own = self.rows, self.settings.of(block)
        lengths = jnp.where(block >= 0, rows.lengths[block], 1)
        finish = jnp.where(block >= 0, rows.finish[block], Finish.LENGTH.value)
        return State(own.context(rows.tokens[block], lengths), own.budgets, finish, None, None)


@dataclasses.dataclass(frozen=True)
class DraftOptions:
    layout: EngineLayout
    is_automatic: bool
    block_size: int
    most_depth: int = MAX_NODES

    def step_options(self, drafter: Drafter) -> StepOptions:
        nodes, depth = self.layout.tree_limits(drafter)
        depth = min(depth, self.most_depth)
        return StepOptions(nodes, self.layout.scorer.backend, "raw", depth=depth)


def first_state(
    model: Model, drafter: Drafter, given: DraftInputs, *, options: DraftOptions
) -> tuple[DrafterState, Memory]:
    """For a block that has seen no text."""
    text = given.text(jnp.full(options.block_size, -1, jnp.int32))
    request = first_request(model, text, drafter, text.running, options.layout.scorer.backend)
    return _taken_apart(drafter.init(request), options)[:2]


@donating(3, 4)
def catch_up(
    model: Model,
    drafter: Drafter,
    given: DraftInputs,
    held: HeldState,
    single: DrafterState,
    row: Array,
    kept: Array,
    *,
    options: DraftOptions,
) -> tuple[HeldState, DrafterState]:
    """Reads one row's text, past its first `kept` tokens, into `single` and then into its block."""
    # The host will take its pages for filled, even if a step in flight has ended the row.
    rows = given.rows.replace(finish=jnp.full_like(given.rows.finish, Finish.RUNNING.value))
    text = given._replace(rows=rows).text(row[None])
    state = _put_together(held._replace(block=single), _tables(rows, row[None]), options)
    if held.pages:
        state = _with_progress(state, fed=kept[None])
    request = first_request(model, text, drafter, text.running, options.layout.scorer.backend)
    after = _taken_apart(drafters.catch_up(drafter, state, request, kept[None]), options)
    states = (drafters.with_memory(own, held.memory) for own in (held.block, after.block))
    block = drafters.take_row(drafter, next(states), row % options.block_size, next(states))
    return HeldState(_without_memory(block), held.memory, after.pages), after.block


@donating(3, 4)
def draft(
    model: Model,
    drafter: Drafter,
    given: DraftInputs,
    held: HeldState,
    trees: Proposal,
    cache: KVCache,
    processors: Processors,
    block: Array,
    siblings: Array,
    wanted: Array,
    prices: Prices,
    calibration: Calibration | None,
    *,
    options: DraftOptions,
) -> tuple[HeldState, Proposal, Array]:
    """Also returns the [G, N] path probabilities, with -1 at padding.

    Args:
        block: [G] its rows, with -1 for those that take no part.
        siblings: [G, M] rows with other samples of each one's prompt, or -1.
        wanted: the nodes that will probably be scored.
    """
    text, tables = given.text(block), _tables(given.rows, block)
    view = options.layout.scorer.view(model, cache, tables, block, text.context.lengths - 1)
    if isinstance(view, NotedCache) and not isinstance(drafter, Combined):
        is_last_of_several = isinstance(model.observer, Observers)  # type: ignore[attr-defined]
        view = view.replace(notes=view.notes[-1]) if is_last_of_several else view
    if options.is_automatic:
        corpus = _sibling_corpus(given.rows, text, block, siblings)
        drafter = map_members(
            lambda _, one: one.replace(corpus=corpus) if isinstance(one, Ngram) else one, drafter
        )
    state = text.replace(cache=view, drafter_state=_put_together(held, tables, options))
    how = options.step_options(drafter), wanted, prices, calibration
    state, proposal = stepping.propose(model, state, drafter, given.rule, processors, *how)
    if calibration is not None and proposal.evidence is None:  # a user's drafter began anew
        proposal = proposal.replace(evidence=Evidence.none(len(block), trees.tree.size))
    # A user's drafter may hide a `Combined`, which numbers sources that have no name here.
    proposal = proposal.replace(sources=jnp.minimum(proposal.sources, len(members(drafter)) - 1))
    if trees.logits is not None and proposal.logits is None:  # which NaN stands for
        shape = (len(block), *trees.logits.shape[1:])
        proposal = proposal.replace(logits=jnp.full(shape, jnp.nan, jnp.float32))
    proposal = proposal if trees.logits is not None else proposal.replace(logits=None)
    proposal = proposal.replace(tree=proposal.tree.replace(longest_path=trees.tree.longest_path))
    written = jnp.where(block >= 0, block, len(given.rows.lengths))
    trees = jax.tree.map(lambda old, new: old.at[written].set(new, mode="drop"), trees, proposal)
    path_probs = jnp.where(proposal.tree.depths() >= 0, proposal.path_probs, -1.0)
    mesh = _mesh.mesh_of(model)
    logits = _mesh.constrain(trees.logits, mesh, [None, None, _mesh.MODEL])
    trees, path_probs = _mesh.replicate((trees.replace(logits=None), path_probs), mesh)
    return _taken_apart(state.drafter_state, options), trees.replace(logits=logits), path_probs


@donating(3, 4)
def learn(
    model: Model,
    drafter: Drafter,
    given: DraftInputs,
    held: HeldState,
    calibration: Calibration | None,
    trees: Proposal,
    table: Array,
    logits: Array,
    judged: Judged,
    own_segments: Array,
    *,
    options: DraftOptions,
) -> tuple[HeldState, Calibration | None, Array | None]:
    """Tells a block what became of its drafts. Also returns how much its draft model has read.

    `own_segments` ([G]) are its rows' places in the pass, or -1.
    """
    segments, judged = jax.tree.map(lambda leaf: leaf[own_segments], (Segments(*table), judged))
    active = (own_segments >= 0) & judged.was_running
    block, counts = jnp.where(active, segments.rows, -1), jnp.where(active, segments.counts, 0)
    text = given.text(block)
    finish = jnp.where(active, Finish.RUNNING.value, Finish.LENGTH.value)
    text = text.replace(context=text.context.replace(lengths=judged.lengths), finish=finish)
    request, _ = stepping.request_for(
        model, text, drafter, given.rule, options.step_options(drafter)
    )

    proposal = jax.tree.map(lambda leaf: leaf[block], trees.replace(logits=None))
    tree = proposal.cut_to(jnp.maximum(counts, 1)).tree
    offsets = Segments(*table).offsets[own_segments]
    packed = PackedLogits(logits, offsets, counts, options.layout.sampler)
    by_node = logits[packed.places(tree.size)]
    outcome = Outcome(request, tree.sanitized(), proposal.origins, by_node, judged.verdict, packed)
    tables = tuple(jnp.where(active[:, None], pages[block], 0) for pages in given.rows.tables)
    state = drafter.update(_put_together(held, tables, options), outcome)
    fed = _progress(state).fed if held.pages else None
    calibration = calibration and _calibrated(calibration, proposal, judged.verdict, active)
    return _taken_apart(state, options), *_mesh.replicate((calibration, fed), _mesh.mesh_of(model))


def _calibrated(
    calibration: Calibration, proposal: Proposal, verdict: Verdict, active: Array
) -> Calibration:
    """The target's tokens judge each child of its path, whether that was scored or not."""
    tree, depths = proposal.tree, proposal.tree.depths()
    parents, tokens = take((verdict.indices, verdict.tokens), depths - 1)
    is_known = active[:, None] & (depths > 0) & (parents == tree.parents) & (tokens >= 0)
    guesses = proposal.evidence, depths, is_known, tokens == tree.tokens
    return calibration.updated(*jax.tree.map(lambda each: jax.lax.collapse(each, 0, 2), guesses))


def _tables(rows: Rows, block: Array) -> Tables:
    """A draft model writes for every row, so those that aren't running get no pages."""
    is_running = (block >= 0) & rows.running[block]
    return tuple(jnp.where(is_running[:, None], table[block], 0) for table in rows.tables)


def _sibling_corpus(rows: Rows, text: State, block: Array, siblings: Array) -> Array:
    """[G, M] the outputs of the other samples of each row's prompt, with -1 around them."""
    count = rows.earlier.shape[1] // (siblings.shape[1] + 1)  # of each sibling's last tokens
    places = rows.lengths[siblings][..., None] + jnp.arange(-count, 1)[None, None]
    first = jnp.maximum(text.context.prompt_lengths - LEAD, 0)[:, None, None]
    is_output = (siblings >= 0)[..., None] & (places >= first) & (places < places[..., -1:])
    outputs = jnp.where(is_output, rows.tokens[siblings[..., None], places], NO_TOKEN)
    return jnp.concatenate([rows.earlier[block], outputs.reshape(len(block), -1)], axis=1)


def _put_together(held: HeldState, tables: Tables, options: DraftOptions) -> DrafterState:
    state, structure = drafters.with_memory(held.block, held.memory), options.layout.draft_structure
    if structure is None:
        return state
    cache = structure.unflatten(Paged(leaf, tables[FULL]) for leaf in held.pages)
    return _with_progress(state, cache=cache)


def _taken_apart(state: DrafterState, options: DraftOptions) -> HeldState:
    pages = []
    if options.layout.draft_structure is not None:
        pages = jax.tree.leaves(as_arrays(_progress(state).cache))
        state = _with_progress(state, cache=None)
    return HeldState(_without_memory(state), drafters.memory_of(state), pages)


def _without_memory(state: DrafterState) -> DrafterState:
    return jax.tree.map(lambda x: Shared(None) if is_shared(x) else x, state, is_leaf=is_shared)


def _is_progress(part: PyTree) -> bool:
    return isinstance(part, ModelProgress)


def _progress(state: DrafterState) -> ModelProgress:
    """That of the one draft model."""
    return next(filter(_is_progress, jax.tree.leaves(state, is_leaf=_is_progress)))


def _with_progress(state: DrafterState, **fields: PyTree) -> DrafterState:
    changed = _progress(state).replace(**fields)
    return jax.tree.map(lambda x: changed if _is_progress(x) else x, state, is_leaf=_is_progress)
