"""A call's settings, checked and dealt out to its prompts."""

import dataclasses
import numbers
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeAlias, TypedDict

import jax
import numpy as np
from jax.typing import ArrayLike

from jspec import _checks, noise
from jspec._checks import Numbers
from jspec.engine.jobs import Job
from jspec.grammar import Grammar
from jspec.processors import LogitBias, Processor, Processors
from jspec.rules import Aligned, Rule
from jspec.sampling import Sampling
from jspec.text.chat import checked_template_kwargs
from jspec.verification import checked_rule

PerPrompt: TypeAlias = ArrayLike | Sequence[float]  # one value, or one for each prompt
Seed: TypeAlias = ArrayLike | Sequence[ArrayLike]
Stop: TypeAlias = str | Sequence[str] | Sequence[Sequence[str] | None]


class Settings(TypedDict, total=False):
    """The further keywords of `LLM.generate`."""

    top_k: PerPrompt
    top_p: PerPrompt
    min_p: PerPrompt
    repetition_penalty: PerPrompt
    presence_penalty: PerPrompt
    frequency_penalty: PerPrompt
    min_new_tokens: PerPrompt
    n: int | None
    eos_ids: ArrayLike | Sequence[int] | None
    rule: Rule | None
    logprobs: str
    top_logprobs: int
    logit_bias: Mapping[int, float] | Sequence[Mapping[int, float] | None] | None
    processors: Processor | Iterable[Processor]
    regex: str | re.Pattern[str] | Sequence[str | re.Pattern[str] | None] | None
    json_schema: Any
    progress: bool | None
    chat_template_kwargs: Mapping[str, Any] | None


class Call:
    """The settings for `count` prompts."""

    def __init__(
        self,
        count: int,
        max_new_tokens: PerPrompt,
        *,
        alignment: float = 1.0,
        seed: Seed = 0,
        stop: Stop = (),
        n: int | None = None,
        eos_ids: Numbers | None = None,
        rule: Rule | None = None,
        logprobs: str = "raw",
        top_logprobs: int = 0,
        logit_bias: Any = None,
        processors: Processor | Iterable[Processor] = (),
        regex: Any = None,
        json_schema: Any = None,
        progress: bool | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **sampling: Any,
    ) -> None:
        known = {field.name for field in dataclasses.fields(Sampling)}
        if unknown := sampling.keys() - known:
            choices = ", ".join(Settings.__annotations__)
            raise TypeError(f"unknown setting {min(unknown)!r}; the further ones are {choices}")
        self.count, self.n, self.logprobs, self.progress = count, n, logprobs, progress
        self.samples = 1 if n is None else _checks.count("n", n)
        self.eos_ids = None if eos_ids is None else _checks.integers("eos_ids", eos_ids).ravel()
        self.top_logprobs = _checks.count("top_logprobs", top_logprobs, 0)
        self.stops = self._stops(stop)
        self.processors = Processors.of(processors)
        self.bias = self._bias(logit_bias)
        self.grammars = self._grammars(regex, json_schema)
        self.template_kwargs = checked_template_kwargs(chat_template_kwargs)
        self.rule = _rule(rule, alignment)
        budgets = _checks.integers("max_new_tokens", max_new_tokens)
        _checks.require("max_new_tokens", budgets, lambda budget: budget >= 0, "at least 0")
        self._budgets = self._per_prompt("max_new_tokens", budgets)
        checked = Sampling(**sampling)
        self._sampling = checked.replace(
            **{name: self._per_prompt(name, value) for name, value in vars(checked).items()}
        )
        self._key_data = self._keys(seed)
        if any(map(all, zip(self.grammars, self._sampling.min_new_tokens, strict=True))):
            raise ValueError(
                "regex and json_schema decide where an answer ends: drop min_new_tokens"
            )

    def job(self, index: int, ids: np.ndarray, is_chat: bool = False) -> Job:
        sampling = jax.tree.map(lambda values: values[index], self._sampling)
        bias = jax.tree.map(lambda rows: rows[index % len(rows), None], self.bias)
        budget, keys = int(self._budgets[index]), self._key_data[index]
        return Job(index, ids, budget, sampling, keys, is_chat, bias, self.grammars[index])

    def _each(self, name: str, given: Any, convert: Callable[[Any], Any]) -> list[Any]:
        """From one value or a list with one for each prompt. None stays."""
        if not isinstance(given, list | tuple):
            return [None if given is None else convert(given)] * self.count
        self._per_prompt(name, np.zeros(len(given)))
        return [None if value is None else convert(value) for value in given]

    def _stops(self, stop: Any) -> list[tuple[str, ...]]:
        """A list of strings is for every prompt, so a prompt's own are a list within the list."""
        items = stop if isinstance(stop, list | tuple) else ()
        if not any(isinstance(item, list | tuple | set) for item in items):
            return [_stop_strings(stop)] * self.count
        return [stops or () for stops in self._each("stop", stop, _stop_strings)]

    def _bias(self, given: Any) -> LogitBias | None:
        if not isinstance(given, list | tuple):
            return LogitBias([given]) if given else None
        return LogitBias([own or {} for own in self._each("logit_bias", given, lambda x: x)])

    def _grammars(self, regex: Any, json_schema: Any) -> list[Grammar | None]:
        patterns = self._each("regex", regex, Grammar.from_regex)
        schemas = self._each("json_schema", json_schema, Grammar.from_json_schema)
        if any(map(all, zip(patterns, schemas, strict=True))):
            raise ValueError("give a prompt regex or json_schema, not both")
        return [pattern or schema for pattern, schema in zip(patterns, schemas, strict=True)]

    def _per_prompt(self, name: str, values: Any) -> np.ndarray:
        if np.shape(values) not in ((), (self.count,)):
            raise ValueError(
                f"{name} must be one value, or one for each of the {self.count} prompts; "
                f"got {np.size(values)}"
            )
        return np.broadcast_to(np.asarray(values), self.count)

    def _keys(self, seed: Any) -> np.ndarray:
        """[count, samples, 2]. A prompt with a seed of its own counts as the first of its call."""
        if self.count == 2 and isinstance(seed, np.ndarray) and seed.ndim == 1:
            seed = seed.tolist()  # a seed for each prompt, though it could be the words of one key
        words = _seed_words(seed)
        self._per_prompt("seed", words[..., 0])
        place = np.arange(self.count) * (words.ndim == 1)
        keys = _fold(np.broadcast_to(words, (self.count, 2)), place)[:, None]
        further = _fold(keys, np.arange(1, self.samples)[None])
        return np.concatenate([keys, further], axis=1)


