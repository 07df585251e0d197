"""The trees that an answer's steps scored, and how they are drawn."""

from jspec.text.trees.steps import DraftNode, DraftTree, DraftTrees

__all__ = ["DraftNode", "DraftTree", "DraftTrees"]
