"""A model that shows its hidden states to an observer, such as a draft head.

What the observer notes of each token lies in the model's cache, slot for slot. So it follows every
prefill chunk, step, reused prefix and change of rows, and nothing else needs to know of it.
"""

import itertools
from typing import Protocol

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import Pytree, set_row, take
from jspec._internal._types import Cache, Notes
from jspec.models import passes
from jspec.models.attention import cache as caches
from jspec.models.attention.cache import CacheAxes, Path
from jspec.models.inputs import Inputs
from jspec.models.protocol import Model, Scores, defines
from jspec.models.wrapper import ModelWrapper


class Kept(Pytree):
    """The tokens that one pass has added to each row's text.

    Attributes:
        tokens: [B, D].
        taps: [B, D, M, H] their hidden states at the observer's M taps.
        start: [B] the first one's position, which is also its slot.
        lengths: [B] how many of the D there are.
    """

    tokens: Array
    taps: Array
    start: Array
    lengths: Array

    def write(self, leaf: Array, values: Array) -> Array:
        """`leaf` ([B, ..., S, F]) with `values` ([B, ..., D, F]) in these tokens' slots."""
        return Path.leading(self.start, self.lengths, self.tokens.shape[1]).write(leaf, values)


class Observer(Protocol):
    """A pytree that keeps notes on the target's hidden states: arrays of [B, ..., S, F].

    The first n slots must be enough to go on from a text's first n tokens, whatever the rest hold.
    """

    @property
    def taps(self) -> tuple[int, ...]:
        """The hidden states that it reads, as in `Inputs.taps`."""

    def init_notes(self, target: Model, batch: int, capacity: int) -> Notes:
        """Empty notes of `capacity` slots for each of `batch` rows."""

    def observe(self, target: Model, notes: Notes, kept: Kept) -> Notes:
        """The notes after a prefill chunk or a step."""


class Observers(Pytree):
    """Several as one. The notes are a tuple, with None for a member that is None."""

    members: tuple[Observer | None, ...]

    @property
    def taps(self) -> tuple[int, ...]:
        return tuple(itertools.chain(*(one.taps for one in self.members if one)))

    def init_notes(self, target: Model, batch: int, capacity: int) -> tuple[Notes, ...]:
        return tuple(one and one.init_notes(target, batch, capacity) for one in self.members)

    def observe(self, target: Model, notes: tuple[Notes, ...], kept: Kept) -> tuple[Notes, ...]:
        after, taps = list(notes), kept.taps
        for index, one in enumerate(self.members):
            if one:
                own, taps = jnp.split(taps, [len(one.taps)], axis=2)
                after[index] = one.observe(target, notes[index], kept.replace(taps=own))
        return tuple(after)


def paged_rounds(observer: Observer | None) -> int | None:
    """How often it must observe a packed pass, with each token as a row, for its notes to settle.

    None unless it says so itself, since it must then be able to read and write `Paged` notes.
    """
    if isinstance(observer, Observers):
        each = list(map(paged_rounds, observer.members))
        return None if None in each else max(filter(None, each), default=0)
    return 0 if observer is None else getattr(observer, "paged_rounds", None)


class NotedCache(Pytree):
    own: Cache  # the model's
    notes: Notes


class _Unobserved(Pytree):
    """What is left to observe once the path is known."""

    cache: NotedCache
    tokens: Array
    taps: Array


class Observed(ModelWrapper):
    """A `Model` with the same logits."""

    observer: Observer

    @property
    def cache_axes(self) -> NotedCache:
        return NotedCache(caches.named_axes(self.model), CacheAxes())

    def init_cache(self, batch: int, capacity: int) -> NotedCache:
        notes = self.observer.init_notes(self.model, batch, capacity)
        return NotedCache(caches.empty_cache(self.model, batch, capacity), notes)

    def score(self, inputs: Inputs, cache: NotedCache) -> Scores:
        tentative = inputs.tentative and defines(self.model, "keep_path")
        scores = tapped(
            self.model, inputs.replace(tentative=tentative), cache.own, self.observer.taps
        )
        assert scores.taps is not None
        return scores.replace(
            cache=_Unobserved(cache.replace(own=scores.cache), inputs.tokens, scores.taps)
        )

    def keep_path(self, last: _Unobserved, path: Path) -> NotedCache:
        kept = Kept(*take((last.tokens, last.taps), path.nodes), path.start, path.lengths)
        with jax.named_scope("observe"):
            notes = self.observer.observe(self.model, last.cache.notes, kept)
        return NotedCache(caches.keep_path(self.model, last.cache.own, path), notes)


class _ObservedWithOwnRows(Observed):
    def take_row(self, cache: NotedCache, row: Array, single: NotedCache) -> NotedCache:
        own = caches.take_row(self.model, cache.own, row, single.own)
        return NotedCache(own, set_row(cache.notes, row, single.notes))


def observed(model: Model, observer: Observer | None) -> Model:
    if observer is None:
        return model
    return (_ObservedWithOwnRows if defines(model, "take_row") else Observed)(model, observer)


def unobserved(model: Model) -> Model:
    return model.model if isinstance(model, Observed) else model


def notes_in(cache: Cache) -> Notes:
    return cache.notes if isinstance(cache, NotedCache) else None


def own_cache(cache: Cache) -> Cache:
    return cache.own if isinstance(cache, NotedCache) else cache


def tapped(model: Model, inputs: Inputs, cache: Cache, taps: tuple[int, ...]) -> Scores:
    """A pass that must give the hidden states at `taps`."""
    scores = passes.score(model, inputs.replace(taps=taps), cache)
    expected, shape = (*inputs.tokens.shape, len(taps)), getattr(scores.taps, "shape", None)
    if shape is None or shape[:-1] != expected:
        raise ValueError(
            f"a draft head reads hidden states, so {type(model).__name__}.score must return those "
            f"of inputs.taps as Scores.taps, of shape {expected} + (H,); got {shape}"
        )
    return scores
