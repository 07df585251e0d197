"""What differs between Hugging Face's tokenizers and users' own."""

import functools
import importlib
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol, TypeGuard

import numpy as np

from jspec._internal._transformers import import_transformers, parse_config
from jspec._internal._types import HfTokenizer
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source, as_source
from jspec.text.detokenizer import BROKEN, Decode, Detokenizer

_NAMING_FIELDS = "model_type", "model_name", "tokenizer_class"  # of config.json
_TEKKEN = "tekken.json"
_DECODING = "decode", "_decode"
_SETTINGS_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


class Tokenizer(Protocol):
    """All that a tokenizer needs. Those of transformers add chats, special tokens and grammars."""

    def encode(self, text: str, /) -> Any:
        """The ids, or something that has them as `ids`."""

    def decode(self, ids: list[int], /) -> str:
        """The text."""


def load_tokenizer(uri: str | os.PathLike[str] | Source) -> HfTokenizer:
    source = as_source(uri)
    # transformers would take a file that it couldn't fetch for one that doesn't exist. The
    # vocabulary comes last, so that a cache which has it has the rest.
    for name in _SETTINGS_FILES:
        source.find(name)
    if source.folder is None:  # transformers takes it from the snapshot, for chats with tools
        source.find("additional_chat_templates/tool_use.jinja")
    vocabulary = source.find("tokenizer.json")
    if vocabulary is None:
        source.find("merges.txt")
        vocabulary = source.find_any("vocab.json", "tokenizer.model", _TEKKEN)
    if vocabulary is None:  # transformers would quietly make an empty tokenizer
        missing = f"{source} has no tokenizer.json or other tokenizer files"
        raise source.why_missing("tokenizer.json", missing)
    source.refuse_if_hidden("tokenizer_config.json")

    # With mistral_common installed, transformers would give a class with no template or grammars.
    options = {"mistral_format": False} if vocabulary.with_name(_TEKKEN).exists() else {}

    transformers = import_transformers()
    try:
        if vocabulary.name == _TEKKEN and not source.find("tokenizer_config.json"):
            return _from_tekken(vocabulary)
        config = _config_for_tokenizer(source, vocabulary.parent)
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            vocabulary.parent, config=config, trust_remote_code=False, **options
        )
    except Exception as error:  # the tokenizers library raises plain Exceptions
        for name in (*_SETTINGS_FILES, vocabulary.name):
            _require_readable(source, name)
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"the tokenizer of {source} can't be loaded: {reason}") from error
    if isinstance(length := tokenizer.model_max_length, str):  # every `encode` would fail
        raise CheckpointError(f"model_max_length of {source} must be a number, got {length!r}")
    if isinstance(tokenizer.chat_template, str):  # or a byte order mark would start every chat
        tokenizer.chat_template = tokenizer.chat_template.removeprefix("\ufeff")
    return tokenizer


def _config_for_tokenizer(source: Source, folder: Path) -> Any:
    """Only what chooses its class. transformers would refuse some configs that jspec reads."""
    stored, transformers = source.read_json("config.json") or {}, import_transformers()
    settings = {key: stored[key] for key in _NAMING_FIELDS if key in stored}
    settings["name_or_path"] = str(folder)
    if settings.get("model_type") in transformers.CONFIG_MAPPING:
        return parse_config(settings)
    return transformers.PreTrainedConfig(**settings)


def _require_readable(source: Source, name: str) -> None:
    """Names a file that transformers can't read, which its own errors don't."""
    if not (name.endswith((".json", ".jinja")) and (path := source.find(name))):
        return
    if name.endswith(".json"):
        source.read_json(name)
    if (encoding := json.detect_encoding(path.read_bytes())) != "utf-8":
        raise CheckpointError(
            f"{name} of {source} is in {encoding}, which transformers can't read: "
            "save it as UTF-8 with no byte order mark"
        )


def _from_tekken(path: Path) -> HfTokenizer:
    """With the start token that mistral_common adds, and if that is installed, its template."""
    mistral = importlib.import_module("transformers.integrations.mistral.tokenizer")
    tokenizer = mistral.convert_tekken_tokenizer(str(path))
    tokenizer.add_bos_token = True
    return tokenizer


