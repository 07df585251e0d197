"""From prompts in any form and container to checked token ids."""

import contextlib
import functools
import numbers
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from jax import Array

from jspec._internal import _checks
from jspec.models.protocol import Model
from jspec.text import chat
from jspec.text import tokenizer as tokenizers
from jspec.text.padding import Padding
from jspec.text.tokenizer import Tokenizer

OnePrompt: TypeAlias = str | Sequence[int] | Sequence[Mapping[str, Any]]  # or chat messages
Tokenized: TypeAlias = np.ndarray | Array | Mapping[str, Any]  # one prompt or many, by its shape
Prompt: TypeAlias = OnePrompt | Tokenized
Prompts: TypeAlias = Iterable[Prompt]

# Tokenizing takes hundreds of bytes a character, so text that can't fit is refused before it.
_CHARACTERS_ALWAYS_ALLOWED = 1_000_000
_CHARACTERS_A_TOKEN = 16  # about four times what prose has


class EncodedPrompt(NamedTuple):
    ids: np.ndarray
    is_chat: bool


class ModelLimits(NamedTuple):
    """The limits of a `Model` that prompts are checked against."""

    vocab_size: int
    max_length: int | None
    eos_ids: tuple[int, ...]


def all_text(ids: Sequence[int] | np.ndarray) -> dict[str, np.ndarray]:
    """Those ids as a prompt, with a mask that says that none of them is padding."""
    return {"input_ids": np.asarray(ids, np.int64), "attention_mask": np.ones(len(ids), bool)}


def split(given: object) -> tuple[list[Any], bool]:
    """The prompts in `given`, by position, and whether it is itself one prompt."""
    if isinstance(given, Mapping):
        return _split_tokenized(given) if "input_ids" in given else ([given], True)
    if isinstance(given, set | frozenset):
        raise TypeError("prompts need an order, which a set lacks: give a list")
    if _is_table(given):
        raise TypeError("prompts must be one column of the table, such as table['prompt']")
    if _is_text_or_ids(given) or not _is_container(given):
        return [given], True
    # A prompt is looked at twice, which would use up an iterator.
    items = [list(item) if isinstance(item, Iterator) else item for item in _items(given)]
    alone = bool(items) and all(map(_is_message_or_id, items))
    return [items] if alone else items, alone


def encode(
    tokenizer: Tokenizer,
    prompt: object,
    model: Model | ModelLimits,
    template_kwargs: Mapping[str, Any] | None = None,
    padding: Padding | None = None,
) -> EncodedPrompt:
    """One prompt's ids, checked against the model. `padding` is that of its whole call."""
    padding = padding or Padding(tokenizer, model.eos_ids)
    prompt, is_chat = rendered(tokenizer, prompt, template_kwargs or {}, padding)
    ids = token_ids(tokenizer, prompt, model, add_special_tokens=not is_chat)
    if not len(ids):
        raise ValueError("the prompt is empty: give at least one token")
    if model.max_length is not None and len(ids) >= model.max_length:
        raise ValueError(
            f"the prompt is too long: it has {len(ids)} tokens, and the model's context of "
            f"{model.max_length} must hold the output too. Shorten it"
        )
    return EncodedPrompt(ids, is_chat)


def rendered(
    tokenizer: Tokenizer, prompt: object, template_kwargs: Mapping[str, Any], padding: Padding
) -> tuple[Any, bool]:
    """One prompt as text or ids, and whether it was a chat."""
    prompt = without_padding(prompt, padding)
    if isinstance(prompt, list) and prompt and isinstance(prompt[0], Mapping):
        return chat.render(tokenizer, prompt, template_kwargs), True
    if name := next(filter(template_kwargs.get, ("tools", "documents")), None):
        raise ValueError(f"{name} go into the chat template: give the prompt as chat messages")
    return prompt, False


def without_padding(prompt: object, padding: Padding) -> Any:
    """Text, a list of messages, or just the real ids."""
    ids = _unmasked_ids(prompt)
    return _unwrapped(prompt) if ids is None else padding.strip(ids)


def padding_of(
    tokenizer: Tokenizer, model: Model | ModelLimits, prompts: Iterable[object]
) -> Padding:
    """For one call's prompts or continuations."""
    rows = []
    for prompt in prompts:
        with contextlib.suppress(TypeError, ValueError):  # it is refused when its turn comes
            if (ids := _unmasked_ids(prompt)) is not None:
                rows.append(ids)
    return Padding(tokenizer, model.eos_ids, rows)


