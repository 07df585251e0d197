"""Notices a draft model or head that is nearly always wrong, which changes only the speed."""

import collections
import warnings
from collections.abc import Collection

_NETWORKS = ("DraftModel", "TranslatedDraftModel", "DraftHead")
_FIRST_STEPS = 24
_LUCKY_STEPS = 1


class PoorDrafts:
    def __init__(self) -> None:
        self._steps: collections.Counter[str] = collections.Counter()
        self._hits: collections.Counter[str] = collections.Counter()

    def notice(self, offered: Collection[str], guessers: Collection[str]) -> None:
        """Takes the drafters whose guesses a step scored, and those whose guesses it kept."""
        for name in _NETWORKS:
            # A guess that several drafters made counts for the first, so such steps say nothing.
            if name not in offered or (guessers and name not in guessers):
                continue
            self._steps[name] += 1
            self._hits[name] += name in guessers
            if self._steps[name] == _FIRST_STEPS and self._hits[name] <= _LUCKY_STEPS:
                warnings.warn(
                    f"the {name} was right in {self._hits[name]} of its first {_FIRST_STEPS} "
                    "steps. Was it made for this model? If a head's config.json misleads, correct "
                    "it with taps= or overrides= in jspec.heads.load",
                    stacklevel=1,
                )
