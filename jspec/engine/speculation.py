"""From an `LLM`'s settings to a drafter."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
from jax import Array

from jspec import _checks, _device, _memory, _mesh
from jspec._types import Params
from jspec.drafters import Combined, Drafter, DraftHead, DraftModel, Ngram, Recycle, SelfDraft
from jspec.drafters.combined import map_members, members
from jspec.drafters.draft_head import is_head
from jspec.drafters.protocol import require_drafter
from jspec.heads.targets import as_tapped
from jspec.models.packing import is_packed
from jspec.models.protocol import Model
from jspec.models.weights import with_params
from jspec.rules import Coupled, Rule
from jspec.schedules import MAX_K, Schedule

GRAMMAR = "grammar"  # stands for a drafter where text is forced
SELF = "self"  # as `drafter`, and in place of a draft model

_KEYS = ("draft_model_uri", "k", "scheduler")
_MOST_NODES = 32
_SELF_DEPTH = 8
_BEST_SPEEDUP = 2.7  # with a draft that cost nothing


@dataclasses.dataclass(frozen=True)
class Speculation:
    """The set-up in use, as `LLM.speculative_sampling` shows it.

    Attributes:
        drafter: the drafter, at its largest tree.
        draft_model_uri: the draft model or head as it was given, or None.
        k: the drafts in the first step, or None when jspec chooses.
        scheduler: how k changes (see `jspec.schedules.Schedule`), or None when jspec chooses.
        tune: whether the tree's size follows measured speed.
        automatic: whether jspec chose the drafter.
    """

    drafter: Drafter
    draft_model_uri: Any
    k: int | None
    scheduler: float | None
    tune: bool
    automatic: bool

    def __repr__(self) -> str:
        uri = self.draft_model_uri
        shown = type(uri).__name__ if hasattr(uri, "score") or is_head(uri) else repr(uri)
        return (
            f"Speculation(drafter={' + '.join(drafter_names(self.drafter))}, "
            f"draft_model_uri={shown}, k={self.k}, scheduler={self.scheduler}, tune={self.tune})"
        )


def drafter_names(drafter: Drafter | None) -> list[str]:
    return [type(member).__name__ for member in members(drafter)]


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
            raise ValueError("prompts move between an LLM's rows: give Ngram one corpus for all")
    if given and not isinstance(drafter, str):
        raise ValueError(f"{min(given)} has no effect when drafter is given: leave one out")
    uri = given.pop("draft_model_uri", None)
    if uri is not None and isinstance(drafter, str) and drafter == SELF:
        raise ValueError('draft_model_uri has no effect with drafter="self": leave one out')
    return uri, Schedule(**given) if given else None


def free_drafters() -> tuple[Drafter, ...]:
    return Ngram(_MOST_NODES - 1), Recycle(width=8)


def choose_drafter(target: Model, draft: Any, schedule: Schedule | None) -> Drafter:
    """`draft` is a model, a head, `SELF` or None."""
    free = free_drafters()
    if draft is None:
        return Combined(*free, nodes=_MOST_NODES)
    if schedule is not None:
        return _chain(draft, MAX_K if schedule.scheduler else schedule.k, schedule=schedule)
    if draft is SELF:
        width = _device.plan().self_draft_width
        return Combined(*free, SelfDraft(None, _SELF_DEPTH, width=width, nodes=_MOST_NODES))
    if is_head(draft):
        share = draft.pass_bytes(as_tapped(target)) / max(_memory.size_of(target), 1)
        return Combined(*free, DraftHead(draft, nodes=_MOST_NODES, pass_cost=_in_tokens(share)))
    width, cost = _device.plan().draft_width, model_pass_cost(draft, target)
    return Combined(*free, DraftModel(draft, 8, width=width, nodes=_MOST_NODES, pass_cost=cost))


def model_pass_cost(draft: Model, target: Model) -> Array:
    weights = _memory.size_of(draft)
    if is_packed(draft) and draft.head is not None:  # a pass reads few rows of the embedding
        weights -= _memory.size_of(draft.embedding)
    share = weights / max(_memory.size_of(target), 1)
    if _device.plan().launch_bound:
        layers = len(jax.tree.leaves(draft)) / max(len(jax.tree.leaves(target)), 1)
        share = max(share, 0.25 * layers)
    return _checks.floats("pass_cost", _in_tokens(share))


def _in_tokens(share: float) -> float:
    """The cost of a draft's pass that takes this `share` of the target's time.

    The faster decoding is, the more tokens a pass costs. A costly draft slows decoding itself.
    """
    return share * _BEST_SPEEDUP / (1 + _BEST_SPEEDUP * share)


def _chain(draft: Any, k: int, **settings: Any) -> Drafter:
    if is_head(draft):
        return DraftHead(draft, min(k, draft.most_drafts or k), width=1, **settings)
    return SelfDraft(None, k, **settings) if draft is SELF else DraftModel(draft, k, **settings)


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
    new = old.replace(head=_mesh.automatic(with_params(old.head, params)))
    uri = speculation.draft_model_uri
    return dataclasses.replace(
        speculation,
        drafter=map_members(lambda _, one: new if one is old else one, speculation.drafter),
        draft_model_uri=new.head if is_head(uri) else uri,  # so that the old weights can go
    )


def for_rule(speculation: Speculation | None, rule: Rule) -> Speculation | None:
    """Under any rule but the default, drafts shape the output.

    So they must not depend on the clock, on other rows or on earlier calls.
    """
    if speculation is None or isinstance(rule, Coupled):
        return speculation
    drafter = speculation.drafter
    if speculation.automatic or speculation.k is not None:
        last = members(drafter)[-1]
        if isinstance(last, DraftModel | DraftHead | SelfDraft):
            settings: dict[str, Any] = {
                "sampled": rule.needs_sampled_drafts,
                "schedule": last.schedule,
            }
            k = last.k if last.schedule else 3
            if isinstance(last, SelfDraft):
                drafter = SelfDraft(last.model, k, **settings)
            else:
                network = last.head if isinstance(last, DraftHead) else last.model
                drafter = _chain(network, k, **settings)
        else:
            drafter = Ngram()
    return dataclasses.replace(speculation, drafter=drafter, tune=False, automatic=False)
