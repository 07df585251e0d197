"""A request: one prompt, its settings, and the tokens so far.

The host's copy of the text is the true one. Whatever the device holds for a request can be dropped
at any time, and made again by a prefill.
"""

import collections
import dataclasses
import functools
import hashlib
from collections.abc import Callable, Hashable, Sequence
from typing import ClassVar, NamedTuple

import jax
import numpy as np

from jspec._internal._jax_settings import JaxSettings
from jspec._internal._types import Notes
from jspec.decode.logprobs import PER_ROW
from jspec.engine.adapters import HeldAdapter
from jspec.engine.kv.pages import Table
from jspec.engine.passes.routes import RouteLog
from jspec.grammar import Grammar, GrammarParser, Lexicon
from jspec.grammar.constraint import Constraint, ThinkingBudget, TokenBans
from jspec.processors import LogitBias, Processors
from jspec.rules import Coupled, Rule
from jspec.sampling import Sampling

USUAL_END_TOKENS = 8  # a row has room for this many, so that neighbours may differ


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


@dataclasses.dataclass(frozen=True)
class BatchKey:
    """What requests have in common if they take their steps together.

    Attributes:
        owner: if not None, the steps are for this call or request alone.
    """

    rule: Rule = dataclasses.field(default=Coupled(), compare=False)
    processors: Processors = dataclasses.field(default=Processors(), compare=False)
    owner: Hashable = None
    jax_settings: JaxSettings = dataclasses.field(default_factory=JaxSettings.current)
    _identity: Hashable = dataclasses.field(init=False)  # of the rule and the processors

    def __post_init__(self) -> None:
        leaves, structure = jax.tree.flatten((self.rule, self.processors))
        object.__setattr__(self, "_identity", (structure, *map(_identity_of, leaves)))

    @property
    def drafts_shape_output(self) -> bool:
        """Under the default rule they can't, and so timing and neighbours may shape the drafts."""
        return not isinstance(self.rule, Coupled)


def _identity_of(leaf: object) -> Hashable:
    """An array on a device is immutable, and its key keeps it alive."""
    if isinstance(leaf, jax.Array):
        return id(leaf)
    array = np.asarray(leaf)
    return array.shape, array.dtype, array.tobytes()


class Features(NamedTuple):
    """What a step computes only on demand. A batch gets all that any of its requests needs."""

    logprobs: str = "raw"
    top_logprobs: int = 0
    biases: int = 0  # the room for them in each row
    grammar: bool = False  # or any other `Constraint`
    end_tokens: int = USUAL_END_TOKENS  # likewise the room
    filters: bool = False  # or penalties: any sampling setting but the temperature
    kept_tokens: int = 0  # how many of those that the filters leave are listed

    def __or__(self, other: "Features") -> "Features":
        return Features(
            self.logprobs if self.logprobs == other.logprobs else PER_ROW,
            max(self.top_logprobs, other.top_logprobs),
            max(self.biases, other.biases),
            self.grammar or other.grammar,
            max(self.end_tokens, other.end_tokens),
            self.filters or other.filters,
            max(self.kept_tokens, other.kept_tokens),
        )


class ScoredDraft(NamedTuple):
    """A node of a step's tree, below its root."""

    token_id: int
    parent: int  # among the step's drafts, or -1 for the root
    source: str
    path_prob: float
    is_on_path: bool  # that the rule accepted, before the text's end cut it


class StepRecord(NamedTuple):
    """What one step did for one request. Drafters go by name."""

    tokens: list[int]
    logprobs: Sequence[float] = ()
    top_logprobs: Sequence[dict[int, float]] = ()  # for each token, if they were asked for
    guessers: Sequence[str] = ()  # the drafter of each accepted draft
    offered: Sequence[str] = ()  # and of each draft that was scored
    depth: int = 0  # of the tree
    weight_version: int = 0
    drafts: Sequence[ScoredDraft] = ()  # if they were asked for
    kept_tokens: Sequence[np.ndarray] = ()  # likewise, for each token


class StepOutput(NamedTuple):
    """What the device reports of one request."""

    request: "EngineRequest"
    step: StepRecord | None
    finish_reason: str | None


@dataclasses.dataclass
class Timings:
    """As in `jspec.Stats`."""

    time_to_first_token: float = 0.0
    prefill_seconds: float = 0.0
    decode_seconds: float = 0.0
    compile_seconds: float = 0.0


