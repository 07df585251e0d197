"""Drafts with a model that has another tokenizer."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _checks, _control, _memory, _program
from jspec._internal._pytree import static
from jspec._internal._types import Cache
from jspec.drafters.draft import Draft
from jspec.drafters.draft_model import DraftModel
from jspec.drafters.model_network import ModelProgress, keep_places
from jspec.drafters.network_drafter import NetworkState
from jspec.drafters.protocol import Outcome, Request
from jspec.drafters.translated.network import PiecesRead, TranslatedNetwork
from jspec.drafters.translated.own_text import OwnText
from jspec.drafters.translated.translation import Translation
from jspec.models import passes
from jspec.models.attention import cache as caches
from jspec.models.attention.cache import Path
from jspec.models.protocol import Model

_SPARE_LANES = 2  # so that a chain can read a token of three pieces, such as a number
_LEAST_WINDOW = 8
# A short text needs no whole window, only room for a system prompt and a few pieces for each token.
_SHORT_WINDOW, _MOST_PIECES = 256, 4


class TranslatedState(NetworkState):
    text: OwnText
    owners: Array  # as in `PiecesRead`, after the last step


class TranslatedDraftModel(DraftModel):
    """A `DraftModel` that has another tokenizer than the target, and perhaps another chat template.

    It reads the text spelled in its own tokens, and guesses those of the target's that begin one of
    its own. Its drafts and their logits are in the target's vocabulary, so it suits every rule.
    It takes `DraftModel`'s other settings, but no `vocabulary`.

    Attributes:
        translation: between the two tokenizers.
        window: the most tokens that it reads, which are a text's first and its latest. Its cache
            has that many slots for each row, however long the text or short the model's context.
    """

    translation: Translation
    window: int = static()

    def __init__(
        self,
        model: Model,
        translation: Translation,
        k: int = 4,
        *,
        window: int = 1024,
        **settings: Any,
    ) -> None:
        super().__init__(model, k, **settings)
        if not isinstance(translation, Translation):
            raise TypeError(
                "translation must be a Translation(target_tokenizer, draft_tokenizer), "
                f"got a {type(translation).__name__}"
            )
        if self.vocabulary:
            raise ValueError("the translation decides what it guesses, so it takes no vocabulary")
        translation.require_fit("draft", model.vocab_size)
        window = _checks.count("window", window, _LEAST_WINDOW)
        if context := model.max_length:  # which must also hold the drafts
            window = min(window, max(context - 2 * self.k, context // 2, _LEAST_WINDOW))
        self._set(translation=translation, window=window)

    @property
    def row_bytes(self) -> int:
        """The most memory that its cache takes for each row."""
        slots = self._slots(self.window)
        return _memory.size_of(_program.shapes_of(lambda own: own.init_cache(1, slots), self.model))

    def init(self, request: Request) -> TranslatedState:
        text = self._text(request)
        fed = jnp.maximum(text.lengths - 1, 0)
        cache = passes.prefill(self.model, text.tokens, fed, *self._room(text, request))
        return self._fresh_with(text, ModelProgress(cache, fed))

    def catch_up(self, state: Any, request: Request, kept: Array) -> TranslatedState:
        """As `init`, from a state whose text began with the same `kept` ([B]) tokens."""
        text = self._text(request)
        fed = jnp.maximum(text.lengths - 1, 0)
        same = jnp.cumprod(text.tokens == state.text.tokens, 1).sum(1, dtype=jnp.int32)
        valid = jnp.minimum(state.progress.fed, state.text.lengths)
        kept = jnp.where(kept > 0, jnp.minimum(same, valid), 0)
        cache = self._resumed(state.progress.cache, text, kept, request)
        return self._fresh_with(text, ModelProgress(cache, fed))

    def propose(self, state: Any, request: Request, draft: Draft) -> tuple[TranslatedState, Draft]:
        text = state.text.following(request, self.translation)
        has_moved = text.dropped != state.text.dropped
        started = PiecesRead(
            self._read_again(state.progress, text, has_moved, request),
            jnp.where(has_moved, text.lengths - 1, state.progress.fed),
            jnp.full_like(state.owners, -1),
        )
        shape = self.width if request.branching else 1, self._lanes, self._room(text, request)[0]
        network = TranslatedNetwork(self.model, self.translation, text, request, *shape)
        state = state.replace(progress=started, text=text)
        state, draft = self._grow(network, state, state.scored.states, request, draft)
        read = state.progress
        return state.replace(
            progress=ModelProgress(read.cache, read.fed), owners=read.owners
        ), draft

    def update(self, state: Any, outcome: Outcome) -> TranslatedState:
        state, path = self._learn(state, outcome)
        # The root is whole, and so are the drafts before the first whose spelling was cut short.
        drafts = self.translation.entries(outcome.verdict.tokens[:, : path.nodes.shape[1] - 1])
        whole = 1 + jnp.cumprod(self.translation.lengths(drafts) <= self._lanes, 1).sum(1)
        path = path.replace(lengths=jnp.minimum(path.lengths, whole.astype(jnp.int32)))

        is_kept = jnp.arange(path.nodes.shape[1])[None] < path.lengths[:, None]
        stays = ((state.owners[..., None] == path.nodes[:, None]) & is_kept[:, None]).any(2)
        fed, count = state.progress.fed, stays.sum(1, dtype=jnp.int32)
        if self.width > 1:  # a chain is in place, and its places tell its recurrent states
            path = Path(fed, jnp.argsort(~stays, axis=1, stable=True).astype(jnp.int32), count)
        cache = keep_places(self.model, state.progress.cache, state.scored.states, path)
        return state.replace(progress=ModelProgress(cache, fed + count))

    @property
    def _lanes(self) -> int:
        return self.width + _SPARE_LANES

    def _slots(self, window: int) -> int:
        # A pass always writes all its lanes.
        return passes.capacity_for(self.model, window, window + (self.k + 1) * self._lanes)

    def _room(self, text: OwnText, request: Request) -> tuple[int, str]:
        return self._slots(text.tokens.shape[1]), request.backend

    def _text(self, request: Request) -> OwnText:
        self.translation.require_fit("target", request.vocab_size)
        batch, length = request.context.tokens.shape
        window = min(self.window, max(_MOST_PIECES * length, _SHORT_WINDOW))
        return OwnText.empty(batch, window).following(request, self.translation)

    def _fresh_with(self, text: OwnText, progress: ModelProgress) -> TranslatedState:
        owners = jnp.full((len(progress.fed), self.k * self._lanes), -1, jnp.int32)
        return TranslatedState(**vars(self._fresh(progress)), text=text, owners=owners)

    def _resumed(self, cache: Cache, text: OwnText, kept: Array, request: Request) -> Cache:
        """The cache of all of `text` but its last token, from one that has the first `kept`."""
        fed, room = jnp.maximum(text.lengths - 1, 0), self._room(text, request)
        if not caches.has_only_slots(self.model):
            return passes.prefill(self.model, text.tokens, fed, *room)
        kept = jnp.minimum(kept, fed)
        cache = caches.clear_from(self.model, cache, kept)
        return passes.resume(self.model, cache, text.tokens, kept, fed, *room)

    def _read_again(
        self, progress: ModelProgress, text: OwnText, rows: Array, request: Request
    ) -> Cache:
        """Prefills each of `rows` ([B]) alone, since their windows move at different times."""
        order, kept = jnp.argsort(~rows, stable=True), jnp.minimum(progress.fed, text.head)

        def read(index: Array, cache: Cache) -> Cache:
            row = functools.partial(
                lax.dynamic_slice_in_dim, start_index=order[index], slice_size=1
            )
            axes = caches.axes_of(self.model, cache)
            own = jax.tree.map(lambda leaf, at: row(leaf, axis=at.batch % leaf.ndim), cache, axes)
            own = self._resumed(own, jax.tree.map(row, text), row(kept), request)
            return caches.take_row(self.model, cache, order[index], own)

        return _control.fori_loop(rows.sum(), read, progress.cache)
