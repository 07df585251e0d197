"""A call's settings, checked, with a value for each of its prompts."""

import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any, Unpack

import jax
import numpy as np

from jspec._internal import _checks
from jspec.engine.request import BatchKey, EngineRequest, Features, power_of_two
from jspec.grammar import Grammar
from jspec.llm.adapters import NamedAdapters
from jspec.llm.settings import AnySamples, PerPrompt, require_known
from jspec.processors import LogitBias, Processors
from jspec.rules import Aligned, Rule
from jspec.sampling import GREEDY, SAMPLING_SETTINGS, Sampling, is_filtered, is_penalized
from jspec.text import limits
from jspec.text.chat import checked_template_kwargs
from jspec.text.seeds import as_integer, fresh_seed, sample_keys, seed_words
from jspec.verification import checked_rule

_MOST_KEPT_TOKENS = 1024


class Call:
    """The settings for `count` prompts.

    `defaults` are for the sampling settings that are left out, `draw_seed` for seeds, and
    `adapters` for the names in `adapter`.
    """

    def __init__(
        self,
        count: int,
        max_new_tokens: PerPrompt,
        defaults: Mapping[str, Any] | None = None,
        draw_seed: Callable[[], int] = fresh_seed,
        adapters: NamedAdapters = NamedAdapters(),
        /,
        **settings: Unpack[AnySamples],
    ) -> None:
        require_known(settings)
        given: Callable[..., Any] = settings.get
        self.count, self.n, self.progress = count, given("n"), given("progress")
        self.samples = 1 if self.n is None else _checks.count("n", self.n, 1, limits.MOST_SAMPLES)
        if self.samples > 1:
            _checks.count(
                "n times the prompts", count * self.samples, 0, limits.MOST_SAMPLES_IN_ALL
            )
        if (on_error := given("on_error", "raise")) not in ("raise", "return"):
            raise ValueError(f'on_error must be "raise" or "return", got {on_error!r:.60}')
        self.raises = on_error == "raise"

        def each(name: str, convert: Callable[[Any], Any]) -> list[Any]:
            return self._each(name, given(name), convert)

        # What is read.
        self._cache_salts = each("cache_salt", checked_cache_salt)
        adapter = given("adapter", ...)
        adapter = adapters.default if adapter is ... else adapter
        self._adapters = self._each("adapter", adapter, adapters.find)
        templates = each("chat_template_kwargs", checked_template_kwargs)
        self.template_kwargs = [own or {} for own in templates]

        # What is reported.
        self.logprobs = given("logprobs", "raw")
        self.top_logprobs = _checks.count("top_logprobs", given("top_logprobs", 0), 0)
        self._kept_tokens = _checks.count(
            "kept_tokens", given("kept_tokens", 0), 0, _MOST_KEPT_TOKENS
        )
        self.skips_special = bool(given("skip_special_tokens", True))
        self._keeps_drafts = bool(given("draft_trees"))
        self.returns_routes = bool(given("return_routed_experts"))

        # Where an answer ends.
        self.eos_ids, self.stops = self._eos_ids(given("eos_ids")), self._stops(given("stop"))
        self.new_end_condition = given("new_end_condition")
        budgets = _checks.integers("max_new_tokens", max_new_tokens)
        _checks.require("max_new_tokens", budgets, lambda budget: budget >= 0, "at least 0")
        self._budgets = self._per_prompt("max_new_tokens", budgets)

        # What it may say.
        self.processors = Processors.of(given("processors", ()))
        self.bias = self._bias(given("logit_bias"))
        self.grammars = self._grammars(given("regex"), given("json_schema"), given("grammar"))
        self.bad_words = _bad_words(given("bad_words"))
        self.allowed_ids = _allowed_ids(given("allowed_token_ids"))
        self.thinking_budgets = each("thinking_token_budget", _thinking_budget)

        # How its tokens are drawn.
        self.rule = _rule(given("rule"), given("alignment", 1.0))
        self._sampling = self._sampling_of(settings, dict(defaults or {}))
        words = self._seeds(given("seed"), draw_seed)
        self._key_data = sample_keys(words, count, self.samples)
        self._seed_words = np.broadcast_to(words, (count, 2))
        if any(map(all, zip(self.grammars, self._sampling.min_new_tokens, strict=True))):
            raise ValueError(
                "regex, json_schema and grammar decide where an answer ends: drop min_new_tokens"
            )
        self.identity = object()
        has_bans = bool(self.bad_words) or self.allowed_ids is not None
        limits_thoughts = any(budget is not None for budget in self.thinking_budgets)
        self._features = Features(
            self.logprobs,
            top_logprobs=self.top_logprobs and power_of_two(self.top_logprobs),
            biases=0 if self.bias is None else self.bias.ids.shape[1],
            grammar=any(self.grammars) or has_bans or limits_thoughts,
            filters=bool(np.any(is_filtered(self._sampling) | is_penalized(self._sampling))),
            # One more, to see an overflow.
            kept_tokens=self._kept_tokens and power_of_two(self._kept_tokens) + 1,
        )

    def require_fit(self, vocab_size: int) -> None:
        """Raises unless the settings suit such a model."""
        inside = f"below the vocabulary's size of {vocab_size}"
        for ends in {id(ends): ends for ends in self.eos_ids if ends is not None}.values():
            _checks.require("eos_ids", ends, lambda ids: ids < vocab_size, inside)  # -1 is padding
        if (allowed := self.allowed_ids) is not None:
            _checks.require("allowed_token_ids", allowed, lambda ids: ids < vocab_size, inside)
        if self.bias is not None:
            self.bias.require_fit(self.count, vocab_size)
        self.processors.checked(1, vocab_size)  # a prompt may get any row, so none is for one row
        top_logprobs = min(self._features.top_logprobs, vocab_size)
        self._features = self._features._replace(
            top_logprobs=top_logprobs, kept_tokens=min(self._features.kept_tokens, vocab_size)
        )

    def requests(
        self,
        index: int,
        prompt: np.ndarray,
        key: BatchKey,
        eos_ids: tuple[int, ...],
        **fields: Any,
    ) -> list[EngineRequest]:
        """One for each sample of that prompt. `fields` are those that take a tokenizer to know."""
        request = functools.partial(
            EngineRequest,
            prompt=prompt,
            budget=int(self._budgets[index]),
            key=key,
            call=self.identity,
            sampling=jax.tree.map(lambda values: values[index], self._sampling),
            eos_ids=eos_ids,
            logprobs=self.logprobs,
            top_logprobs=self.top_logprobs,
            kept_tokens=self._kept_tokens,
            bias=jax.tree.map(lambda rows: rows[index % len(rows), None], self.bias),
            features=self._features
            | self._features._replace(end_tokens=power_of_two(len(eos_ids))),
            cache_salt=self._cache_salts[index],
            adapter=self._adapters[index],
            keeps_drafts=self._keeps_drafts,
            **fields,
        )
        return [request(noise_key=words) for words in self._key_data[index]]

    def seed(self, index: int) -> int:
        return as_integer(self._seed_words[index])

    def _sampling_of(self, settings: Mapping[str, Any], defaults: dict[str, Any]) -> Sampling:
        usual = vars(Sampling()) | defaults
        names = [name for name in SAMPLING_SETTINGS if settings.get(name, GREEDY) is not GREEDY]
        checked = Sampling(**defaults | {x: _filled(settings[x], usual[x]) for x in names})
        return checked.replace(
            **{name: self._per_prompt(name, value) for name, value in vars(checked).items()}
        )

    def _eos_ids(self, given: object) -> list[np.ndarray | None]:
        """As with stop strings, a prompt's own are a list within the list."""
        if getattr(given, "ndim", 0) > 1:
            given = list(np.asarray(given))
        if not isinstance(given, list | tuple) or not any(
            one is None or np.ndim(one) for one in given[: limits.MOST_STOPS]
        ):
            return [None if given is None else _end_tokens(given)] * self.count
        if len(given) == 1 and given[0] is not None:  # as a tokenizer gives one text's ids
            return [_end_tokens(given[0])] * self.count
        return self._each("eos_ids", given, _end_tokens)

    def _each(self, name: str, given: object, convert: Callable[[Any], Any]) -> list[Any]:
        """From one value or a list with one for each prompt. None stays."""
        if not isinstance(given, list | tuple):
            return [None if given is None else convert(given)] * self.count
        self._per_prompt(name, np.zeros(len(given)))
        return [None if value is None else convert(value) for value in given]

    def _stops(self, stop: object) -> list[tuple[str, ...]]:
        """A list of strings is for every prompt, so a prompt's own are a list within the list."""
        items = stop[: self.count + 1] if isinstance(stop, list | tuple) else ()
        if not any(isinstance(item, list | tuple | set) for item in items):
            return [_stop_strings(stop)] * self.count
        return [stops or () for stops in self._each("stop", stop, _stop_strings)]

    def _bias(self, given: Any) -> LogitBias | None:
        if not isinstance(given, list | tuple):
            return LogitBias([given]) if given else None
        return LogitBias([own or {} for own in self._each("logit_bias", given, lambda x: x)])

    def _grammars(self, regex: object, json_schema: object, rules: object) -> list[Grammar | None]:
        kinds = {
            "regex": self._each("regex", regex, Grammar.from_regex),
            "json_schema": self._each("json_schema", json_schema, Grammar.from_json_schema),
            "grammar": self._each("grammar", rules, Grammar.from_rules),
        }
        for one, other in itertools.combinations(kinds, 2):
            if any(map(all, zip(kinds[one], kinds[other], strict=True))):
                raise ValueError(f"give a prompt {one} or {other}, not both")
        return [next(filter(None, own), None) for own in zip(*kinds.values(), strict=True)]

    def _per_prompt(self, name: str, values: Any) -> np.ndarray:
        if np.shape(values) not in ((), (self.count,)):
            raise ValueError(
                f"{name} must be one value, or one for each of the {self.count} prompts; "
                f"got {np.size(values)}"
            )
        return np.broadcast_to(np.asarray(values), self.count)

    def _seeds(self, seed: object, draw: Callable[[], int]) -> np.ndarray:
        if self.count == 2 and isinstance(seed, np.ndarray) and seed.ndim == 1:
            seed = seed.tolist()  # a seed for each prompt, though it could be the words of one key
        words = seed_words(seed, draw)
        self._per_prompt("seed", words[..., 0])
        return words


