"""From an `LLM`'s settings to a drafter."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from jspec._internal import _checks, _device, _memory, _mesh
from jspec._internal._types import Params
from jspec.drafters import Combined, Drafter, DraftHead, Ngram, Recycle, SelfDraft, Translation
from jspec.drafters.combined import map_members, members
from jspec.drafters.draft_head import is_head
from jspec.drafters.protocol import require_drafter
from jspec.engine.drafts.speculation import SELF, Speculation, chain_from, model_drafter
from jspec.heads.targets import as_tapped
from jspec.llm.loading import LoadedDraft
from jspec.models.protocol import Model
from jspec.models.weights.packing import is_packed
from jspec.models.weights.replacing import placed_like, with_params
from jspec.schedules import MAX_K, Schedule

_KEYS = ("draft_model_uri", "k", "scheduler")
_MOST_NODES = 32
_SELF_DEPTH = 8
_BEST_SPEEDUP = 2.7  # with a draft that cost nothing


def read_settings(
    generation_kw_args: Mapping[str, Any] | None, drafter: Drafter | str | None, **keywords: Any
) -> tuple[Any, Schedule | None]:
    """The draft model and the schedule, checked before anything is loaded."""
    if not isinstance(generation_kw_args, Mapping | None):
        raise TypeError(f"generation_kw_args must be a dict, got {generation_kw_args!r}")
    given = {name: value for name, value in keywords.items() if value is not None}
    for name, value in (generation_kw_args or {}).items():
        if name not in _KEYS:
            raise ValueError(
                f"unknown key {name!r} in generation_kw_args, which takes {', '.join(_KEYS)}. "
                "Sampling settings go to complete, generate or stream"
            )
        if value is not None and given.setdefault(name, value) != value:
            raise ValueError(f"{name} is given both as a keyword and in generation_kw_args")
    if isinstance(drafter, str) and drafter not in ("auto", SELF):
        raise ValueError(f'drafter must be "auto", "self", None or a drafter, got {drafter!r}')
    if not isinstance(drafter, str | None):
        require_drafter(drafter)
        corpora = [one.corpus for one in members(drafter) if isinstance(one, Ngram)]
        if any(corpus is not None and len(corpus) > 1 for corpus in corpora):
            raise ValueError("a prompt may get any of an LLM's rows: give Ngram one corpus for all")
    if given and not isinstance(drafter, str):
        raise ValueError(f"{min(given)} has no effect when drafter is given: leave one out")
    uri = given.pop("draft_model_uri", None)
    if uri is not None and isinstance(drafter, str) and drafter == SELF:
        raise ValueError('draft_model_uri has no effect with drafter="self": leave one out')
    return uri, Schedule(**given) if given else None


def speculation_of(
    target: Model,
    drafter: Drafter | str | None,
    draft: LoadedDraft,
    draft_model_uri: Any,
    schedule: Schedule | None,
    tune: bool,
) -> Speculation | None:
    """`drafter` is as in `LLM`, and `read_settings` has checked it."""
    if drafter is None:
        return None
    if isinstance(drafter, str):
        network = SELF if drafter == SELF else draft.network
        chosen = choose_drafter(target, network, schedule, draft.translation)
    else:
        chosen = _mesh.automatic(drafter)
    return Speculation(
        drafter=chosen,
        draft_model_uri=draft_model_uri,
        k=schedule.k if schedule else None,
        scheduler=schedule.scheduler if schedule else None,
        tune=tune and not schedule,
        automatic=isinstance(drafter, str) and not schedule,
    )


def free_drafters() -> tuple[Drafter, ...]:
    return Ngram(_MOST_NODES - 1), Recycle(width=_device.plan().draft_width)


def choose_drafter(
    target: Model, draft: Any, schedule: Schedule | None, translation: Translation | None = None
) -> Drafter:
    """`draft` is a model, a head, `SELF` or None."""
    free = free_drafters()
    if draft is None:
        return Combined(*free, nodes=_MOST_NODES)
    if schedule is not None:
        k = MAX_K if schedule.scheduler else schedule.k
        return chain_from(draft, k, translation, schedule=schedule)
    if draft is SELF:
        width = _device.plan().self_draft_width
        return Combined(*free, SelfDraft(None, _SELF_DEPTH, width=width, nodes=_MOST_NODES))
    if is_head(draft):
        share = draft.pass_bytes(as_tapped(target)) / max(_memory.active_size_of(target), 1)
        return Combined(*free, DraftHead(draft, nodes=_MOST_NODES, pass_cost=_in_tokens(share)))
    width, cost = _device.plan().draft_width, model_pass_cost(draft, target)
    own = model_drafter(draft, translation, 8, width=width, nodes=_MOST_NODES, pass_cost=cost)
    return Combined(*free, own)


def model_pass_cost(draft: Model, target: Model) -> Array:
    weights = _memory.active_size_of(draft)
    if is_packed(draft) and draft.head is not None:  # a pass reads few rows of the embedding
        weights -= _memory.size_of(draft.embedding)
    share = weights / max(_memory.active_size_of(target), 1)
    if _device.plan().launch_bound:
        layers = len(jax.tree.leaves(draft)) / max(len(jax.tree.leaves(target)), 1)
        share = max(share, 0.25 * layers)
    return _checks.floats("pass_cost", _in_tokens(share))


def _in_tokens(share: float) -> float:
    """The cost of a draft's pass that takes this `share` of the target's time.

    The faster decoding is, the more tokens a pass costs. A costly draft slows decoding itself.
    """
    return share * _BEST_SPEEDUP / (1 + _BEST_SPEEDUP * share)


def with_head(speculation: Speculation | None, params: Params) -> Speculation:
    """With other weights for its head."""
    drafters = members(speculation.drafter if speculation else None)
    with_heads = [drafter for drafter in drafters if isinstance(drafter, DraftHead)]
    if speculation is None or len(with_heads) != 1:
        raise ValueError(f"head= needs an LLM with one draft head, and this has {len(with_heads)}")
    old = with_heads[0]
    if is_head(params) and (params.taps, params.config.vocabulary) != (
        old.head.taps,
        old.head.config.vocabulary,
    ):
        raise ValueError("that head has other taps or another vocabulary: make a new LLM for it")
    new = old.replace(head=placed_like(with_params(old.head, params), old.head))
    uri = speculation.draft_model_uri
    return dataclasses.replace(
        speculation,
        drafter=map_members(lambda _, one: new if one is old else one, speculation.drafter),
        draft_model_uri=new.head if is_head(uri) else uri,  # so that the old weights can go
    )
