"""A KV cache's layout, and the default operations on it, which a model may override."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _device, _mesh
from jspec._internal._pytree import Pytree, static, take
from jspec._internal._types import Cache, PyTree
from jspec.cpu.attention import write_path
from jspec.cpu.library import CPU_KERNELS
from jspec.models.attention.paged import is_paged, map_cache
from jspec.models.protocol import Model, defines


@dataclasses.dataclass(frozen=True)
class CacheAxes:
    """Names the axes of a cache leaf. The default is [B, ..., S, D].

    Attributes:
        batch: the axis of rows. None if there is none, and the model must define `take_row`.
        slot: the axis of slots. None if there is none, as in a recurrent state, and the model
            must define `keep_path`.
    """

    batch: int | None = 0
    slot: int | None = -2


class Path(Pytree):
    """Which of a pass's tokens stay in the cache.

    Attributes:
        start: [B] the first slot of the pass, from which the path is to lie.
        nodes: [B, D] indices of the pass's tokens, in order. Past `lengths` they are in range,
            and mean nothing.
        lengths: [B] how many stay. 0 leaves a row as it was before the pass.
        in_order: whether `nodes` is known to be 0, 1, 2 and so on. Static.
        backend: how `move` and `write` are done. Static.
    """

    start: Array
    nodes: Array
    lengths: Array
    in_order: bool = static(default=False)
    backend: str = static(default="jnp")

    @classmethod
    def leading(cls, start: Array, lengths: Array, size: int) -> "Path":
        """The first `lengths` ([B]) of `size` tokens."""
        nodes = jnp.broadcast_to(jnp.arange(size, dtype=jnp.int32), (len(start), size))
        return cls(start, nodes, lengths, in_order=True)

    @property
    def last(self) -> Array:
        """[B] the last token that stays, or -1."""
        return jnp.where(self.lengths > 0, take(self.nodes, self.lengths - 1), -1)

    def move(self, leaf: Array, axes: CacheAxes = CacheAxes()) -> Array:
        """Compacts the path in a leaf that holds all of the pass's tokens at `Inputs.slots`."""
        if self.in_order:
            return leaf
        if self.backend == CPU_KERNELS:
            return self._write_in_place(leaf, None)
        # Fused with the write, the read would make XLA copy the whole leaf.
        moved = lax.optimization_barrier(read_cache(leaf, self.start[:, None] + self.nodes, axes))
        return write_cache(leaf, self.start[:, None], moved, axes)

    def write(self, leaf: Array, values: Array, axes: CacheAxes = CacheAxes()) -> Array:
        """Writes only the path to `leaf`, from the pass's `values`, laid out with T for S."""
        if self.backend == CPU_KERNELS:
            return self._write_in_place(leaf, values)
        # As the slots depend on the verdict, XLA knows that the pass has read the leaf by now.
        place = jnp.arange(self.nodes.shape[1], dtype=jnp.int32)[None]
        slots = jnp.where(place < self.lengths[:, None], self.start[:, None] + place, -1)
        return _write(leaf, slots, read_cache(values, self.nodes, axes), axes, "drop")

    def _write_in_place(self, leaf: Cache, values: Array | None) -> Cache:
        path = self.start, self.nodes, self.lengths
        if is_paged(leaf):
            return leaf.replace(pages=write_path(leaf.pages, leaf.table, values, *path))
        return write_path(leaf, None, values, *path)


def _row_axes(leaf: Array, axes: CacheAxes) -> tuple[int, int]:
    """The batch axis, and the slot axis within one row."""
    if axes.batch is None or axes.slot is None:
        raise ValueError(f"a leaf needs a batch axis and a slot axis for this, got {axes}")
    batch, slot = axes.batch % leaf.ndim, axes.slot % leaf.ndim
    return batch, slot - (slot > batch)


def read_cache(leaf: Cache, slots: Array, axes: CacheAxes = CacheAxes()) -> Array:
    """Laid out as `leaf` with M for S, from each row's `slots` ([B, M])."""
    if is_paged(leaf):
        return leaf.read(slots)
    batch, slot = _row_axes(leaf, axes)
    row = functools.partial(jnp.take, axis=slot, mode="clip")
    return jax.vmap(row, (batch, 0), batch)(leaf, slots)


def _write(leaf: Cache, slots: Array, values: Array, axes: CacheAxes, mode: str) -> Cache:
    """Each update covers only the axes after the slot's.

    With wider ones, XLA on a TPU would copy the leaf into a layout that has the slot first.
    """
    if is_paged(leaf):
        return leaf.write(slots, values)
    batch, slot = _row_axes(leaf, axes)

    def write(leaf: Array, slots: Array, values: Array) -> Array:
        return leaf.at[slots].set(values, mode=mode, wrap_negative_indices=False)

    leading = [size for axis, size in enumerate(leaf.shape) if axis != batch][:slot]
    slots = jnp.expand_dims(slots, range(1, slot + 1))
    slots = jnp.broadcast_to(slots, (len(slots), *leading, slots.shape[-1]))
    for _ in leading:
        write = jax.vmap(write)
    return jax.vmap(write, (batch, 0, batch), batch)(leaf, slots, values.astype(leaf.dtype))


