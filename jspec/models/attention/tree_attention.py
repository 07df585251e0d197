"""Attention of a tree of new tokens over a cache."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec._internal import _checks
from jspec._internal._operands import AttentionSettings, TreeOperands
from jspec._internal._types import Cache
from jspec.cpu import attention as cpu_kernels
from jspec.cpu.library import CPU_KERNELS
from jspec.models.attention import paged_attention, portable_attention
from jspec.models.attention.paged import Paged
from jspec.pallas import attention as kernel
from jspec.pallas import backends, examples
from jspec.pallas import paged_attention as paged_kernel
from jspec.pallas.launch import only_on_cuda
from jspec.pallas.trial import tried_first

_SLOT_AXES = {"BHSD": 2, "BSHD": 1}


def tree_attention(
    queries: Array,
    keys: Array,
    values: Array,
    cache: tuple[Array, Array] | None,
    prefix_lengths: Array | None,
    tree_mask: Array,
    *,
    scale: float | None = None,
    window: int | None = None,
    cap: float | None = None,
    layout: str = "BHSD",
    backend: str = "auto",
) -> Array:
    """Grouped-query attention over each row's cached prefix, and over the new tokens.

    The cache is only read, and it needn't hold the new tokens. What its other slots and the hidden
    new tokens hold makes no difference, NaN included.

    Args:
        queries: [B, T, N, D]. Each of the H key heads serves N / H adjacent query heads.
        keys: [B, T, H, D] of the new tokens.
        values: [B, T, H, D].
        cache: the keys and the values in S slots, or None. Fastest if 128 divides S.
        prefix_lengths: [B] the leading slots, which every new token of the row sees.
        tree_mask: [B, T, T] the new tokens that each sees: itself and its ancestors. It may have
            M more columns in front, for the M slots after the prefix, as `Inputs.tree_mask` may.
        scale: of the scores; 1 / sqrt(D) by default.
        window: how many positions a token sees, its own included.
        cap: bounds the scores softly, to `cap * tanh(score / cap)`.
        layout: the cache's axes, "BHSD" or "BSHD".
        backend: as in `jspec.verify`. The kernel is for Hopper, 16-bit floats, D of 64, 128 or
            256, T up to 64, and S divisible by 64. All else takes jnp under every backend.

    Returns:
        [B, T, N, D], in the type of `queries`.
    """
    if layout not in _SLOT_AXES:
        raise ValueError(f'layout must be "BHSD" or "BSHD", got {layout!r}')
    if cap is not None and not cap > 0:
        raise ValueError(f"cap must be above 0, got {cap}")
    window = None if window is None else _checks.count("window", window)
    _check_shapes(queries, keys, values, cache, tree_mask, layout)
    if cache is not None:
        prefix_lengths = _checked_lengths(prefix_lengths, cache[0].shape, layout)
    settings = AttentionSettings(
        queries.shape[-1] ** -0.5 if scale is None else scale, cap, _SLOT_AXES[layout]
    )
    arrays = (queries, keys, values, cache, prefix_lengths, tree_mask)
    backend = backend if backend == CPU_KERNELS else backends.resolve(backend)
    return _tree_attention(*arrays, window, settings, backend)


def attention_after_drafts(
    queries: Array,
    keys: Array,
    values: Array,
    cache: tuple[Array, Array] | None,
    prefix_lengths: Array,
    tree_mask: Array,
    *,
    scale: float,
    window: int | None,
    cap: float | None,
    backend: str,
) -> Array:
    """As `tree_attention`, where `keys` and `values` begin with those of the mask's M drafts."""
    arrays = (queries, keys, values, cache, prefix_lengths, tree_mask)
    backend = backend if backend == CPU_KERNELS else backends.resolve(backend)
    return _tree_attention(
        *arrays, window, AttentionSettings(scale, cap, _SLOT_AXES["BHSD"]), backend
    )


def _check_shapes(
    queries: Array,
    keys: Array,
    values: Array,
    cache: tuple[Array, Array] | None,
    tree_mask: Array,
    layout: str,
) -> None:
    if not (queries.ndim == keys.ndim == 4 and keys.shape == values.shape):
        shapes = ", ".join(str(x.shape) for x in (queries, keys, values))
        raise ValueError(
            f"queries must be [B, T, N, D], keys and values [B, T, H, D]; got {shapes}"
        )
    batch, length, heads, size = keys.shape
    if (*queries.shape[:2], queries.shape[2] % heads, queries.shape[3]) != (batch, length, 0, size):
        raise ValueError(
            f"queries must be [{batch}, {length}, a multiple of {heads}, {size}] to suit the keys, "
            f"got {queries.shape}"
        )
    capacity = 0
    if cache is not None:
        capacity = cache[0].shape[_SLOT_AXES[layout]] if cache[0].ndim == 4 else -1
        sizes = {"B": batch, "H": heads, "S": capacity, "D": size}
        if [part.shape for part in cache] != [tuple(sizes[axis] for axis in layout)] * 2:
            raise ValueError(
                f"cache must be keys and values of layout {layout} with B={batch}, H={heads} and "
                f"D={size}, got {[part.shape for part in cache]}"
            )
    if tree_mask.shape[:-1] != (batch, length) or not 0 <= tree_mask.shape[-1] - length <= capacity:
        raise ValueError(f"tree_mask must be [{batch}, {length}, {length}], got {tree_mask.shape}")


