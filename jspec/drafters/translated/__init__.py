"""Drafting with a model that has another tokenizer than the target."""

from jspec.drafters.translated.drafter import TranslatedDraftModel
from jspec.drafters.translated.translation import Translation

__all__ = ["TranslatedDraftModel", "Translation"]
