"""The model behind the routes, and what they all need to know about it."""

from collections.abc import Sequence
from types import EllipsisType

import numpy as np

from jspec._internal._jax_settings import JaxSettings
from jspec._internal._transformers import import_transformers
from jspec.grammar import Lexicon
from jspec.llm import LLM
from jspec.server.bodies import ForModel, SamplingFields
from jspec.server.chat_prompt import ChatTemplate
from jspec.server.errors import ApiError
from jspec.text import prompts
from jspec.text.padding import Padding
from jspec.text.tokenizer import detokenizer_after, turn_ends

_USUAL_CONTEXT = 8192  # for a model that has no limit of its own


class ServedModel:
    """An `LLM` with its names, its chat template and the limits of its routes.

    Attributes:
        context: the most tokens in a prompt and its answer together.
        logprobs: their kind, as in `LLM.generate`.
        jax_settings: those under which the app was made, so that its owner's requests and its
            clients' share a batch.
    """

    def __init__(
        self,
        llm: LLM,
        name: str,
        template: ChatTemplate,
        max_model_len: int | None,
        logprobs: str,
        reports_cached_tokens: bool,
        returns_routes: bool,
    ) -> None:
        target, self.template = llm.info, template
        self.llm, self.tokenizer, self.name, self.logprobs = llm, llm.tokenizer, name, logprobs
        self.reports_cached_tokens, self.returns_routes = reports_cached_tokens, returns_routes
        if returns_routes and not target.has_experts:
            raise ValueError(f"{name} has no experts, so it has no routed experts to return")
        self.limits = prompts.ModelLimits(target.vocab_size, target.max_length, target.eos_ids)
        self.context = max_model_len or target.max_length or _USUAL_CONTEXT
        if self.context > (target.max_length or self.context):
            raise ValueError(
                f"max_model_len is {self.context}, but the model's context is {target.max_length}"
            )
        added = getattr(llm.tokenizer, "added_tokens_decoder", {})
        self.special_tokens = {token for token, one in added.items() if one.special}
        self._padding = Padding(llm.tokenizer, target.eos_ids)
        self.sampling_defaults = {"temperature": 1.0} | llm.sampling_defaults
        self.jax_settings = JaxSettings.current()
        # Converting the tokenizer would hold up every client. Grammars find it in a cache.
        self._lexicon = self._new_lexicon(skips_special=True)
        if template.form.thought or template.form.calls:  # whose markers may be special
            self._new_lexicon(skips_special=False)

    @property
    def names(self) -> list[str]:
        """Its own, and then those of its adapters."""
        return list(dict.fromkeys([self.name, *self.llm.adapters]))

    def adapter_for(self, body: ForModel) -> str | EllipsisType:
        """As the keyword `adapter`."""
        return body.model if body.model and body.model != self.name else ...

    def require_named_by(self, body: ForModel) -> None:
        self.require_name(body.model or self.name)

    def require_name(self, name: str) -> None:
        if name not in self.names:
            known = ", ".join(map(repr, self.names))
            message = f"there is no model {name!r:.200}: this server has {known:.2000}"
            raise ApiError(404, message, "model", "model_not_found")

    def encode(self, prompt: str | Sequence[int], add_special_tokens: bool) -> np.ndarray:
        given = prompt if isinstance(prompt, str) else np.array(prompt, np.int32)
        return prompts.token_ids(self.tokenizer, given, self.limits, add_special_tokens)

    def encode_prompt(self, prompt: str | Sequence[int], add_special_tokens: bool) -> np.ndarray:
        ids = self.encode(prompt, add_special_tokens)
        if not isinstance(prompt, str) and self._padding.is_evident(ids):
            raise ApiError(400, "the prompt's ids start or end with padding: take it off", "prompt")
        return ids

    def truncated(
        self, prompt: np.ndarray, body: SamplingFields, max_tokens: int | None
    ) -> np.ndarray:
        if (kept := body.truncate_prompt_tokens) is None:
            return prompt
        if kept == -1:
            kept = max(self.context - (max_tokens or 1), 1)
        if body.truncation_side == "right":
            return prompt[:kept]
        return prompt[max(len(prompt) - kept, 0) :]

    def budget_after(self, prompt: np.ndarray, max_tokens: int | None) -> int:
        """By default, all that the context has room for."""
        if not len(prompt):
            raise ApiError(400, "the prompt is empty: give at least one token", "prompt")
        room, wanted = self.context - len(prompt), max_tokens or 1
        if wanted > room:
            raise ApiError(
                400,
                f"This model's maximum context length is {self.context} tokens, but the prompt "
                f"has {len(prompt)} and the answer needs room for {wanted}",
                code="context_length_exceeded",
            )
        return room if max_tokens is None else max_tokens

    def bytes_of(self, token: int) -> bytes:
        if self._lexicon is None:
            return self.tokenizer.decode([token]).encode()
        return self._lexicon.bytes_of(token)

    def text_of(self, tokens: Sequence[int], skips_special: bool) -> str:
        start = np.zeros(0, np.int32)
        return detokenizer_after(self.tokenizer, start, skips_special).text_of(tokens)

    def names_of(self, tokens: list[int]) -> list[str]:
        """As the tokenizer's own files spell them."""
        if hasattr(self.tokenizer, "convert_ids_to_tokens"):
            return self.tokenizer.convert_ids_to_tokens(tokens)
        return [self.tokenizer.decode([token]) for token in tokens]

    def ends_of(self, is_chat: bool) -> tuple[int, ...]:
        own = self.limits.eos_ids
        return *own, *turn_ends(self.tokenizer, own, is_chat)

    def _new_lexicon(self, skips_special: bool) -> Lexicon | None:
        if not isinstance(self.tokenizer, import_transformers().PreTrainedTokenizerFast):
            return None
        try:
            return Lexicon(
                self.tokenizer, self.limits.vocab_size, self.limits.eos_ids or (0,), skips_special
            )
        except ValueError:  # llguidance knows only the decoders that have bytes
            return None
