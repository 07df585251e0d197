"""The log-probabilities that a step reports."""

from jax import Array

from jspec._internal import _control
from jspec._internal._pytree import Pytree, select, take
from jspec.drafters.ranking import top_tokens
from jspec.logits import Logits
from jspec.verification import Verdict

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


def of_verdict(
    kind: str | Array, count: int, verdict: Verdict, raw: Logits, processed: Logits, rows: Array
) -> tuple[Array, TopLogprobs | None]:
    """The [B, D] logprobs of its tokens, and the `count` likeliest in their places.

    `kind` may be [B] places in `KINDS`. `rows` are those that processors may have changed.
    """

    def report(kind: str) -> tuple[Array, TopLogprobs | None]:
        top = of_likeliest(kind, verdict.indices, raw, processed, count) if count else None
        return _of_emitted(kind, verdict, raw, processed, rows), top

    if isinstance(kind, str):
        return report(kind)
    chosen = report(KINDS[0])
    for place, other in enumerate(KINDS[1:], 1):
        chosen = select(kind == place, report(other), chosen)
    return chosen


def _of_emitted(kind: str, verdict: Verdict, raw: Logits, processed: Logits, rows: Array) -> Array:
    def computed() -> Array:
        return _of(kind, processed if kind == "processed" else raw, verdict.indices, verdict.tokens)

    if kind != "raw":
        return computed()
    return _control.when("penalties", rows, computed, lambda: verdict.logprobs)


def of_likeliest(kind: str, path: Array, raw: Logits, processed: Logits, count: int) -> TopLogprobs:
    logits = processed if kind == "processed" else raw
    _, tokens = top_tokens(take(logits.values, path), count, logits.backend)
    return TopLogprobs(tokens, _of(kind, logits, path, tokens))


def _of(kind: str, logits: Logits, nodes: Array, tokens: Array) -> Array:
    softmax = {"raw": logits.unfiltered, "tempered": logits.tempered, "processed": logits.softmax}
    return logits.log_prob(softmax[kind](nodes), nodes, tokens)
