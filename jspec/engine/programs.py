"""The functions that the engine compiles. Keywords are static."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec import _mesh
from jspec._pytree import set_row
from jspec._types import Cache, DrafterState, PyTree
from jspec.cpu import attention as cpu_kernels
from jspec.decode import State, stepping
from jspec.decode.logprobs import TopLogprobs
from jspec.decode.proposal import Proposal
from jspec.decode.start import first_request
from jspec.decode.stepping import StepOptions
from jspec.drafters import Combined, Ngram
from jspec.drafters import protocol as drafters
from jspec.drafters.protocol import Drafter
from jspec.drafters.ranking import top_tokens
from jspec.engine.page_tables import PageTables, as_arrays, draft_model
from jspec.models import cache as caches
from jspec.models import passes
from jspec.models.cache import CacheAxes
from jspec.models.protocol import Model
from jspec.processors import Processors
from jspec.rules import Rule


class Report(NamedTuple):
    """What the host needs of one step."""

    tokens: Array  # [B, D]
    logprobs: Array  # [B, D]
    path: Array  # [B, D] the accepted nodes
    sources: Array  # [B, N]
    emitted: Array  # [B]
    accepted: Array  # [B]
    depth: Array  # [B] of the tree
    finish: Array  # [B]
    top: TopLogprobs | None


def empty_cache(target: Model, spent: Cache, *, rows: int, slots: int) -> Cache:
    """In the memory of `spent`, if that is given: on a CPU, fresh pages are slow to touch."""
    return caches.empty_cache(target, rows, slots)


def first_page(
    target: Model, drafter: Drafter | None, *, size: int, draft: int | None
) -> tuple[Cache, Cache]:
    """The target's cache and the draft model's. A pool is a cache with a row for each page."""
    of_draft = None if draft is None else caches.empty_cache(draft_model(drafter, draft), 1, size)
    return caches.empty_cache(target, 1, size), of_draft


def resize_pool(leaf: Array, *, size: int, lazily: bool) -> Array:
    if size <= len(leaf):
        return leaf[:size]
    if lazily:
        return lax.dynamic_update_slice_in_dim(
            cpu_kernels.allocate((size, *leaf.shape[1:])), leaf, 0, 0
        )
    return jnp.pad(leaf, [(0, size - len(leaf)), *[(0, 0)] * (leaf.ndim - 1)])


def copy_page(leaves: list[Array], pages: Array, *, kinds: tuple[int, ...]) -> list[Array]:
    """`pages` ([2, kinds]) are the sources, then the targets."""

    def copied(leaf: Array, kind: int) -> Array:
        # Fused with the write, the read would make XLA copy the whole pool.
        page = lax.optimization_barrier(lax.dynamic_slice_in_dim(leaf, pages[0, kind], 1))
        return lax.dynamic_update_slice_in_dim(leaf, page, pages[1, kind], 0)

    return list(map(copied, leaves, kinds))


def select_states(states: list[Array], rows: Array) -> list[Array]:
    return [leaf[rows] for leaf in states]


def take_state(states: list[Array], row: Array, single: list[Array]) -> list[Array]:
    return set_row(states, row, single)


def prefill(
    target: Model,
    cache: Cache,
    tables: PageTables,
    tokens: Array,
    start: Array,
    ends: Array,
    *,
    slots: int,
    backend: str,
) -> Cache:
    return as_arrays(
        passes.read(target, tables.of_target(cache), tokens, start, ends, slots, backend)
    )


def score(
    target: Model,
    cache: Cache,
    tables: PageTables,
    tokens: Array,
    following: Array,
    start: Array,
    ends: Array,
    *,
    slots: int,
    backend: str,
    top_logprobs: int,
) -> tuple[Cache, tuple[Array, Array, TopLogprobs | None]]:
    """Prefills `tokens` ([B, T]), and scores the K that may follow each ([B, T, K]).

    Returns their logprobs, whether each is the likeliest token, and that many of the likeliest.
    """
    inputs = passes.chunk_inputs(tokens, start, ends, slots, backend)
    scores = passes.extend(target, inputs, tables.of_target(cache))
    logits = scores.logits.astype(jnp.float32)
    normalizer = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    normalizer = jnp.where(jnp.isfinite(normalizer), normalizer, jnp.nan)  # which fails the pair
    logprobs = jnp.take_along_axis(logits, following, axis=-1) - normalizer
    is_greedy = (logits.argmax(-1, keepdims=True) == following) & jnp.isfinite(logprobs)
    top = None
    if top_logprobs:
        _, likeliest = top_tokens(logits, top_logprobs)
        top = TopLogprobs(likeliest, jnp.take_along_axis(logits, likeliest, axis=-1) - normalizer)
    results = _mesh.replicate((logprobs, is_greedy, top), _mesh.mesh_of(target))
    return as_arrays(scores.cache), results


def take_row(target: Model, cache: Cache, row: Array, single: Cache) -> Cache:
    return caches.take_row(target, cache, row, single)


def copy_block(target: Model, cache: Cache, row: Array, start: Array, *, size: int) -> Cache:
    """`size` slots of one row."""

    def leaf(array: Array, axes: CacheAxes) -> Array:
        assert axes.batch is not None and axes.slot is not None
        single = lax.dynamic_slice_in_dim(array, row, 1, axes.batch % array.ndim)
        return lax.dynamic_slice_in_dim(single, start, size, axes.slot % array.ndim)

    return jax.tree.map(leaf, cache, caches.axes_of(target, cache))


def paste_block(target: Model, single: Cache, block: Cache, start: Array, length: Array) -> Cache:
    """Writes the first `length` slots of `block` to a cache of one row."""

    def leaf(array: Array, values: Array, axes: CacheAxes) -> Array:
        assert axes.slot is not None
        return lax.dynamic_update_slice_in_dim(array, values, start, axes.slot % array.ndim)

    block = caches.clear_from(target, block, length[None])
    return jax.tree.map(leaf, single, block, caches.axes_of(target, single))


def idle_drafter(
    target: Model, text: State, drafter: Drafter, tables: PageTables, *, backend: str
) -> DrafterState:
    """A drafter's state that has seen no text, less any cache that is paged."""
    nobody = jnp.zeros_like(text.running)
    state = drafter.init(first_request(target, text, drafter, nobody, backend))
    return tables.with_draft_progress(state, cache=None)


