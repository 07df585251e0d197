"""An `LLM`'s drafter, and what becomes of it under each rule."""

import dataclasses
from typing import Any

from jspec.drafters import Drafter, DraftHead, DraftModel, Ngram, SelfDraft
from jspec.drafters.combined import members
from jspec.drafters.draft_head import is_head
from jspec.drafters.translated import TranslatedDraftModel, Translation
from jspec.rules import Coupled, Rule

SELF = "self"  # as `drafter`, and in place of a draft model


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


def model_drafter(model: Any, translation: Translation | None, k: int, **settings: Any) -> Drafter:
    if translation is None:
        return DraftModel(model, k, **settings)
    return TranslatedDraftModel(model, translation, k, **settings)


def chain_from(
    draft: Any, k: int, translation: Translation | None = None, **settings: Any
) -> Drafter:
    """`draft` is a model, a head or `SELF`."""
    if is_head(draft):
        return DraftHead(draft, min(k, draft.most_drafts or k), width=1, **settings)
    if draft is SELF:
        return SelfDraft(None, k, **settings)
    return model_drafter(draft, translation, k, **settings)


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
                drafter = chain_from(network, k, getattr(last, "translation", None), **settings)
        else:
            drafter = Ngram()
    return dataclasses.replace(speculation, drafter=drafter, tune=False, automatic=False)