def share_vocabulary(target: HfTokenizer, draft: HfTokenizer) -> bool:
    """Whether no id means two things. One may have extra tokens, and one that can't tell passes."""
    if not (hasattr(target, "get_vocab") and hasattr(draft, "get_vocab")):
        return True
    smaller, larger = sorted((target.get_vocab().items(), draft.get_vocab().items()), key=len)
    return smaller <= larger


def encode_text(tokenizer: Tokenizer, text: str, add_special_tokens: bool) -> Sequence[int]:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"the prompt is not valid Unicode at character {error.start}") from None
    if not _is_hugging_face(tokenizer):
        encoded = tokenizer.encode(text)
        return getattr(encoded, "ids", encoded)
    has_start = bool(tokenizer.bos_token) and text.startswith(tokenizer.bos_token)
    return tokenizer.encode(
        text, add_special_tokens=add_special_tokens and not has_start, verbose=False
    )


def turn_ends(tokenizer: Tokenizer, eos_ids: Sequence[int], is_chat: bool) -> tuple[int, ...]:
    """The tokenizer's end of a chat's turn, where the model's `eos_ids` have left it out."""
    end = getattr(tokenizer, "eos_token_id", None)
    return (end,) if is_chat and end is not None and end not in eos_ids else ()


def special_tokens(tokenizer: Tokenizer) -> dict[int, str]:
    if _is_bare(tokenizer):
        added = tokenizer.get_added_tokens_decoder()
    else:
        added = getattr(tokenizer, "added_tokens_decoder", {})
    return {index: token.content for index, token in added.items() if token.special}


def special_tokens_in(tokenizer: Tokenizer, texts: Sequence[str]) -> dict[int, str]:
    """The special tokens that any of `texts` mentions, by id."""
    known = special_tokens(tokenizer) if texts else {}
    return {index: own for index, own in known.items() if any(own in text for text in texts)}


def detokenizer_after(
    tokenizer: Tokenizer, prompt: np.ndarray, skips_special: bool = True
) -> Detokenizer:
    context = prompt.tolist() if _is_hugging_face(tokenizer) else []
    return Detokenizer(_decoder(tokenizer, skips_special), context)


def token_text(tokenizer: Tokenizer, token: int) -> str:
    """One token as it reads inside a text, or `<id>` if it is no text by itself.

    It never raises, since a draft may be any id of the model's, which the tokenizer may not know.
    """
    decode = _decoder(tokenizer, skips_special=False)
    try:
        once, twice = decode([token]), decode([token, token])
    except Exception:
        return f"<{token}>"
    text = twice.removeprefix(once)  # some tokenizers drop the space that starts a text
    return text if text and BROKEN not in text else f"<{token}>"


def _decoder(tokenizer: Tokenizer, skips_special: bool) -> Decode:
    if not _is_hugging_face(tokenizer):
        asks = {} if skips_special or not _is_bare(tokenizer) else {"skip_special_tokens": False}
        return functools.partial(tokenizer.decode, **asks)
    if _decodes_as_its_backend(tokenizer):  # which takes a fraction of the time
        backend = tokenizer.backend_tokenizer
        return functools.partial(backend.decode, skip_special_tokens=skips_special)
    # Cleaning up spaces would rewrite text that has already been streamed.
    options = {"skip_special_tokens": skips_special, "clean_up_tokenization_spaces": False}
    return functools.partial(tokenizer.decode, **options)


def _decodes_as_its_backend(tokenizer: HfTokenizer) -> bool:
    """Whether it is a fast tokenizer whose way to decode nobody has changed."""
    if not hasattr(tokenizer, "backend_tokenizer"):
        return False
    usual = import_transformers().PreTrainedTokenizerFast
    methods = ((getattr(tokenizer, name, None), getattr(usual, name, ())) for name in _DECODING)
    return all(getattr(own, "__func__", None) is theirs for own, theirs in methods)


def _is_bare(tokenizer: Tokenizer) -> TypeGuard[Any]:
    """Whether it is a `tokenizers.Tokenizer`."""
    return hasattr(tokenizer, "get_added_tokens_decoder")


def _is_hugging_face(tokenizer: Tokenizer) -> TypeGuard[Any]:
    return hasattr(tokenizer, "all_special_ids")
