"""Changes to the logits that depend on the text so far: penalties, biases, masks and your own."""

import dataclasses
import functools
import numbers
from collections.abc import Hashable, Iterable, Mapping
from typing import Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _checks, _control
from jspec._internal._program import Argument
from jspec._internal._pytree import Pytree
from jspec.context import Context
from jspec.sampling import is_penalized
from jspec.tree import NO_TOKEN

__all__ = ["LogitBias", "Prefix", "Processor"]

_MOST_BIASES = 2**19  # for one row: twice the largest vocabulary


class Prefix(Pytree):
    """The text before one token: a row's own, then the drafts on the way to a node of its tree.

    Attributes:
        row: its index in the batch.
        context: that row up to the tree's root, without the batch axis.
        path: [M] the drafts in order, with -1 before, between or after them.
    """

    row: Array
    context: Context
    path: Array

    @property
    def tokens(self) -> Array:
        """[C] the prompt and the output, then -1."""
        text, length = self.context.tokens, self.context.lengths
        return _placed(jnp.where(jnp.arange(len(text)) < length, text, NO_TOKEN), length, self.path)

    @property
    def drafts(self) -> Array:
        """[M] `path`, with its -1s at the end."""
        return _placed(jnp.full_like(self.path, NO_TOKEN), 0, self.path)

    @property
    def length(self) -> Array:
        """How many `tokens` there are."""
        return self.context.lengths + (self.path >= 0).sum(dtype=jnp.int32)

    @property
    def position(self) -> Array:
        """How many of them are output."""
        return self.length - self.context.prompt_lengths


def _placed(buffer: Array, start: Array | int, path: Array) -> Array:
    places = jnp.where(path >= 0, start + (path >= 0).cumsum() - 1, len(buffer))
    return buffer.at[places].set(path, mode="drop")


class Processor(Protocol):
    """A pure function of one token's logits, or a pytree that can be called as one.

    It runs under `vmap` at every node of the tree, for the target and for draft models and heads,
    before temperature and filters. Its arrays are traced, so new values compile nothing.
    """

    def __call__(self, logits: Array, prefix: Prefix) -> Array:
        """[V] float32 logits, changed. -inf forbids a token."""


class LogitBias(Pytree):
    """Adds to the logits of some tokens.

    Args:
        biases: `{token id: bias}`, or a list of those with one for each row. -inf forbids a token.

    Attributes:
        ids: [1 or B, K], padded with -1.
        biases: [1 or B, K].
    """

    ids: Array
    biases: Array

    def __init__(self, biases: Mapping[int, float] | Iterable[Mapping[int, float]]) -> None:
        rows = [biases] if isinstance(biases, Mapping) else list(biases)
        if not all(isinstance(row, Mapping) for row in rows):
            raise TypeError(f"logit_bias must map token ids to numbers, got {biases!r:.60}")
        if (most := max(map(len, rows), default=0)) > _MOST_BIASES:
            raise ValueError(f"logit_bias has {most:,} tokens, and the limit is {_MOST_BIASES:,}")
        # A power of two, so that a few more tokens seldom compile again.
        shape = len(rows), 1 << (max([8, *map(len, rows)]) - 1).bit_length()
        ids, values = np.full(shape, NO_TOKEN, np.int32), np.zeros(shape, np.float32)
        for index, row in enumerate(rows):
            for place, (token, bias) in enumerate(row.items()):
                if not (isinstance(bias, numbers.Real) and bias <= np.finfo(np.float32).max):
                    raise ValueError(f"logit_bias must be finite or -inf, got {bias!r} for {token}")
                ids[index, place] = _checks.count("a token id in logit_bias", token, 0)
                values[index, place] = bias
        self._set(ids=ids, biases=values)

    def require_fit(self, rows: int, vocab_size: int) -> None:
        """Raises unless it suits such a batch."""
        if len(self.ids) not in (1, rows):
            raise ValueError(f"logit_bias is for {len(self.ids)} rows, but the batch has {rows}")
        inside = f"below the vocabulary's size of {vocab_size}"
        _checks.require("logit_bias", self.ids, lambda ids: ids < vocab_size, inside)

    def __call__(self, logits: Array, prefix: Prefix) -> Array:
        row = jnp.minimum(prefix.row, len(self.ids) - 1)
        ids, biases = jnp.asarray(self.ids)[row], jnp.asarray(self.biases)[row]
        return logits.at[ids].add(biases, mode="drop", wrap_negative_indices=False)


class Restrictions(Pytree):
    """Biases and grammars as a drafter sees them. They cost nothing unless a row has any.

    Attributes:
        rows: [B] those that have.
        bias: for each row.
        root_bits: [B, V / 32] the tokens that may follow the root, as in `masked`.
    """

    rows: Array
    bias: LogitBias
    root_bits: Array

    def __call__(self, logits: Array, prefix: Prefix) -> Array:
        logits = self.bias(logits, prefix)
        at_root = masked(logits, self.root_bits[prefix.row])
        return jnp.where((prefix.path >= 0).any(), logits, at_root)


