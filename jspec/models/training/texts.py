"""What the decoder is given for a pass over whole texts, which has no cache."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jspec._internal import _checks
from jspec._internal._pytree import Pytree, select, static, take
from jspec.models.config import Config, Layer
from jspec.models.layers import rope
from jspec.models.layers.routing import RoutingInputs


class Texts(Pytree):
    """Rows of texts that lie end to end. Padding comes last, each token a text of its own.

    Attributes:
        tokens: [B, L].
        positions: [B, L] each token's place in its text.
        real: [B, L] false at padding.
        origins: [B, L] where the caller had each token, or None if none has moved.
    """

    tokens: Array
    positions: Array
    real: Array
    origins: Array | None

    @classmethod
    def of(cls, tokens: Array, attention_mask: Array | None, segment_ids: Array | None) -> "Texts":
        places = lax.broadcasted_iota(jnp.int32, tokens.shape, 1)
        texts = cls(tokens, places, jnp.ones(tokens.shape, bool), None)
        if attention_mask is None and segment_ids is None:  # XLA would fold the rest, slowly
            return texts
        if attention_mask is not None:
            texts = texts.replace(origins=jnp.argsort(attention_mask == 0, axis=1, stable=True))
            real = texts.gathered(attention_mask) != 0
            texts = texts.replace(tokens=jnp.where(real, texts.gathered(tokens), 0), real=real)
        begins = ~texts.real
        if segment_ids is not None:
            ids = texts.gathered(segment_ids)
            begins |= ids != jnp.roll(ids, 1, axis=1)
        return texts.replace(positions=places - lax.cummax(jnp.where(begins, places, 0), axis=1))

    def gathered(self, values: Array) -> Array:
        """[B, L, ...] `values`, from the caller's order into this one."""
        return values if self.origins is None else take(values, self.origins)

    def scattered(self, values: Array) -> Array:
        """The inverse of `gathered`, with zeros at padding."""
        if self.origins is None:
            return values
        values = select(self.real, values, jnp.zeros_like(values))
        return take(values, jnp.argsort(self.origins, axis=1))


class TextView(Pytree):
    """As `View`, for `Texts`."""

    positions: Array
    rotation: rope.Rotation | None
    query_scale: Array | None
    window: int | None = static()

    @classmethod
    def of(cls, positions: Array, layer: Layer) -> "TextView":
        rotation, query_scale = rope.placement(layer.rope, positions)
        # The barrier keeps XLA from recomputing the sines in every layer.
        return cls(positions, jax.lax.optimization_barrier(rotation), query_scale, layer.window)

    @property
    def first_seen(self) -> Array:
        """[B, L] the place in its row of the earliest token that each attends to."""
        reach = self.positions if self.window is None else self.positions.clip(max=self.window - 1)
        return lax.broadcasted_iota(jnp.int32, reach.shape, 1) - reach

    def routing_inputs(self, forced: Array | None) -> RoutingInputs:
        return RoutingInputs(forced=forced)


def checked_texts(
    config: Config,
    tokens: ArrayLike,
    attention_mask: ArrayLike | None,
    segment_ids: ArrayLike | None,
) -> tuple[Array, Array | None, Array | None]:
    """The arguments of `Texts.of`, from a caller's."""
    tokens, limit = _checks.integers("tokens", tokens), config.max_length
    if tokens.ndim != 2 or not tokens.size or (segment_ids is None and tokens.shape[1] > limit):
        raise ValueError(f"tokens must be [B, L <= {limit}] and not empty, got {tokens.shape}")
    mask = None if attention_mask is None else _checks.as_array("attention_mask", attention_mask)
    ids = None if segment_ids is None else _checks.integers("segment_ids", segment_ids)
    for name, given in ("attention_mask", mask), ("segment_ids", ids):
        if given is not None and given.shape != tokens.shape:
            raise ValueError(f"{name} must be {tokens.shape}, got {given.shape}")
    return tokens, mask, ids


def require_readable(
    config: Config, tokens: Array, attention_mask: Array | None, segment_ids: Array | None
) -> None:
    """Checks the values that aren't traced."""
    mask = np.ones(tokens.shape) if attention_mask is None else _checks.concrete(attention_mask)
    if mask is None:
        return
    size, limit = config.vocab_size, config.max_length
    inside = f"ids below the vocabulary's size of {size}, or have 0 in attention_mask"
    _checks.require("tokens", tokens, lambda x: (mask == 0) | (x >= 0) & (x < size), inside)
    if segment_ids is not None and (ids := _checks.concrete(segment_ids)) is not None:
        longest = max(_longest_run(row[own != 0]) for row, own in zip(ids, mask, strict=True))
        if longest > limit:
            raise ValueError(f"a text has {longest} tokens, and the model's context is {limit}")


def checked_routes(
    config: Config, routes: ArrayLike | None, shape: tuple[int, ...]
) -> Array | None:
    """[B, L, routed layers, K]. The sampler never feeds a text's last token, so that may lack."""
    if routes is None:
        return None
    if (routing := config.routing) is None:
        raise ValueError("routed_experts needs a mixture of experts")
    routes, (batch, length) = _checks.integers("routed_experts", routes), shape
    each = sum(layer.routed for layer in config.layers), routing.chosen
    if routes.shape not in ((batch, length, *each), (batch, length - 1, *each)):
        raise ValueError(f"routed_experts must be {(batch, length, *each)}, got {routes.shape}")
    inside = f"below the {routing.experts} experts"
    _checks.require("routed_experts", routes, lambda ids: ids < routing.experts, inside)
    return jnp.pad(
        routes, ((0, 0), (0, length - routes.shape[1]), (0, 0), (0, 0)), constant_values=-1
    )


def checked_kept_tokens(
    config: Config, ids: ArrayLike | None, shape: tuple[int, ...]
) -> Array | None:
    if ids is None:
        return None
    ids, size = _checks.integers("kept_tokens", ids), config.vocab_size
    if ids.shape[:-1] != shape or not ids.size:
        raise ValueError(f"kept_tokens must be [{shape[0]}, {shape[1]}, N], got {ids.shape}")
    _checks.require(
        "kept_tokens", ids, lambda x: x < size, f"below the vocabulary's size of {size}"
    )
    return ids


def _longest_run(ids: np.ndarray) -> int:
    return int(np.diff(np.flatnonzero(np.diff(ids)), prepend=-1, append=len(ids) - 1).max())