def token_ids(
    tokenizer: Tokenizer, given: object, model: Model | ModelLimits, add_special_tokens: bool
) -> np.ndarray:
    """From text or ids, all inside the model's vocabulary."""
    if isinstance(given, str):
        _require_short_text(given, model)
        given = tokenizers.encode_text(tokenizer, given, add_special_tokens) if given else []
    if isinstance(given, list) and given and isinstance(given[0], str):
        raise TypeError(f"a prompt is text, token ids or chat messages, got {given!r:.60}")
    name, size = "a prompt's token ids", model.vocab_size
    ids = np.asarray(_checks.integers(name, _one_row(name, given)))
    _checks.require(name, ids, lambda x: (x >= 0) & (x < size), f"from 0 to {size - 1}")
    return ids


def _unmasked_ids(prompt: object) -> np.ndarray | None:
    """None unless it is token ids that have no attention mask."""
    field = prompt.get if isinstance(prompt, Mapping) else functools.partial(getattr, prompt)
    if field("attention_mask", None) is not None:
        return None
    items = _unwrapped(prompt)
    if isinstance(items, str) or isinstance(next(iter(items), None), str | Mapping):
        return None
    return _one_row("a prompt's token ids", items)


def _is_table(value: object) -> bool:
    """A tokenized data set doesn't count: each of its rows is what a tokenizer returns."""
    if hasattr(value, "column_names"):
        return "input_ids" not in value.column_names
    return hasattr(value, "columns")


def _is_container(value: object) -> bool:
    indexable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    return indexable and getattr(value, "ndim", None) != 0 and not isinstance(value, str | bytes)


def _is_text_or_ids(value: object) -> bool:
    """Without looking at each item of an array."""
    if getattr(value, "ndim", None) == 1:
        return np.asarray(value).dtype.kind in "biuf"
    return isinstance(value, str)


def _items(container: Any) -> list[Any]:
    return container.to_pylist() if hasattr(container, "to_pylist") else list(container)


def _is_message_or_id(item: object) -> bool:
    if isinstance(item, Mapping):
        return "input_ids" not in item
    is_scalar = isinstance(item, numbers.Number) or getattr(item, "ndim", None) == 0
    return is_scalar and not isinstance(item, str)


def _split_tokenized(tokenized: Mapping[str, Any]) -> tuple[list[Any], bool]:
    rows, alone = split(tokenized["input_ids"])
    if alone:
        return [tokenized], True
    masks = tokenized.get("attention_mask")
    masks = [None] * len(rows) if masks is None else _items(masks)
    if len(masks) != len(rows):
        raise ValueError(f"input_ids has {len(rows)} rows, but attention_mask has {len(masks)}")
    pairs = zip(rows, masks, strict=True)
    return [{"input_ids": row, "attention_mask": mask} for row, mask in pairs], False


def _unwrapped(prompt: object) -> Any:
    """Text, a list of messages, or ids without their padding."""
    if hasattr(prompt, "ids") and hasattr(prompt, "attention_mask"):  # a `tokenizers.Encoding`
        return _unpadded(prompt.ids, prompt.attention_mask)
    if isinstance(prompt, Mapping) and "input_ids" in prompt:
        return _unpadded(prompt["input_ids"], prompt.get("attention_mask"))
    if isinstance(prompt, Mapping) and "role" in prompt:
        return [prompt]
    if _is_text_or_ids(prompt):
        return prompt
    if isinstance(prompt, Mapping | set) or not _is_container(prompt):
        raise TypeError(f"a prompt is text, token ids or chat messages, got {prompt!r:.60}")
    return _items(prompt)


def _unpadded(ids: Any, mask: Any) -> np.ndarray:
    ids = _one_row("input_ids", ids)
    if mask is None:
        return ids
    mask = _one_row("attention_mask", mask)
    if mask.shape != ids.shape:
        raise ValueError(f"input_ids has {len(ids)} entries, but attention_mask has {len(mask)}")
    return ids[mask != 0]


def _one_row(name: str, values: Any) -> np.ndarray:
    """Tokenizers give one prompt a batch axis when they are asked for arrays."""
    array = np.asarray(_checks.as_array(name, values))
    if array.ndim != 1 and array.shape[:-1] != (1,):
        raise TypeError(f"{name} must be one row, got the shape {list(array.shape)}")
    return array.ravel()


def _require_short_text(text: str, model: Model | ModelLimits) -> None:
    limit = max(_CHARACTERS_ALWAYS_ALLOWED, _CHARACTERS_A_TOKEN * (model.max_length or 0))
    if len(text) > limit:
        raise ValueError(
            f"the prompt is too long: it has {len(text):,} characters, and the limit for this "
            f"model is {limit:,}. Shorten it"
        )
