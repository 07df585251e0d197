"""The engine's drafting: the drafter's programs, and how much a step drafts."""
