"""Between text and token ids, for Hugging Face's tokenizers and for users' own."""

import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from jspec import _checks
from jspec._transformers import import_transformers
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.source import Source, as_source
from jspec.models.protocol import Model

UNFINISHED_CHARACTER = "\N{REPLACEMENT CHARACTER}"
_SETTINGS_FILES = (
    "config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
)


def load_tokenizer(uri: str | os.PathLike[str] | Source, revision: str | None = None) -> Any:
    source = as_source(uri, revision)
    # transformers would take a file that it couldn't fetch for one that doesn't exist. The
    # vocabulary comes last, so that a cache which has it has the rest.
    for name in _SETTINGS_FILES:
        source.find(name)
    vocabulary = source.find("tokenizer.json")
    if vocabulary is None:
        source.find("merges.txt")
        vocabulary = source.find_any("vocab.json", "tokenizer.model")
    if vocabulary is None:  # transformers would quietly make an empty tokenizer
        missing = CheckpointError(f"{source} has no tokenizer.json or other tokenizer files")
        raise source.outage_hiding("tokenizer.json") or missing
    source.warn_if_hidden("tokenizer_config.json", "the tokenizer has its default settings")

    transformers = import_transformers()
    try:
        return transformers.AutoTokenizer.from_pretrained(
            vocabulary.parent, trust_remote_code=False
        )
    except Exception as error:  # the tokenizers library raises plain Exceptions
        reason = str(error).strip().partition("\n")[0]
        raise CheckpointError(f"the tokenizer of {source} can't be loaded: {reason}") from error


def require_same_vocabulary(target: Any, draft: Any, draft_name: str) -> None:
    """One may have extra tokens, but no id may mean two things."""
    if not hasattr(target, "get_vocab"):
        return
    smaller, larger = sorted((target.get_vocab().items(), draft.get_vocab().items()), key=len)
    if not smaller <= larger:
        token, index = min(smaller - larger, key=lambda item: item[1])
        raise ValueError(
            f"the draft {draft_name} has another tokenizer than the target (only one of them has "
            f"{token!r} as id {index}): choose a draft from the target's family"
        )


def is_one_prompt(prompt: Any) -> bool:
    """Text, token ids or chat messages, as opposed to a list of those."""
    if hasattr(prompt, "ndim"):
        return prompt.ndim < 2 and np.asarray(prompt).dtype.kind not in "OUT"
    if isinstance(prompt, str | bytes) or not isinstance(prompt, Sequence):
        return True
    return len(prompt) > 0 and all(map(_is_message_or_id, prompt))


def _is_message_or_id(item: Any) -> bool:
    is_scalar = isinstance(item, int | float) or getattr(item, "ndim", None) == 0
    return isinstance(item, Mapping) or (is_scalar and not isinstance(item, str))


def encode(tokenizer: Any, prompt: Any, model: Model) -> np.ndarray:
    """One prompt's ids, checked against the model."""
    if isinstance(prompt, str):
        ids = _encode_text(tokenizer, prompt, add_special_tokens=True) if prompt else []
    elif isinstance(prompt, Sequence) and prompt and isinstance(prompt[0], Mapping):
        ids = _encode_text(tokenizer, _render_chat(tokenizer, prompt), add_special_tokens=False)
    elif isinstance(prompt, bytes) or np.ndim(prompt) != 1:
        raise TypeError(f"a prompt is text, token ids or chat messages, got {prompt!r:.60}")
    else:
        ids = prompt
    checked = np.asarray(_checks.integers("a prompt's token ids", ids))
    if not len(checked):
        raise ValueError("the prompt is empty: give at least one token")
    if model.max_length is not None and len(checked) >= model.max_length:
        raise ValueError(
            f"the prompt is too long: it has {len(checked)} tokens, and the model's context of "
            f"{model.max_length} must hold the output too. Shorten it"
        )
    size = model.vocab_size
    inside = f"from 0 to {size - 1}"
    _checks.require("a prompt's token ids", checked, lambda x: (x >= 0) & (x < size), inside)
    return checked


def _is_hugging_face(tokenizer: Any) -> bool:
    return hasattr(tokenizer, "all_special_ids")


def _encode_text(tokenizer: Any, text: str, add_special_tokens: bool) -> Any:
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


def _render_chat(tokenizer: Any, messages: Sequence[Any]) -> str:
    if not getattr(tokenizer, "chat_template", None):
        raise ValueError("this model's tokenizer has no chat template: give the prompt as text")
    for message in messages:
        if not (isinstance(message, Mapping) and {"role", "content"} <= message.keys()):
            raise ValueError(f'a chat message needs "role" and "content", got {message!r:.60}')
    try:
        return tokenizer.apply_chat_template(
            list(messages), add_generation_prompt=True, tokenize=False
        )
    except Exception as error:  # templates raise what they like
        raise ValueError(f"the chat template refused the messages: {error}") from error


def special_ids(tokenizer: Any, texts: Sequence[str]) -> list[int]:
    """The ids of those of `texts` that are special tokens."""
    added = tokenizer.added_tokens_decoder if texts and _is_hugging_face(tokenizer) else {}
    return [index for index, token in added.items() if token.special and token.content in texts]


def decoder_after(tokenizer: Any, prompt: np.ndarray) -> Callable[[Sequence[int]], str]:
    """Decodes ids as the continuation of `prompt`. Alone, some would lose their leading space."""
    if not _is_hugging_face(tokenizer):
        return lambda ids: tokenizer.decode(list(ids))

    def decode(ids: Sequence[int]) -> str:
        # Cleaning up spaces would rewrite text that has already been streamed.
        return tokenizer.decode(ids, skip_special_tokens=True, clean_up_tokenization_spaces=False)

    tails = (prompt[-count:].tolist() for count in range(1, 5))  # a character has up to 4 bytes
    tail: list[int] = next((ids for ids in tails if UNFINISHED_CHARACTER not in decode(ids)), [])
    before = decode(tail)

    def continuation(ids: Sequence[int]) -> str:
        text = decode([*tail, *ids])
        return text[len(before) :] if text.startswith(before) else decode(ids)

    return continuation