@dataclasses.dataclass(eq=False, kw_only=True)
class EngineRequest:
    """One output of one prompt.

    Attributes:
        budget: the most tokens to add.
        key: which requests it can share a batch with.
        call: shared by the requests of one caller. Calls take turns at free rows.
        noise_key: [2] the words of its random key.
        features: those of its whole call, so that a call's programs don't change midway.
        cache_salt: only requests with the same one share prefixes, or draft from each other's text.
        adapter: the latest version of the one that it uses, if any.
        resume_at: a place in the prompt up to which a later prompt will probably agree with it.
        keeps_notes: whether to copy its row of an observer's notes to `notes` as it ends.
        keeps_drafts: whether its steps list their drafts.
        routes: where to keep the experts that its tokens went to, if they are wanted.
        listener: called in the engine's thread when it has grown, and once more when it is done.
        unread: the steps that the listener has yet to take.
        finish_reason: as in `jspec.Completion`; None until it has all its tokens.
        is_done: whether it has also left the engine.
        row: its place on the device, from when it leaves the queue.
        page_table: its pages, or None while it has none.
        cache_tag: stands for the weights under which it took those.
        prefilled: the tokens of its text that prefill has been launched for, or can skip.
        is_prefilled: whether that is all but the last, so that it can decode.
        drafted: the tokens that a draft model has read.
        steps_in_flight: those that were launched for it, and have yet to be recorded.
        is_bound: whether its `constraint`, if it has one, may forbid a token of the latest step.
        preemptions: how often it has lost its KV cache since its last token.
        cached_tokens: those of the prompt that its first prefill didn't have to read.
    """

    is_scored: ClassVar[bool] = False  # whether its output is given

    prompt: np.ndarray
    budget: int
    key: BatchKey
    call: Hashable = None
    sampling: Sampling = Sampling()
    noise_key: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(2, np.uint32))
    eos_ids: tuple[int, ...] = ()
    logprobs: str = "raw"
    top_logprobs: int = 0
    kept_tokens: int = 0
    bias: LogitBias | None = None  # of one row
    grammar: Grammar | None = None
    lexicon: Lexicon | None = None  # for the grammar
    bans: TokenBans | None = None
    thinking_budget: ThinkingBudget | None = None
    features: Features = Features()
    cache_salt: str | None = None
    adapter: HeldAdapter | None = None
    resume_at: int = 0
    keeps_notes: bool = False
    keeps_drafts: bool = False
    routes: RouteLog | None = None
    listener: Callable[["EngineRequest"], None] | None = None

    unread: collections.deque[StepRecord] = dataclasses.field(default_factory=collections.deque)
    finish_reason: str | None = None
    error: BaseException | None = None
    is_done: bool = False
    row: int = -1
    page_table: Table | None = None
    cache_tag: int = 0
    prefilled: int = 0
    is_prefilled: bool = False
    drafted: int = 0
    steps_in_flight: int = 0
    is_bound: bool = True
    preemptions: int = 0
    cached_tokens: int | None = None
    began_at: float | None = None  # its first prefill
    timings: Timings = dataclasses.field(default_factory=Timings)
    notes: Notes = None

    def __post_init__(self) -> None:
        self._tokens, self.length = np.asarray(self.prompt, np.int32), len(self.prompt)

    @property
    def token_ids(self) -> np.ndarray:
        """The prompt and the output."""
        return self._tokens[: self.length]

    @property
    def output_ids(self) -> np.ndarray:
        return self._tokens[len(self.prompt) : self.length]

    @functools.cached_property
    def salt_digest(self) -> int:
        """0 without a `cache_salt`, and else a positive number of 62 bits."""
        if self.cache_salt is None:
            return 0
        digest = hashlib.sha256(self.cache_salt.encode("utf-8", "surrogatepass")).digest()
        return 1 << 61 | int.from_bytes(digest) >> 195

    @property
    def is_isolated(self) -> bool:
        """Whether it takes its steps alone, because one that it shared has failed."""
        return self.key.owner is self

    @property
    def first_scored(self) -> int:
        """The first token whose logits are wanted. All before it may come from the prefix cache."""
        return self.length - 1

    @property
    def emitted(self) -> int:
        return self.length - len(self.prompt)

    @property
    def most_tokens(self) -> int:
        return len(self.prompt) + self.budget

    @functools.cached_property
    def prompt_hash(self) -> int:
        """Equal for the samples of one prompt that have one salt."""
        return hash((self.prompt.tobytes(), self.salt_digest))

    @functools.cached_property
    def constraint(self) -> Constraint | None:
        grammar, lexicon = self.grammar, self.lexicon
        parser = GrammarParser(grammar, lexicon) if grammar and lexicon else None
        parts = parser, self.bans, self.thinking_budget
        return Constraint(*parts) if any(parts) else None

    def append(self, step: StepRecord) -> None:
        end = self.length + len(step.tokens)
        if end > len(self._tokens):
            self._tokens = np.pad(self._tokens, (0, end))
        self._tokens[self.length : end], self.length = step.tokens, end
        self.unread.append(step)
        self.preemptions = 0

    def finish(self, reason: str, error: BaseException | None = None) -> None:
        """Only the first finish reason counts."""
        if self.finish_reason is None:
            self.error, self.finish_reason = error, reason
