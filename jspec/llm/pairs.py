"""From prompts and their continuations to token ids."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from jspec.engine.kv.prefixes import shared_length
from jspec.engine.passes.score_request import Pair
from jspec.llm.call import checked_cache_salt
from jspec.models.protocol import Model
from jspec.text import prompts as any_prompts
from jspec.text.chat import checked_template_kwargs
from jspec.text.padding import Padding
from jspec.text.tokenizer import Tokenizer


def encode_pairs(
    tokenizer: Tokenizer,
    model: Model,
    prompt: object,
    continuation: object,
    template_kwargs: Mapping[str, Any] | None,
    cache_salt: str | None = None,
) -> tuple[list[Pair], bool]:
    """The pairs in these arguments of `LLM.score`, and whether they are just one, not lists."""
    prompts, one_prompt = any_prompts.split(prompt)
    continuations, one_continuation = any_prompts.split(continuation)
    alone = one_prompt and one_continuation
    # Samples in a list may all have one length, and only some of them an end token.
    batched = () if isinstance(continuation, list | tuple) else continuations
    paddings = [any_prompts.padding_of(tokenizer, model, one) for one in (prompts, batched)]
    prompts *= len(continuations) if one_prompt else 1
    continuations *= len(prompts) if one_continuation else 1
    if len(prompts) != len(continuations):
        raise ValueError(
            f"there are {len(prompts)} prompts and {len(continuations)} continuations: "
            "give as many of each, or just one of either"
        )
    encoder = _Encoder(tokenizer, model, checked_template_kwargs(template_kwargs), *paddings)
    salt, pairs = checked_cache_salt(cache_salt), []
    for index, given in enumerate(zip(prompts, continuations, strict=True)):
        try:
            pairs.append(encoder.pair(*given)._replace(cache_salt=salt))
        except (TypeError, ValueError) as error:
            if not alone:
                error.args = (f"pair {index}: {error}",)
            raise
    return pairs, alone


class _Encoder:
    def __init__(
        self,
        tokenizer: Tokenizer,
        model: Model,
        template_kwargs: Mapping[str, Any],
        prompt_padding: Padding,
        continuation_padding: Padding,
    ) -> None:
        self._prompt_padding, self._continuation_padding = prompt_padding, continuation_padding
        self._tokenizer, self._model, self._template_kwargs = tokenizer, model, template_kwargs
        self._prompt_ids = functools.lru_cache(1)(self._ids)  # a question's choices come in a row

    def pair(self, prompt: Any, continuation: Any) -> Pair:
        prompt, is_chat = any_prompts.rendered(
            self._tokenizer, prompt, self._template_kwargs, self._prompt_padding
        )
        if _is_ids(continuation) or _is_tokenized(continuation):
            continuation = any_prompts.without_padding(continuation, self._continuation_padding)
        elif not isinstance(continuation, str):
            raise TypeError(f"a continuation is text or token ids, got {continuation!r:.60}")
        if isinstance(prompt, str) and isinstance(continuation, str) and prompt.strip():
            # A space belongs to the word after it, so the parts can't be tokenized apart.
            alone = self._prompt_ids(prompt.rstrip(), not is_chat)
            first, rest = split_at_shared(alone, self._ids(prompt + continuation, not is_chat))
        elif isinstance(prompt, str) and isinstance(continuation, str):
            first, rest = self._ids("", False), self._ids(prompt + continuation, False)
        else:
            first, rest = self._ids(prompt, not is_chat), self._ids(continuation, False)
        pair = Pair(first, rest) if len(first) else self._after_start(rest)
        if len(continuation) and not len(pair.continuation):
            raise ValueError(f"the continuation {continuation!r:.60} leaves no token to score")

        length, limit = len(pair.prompt) + len(pair.continuation), self._model.max_length
        if limit is not None and length > limit + 1:  # the last token is only scored, never read
            raise ValueError(
                f"the prompt and the continuation have {length} tokens, and the model's context "
                f"of {limit} can score {limit + 1}. Shorten them"
            )
        return pair

    def _ids(self, given: object, add_special_tokens: bool) -> np.ndarray:
        return any_prompts.token_ids(self._tokenizer, given, self._model, add_special_tokens)

    def _after_start(self, ids: np.ndarray) -> Pair:
        if (start := start_token(self._tokenizer)) is None:
            raise ValueError("the prompt is empty, and the tokenizer has no start or end token")
        return Pair(self._ids([start], False), ids[1:] if start in ids[:1] else ids)


def split_at_shared(prompt: np.ndarray, whole: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """`whole`, cut where its tokens part from the prompt's own, since one may span the join."""
    shared = shared_length(prompt, whole)
    return whole[:shared], whole[shared:]


def _is_ids(value: Any) -> bool:
    return np.ndim(value) == 1 and np.asarray(value).dtype.kind in "iuf"


def _is_tokenized(value: object) -> bool:
    return (isinstance(value, Mapping) and "input_ids" in value) or hasattr(value, "attention_mask")


def start_token(tokenizer: Tokenizer) -> int | None:
    """What a text with no prompt follows."""
    candidates = (getattr(tokenizer, name, None) for name in ("bos_token_id", "eos_token_id"))
    return next((token for token in candidates if token is not None), None)
