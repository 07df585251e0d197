"""What is fixed for as long as the models keep their shapes: how they run, and on what sizes."""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax

from jspec._internal import _device, _memory, _program
from jspec._internal._types import PyTree
from jspec.cpu.library import CPU_KERNELS
from jspec.drafters import Combined, DraftModel, TranslatedDraftModel
from jspec.drafters.combined import members
from jspec.drafters.protocol import Drafter, observer_of
from jspec.engine.adapters import AdapterRoom
from jspec.engine.models import Models
from jspec.engine.pass_size import pass_sizes, powers_of_four, usual_pass_tokens
from jspec.engine.passes import dense, paged
from jspec.engine.passes.routes import RoutedLayers
from jspec.engine.passes.scorer import KVCache, Scorer
from jspec.models import passes
from jspec.models.attention import cache as caches
from jspec.models.attention.paged import FULL, WINDOW
from jspec.models.observed import notes_in, observed, unobserved
from jspec.models.protocol import Model, has_low_precision
from jspec.models.weights import packing
from jspec.pallas.backends import resolve
from jspec.rules import Coupled

_RECENT = 32  # the usual W of `Reach`


class EngineSettings(NamedTuple):
    """As given to `LLM`, or one replica's share of that."""

    batch_size: int
    backend: str = "auto"
    pass_tokens: int | None = None
    prefix_bytes: int | None = None
    kv_cache_bytes: int | None = None
    history_bytes: int = 0
    adapter_room: AdapterRoom = AdapterRoom()

    def shared_by(self, replicas: int) -> "EngineSettings":
        return self._replace(
            batch_size=-(-self.batch_size // replicas),
            prefix_bytes=self.prefix_bytes and self.prefix_bytes // replicas,
            kv_cache_bytes=self.kv_cache_bytes and max(self.kv_cache_bytes // replicas, 1),
            history_bytes=self.history_bytes // replicas,
        )


@dataclasses.dataclass(frozen=True)
class EngineLayout:
    """The sizes of an engine's rows, pages and passes, and how its target runs a pass.

    Attributes:
        rows: R, which is `batch_size`.
        length: the tokens of text that a row has room for.
        recent: W, which is also the most drafts on one path.
        most_emitted: by one request in one step.
        overhang: the slots from a text's last token on that a step may write.
        draft_structure: of the cache of a draft model that shares the target's page tables.
        page_bytes: of each kind, over all layers.
        state_bytes: of one row's recurrent layers.
        window_bytes: of one row's caches in draft models that read a window of their own.
        sampler: the backend that reads the logits.
        routed: None unless the target is a mixture that runs on pages.
    """

    scorer: Scorer
    rows: int
    length: int
    recent: int
    most_emitted: int
    overhang: int
    draft_structure: jax.tree_util.PyTreeDef | None
    page_bytes: tuple[int, ...]
    state_bytes: int
    window_bytes: int
    sampler: str
    routed: RoutedLayers | None

    @property
    def segments(self) -> int:
        """S."""
        return min(self.rows, self.scorer.pass_tokens)

    @property
    def draft_bytes(self) -> int:
        """Of those windows. One more row than the batch's reads each new text."""
        return (self.rows + 1) * self.window_bytes

    def tree_limits(self, drafter: Drafter) -> tuple[int, int]:
        """Its most nodes, and drafts on one path, when it is cut to fit a pass."""
        nodes = min(drafter.nodes, self.scorer.pass_tokens)
        return nodes, min(drafter.depth, nodes - 1, self.recent)

    @property
    def table_width(self) -> int:
        # With a page to spare, `LLM`s that differ only in their drafter share a forward program.
        overhang = max(self.overhang, self.scorer.page_size)
        slots = max(self.length + overhang, self.scorer.capacity)
        return -(-slots // self.scorer.page_size)


def engine_model(models: Models) -> Model:
    """The target, with its drafter's observer if that has one."""
    return observed(models.target, observer_of(usual_drafter(models)))


def usual_drafter(models: Models) -> Drafter | None:
    """That of the default rule. The drafter of any other needs no more room."""
    speculation = models.speculation_for(Coupled())
    return speculation.drafter if speculation else None


def spans_context(models: Models) -> bool:
    """Whether rows can be as long as the context, since nothing dense grows with them."""
    drafter = usual_drafter(models)
    drafts = [one for one in members(drafter) if isinstance(one, DraftModel)]
    has_dense_draft = len(drafts) > len(_windowed_drafts(drafter)) and paged_draft(drafter) is None
    return paged.reads_pages(engine_model(models)) and _is_own(drafter) and not has_dense_draft


def paged_draft(drafter: Drafter | None) -> DraftModel | None:
    """The one among the drafters whose model can share the target's page tables."""
    drafts = [one for one in members(drafter) if isinstance(one, DraftModel)]
    if not (_is_own(drafter) and len(drafts) == 1 and type(drafter) in (Combined, DraftModel)):
        return None
    if _windowed_drafts(drafter):  # whose tokens don't lie slot for slot with the target's
        return None
    model: Any = drafts[0].model
    return drafts[0] if paged.reads_pages(model) and model.config.delta is None else None


def _windowed_drafts(drafter: Drafter | None) -> list[TranslatedDraftModel]:
    return [one for one in members(drafter) if isinstance(one, TranslatedDraftModel)]


def _is_own(drafter: Drafter | None) -> bool:
    return all(type(one).__module__.startswith("jspec.") for one in members(drafter))


def blank_page(model: Model, drafter: Drafter | None, scorer: Scorer) -> tuple[KVCache, PyTree]:
    """One page and one row's states of the target, and one page of any paged draft model."""
    draft = paged_draft(drafter)
    return scorer.blank(model), draft and draft.model.init_cache(1, scorer.page_size)


def layout_of(models: Models, settings: EngineSettings, length: int) -> EngineLayout:
    model, drafter, target = engine_model(models), usual_drafter(models), unobserved(models.target)
    nodes, depth = (drafter.nodes, min(drafter.depth, drafter.nodes - 1)) if drafter else (1, 0)
    tokens, recent = usual_pass_tokens(target, settings.batch_size), _RECENT
    # Both decide how a pass rounds. Unless that is slight, the tree is cut to fit them instead.
    if not has_low_precision(target):
        tokens, recent = max(tokens, nodes), max(recent, depth)
    tokens = settings.pass_tokens or tokens
    nodes = min(nodes, tokens)
    scorer = _scorer(model, settings, tokens, length, nodes)
    cache, draft = _program.shapes_of(functools.partial(blank_page, scorer=scorer), model, drafter)

    own = paged_draft(drafter)  # which writes all its lanes in every pass
    overhang = max(nodes, (own.k + 1) * own.width + 1) if own else nodes
    leaves = list(zip(cache.pages, scorer.page_kinds, strict=True))
    full, window = ([x for x, own in leaves if own == kind] for kind in (FULL, WINDOW))
    routed = RoutedLayers.of(models.target) if paged.reads_pages(model) else None
    routes = routed and jax.eval_shape(lambda: routed.blank_page(scorer.page_size))
    page_bytes = _memory.size_of((full, draft, routes)), _memory.size_of(window)
    return EngineLayout(
        scorer=scorer,
        rows=settings.batch_size,
        length=length,
        recent=recent,
        most_emitted=min(nodes, depth + 1),
        overhang=overhang,
        draft_structure=None if draft is None else jax.tree.structure(draft),
        page_bytes=page_bytes if scorer.window else page_bytes[:1],
        state_bytes=_memory.size_of(cache.states),
        window_bytes=sum(one.row_bytes for one in _windowed_drafts(drafter)),
        sampler=CPU_KERNELS if packing.is_packed(target) else scorer.backend,
        routed=routed,
    )


def _scorer(model: Model, settings: EngineSettings, tokens: int, length: int, nodes: int) -> Scorer:
    page_size = _device.plan().page_size
    shared = page_size, tokens, resolve(settings.backend)
    if paged.reads_pages(model):
        cache = _program.shapes_of(lambda model: model.init_cache(1, page_size), model)
        kinds, window = paged.kinds_of_pages(model, cache)
        notes = notes_in(cache)
        return paged.PagedScorer(
            *(jax.tree.structure(cache), kinds, window, *shared),
            most_trees=tokens,
            chunk_alone=None,
            always_keeps=None in kinds,
            capacity=0,
            note_leaves=len(jax.tree.leaves(notes)),
            notes_structure=jax.tree.structure(notes),
            sizes=(tokens,) if settings.pass_tokens else pass_sizes(unobserved(model), tokens),
            chosen_backend=settings.backend,
        )
    model, chunk = dense.with_batch_axes(model), min(tokens, length)
    cache = _program.shapes_of(lambda model: caches.empty_cache(model, 1, page_size), model)
    return dense.DenseScorer(
        *(jax.tree.structure(cache), dense.kinds_of_leaves(model, cache), 0, *shared),
        most_trees=min(settings.batch_size, tokens),
        chunk_alone=chunk,
        always_keeps=True,
        capacity=passes.capacity_for(model, 1, length + max(nodes, chunk)),
        note_leaves=0,  # the model takes its notes in `keep`
        widths=powers_of_four(nodes),
    )