def _checked_lengths(lengths: Array | None, cache_shape: tuple[int, ...], layout: str) -> Array:
    capacity = cache_shape[_SLOT_AXES[layout]]
    checked = _checks.integers("prefix_lengths", lengths)
    fits = f"from 0 to the cache's {capacity} slots"
    _checks.require("prefix_lengths", checked, lambda n: (n >= 0) & (n <= capacity), fits)
    return jnp.clip(_checks.per_row("prefix_lengths", checked, cache_shape[0]), 0, capacity)


def quarantine(keys: Array, values: Array) -> tuple[Array, Array]:
    """Moves NaN and infinity from values to keys, where they reach only the tokens that see them.

    A hidden value still meets a weight of 0, and 0 times NaN is NaN.
    """
    sound = jnp.isfinite(values)
    return jnp.where(sound, keys, jnp.nan), jnp.where(sound, values, 0)


@functools.partial(jax.jit, static_argnames=("window", "settings", "backend"))
@jax.named_scope("tree_attention")
def _tree_attention(
    queries: Array,
    keys: Array,
    values: Array,
    cache: tuple[Array, Array] | None,
    lengths: Array,
    tree_mask: Array,
    window: int | None,
    settings: AttentionSettings,
    backend: str,
) -> Array:
    (batch, length), earlier = queries.shape[:2], tree_mask.shape[-1] - keys.shape[1]
    keys, values = (x.swapaxes(1, 2).astype(queries.dtype) for x in (keys, values))
    if cache is not None and earlier and backend != CPU_KERNELS:  # which reads them in place
        slots = lengths[:, None] + jnp.arange(earlier)[None]
        keys, values = (
            jnp.concatenate(
                [portable_attention.read(old, slots, settings), new], 2, dtype=new.dtype
            )
            for old, new in zip(cache, (keys, values), strict=True)
        )
        if earlier == cache[0].shape[settings.slot_axis]:  # which leaves no room for a prefix
            cache = None

    # The tokens that one sees hold consecutive positions, so a window is a count from the end.
    visible, first_slots = tree_mask.astype(bool), jnp.zeros((batch, length), jnp.int32)
    if window is not None:
        distances = lax.cumsum(visible.astype(jnp.int32), 2, reverse=True)
        visible &= distances <= window
        if cache is not None:
            first_slots = jnp.maximum(lengths[:, None] + distances[..., 0] - window, 0)

    tree = portable_attention.KVBlock(keys, values, visible)
    return attend(queries, tree, cache, first_slots, lengths, settings, backend)


def attend(
    queries: Array,
    tree: portable_attention.KVBlock,
    cache: tuple[Cache, Cache] | None,
    first_slots: Array,
    lengths: Array | None,
    settings: AttentionSettings,
    backend: str,
) -> Array:
    """`queries` ([B, T, N, D]) over any keys in `tree`, and the cache from `first_slots` ([B, T]).

    It is differentiable if there is no cache.
    """
    table = None
    if cache is not None and isinstance(cache[0], Paged):
        table, cache = cache[0].table, (cache[0].pages, cache[1].pages)
    if backend == CPU_KERNELS and cache is not None and lengths is not None:
        arrays = queries, (tree.keys, tree.values), tree.visible, cache, table, first_slots, lengths
        return cpu_kernels.attend(*arrays, settings)
    batch, length, _, size = queries.shape
    heads = tree.keys.shape[1]
    # The query heads that share a key head become more queries of that head.
    group = queries.shape[2] // heads
    grouped = queries.swapaxes(1, 2).reshape(batch, heads, group * length, size)
    visible = jnp.tile(tree.visible, (1, group, 1))
    tree = portable_attention.KVBlock(*quarantine(tree.keys, tree.values), visible)
    if cache is None or lengths is None:
        output = portable_attention.attend_block(grouped, tree, settings)
    else:
        operands = TreeOperands(grouped, *tree, *cache, jnp.tile(first_slots, (1, group)), lengths)
        short = length <= kernel.MAX_NEW_TOKENS
        if table is not None:
            has_kernel = short and backends.paged_attention_compiler(backend)
            is_covered = has_kernel and paged_kernel.covers(operands, settings)
            output = _attend_pages(operands, table, settings, backend if is_covered else "jnp")
        elif short and backends.runs_attention(backend) and kernel.covers(operands, settings):
            output = _attend(operands, settings, backend)
        else:
            output = portable_attention.attend(operands, settings, short)
    return output.reshape(batch, -1, length, size).swapaxes(1, 2)


@tried_first(examples.tree_attention, examples.unsplit_tree_attention, tolerance=0.03)
def _attend(operands: TreeOperands, settings: AttentionSettings, backend: str) -> Array:
    portable = functools.partial(portable_attention.attend, settings=settings, short=True)
    if backend == "jnp":
        return portable(operands)
    interpret = backend.startswith("interpret")
    fused = functools.partial(kernel.attend, settings=settings, interpret=interpret)
    return only_on_cuda(backend, fused, portable)(operands)


@tried_first(
    examples.paged_attention,
    examples.unsplit_paged_attention,
    examples.wide_paged_attention,
    tolerance=0.03,
)
def _attend_pages(
    operands: TreeOperands, table: Array, settings: AttentionSettings, backend: str
) -> Array:
    portable = functools.partial(paged_attention.attend, settings=settings)
    if backend == "jnp":
        return portable(operands, table)
    fused = functools.partial(
        paged_kernel.attend,
        settings=settings,
        on_triton=backends.paged_attention_compiler(backend) == "triton",
        interpret=backend.startswith("interpret"),
    )
    return only_on_cuda(backend, fused, portable)(operands, table)