def masked(logits: Array, bits: Array) -> Array:
    """[..., V] with -inf where `bits` ([..., V / 32] uint32, the lowest bit first) are 0."""
    allowed = jnp.unpackbits(bits.view(jnp.uint8), axis=-1, bitorder="little")
    return jnp.where(allowed[..., : logits.shape[-1]] > 0, logits, -jnp.inf)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Bans:
    """The tokens and sequences that a model's generation_config.json suppresses."""

    always: tuple[int, ...] = ()
    first: tuple[int, ...] = ()  # as an output's first token
    phrases: tuple[tuple[int, ...], ...] = ()  # the last token of each, after the others

    def __call__(self, logits: Array, prefix: Prefix) -> Array:
        first = jnp.where(prefix.position == 0, np.array(self.first, np.int32), NO_TOKEN)
        banned = [jnp.array(self.always, jnp.int32), first]
        if self.phrases:
            width = max(map(len, self.phrases))
            padded = np.array([(NO_TOKEN,) * (width - len(one)) + one for one in self.phrases])
            places = prefix.length + jnp.arange(1 - width, 0)
            ending = jnp.where(places >= 0, prefix.tokens[places], NO_TOKEN)
            follows = ((ending[None] == padded[:, :-1]) | (padded[:, :-1] < 0)).all(1)
            banned.append(jnp.where(follows, padded[:, -1], NO_TOKEN))
        return logits.at[jnp.concatenate(banned)].set(
            -jnp.inf, mode="drop", wrap_negative_indices=False
        )


def penalties(logits: Array, prefix: Prefix) -> Array:
    """Those of `Sampling`, and its `min_new_tokens`. A row's nodes share the count of its text."""
    context, sampling = prefix.context, prefix.context.sampling

    def counted(tally: Array, tokens: Array) -> Array:
        return tally.at[tokens].add(2, mode="drop", wrap_negative_indices=False)

    # One array saves memory: 1 for a token in the text, and 2 for each time it is in the output.
    place, tally = jnp.arange(len(context.tokens)), jnp.zeros(len(logits), jnp.int32)
    text = jnp.where(place < context.lengths, context.tokens, NO_TOKEN)
    output = jnp.where(place < context.prompt_lengths, NO_TOKEN, text)
    tally = tally.at[text].max(1, mode="drop", wrap_negative_indices=False)
    tally = counted(counted(tally, output), prefix.path)
    in_output = (tally // 2).astype(jnp.float32)

    penalty = sampling.repetition_penalty
    repeated = jnp.where(logits < 0, logits * penalty, logits / penalty)
    logits = jnp.where(tally > 0, repeated, logits)
    logits -= sampling.frequency_penalty * in_output
    logits -= jnp.where(in_output > 0, sampling.presence_penalty, 0.0)
    is_end = (jnp.arange(len(logits))[:, None] == context.eos_ids[None]).any(1)
    return jnp.where(is_end & (prefix.position < sampling.min_new_tokens), -jnp.inf, logits)


class Processors(Pytree):
    """`penalties`, then some more. Every leaf is an array, even if a member is a mere function."""

    members: tuple[Argument, ...] = ()
    restrictions: Restrictions | None = None

    @classmethod
    def of(cls, processors: Processor | Iterable[Processor] | None) -> "Processors":
        given = [processors] if callable(processors) else list(processors or ())
        for processor in given:
            if isinstance(processor, type) or not callable(processor):
                raise TypeError(
                    f"a processor must be a function of (logits, prefix), got {processor!r:.60}"
                )
            if jax.tree_util.all_leaves([processor]) and not isinstance(processor, Hashable):
                raise TypeError(f"a {type(processor).__name__} must be a pytree or hashable")
        return cls(tuple(map(Argument.split, given)))

    def checked(self, rows: int, vocab_size: int) -> "Processors":
        for bias in (member.join() for member in self.members):
            if isinstance(bias, LogitBias):
                bias.require_fit(rows, vocab_size)
        return self

    def then(self, *processors: Processor) -> "Processors":
        return self.replace(members=self.members + Processors.of(processors).members)

    def affect(self, context: Context) -> Array:
        """[B] the rows whose logits may change."""
        rows = is_penalized(context.sampling) | bool(self.members)
        return rows if self.restrictions is None else rows | self.restrictions.rows

    def apply(self, logits: Array, context: Context, paths: Array) -> Array:
        """[B, T, V] float32, from the `logits` at T nodes with these [B, T, M] `paths`."""
        raw = logits.astype(jnp.float32)
        logits = _control.when(
            "penalties",
            is_penalized(context.sampling),
            lambda: _at_each_node(penalties, raw, context, paths),
            lambda: raw,
        )
        for member in self.members:
            logits = _at_each_node(member.join(), logits, context, paths)
        if (restrictions := self.restrictions) is None:
            return logits
        restricted = functools.partial(_at_each_node, restrictions, logits, context, paths)
        return _control.when("restrictions", restrictions.rows, restricted, lambda: logits)


def _at_each_node(processor: Processor, logits: Array, context: Context, paths: Array) -> Array:
    def node(logits: Array, row: Array, context: Context, path: Array) -> Array:
        changed = processor(logits, Prefix(row, context, path))
        if (shape := getattr(changed, "shape", None)) != logits.shape:
            raise ValueError(f"a processor must return logits of shape {logits.shape}, got {shape}")
        return changed.astype(jnp.float32)

    rows = jnp.arange(len(logits), dtype=jnp.int32)
    return jax.vmap(jax.vmap(node, (0, None, None, 0)))(logits, rows, context, paths)
