"""What a head needs of its target."""

from typing import cast

import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.sharding import Mesh, NamedSharding

from jspec._internal import _program
from jspec.encoded import Matrix
from jspec.models import passes
from jspec.models.attention import cache as caches
from jspec.models.inputs import Inputs
from jspec.models.observed import tapped
from jspec.models.protocol import Model, TappedModel, defines, require_model
from jspec.models.training import trainer_passes
from jspec.models.weights.packing import is_packed


def as_tapped(target: Model) -> TappedModel:
    require_model("target", target)
    needed = ("layer_count", "embedding_matrix", "output_matrix")
    if missing := [
        member for member in needed if not (is_packed(target) or hasattr(target, member))
    ]:
        raise TypeError(
            f"a draft head reads its target's hidden states, but a {type(target).__name__} has no "
            f"{missing[0]}: use jspec.models.load, or see jspec.models.TappedModel for what to add"
        )
    return cast(TappedModel, target)


def embedding_of(target: TappedModel) -> Matrix:
    """The embedding as it is stored: unlike `embedding_matrix`, it may be packed."""
    return target.tables[0] if is_packed(target) else target.embedding_matrix


def output_of(target: TappedModel) -> Matrix:
    return target.tables[1] if is_packed(target) else target.output_matrix


def compute_dtype(target: TappedModel) -> np.dtype:
    return jnp.dtype(getattr(target, "compute_dtype", embedding_of(target).dtype))


def mesh_under(target: TappedModel) -> Mesh | None:
    sharding = getattr(embedding_of(target), "sharding", None)
    is_on_mesh = isinstance(sharding, NamedSharding) and isinstance(sharding.mesh, Mesh)
    return sharding.mesh if is_on_mesh else None  # type: ignore[union-attr]


def usual_taps(layers: int) -> tuple[int, ...]:
    """EAGLE-3's early, middle and late layers, which a very shallow model doesn't have."""
    return (
        (2, layers // 2, layers - 3) if layers >= 7 else tuple(sorted({1, -(-layers // 2), layers}))
    )


@_program.program(static_argnames=["taps"])
def hidden_states(target: TappedModel, tokens: Array, *, taps: tuple[int, ...]) -> Array:
    """[B, L, M, H] for `tokens` ([B, L]) that are padded on the right."""
    if defines(target, "score_packed"):  # jspec's own decoder, which needs no cache
        return trainer_passes.tapped_states(target, (tokens, None, None), taps=taps)
    batch, length = tokens.shape
    capacity = passes.capacity_for(target, length, length)
    causal = jnp.broadcast_to(jnp.tri(length, dtype=bool), (batch, length, length))
    inputs = Inputs.after(jnp.zeros(batch, jnp.int32), tokens, causal, capacity, backend="jnp")
    states = tapped(target, inputs, caches.empty_cache(target, batch, capacity), taps).taps
    assert states is not None
    return states