def _fold(words: np.ndarray, data: np.ndarray) -> np.ndarray:
    """`jax.random.fold_in` on the host, where a new number of prompts compiles nothing."""
    key0, key1, data = np.broadcast_arrays(words[..., 0], words[..., 1], data.astype(np.uint32))
    signed = (part.astype(np.int32) for part in (key0, key1, 0 * data, data))
    return np.stack(noise.threefry(*signed), axis=-1).astype(np.uint32)


def _seed_words(seed: Any) -> np.ndarray:
    """[2] or [prompts, 2], as `jax.random.key` would make them."""
    is_array = isinstance(seed, jax.Array | np.ndarray)
    if is_array and seed.dtype == np.uint32 and seed.shape[-1:] == (2,):
        return np.asarray(seed)  # jax.random.PRNGKey's style
    if isinstance(seed, jax.Array) and jax.dtypes.issubdtype(seed.dtype, jax.dtypes.prng_key):
        words = np.stack(noise.key_words(seed.reshape(-1)), axis=-1)
        return words.astype(np.uint32).reshape(*seed.shape, 2)
    if isinstance(seed, Sequence) and not isinstance(seed, str):
        return np.array([_seed_words(one) for one in seed], np.uint32).reshape(-1, 2)
    if hasattr(seed, "tolist"):
        return _seed_words(seed.tolist())
    if isinstance(seed, bool) or not isinstance(seed, numbers.Integral):
        raise TypeError(f"seed must be an integer or a jax.random.key, got {seed!r}")
    return np.array(divmod(_checks.count("seed", seed, 0, 2**64 - 1), 2**32), np.uint32)


def _stop_strings(stop: Any) -> tuple[str, ...]:
    stops = () if stop is None else tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    if not all(isinstance(one, str) and one for one in stops):
        raise ValueError(f"stop must be a string or a list of strings, none empty; got {stop!r}")
    return stops


def _rule(rule: Rule | None, alignment: float) -> Rule:
    aligned = Aligned(alignment)
    if aligned.alignment.ndim:
        raise ValueError(f"alignment must be one number, got {alignment!r}")
    if aligned.alignment == 1:
        return checked_rule(rule)
    if rule is not None:
        raise ValueError("alignment chooses a rule of its own: give alignment or rule, not both")
    return aligned
