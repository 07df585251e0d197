"""Drafters guess the next tokens. Under the default rule they change only the speed."""

from jspec.context import Context
from jspec.drafters.combined import Combined
from jspec.drafters.draft import Draft
from jspec.drafters.draft_head import DraftHead
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.ngram import Ngram
from jspec.drafters.protocol import Drafter, Outcome, Prices, Request, Shared
from jspec.drafters.recycle import Recycle
from jspec.drafters.self_draft import SelfDraft
from jspec.drafters.translated import TranslatedDraftModel, Translation

__all__ = [
    "Combined",
    "Context",
    "Draft",
    "DraftHead",
    "DraftModel",
    "Drafter",
    "Ngram",
    "Outcome",
    "Prices",
    "Recycle",
    "Request",
    "SelfDraft",
    "Shared",
    "TranslatedDraftModel",
    "Translation",
]
