"""Regular expressions and JSON schemas as the tokens that they allow, through llguidance."""

import dataclasses
import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jspec._transformers import import_transformers

# As `json.dumps` writes. With free whitespace, little is forced and a small model may never stop.
_JSON_STYLE = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}


def _llguidance() -> Any:
    try:
        import llguidance
        import llguidance.hf
    except ImportError:
        raise ImportError(
            'regex and json_schema need llguidance: install jspec with the extra "grammar"'
        ) from None
    return llguidance


@dataclasses.dataclass(frozen=True)
class Grammar:
    """One that llguidance has checked."""

    source: str

    @classmethod
    def from_regex(cls, pattern: str | re.Pattern[str]) -> "Grammar":
        if isinstance(pattern, re.Pattern):
            if pattern.flags != re.compile(pattern.pattern).flags:
                raise ValueError("regex takes its flags inside the pattern, such as (?i)")
            pattern = pattern.pattern
        if not isinstance(pattern, str):
            raise TypeError(f"regex must be a string, got {pattern!r:.60}")
        return cls._checked("regex", _llguidance().LLMatcher.grammar_from_regex(pattern))

    @classmethod
    def from_json_schema(cls, schema: Any) -> "Grammar":
        """From a dict, its JSON text, or a Pydantic model."""
        if hasattr(schema, "model_json_schema"):
            schema = schema.model_json_schema()
        try:
            schema = json.loads(schema) if isinstance(schema, str) else schema
            text = json.dumps(dict(schema)) if isinstance(schema, Mapping) else None
        except (TypeError, ValueError, RecursionError) as error:
            raise ValueError(f"json_schema is not valid JSON: {error}") from None
        if text is None:
            raise TypeError(f"json_schema must be a JSON object, got {schema!r:.60}")
        source = _llguidance().LLMatcher.grammar_from_json_schema(text, defaults=_JSON_STYLE)
        return cls._checked("json_schema", source)

    @classmethod
    @functools.lru_cache(maxsize=16)  # prompts often have equal ones
    def _checked(cls, argument: str, source: str) -> "Grammar":
        # A warning means that part of a schema would be ignored.
        _, faults = _llguidance().LLMatcher.validate_grammar_with_warnings(source)
        if faults:
            raise ValueError(f"{argument} can't be used: {_summary(faults[0])}")
        return cls(source)


class Lexicon:
    """A tokenizer's bytes for each of a model's V tokens, and the tokens that end an answer."""

    def __init__(self, tokenizer: Any, vocab_size: int, eos_ids: Sequence[int]) -> None:
        if not isinstance(tokenizer, import_transformers().PreTrainedTokenizerFast):
            raise TypeError(
                "regex and json_schema need a fast tokenizer from transformers, "
                f"got a {type(tokenizer).__name__}"
            )
        self.ends = tuple(int(end) for end in eos_ids if end >= 0)
        if not self.ends:
            raise ValueError("regex and json_schema need a token to end on: give eos_ids")
        self.words = -(-vocab_size // 32)  # of a mask
        self._tokenizer = _converted(tokenizer, max(vocab_size, len(tokenizer)), self.ends)

    def matcher(self, grammar: Grammar) -> Any:
        """A new one of llguidance's, before the first token."""
        return _compiled(self._tokenizer, grammar).deep_copy()


@functools.lru_cache(maxsize=4)  # converting takes a second
def _converted(tokenizer: Any, size: int, ends: tuple[int, ...]) -> Any:
    return _llguidance().hf.from_tokenizer(tokenizer, size, list(dict.fromkeys(ends)))


@functools.lru_cache(maxsize=16)
def _compiled(tokenizer: Any, grammar: Grammar) -> Any:
    return _llguidance().LLMatcher(tokenizer, grammar.source, log_level=0)


class Parser:
    """Follows one answer. Each question is about its committed tokens and then `drafts`.

    Attributes:
        error: why the last mask to pass one of llguidance's limits allowed nothing.
    """

    def __init__(self, grammar: Grammar, lexicon: Lexicon) -> None:
        self._grammar, self._lexicon, self._matcher = grammar, lexicon, lexicon.matcher(grammar)
        self._output: list[int] = []
        self._drafts: Sequence[int] = ()  # that the matcher has consumed
        self.error: str | None = None

    def commit(self, output: list[int]) -> None:
        """`output` is all of the answer so far."""
        self._go_to(output[len(self._output) :])
        self._output, self._drafts = output, ()

    def forced(self, drafts: Sequence[int]) -> int | None:
        """The next token, if there is no choice."""
        self._go_to(drafts)
        return next(iter(self._matcher.compute_ff_tokens()), None)

    def accepts(self, drafts: Sequence[int], token: int) -> bool:
        """Whether `token` can go on with the answer. An end can't."""
        self._go_to(drafts)
        return token not in self._lexicon.ends and self._matcher.validate_tokens([token]) == 1

    def mask(self, drafts: Sequence[int]) -> np.ndarray:
        """[V / 32] a bit for each token that may come next."""
        self._go_to(drafts)
        bits = np.frombuffer(self._matcher.compute_bitmask(), np.uint32)[: self._lexicon.words]
        if not self._matcher.is_error():
            return bits
        self.error = _summary(self._matcher.get_error())
        return np.zeros_like(bits)

    def _go_to(self, drafts: Sequence[int]) -> None:
        if self._matcher.is_error():  # which is for good, yet a mere draft may have caused it
            self._matcher, self._drafts = self._lexicon.matcher(self._grammar), ()
            self._matcher.consume_tokens(self._output)
        pairs = enumerate(zip(self._drafts, drafts, strict=False))
        shortest = min(len(self._drafts), len(drafts))
        shared = next((place for place, (old, new) in pairs if old != new), shortest)
        if shared < len(self._drafts):
            self._matcher.rollback(len(self._drafts) - shared)
        if shared < len(drafts):
            self._matcher.consume_tokens(list(drafts[shared:]))
        self._drafts = drafts


def _summary(message: str) -> str:
    return " ".join(message.split())[:300]
