"""A mixture's experts: choosing each token's, and running them on any device or mesh."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import PartitionSpec as P

from jspec._internal import _memory, _mesh
from jspec._internal._flax import nnx
from jspec.cpu import experts as cpu_kernels
from jspec.cpu import products
from jspec.cpu import sampling as cpu_sampling
from jspec.cpu.matrices import is_packed
from jspec.encoded import Matrix
from jspec.models.config import Config
from jspec.models.layers.basic import Linear, Norm, as_rows, gated, weight
from jspec.models.layers.routing import RoutingInputs
from jspec.models.products import grouped_product


class Experts(nnx.Module):
    """Gated MLPs, and the router that chooses among them."""

    matrices = ("up", "down")

    def __init__(self, config: Config) -> None:
        assert config.routing is not None
        self.routing, self.activation = config.routing, config.activation
        count, size = self.routing.experts, self.routing.expert_size
        self.router = Linear(config.hidden_size, count)
        self.up = weight(count, 2 * size, config.hidden_size)
        self.down = weight(count, config.hidden_size, size)

    @property
    def active_bytes(self) -> int:
        """Of the router, and of the experts that one token goes to."""
        one_expert = _memory.size_of((self.up, self.down)) // self.routing.experts
        return _memory.size_of(self.router) + self.routing.chosen * one_expert

    @jax.named_scope("router")
    def route(self, x: Array, norm: Norm | None, inputs: RoutingInputs) -> tuple[Array, Array]:
        """The [B, T, K] weights of each token's experts, and their indices, likeliest first."""
        logits = self.router(x, norm=norm).astype(jnp.float32)
        top_k = cpu_sampling.top_tokens if self.router.is_packed else lax.top_k
        own, chosen = top_k(logits, self.routing.chosen)
        if inputs.forced is not None:
            chosen = jnp.where(inputs.forced < 0, chosen, inputs.forced)
            own = jnp.take_along_axis(logits, chosen, axis=-1)
        among = own if self.routing.normalized else logits
        return jnp.exp(own - jax.nn.logsumexp(among, axis=-1, keepdims=True)), chosen

    @jax.named_scope("experts")
    def __call__(
        self,
        x: Array,
        gates: Array,
        chosen: Array,
        inputs: RoutingInputs,
        norm: Norm | None = None,
        residual: Array | None = None,
    ) -> Array:
        """`residual` plus the outputs of the `chosen` for `norm(x)`, weighed by `gates`."""
        if inputs.real is not None:
            chosen = jnp.where(inputs.real[..., None], chosen, -1)
        rows, gates, chosen, added = jax.tree.map(as_rows, (x, gates, chosen, residual))
        up, down, rms = self.up[...], self.down[...], norm.as_rms if norm else None
        is_fusable = self.activation in products.GATES and bool(rms) == bool(norm)
        if is_packed(up) and is_packed(down) and is_fusable:
            given = cpu_kernels.Mixing(rows, up, down, chosen, gates, rms, added, self.activation)
            return cpu_kernels.mix(given).reshape(x.shape)
        tokens = RoutedTokens(norm(rows) if norm else rows, gates, chosen)
        y = mix(tokens, up, down, activation=self.activation, backend=inputs.backend)
        return (y if added is None else added + y).reshape(x.shape)


class RoutedTokens(NamedTuple):
    rows: Array  # [N, H]
    gates: Array  # [N, K]
    chosen: Array  # [N, K]; a negative one adds nothing


@functools.partial(jax.jit, static_argnames=("activation", "backend"))
def mix(tokens: RoutedTokens, up: Matrix, down: Matrix, *, activation: str, backend: str) -> Array:
    """[N, H]. On a mesh each device runs the experts that it holds, and one sum joins them."""
    mesh, experts = _mesh.mesh_of(tokens, up), len(up)
    on_one_device = functools.partial(_mix, activation=activation, backend=backend, among=experts)
    if mesh is None:
        return on_one_device(tokens, up, down)
    by_expert = _mesh.split(mesh, _mesh.MODEL, experts)
    by_token = _mesh.split(mesh, _mesh.DATA, len(tokens.rows))

    def own_share(tokens: RoutedTokens, up: Matrix, down: Matrix) -> Array:
        if by_expert is None:
            return on_one_device(tokens, up, down)
        own = tokens.chosen - lax.axis_index(by_expert) * len(up)
        return lax.psum(on_one_device(tokens._replace(chosen=own), up, down), by_expert)

    specs = P(by_token), P(by_expert), P(by_expert)
    shared_out = jax.shard_map(
        own_share, mesh=mesh, in_specs=specs, out_specs=P(by_token), check_vma=False
    )
    return shared_out(tokens, up, down)


def _mix(
    tokens: RoutedTokens, up: Matrix, down: Matrix, *, activation: str, backend: str, among: int
) -> Array:
    """The matrices are some of `among` experts, and a choice outside them adds nothing."""
    count, each = tokens.chosen.shape
    size = grouped_product.tile_size(count, count * each / among, backend)
    tiles = _sort_into_tiles(tokens.chosen.ravel(), len(up), size)

    def product(rows: Array, matrix: Matrix) -> Array:
        return grouped_product.multiply(rows, matrix, tiles.owners, tiles.loads, backend)

    rows = tokens.rows.at[tiles.choices // each].get(mode="fill", fill_value=0)
    rows = product(gated(product(rows, up), activation), down)
    outputs = rows.at[tiles.places.reshape(count, each)].get(mode="fill", fill_value=0)
    return (outputs * tokens.gates[..., None]).sum(1).astype(tokens.rows.dtype)


class _Tiles(NamedTuple):
    """Rows in tiles that have one expert each. The tiles in use come first."""

    owners: Array  # [tiles] the expert of each
    loads: Array  # [tiles] how many of its rows are in use
    choices: Array  # [rows] the choice that each holds; past them all in a spare row
    places: Array  # [choices] the row of each; past them all for one that has none


def _sort_into_tiles(chosen: Array, experts: int, size: int) -> _Tiles:
    count = len(chosen)
    # An expert's first choice opens a tile, and each further tile takes `size` more.
    most_busy = min(experts, count)
    tiles = jnp.arange(most_busy + (count - most_busy) // size, dtype=jnp.int32)

    is_own = chosen[:, None] == jnp.arange(experts)[None]
    so_far = is_own.cumsum(0, jnp.int32)
    tile_counts = (so_far[-1] + size - 1) // size
    firsts = tile_counts.cumsum() - tile_counts
    places = jnp.where(is_own, firsts[None] * size + so_far - 1, len(tiles) * size).min(1)

    owners = (tiles[:, None] >= firsts[None]).sum(1, jnp.int32) - 1
    loads = jnp.clip(so_far[-1, owners] - (tiles - firsts[owners]) * size, 0, size)
    choices = jnp.full(len(tiles) * size, count).at[places].set(jnp.arange(count), mode="drop")
    return _Tiles(owners, loads, choices, places)
