"""The log-probabilities that a step reports."""

from collections.abc import Callable
from typing import TypeVar

from jax import Array

from jspec import _control
from jspec._pytree import Pytree, select, take
from jspec.drafters.ranking import top_tokens
from jspec.logits import Logits
from jspec.verification import Verdict

T = TypeVar("T")

KINDS = ("raw", "tempered", "processed")
PER_ROW = "per row"  # in place of a kind, when each row has its own


class TopLogprobs(Pytree):
    """The K likeliest tokens at each of T places, best first.

    Attributes:
        tokens: [B, T, K].
        logprobs: [B, T, K]; -inf for a token that can't be sampled.
    """

    tokens: Array
    logprobs: Array


def per_row(kinds: Array, report: Callable[[str], T]) -> T:
    """For each row, its part of `report(kind)`. `kinds` ([B]) are places in `KINDS`."""
    chosen = report(KINDS[0])
    for place, kind in enumerate(KINDS[1:], 1):
        chosen = select(kinds == place, report(kind), chosen)
    return chosen


def of_emitted(kind: str, verdict: Verdict, raw: Logits, processed: Logits, rows: Array) -> Array:
    """[B, D]. `rows` are those that processors may have changed."""

    def computed() -> Array:
        return _of(kind, processed if kind == "processed" else raw, verdict.indices, verdict.tokens)

    if kind != "raw":
        return computed()
    return _control.when("penalties", rows, computed, lambda: verdict.logprobs)


def of_likeliest(kind: str, path: Array, raw: Logits, processed: Logits, count: int) -> TopLogprobs:
    logits = processed if kind == "processed" else raw
    _, tokens = top_tokens(take(logits.values, path), count)
    return TopLogprobs(tokens, _of(kind, logits, path, tokens))


def _of(kind: str, logits: Logits, nodes: Array, tokens: Array) -> Array:
    softmax = {"raw": logits.unfiltered, "tempered": logits.tempered, "processed": logits.softmax}
    return logits.log_prob(softmax[kind](nodes), nodes, tokens)