def catch_up(
    target: Model,
    text: State,
    drafter: Drafter,
    tables: PageTables,
    own: DrafterState,
    kept: Array,
    *,
    backend: str,
) -> DrafterState:
    request = first_request(target, text, drafter, text.running, backend)
    own = tables.with_draft_progress(tables.of_drafter(drafter, own), fed=kept)
    return as_arrays(drafters.catch_up(drafter, own, request, kept))


def take_drafter_row(
    drafter: Drafter, own: DrafterState, row: Array, single: Cache
) -> DrafterState:
    return drafters.take_row(drafter, own, row, single)


def select_rows(target: Model, cache: Cache, rows: Array) -> Cache:
    return caches.select_rows(target, cache, rows)


def select_drafter_rows(drafter: Drafter | None, own: DrafterState, rows: Array) -> DrafterState:
    return drafters.select_rows(drafter, own, rows)


def draft(
    target: Model,
    text: State,
    drafter: Drafter,
    own: DrafterState,
    tables: PageTables,
    rule: Rule,
    processors: Processors,
    wanted: Array,
    siblings: Array | None,
    *,
    options: StepOptions,
) -> tuple[DrafterState, Proposal]:
    """`siblings` ([B, M]) is more text for the default drafter to copy from."""
    if siblings is not None:
        assert isinstance(drafter, Combined)
        members = [
            member.replace(corpus=siblings) if isinstance(member, Ngram) else member
            for member in drafter.drafters
        ]
        drafter = drafter.replace(drafters=tuple(members))
    in_pages = tables.of_target if drafters.reads_cache(drafter) else tables.of_whole_text
    state = text.replace(cache=in_pages(text.cache), drafter_state=tables.of_drafter(drafter, own))
    state, proposal = stepping.propose(target, state, drafter, rule, processors, options, wanted)
    path_probs = _mesh.replicate(proposal.path_probs, _mesh.mesh_of(target))
    return as_arrays(state.drafter_state), proposal.replace(path_probs=path_probs)


def step(
    target: Model,
    state: State,
    tables: PageTables,
    drafter: Drafter | None,
    rule: Rule,
    processors: Processors,
    proposal: Proposal | None,
    logprob_kinds: Array | None,
    *,
    options: StepOptions,
) -> tuple[State, Report]:
    """With no `drafter` and no `proposal`, a plain step."""
    own = tables.of_drafter(drafter, state.drafter_state)
    state = state.replace(cache=tables.of_target(state.cache), drafter_state=own)
    if proposal is None:
        _, proposal = stepping.propose(target, state, None, rule, processors, options)
    settings = rule, processors, proposal, options, logprob_kinds
    state, info = stepping.settle(target, state, drafter, *settings)
    depth = proposal.leading(info.tree.size).tree.depths().max(1)
    by_node = info.tokens, info.logprobs, info.verdict.indices, info.sources
    report = Report(*by_node, info.emitted, info.accepted, depth, state.finish, info.top_logprobs)
    # Every process reads the report, and makes the text anew when a row's request changes.
    text = state.replace(cache=None, drafter_state=None)
    text, report = _mesh.replicate((text, report), _mesh.mesh_of(target))
    return as_arrays(text.replace(cache=state.cache, drafter_state=state.drafter_state)), report


# The argument that each function may write over.
DONATED: dict[Callable[..., PyTree], int] = {
    empty_cache: 1,
    prefill: 1,
    score: 1,
    take_row: 1,
    paste_block: 1,
    copy_page: 0,
    take_state: 0,
    catch_up: 4,
    take_drafter_row: 1,
    draft: 3,
    step: 1,
}


def fetch(values: Array) -> PyTree:
    """`values` on the host, even if other processes hold part of them."""
    is_here = getattr(values, "is_fully_addressable", True)
    return jax.device_get(values if is_here else _replicated(values))


@jax.jit
def _replicated(values: Array) -> Array:
    return _mesh.replicate(values, _mesh.mesh_of(values))
