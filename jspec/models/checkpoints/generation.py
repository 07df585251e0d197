"""What generation_config.json asks for, besides its end tokens."""

import json

from jspec._internal._types import Json, JsonObject
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.config import Config
from jspec.models.protocol import Model
from jspec.processors import Bans
from jspec.sampling import SAMPLING_SETTINGS, UNFILTERED

_IF_SAMPLED = {"temperature": 1.0, **UNFILTERED, "top_k": 50}  # transformers' defaults
# Settings that jspec lacks, and the value at which each does nothing.
_UNSUPPORTED = {
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "exponential_decay_length_penalty": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "guidance_scale": 1,
    "min_length": 0,
    "no_repeat_ngram_size": 0,
    "num_beams": 1,
    "penalty_alpha": 0,
    "sequence_bias": None,
    "top_h": None,
    "typical_p": 1,
}


def bans_in(stored: JsonObject, eos_ids: tuple[int, ...], where: object) -> Bans | None:
    def ids(name: str, value: Json) -> tuple[int, ...]:
        if not (isinstance(value, list) and all(type(one) is int and one >= 0 for one in value)):
            raise CheckpointError(f"{name} of {where} must be token ids, got {value!r:.60}")
        return tuple(value)

    always, first = (
        ids(name, stored.get(name) or []) for name in ("suppress_tokens", "begin_suppress_tokens")
    )
    words = stored.get("bad_words_ids") or []
    words = [ids("bad_words_ids", word) for word in (words if isinstance(words, list) else [words])]
    always += tuple(word[0] for word in words if len(word) == 1 and word[0] not in eos_ids)
    phrases = tuple(word for word in words if len(word) > 1)
    return Bans(always, first, phrases) if always or first or phrases else None


def stated_bans(bans: Bans | None) -> JsonObject:
    """The inverse of `bans_in`."""
    if bans is None:
        return {}
    names = "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"
    values = bans.always, bans.first, bans.phrases
    return {name: value for name, value in zip(names, values, strict=True) if value}


def sampling_defaults(model: Model, samples: bool) -> JsonObject:
    """For `Sampling`. `samples` is whether the caller has given a temperature."""
    config = getattr(model, "config", None)
    text = config.stored_generation if isinstance(config, Config) else ""
    stored = {name: x for name, x in json.loads(text or "{}").items() if x is not None}
    for name, harmless in _UNSUPPORTED.items():
        if stored.get(name, harmless) != harmless:
            raise ValueError(
                f"generation_config.json has {name} = {stored[name]!r}, which jspec lacks: "
                "leave generation_config off, and give the sampling settings yourself"
            )
    penalties = (name for name in SAMPLING_SETTINGS if name not in _IF_SAMPLED)
    defaults = {name: stored[name] for name in penalties if name in stored}
    if stored.get("do_sample") or (samples and stored):
        defaults |= {name: stored.get(name, value) for name, value in _IF_SAMPLED.items()}
    return defaults
