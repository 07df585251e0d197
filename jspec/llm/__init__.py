"""The `LLM`: its settings, its weights and its side of the engine."""

from jspec.llm.llm import LLM

__all__ = ["LLM"]