def checked_cache_salt(salt: object) -> str | None:
    if not isinstance(salt, str | None):
        raise TypeError(f"cache_salt must be text, got {salt!r:.60}")
    return salt


def _stop_strings(stop: object) -> tuple[str, ...]:
    stops = () if stop is None else tuple(stop) if isinstance(stop, list | tuple | set) else (stop,)
    _checks.count("the number of stop strings", len(stops), 0, limits.MOST_STOPS)
    if not all(isinstance(one, str) and one for one in stops):
        raise ValueError(
            f"stop must be a string or a list of strings, none empty; got {stop!r:.200}"
        )
    _checks.count("the stop strings' length", sum(map(len, stops)), 0, limits.MOST_STOP_CHARACTERS)
    return stops


def _bad_words(given: object) -> tuple[str, ...]:
    words = tuple(given) if isinstance(given, list | tuple | set) else (given,)
    if given is None:
        return ()
    if not all(isinstance(word, str) and word for word in words):
        raise ValueError(f"bad_words must be a list of strings, none empty; got {given!r:.200}")
    _checks.count("the length of bad_words", sum(map(len, words)), 0, limits.MOST_STOP_CHARACTERS)
    return words


def _allowed_ids(given: Any) -> np.ndarray | None:
    if given is None:
        return None
    ids = np.asarray(_checks.integers("allowed_token_ids", given))
    if ids.ndim != 1 or not ids.size:
        raise ValueError("allowed_token_ids must be one list of ids for the call, not empty")
    _checks.require("allowed_token_ids", ids, lambda ids: ids >= 0, "at least 0")
    return ids


def _thinking_budget(tokens: Any) -> int:
    return _checks.count("thinking_token_budget", tokens, 0)


def _end_tokens(ids: Any) -> np.ndarray:
    if isinstance(ids, list | tuple) or np.ndim(ids):
        _checks.count("the number of eos_ids", len(ids), 0, limits.MOST_STOPS)
    return np.asarray(_checks.integers("eos_ids", ids)).ravel()


def _filled(values: Any, default: Any) -> Any:
    """In a list with a value for each prompt, None stands for the default."""
    is_list = isinstance(values, list | tuple)
    return [default if value is None else value for value in values] if is_list else values


def _rule(rule: Rule | None, alignment: float) -> Rule:
    aligned = Aligned(alignment)
    if aligned.alignment.ndim:
        raise ValueError(f"alignment must be one number, got {alignment!r}")
    if aligned.alignment == 1:
        return checked_rule(rule)
    if rule is not None:
        raise ValueError("alignment chooses a rule of its own: give alignment or rule, not both")
    return aligned
