"""From Tunix's sampling settings to those of an `LLM`."""

import collections
import itertools
from typing import Any

import numpy as np
from tunix.rl.common import UNSET_ROUTED_EXPERT
from tunix.rl.rollout.base_rollout import RolloutConfig

from jspec.text.results import Completion
from jspec.text.seeds import seed_words

# Fields of Tunix's settings, each with the only value that is supported.
_FIXED: dict[str, Any] = {"beam_size": None, "num_logprobs": 1, "return_logits": False}


def require_supported(settings: Any, **fixed: Any) -> None:
    """Takes a `RolloutConfig`, or anything that has some of its fields."""
    for name, supported in (_FIXED | fixed).items():
        value = getattr(settings, name, supported)
        if np.ndim(value) or value != supported:
            raise ValueError(f"jspec's rollouts need {name}={supported}, got {value!r:.80}")


def temperature_of(config: RolloutConfig) -> float:
    """Without `top_p`, Tunix's own sampler is greedy."""
    return 0.0 if config.top_p is None else config.temperature


def llm_settings(
    temperature: float, top_p: float | None, top_k: int | None, eos_ids: list[int]
) -> dict[str, Any]:
    return {
        "temperature": temperature,
        "top_p": 1.0 if top_p is None else top_p,
        "top_k": max(top_k or 0, 0),
        "eos_ids": eos_ids,
        "logprobs": "tempered",
    }


def routes_of(result: Completion, is_read: np.ndarray, tokens: int) -> np.ndarray | None:
    """As Tunix's learners align them: a row for each place of the prompt, and for `tokens` more.

    Those that were not fed, such as the places that aren't `is_read`, are Tunix's unset expert.
    """
    if (fed := result.routed_experts) is None:
        return None
    places = np.flatnonzero(np.append(is_read, np.ones(tokens, bool)))[: len(fed)]
    routes = np.full((len(is_read) + tokens, *fed.shape[1:]), UNSET_ROUTED_EXPERT, fed.dtype)
    routes[places] = fed[: len(places)]
    return routes


def child_seed(seed: object, index: int) -> np.ndarray:
    """A seed whose noise is independent of its parent's, and of every other index's."""
    parent = seed_words(seed).ravel().tolist()
    return np.random.SeedSequence(parent, spawn_key=[index]).generate_state(2)


class ChildSeeds:
    """Makes a stream of each seed: the seed itself, and then its children."""

    def __init__(self) -> None:
        self._counters: dict[bytes, itertools.count[int]] = collections.defaultdict(itertools.count)

    def next(self, seed: object) -> Any:
        if seed is None:  # the `LLM` draws one
            return None
        index = next(self._counters[seed_words(seed).tobytes()])
        return child_seed(seed, index) if index else seed