def write_cache(leaf: Array, slots: Array, values: Array, axes: CacheAxes = CacheAxes()) -> Array:
    """Writes `values`, laid out as `leaf` with T for S, at `Inputs.slots` ([B, T])."""
    if is_paged(leaf):
        return _write(leaf, slots[:, :1] + jnp.arange(values.shape[-2])[None], values, axes, "clip")
    batch, slot = _row_axes(leaf, axes)
    if _device.plan().writes_slices:
        row = functools.partial(lax.dynamic_update_slice_in_dim, axis=slot)
        return jax.vmap(row, (batch, batch, 0), batch)(leaf, values.astype(leaf.dtype), slots[:, 0])
    length, capacity = (array.shape[slot + (slot >= batch)] for array in (values, leaf))
    start = jnp.clip(slots[:, :1], 0, capacity - length)
    return _write(leaf, start + jnp.arange(length)[None], values, axes, "clip")


def named_axes(model: Model) -> PyTree:
    named = model.cache_axes if defines(model, "cache_axes") else CacheAxes()  # type: ignore[attr-defined]
    if not all(isinstance(axes, CacheAxes) for axes in jax.tree.leaves(named)):
        raise TypeError(f"cache_axes must be a CacheAxes or a pytree of them, got {named!r}")
    return named


def axes_of(model: Model, cache: Cache) -> PyTree:
    """The `CacheAxes` of each leaf of `cache`."""
    named = named_axes(model)
    try:
        return jax.tree.broadcast(named, map_cache(lambda _: 0, cache))
    except ValueError as error:
        raise ValueError(f"cache_axes must follow the structure of the cache: {error}") from None


def keep_path(model: Model, cache: Cache, path: Path) -> Cache:
    """`cache`, as a pass returned it, with only `path` of that pass's tokens."""
    if defines(model, "keep_path"):
        return model.keep_path(cache, path)  # type: ignore[attr-defined]
    return map_cache(path.move, cache, axes_of(model, cache))


def take_row(model: Model, cache: Cache, row: Array, single: Cache) -> Cache:
    """`cache` with `single`, a cache of one row, in place of `row`."""
    if defines(model, "take_row"):
        return model.take_row(cache, row, single)  # type: ignore[attr-defined]

    def leaf(rows: Array, new: Array, axes: CacheAxes) -> Array:
        assert axes.batch is not None, "empty_cache checks this"
        return lax.dynamic_update_slice_in_dim(rows, new, row, axes.batch % rows.ndim)

    return jax.tree.map(leaf, cache, single, axes_of(model, cache))


def has_only_slots(model: Model) -> bool:
    """Whether the first n slots of a row are the whole cache of its first n tokens."""
    named = jax.tree.leaves(named_axes(model))
    return not defines(model, "take_row") and all(None not in (a.batch, a.slot) for a in named)


def clear_from(model: Model, cache: Cache, lengths: Array) -> Cache:
    """Zeroes each row from slot `lengths` ([B]) on, since a dense mask can't hide NaN."""

    def leaf(array: Cache, axes: CacheAxes) -> Cache:
        if is_paged(array):  # attention over pages hides it
            return array
        batch, slot = _row_axes(array, axes)

        def row(values: Array, length: Array) -> Array:
            is_kept = lax.broadcasted_iota(jnp.int32, values.shape, slot) < length
            return jnp.where(is_kept, values, jnp.zeros_like(values))

        return jax.vmap(row, (batch, 0), batch)(array, lengths)

    return map_cache(leaf, cache, axes_of(model, cache))


def empty_cache(model: Model, batch: int, capacity: int) -> Cache:
    """The model's `init_cache`, checked against its axes and split by row over a mesh."""
    cache = model.init_cache(batch, capacity)

    def check(where: jax.tree_util.KeyPath, array: Array, axes: CacheAxes) -> None:
        _check_leaf(model, f"cache{jax.tree_util.keystr(where)}", array, axes, batch, capacity)

    jax.tree.map_with_path(check, cache, axes_of(model, cache))
    return _split_by_row(model, cache)


def _split_by_row(model: Model, cache: Cache) -> Cache:
    mesh = _mesh.mesh_of(model)

    def leaf(array: Array, axes: CacheAxes) -> Array:
        if axes.batch is None:
            return array
        return _mesh.constrain(array, mesh, [*[None] * (axes.batch % array.ndim), _mesh.DATA])

    return jax.tree.map(leaf, cache, axes_of(model, cache))


def _check_leaf(
    model: Model, name: str, leaf: Array, axes: CacheAxes, batch: int, capacity: int
) -> None:
    if axes.batch is None and not defines(model, "take_row"):
        raise ValueError(f"cache layout: {name} has no batch axis, so define take_row")
    if axes.slot is None and not defines(model, "keep_path"):
        raise ValueError(f"cache layout: {name} has no slot axis, so define keep_path")
    named = [(at, n) for at, n in ((axes.batch, batch), (axes.slot, capacity)) if at is not None]
    fitting = {
        axis % leaf.ndim
        for axis, size in named
        if axis in range(-leaf.ndim, leaf.ndim) and leaf.shape[axis] == size
    }
    if len(fitting) < len(named):
        raise ValueError(
            f"cache layout: {name} is {list(leaf.shape)} for {batch} rows of {capacity} slots, "
            f"which doesn't suit {axes}. Name its axes in the model's cache_axes"
        )
