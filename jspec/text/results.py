"""What an `LLM` returns."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from jspec.text.trees import DraftTrees

# The sources of tokens that are no drafter's: the target's own choice, and text that was forced.
TARGET, GRAMMAR = "target", "grammar"

FAILED = ("error",)
CUT_SHORT = (*FAILED, "cancelled")  # for callers that see no finish reason


@dataclasses.dataclass(frozen=True)
class Stats:
    """How one completion came about. Times are wall-clock seconds.

    Attributes:
        tokens: the tokens emitted.
        steps: the passes of the target.
        drafted: the drafts that were scored.
        accepted: the drafts that were emitted.
        acceptance_by_depth: of the steps that offered a draft at depth 1, 2, ..., the share that
            accepted one there.
        acceptance_by_drafter: of each drafter's drafts, the share that was accepted. A guess that
            several drafters made counts for the first.
        time_to_first_token: from the prompt's turn in the queue, without compiling.
        prefill_seconds: the prompt's prefill.
        decode_seconds: the steps, shared with the other rows of the batch.
        compile_seconds: compiling that it had to wait for.
        cached_tokens: the tokens of the prompt that hit the prefix cache.
    """

    tokens: int = 0
    steps: int = 0
    drafted: int = 0
    accepted: int = 0
    acceptance_by_depth: tuple[float, ...] = ()
    acceptance_by_drafter: dict[str, float] = dataclasses.field(default_factory=dict)
    time_to_first_token: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    compile_seconds: float = 0.0
    cached_tokens: int = 0

    @property
    def tokens_per_step(self) -> float:
        """1 for plain decoding."""
        return self.tokens / self.steps if self.steps else 0.0

    @property
    def tokens_per_second(self) -> float:
        """While decoding, without prefill and compiling."""
        return self.tokens / self.decode_seconds if self.decode_seconds else 0.0


@dataclasses.dataclass(frozen=True)
class Completion:
    """One prompt's output.

    Equality leaves out the prompt, the seed, the weights' versions, and what depends on the drafts:
    `stats`, `sources`, `draft_trees`, and logprobs, whose rounding varies with a token's place in
    the tree.

    Attributes:
        text: the new text, by default without special tokens, and cut before any stop string.
        token_ids: [T] the new ids, up to and with the end-of-text token or the stop string.
        logprobs: [T] the target's log-probability of each.
        finish_reason: "eos", "length", "context", "stop", "cancelled" or "error".
        stats: counts and times.
        sources: [T] the drafter that guessed each token, "grammar" if it was forced, or "target".
        error: what went wrong, for the finish reason "error".
        top_logprobs: [T] `{id: logprob}` of the likeliest tokens, best first, if asked for.
        prompt_token_ids: the prompt's ids, after any chat template.
        seed: the one that the prompt was given, or that was drawn for it. With it, the same call
            gives the same result.
        weight_versions: [T] for each token, the `version` of the latest `set_params`, which by
            default counts them. Under an adapter, that of its latest `set_adapter`.
        draft_trees: what each step scored, rejected drafts included, if it was asked for.
        routed_experts: [tokens fed, routed layers, K] in int16, if they were asked for. Every token
            of the prompt and the output is fed but the last, and none if there is no output.
        kept_tokens: [T, N] if `kept_tokens=N` was given: the ids that each token was sampled from
            after the filters, best first, and then -1. Where more than N were left, all are -1.
    """

    text: str
    token_ids: list[int]
    logprobs: list[float] = dataclasses.field(compare=False)
    finish_reason: str
    stats: Stats = dataclasses.field(compare=False)
    sources: list[str] = dataclasses.field(default_factory=list, compare=False)
    error: str | None = None
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list, compare=False)
    prompt_token_ids: list[int] = dataclasses.field(default_factory=list, compare=False, repr=False)
    seed: int | None = dataclasses.field(default=None, compare=False)
    weight_versions: list[int] = dataclasses.field(default_factory=list, compare=False, repr=False)
    draft_trees: DraftTrees | None = dataclasses.field(default=None, compare=False, repr=False)
    routed_experts: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    kept_tokens: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)


@dataclasses.dataclass(frozen=True)
class Delta:
    """What one sample has added since its last delta. Joined, they make up its `Completion`.

    The text may lag behind the tokens, by an unfinished character or the start of a stop string.

    Attributes:
        sample: which of the request's `n` it belongs to.
        finish_reason: None until the last delta.
        stop_string: the one that ended the text, if any did.
    """

    sample: int
    text: str
    token_ids: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]
    weight_versions: list[int]
    finish_reason: str | None
    stop_string: str | None = None


@dataclasses.dataclass(frozen=True)
class Score:
    """How likely a continuation is after its prompt.

    Attributes:
        token_ids: [T] the continuation.
        logprobs: [T] the model's log-probability of each, at the call's temperature.
        is_greedy: whether greedy decoding would have written it.
        prompt_token_ids: the prompt's ids, after any chat template.
        cached_tokens: the tokens of the prompt that hit the prefix cache.
        top_logprobs: [T] `{id: logprob}` of the likeliest tokens, best first, if asked for.
        top_token_ids: [T, K] the likeliest tokens as an array, if `top_tokens=K` was given.
        top_token_logprobs: [T, K] theirs, in float32.
        ranks: [T] with those, the place of each of `token_ids` among all tokens, from 1.
    """

    token_ids: list[int]
    logprobs: list[float]
    is_greedy: bool
    prompt_token_ids: list[int] = dataclasses.field(repr=False)
    cached_tokens: int = dataclasses.field(compare=False)
    top_logprobs: list[dict[int, float]] = dataclasses.field(default_factory=list, compare=False)
    top_token_ids: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)
    top_token_logprobs: np.ndarray | None = dataclasses.field(
        default=None, compare=False, repr=False
    )
    ranks: np.ndarray | None = dataclasses.field(default=None, compare=False, repr=False)

    @property
    def total(self) -> float:
        """The log-probability of the whole continuation."""
        return math.fsum(self.logprobs)


class GenerationError(RuntimeError):
    """Some prompts failed. It is raised once the others have finished.

    Attributes:
        results: for each prompt, in order, its `Completion`, or with `n` a list of them. Those that
            failed have the finish reason "error", their tokens so far, and the cause in `error`.
            From `as_completed`, prompts that were skipped or yielded have None. From `score`, each
            is a `Score`.
    """

    def __init__(self, message: str, results: Sequence[Any] = ()) -> None:
        super().__init__(message)
        self.results = list(results)


def error_in(
    result: Completion | list[Completion], reasons: Collection[str] = FAILED
) -> str | None:
    """Why one prompt failed, if any of its samples has one of those finish reasons."""
    samples = result if isinstance(result, list) else [result]
    failed = (one for one in samples if one.finish_reason in reasons)
    return next((one.error or "the LLM was closed" for one in failed), None)


def raise_failures(
    results: Mapping[int, Completion | list[Completion]],
    prompts: int,
    reasons: Collection[str] = FAILED,
) -> None:
    """`results` are by index, for any of a call's prompts."""
    errors = {index: error_in(result, reasons) for index, result in results.items()}
    if failed := sorted(index for index, error in errors.items() if error is not None):
        others = f", and {len(failed) - 1} more" if len(failed) > 1 else ""
        subject = (
            f"prompt {failed[0]} of {prompts} failed{others}"
            if prompts > 1
            else "the prompt failed"
        )
        raise GenerationError(
            f"{subject}: {errors[failed[0]]}. This error's `results` hold what was written, and "
            'on_error="return" would return them',
            [results.get(index) for index in range(prompts)],
        )
