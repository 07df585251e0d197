"""Patterns, JSON schemas and grammars as the tokens that they allow, through llguidance."""

from jspec.grammar.lexicon import Lexicon
from jspec.grammar.parser import GrammarParser
from jspec.grammar.source import Grammar

__all__ = ["Grammar", "GrammarParser", "Lexicon"]
