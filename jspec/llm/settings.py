"""The keywords of an `LLM`'s calls, each with its type, and the settings of its engine."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Literal, Required, TypeAlias, TypedDict

from jax.typing import ArrayLike

from jspec._internal import _checks, _device
from jspec.engine.adapters import AdapterRoom
from jspec.engine.drafts import history
from jspec.engine.layout import EngineSettings
from jspec.pallas.backends import resolve
from jspec.processors import Processor
from jspec.rules import Rule
from jspec.text import spellings
from jspec.text.output_text import EndCondition

PerPrompt: TypeAlias = ArrayLike | Sequence[float]  # one value, or one for each prompt
Seed: TypeAlias = ArrayLike | Sequence[ArrayLike | None] | None
Stop: TypeAlias = str | Sequence[str] | Sequence[Sequence[str] | None]
OnError: TypeAlias = Literal["raise", "return"]

_MOST_PASS_TOKENS = 2**14


class MoreSettings(TypedDict, total=False):
    """The keywords that `LLM.generate` takes as `**settings`."""

    top_k: PerPrompt
    top_p: PerPrompt
    min_p: PerPrompt
    repetition_penalty: PerPrompt
    presence_penalty: PerPrompt
    frequency_penalty: PerPrompt
    min_new_tokens: PerPrompt
    eos_ids: ArrayLike | Sequence[int] | Sequence[Sequence[int] | None] | None
    rule: Rule | None
    logprobs: str
    top_logprobs: int
    kept_tokens: int
    logit_bias: Mapping[int, float] | Sequence[Mapping[int, float] | None] | None
    processors: Processor | Iterable[Processor]
    regex: str | re.Pattern[str] | Sequence[str | re.Pattern[str] | None] | None
    json_schema: Any
    grammar: str | Sequence[str | None] | None
    bad_words: str | Sequence[str] | None
    allowed_token_ids: ArrayLike | Sequence[int] | None
    thinking_token_budget: int | Sequence[int | None] | None
    new_end_condition: Callable[[], EndCondition] | None
    progress: bool | None
    chat_template_kwargs: Mapping[str, Any] | Sequence[Mapping[str, Any] | None] | None
    skip_special_tokens: bool
    generation_config: bool
    cache_salt: str | Sequence[str | None] | None
    adapter: str | Sequence[str | None] | None
    on_error: OnError
    draft_trees: bool
    return_routed_experts: bool


class CallSettings(MoreSettings, total=False):
    """The keywords of `LLM.generate`, but for `n`, which changes the type of its result."""

    alignment: float
    temperature: PerPrompt
    seed: Seed
    stop: Stop


class OneSample(CallSettings, total=False):
    n: None


class NSamples(CallSettings, total=False):
    n: Required[int]


class AnySamples(CallSettings, total=False):
    n: int | None


def require_known(names: Iterable[str]) -> None:
    if unknown := sorted(set(names) - AnySamples.__annotations__.keys()):
        advice = f"the settings are n, {', '.join(CallSettings.__annotations__)}"
        if spelling := spellings.ADVICE.get(unknown[0]):
            advice = f"in jspec, use {spelling}"
        raise TypeError(f"unknown setting {unknown[0]!r}; {advice}")


def engine_settings(
    *,
    batch_size: int | None,
    backend: str,
    pass_tokens: int | None,
    prefix_bytes: int | None,
    kv_cache_bytes: int | None,
    history_bytes: int | None,
    adapter_slots: int,
    adapter_rank: int,
) -> EngineSettings:
    """Those of `LLM`, checked. With no `batch_size`, it is one replica's."""

    def optional(name: str, value: int | None, least: int, most: int = 2**63) -> int | None:
        return None if value is None else _checks.count(name, value, least, most)

    resolve(backend)
    slots = _checks.count("adapter_slots", adapter_slots, 0)
    rank = _checks.count("adapter_rank", adapter_rank)
    if batch_size is None:
        batch_size = _device.plan().batch_size
    if history_bytes is None:
        history_bytes = 0 if prefix_bytes == 0 else history.USUAL_BYTES
    return EngineSettings(
        batch_size=_checks.count("batch_size", batch_size),
        backend=backend,
        pass_tokens=optional("pass_tokens", pass_tokens, 1, _MOST_PASS_TOKENS),
        prefix_bytes=optional("prefix_bytes", prefix_bytes, 0),
        kv_cache_bytes=optional("kv_cache_bytes", kv_cache_bytes, 1),
        history_bytes=_checks.count("history_bytes", history_bytes, 0, 2**63),
        adapter_room=AdapterRoom(slots, rank) if slots else AdapterRoom(),
    )
