"""Calls that between them take every path of the CPU kernels, on random inputs."""

import functools
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec import noise
from jspec._internal._types import Cache, PyTree
from jspec.cli.check.kernel_cases import (
    QUANTIZED_FORMS,
    Case,
    form_name,
    routed_tokens,
    shared_pages,
)
from jspec.cpu import matrices, portable_products, products
from jspec.cpu import sampling as cpu_sampling
from jspec.cpu.experts import Mixing, mix
from jspec.drafters.ranking import top_tokens
from jspec.logits import Logits
from jspec.models import passes
from jspec.models.attention import packed_attention
from jspec.models.attention.cache import Path
from jspec.models.attention.paged import is_paged, map_cache
from jspec.models.config import Config, Layer, Rope
from jspec.models.layers import experts
from jspec.models.protocol import Model
from jspec.models.weights import packing
from jspec.pallas.examples import random_quantized
from jspec.sampling import Sampling, per_row
from jspec.tree import Tree

_CACHED = 200  # tokens
_LIVE = 3  # rows


def cases(batch: int, nodes: int, width: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    x = jnp.asarray(rng.standard_normal((batch * nodes, width), np.float32))
    weights = rng.standard_normal((2 * width + 2, width), np.float32) / np.float32(width**0.5)

    for stored in ("bfloat16", "float16", "float32"):
        matrix = matrices.pack(weights.astype(jnp.dtype(stored)), np.float32)
        yield Case(f"product with {stored} weights", _multiply, (products.Product(x, matrix),))
    some = products.Product(x, packing.with_live_rows(matrix, _LIVE))
    yield Case("product of live rows", _multiply_live_rows, (some,))
    narrow = products.Product(x.astype(jnp.bfloat16), matrices.pack(weights, jnp.bfloat16))
    yield Case("product in bfloat16", _multiply, (narrow,), tolerance=0.01)
    for bits in (8, 4):
        rounded = products.Product(x, matrices.for_drafts(weights, bits))
        yield Case(f"product for drafts, {bits} bits", _multiply, (rounded,), tolerance=0.01)
    for kind, group, scales, has_zeros in QUANTIZED_FORMS:
        codes = random_quantized(weights.shape, kind, group or width, scales, has_zeros)
        name, exact = form_name(kind, group, has_zeros), matrices.pack_codes(codes)
        yield Case(f"product with {name}", _multiply, (products.Product(x, exact),))
    stacks = [rng.normal(0, width**-0.5, (9, outputs, width)) for outputs in (2 * width, width)]
    packed = [matrices.pack(stack.astype(np.float32), np.float32) for stack in stacks]
    for count in 2, batch * nodes:  # threads share each expert, or take whole ones
        tokens = routed_tokens(rng, count, width, 9, np.float32)
        yield Case(f"experts for {count} tokens", _mix, (tokens, *packed))

    model = _decoder(rng, width)
    cache = jax.tree.map(lambda leaf: _like(rng, leaf), model.init_cache(batch, _CACHED + nodes))
    parents = np.tile((np.arange(nodes) - 1) // 2, (batch, 1))
    tree = Tree(rng.integers(0, model.vocab_size, (batch, nodes)), parents)
    arguments = model, packing.pack(model), tree, cache
    yield Case("two layers and their KV cache", _step, arguments, tolerance=1e-3)
    wider = jax.tree.map(lambda leaf: _like(rng, leaf), model.init_cache(batch, 2 * _CACHED))
    arguments = *arguments[:3], jax.tree.map(lambda leaf: shared_pages(leaf, 40), wider)
    yield Case("two layers over shared pages", _step, arguments, tolerance=1e-3)
    yield _packed_case(rng, batch, nodes)
    yield from _sampling_cases(rng, batch, nodes, vocab_size=48 * width)


def _packed_case(rng: np.random.Generator, batch: int, nodes: int) -> Case:
    """Each row has a chain in every second slot after its text, and padding comes last."""
    heads, page_size, size, pages = 2, 64, 64, 4
    rows, depths = np.indices((batch, nodes), np.int32).reshape(2, -1)
    above = depths[:, None] - np.arange(32, dtype=np.int32)[None]
    table = 1 + np.arange(batch * pages, dtype=np.int32).reshape(batch, pages)
    table[:, :2] = table[0, :2]
    positions = np.append(_CACHED + depths[:-1], np.int32(-1))
    places = table, rows, positions, _CACHED + above + above.clip(0)
    reach = packed_attention.Reach(*map(jnp.asarray, places))
    pools = rng.standard_normal((2, 1 + table.size, heads, page_size, size), np.float32)
    queries = rng.standard_normal((len(rows), 3 * heads, size), np.float32)
    new = rng.standard_normal((2, len(rows), heads, size), np.float32)
    arguments = queries, tuple(pools), tuple(new), reach
    return Case("packed tokens: write, attend, move", _packed_layer, arguments)


def _packed_layer(
    queries: Array,
    pools: tuple[Array, Array],
    new: tuple[Array, Array],
    reach: packed_attention.Reach,
    backend: str,
) -> tuple[Array, Array]:
    keys, values = (
        packed_attention.write(pool, reach, part, backend)
        for pool, part in zip(pools, new, strict=True)
    )
    mixed = packed_attention.attend(
        queries, (keys, values), reach, scale=0.125, window=150, cap=5.0, backend=backend
    )
    path = reach.table, reach.rows, reach.own_slots, reach.positions
    return mixed[:-1], packed_attention.move(keys, *path, backend)


def _sampling_cases(
    rng: np.random.Generator, batch: int, nodes: int, vocab_size: int
) -> Iterator[Case]:
    values = 3 * rng.standard_normal((batch, nodes, vocab_size), np.float32)
    every_node = np.indices((batch, nodes), np.int32)[1]
    keys = noise.row_keys(jax.random.key(0), batch)

    def read(values: Array, sampling: Sampling, backend: str) -> PyTree:
        logits, rows = Logits(values, sampling, backend), jnp.asarray(every_node)
        return logits.pick(rows, keys, rows), logits.softmax(rows), logits.normalizer(rows)

    def gumbel(positions: Array, backend: str) -> Array:
        gumbel_at = noise.gumbel_at if backend == "jnp" else cpu_sampling.gumbel_at
        return gumbel_at(keys, positions, jnp.arange(vocab_size))

    samplings = {
        "greedy picks": Sampling(),
        "sampled picks": Sampling(0.8),
        "picks under top-k, top-p and min-p": Sampling(0.8, 40, 0.9, 0.01),
    }
    for name, sampling in samplings.items():
        yield Case(name, read, (values, per_row(sampling, batch)))
    yield Case("the likeliest tokens", functools.partial(top_tokens, count=8), (values,))
    yield Case("Gumbel noise", gumbel, (every_node,))


def _multiply(product: products.Product, backend: str) -> Array:
    return (portable_products.multiply if backend == "jnp" else products.multiply)(product)


def _mix(
    tokens: experts.RoutedTokens,
    up: matrices.PackedMatrix,
    down: matrices.PackedMatrix,
    backend: str,
) -> Array:
    if backend == "jnp":
        return experts.mix(tokens, up.decoded(), down.decoded(), activation="silu", backend=backend)
    given = Mixing(tokens.rows, up, down, tokens.chosen, tokens.gates, None, None, "silu")
    return mix(given)


def _multiply_live_rows(product: products.Product, backend: str) -> Array:
    return _multiply(product, backend)[:_LIVE]


def _step(
    plain: PyTree, packed: PyTree, tree: Tree, cache: Cache, backend: str
) -> tuple[Array, Cache]:
    model, start = plain if backend == "jnp" else packed, jnp.full(len(tree.tokens), _CACHED)
    scores = passes.score(model, passes.tree_inputs(model, tree, start, _CACHED + tree.size), cache)
    path = Path.leading(start, jnp.ones_like(start), tree.size)
    kept = model.keep_path(scores.cache, path)  # of which page 0 takes masked writes
    return scores.logits, map_cache(lambda leaf: leaf.pages[1:] if is_paged(leaf) else leaf, kept)


def _decoder(rng: np.random.Generator, width: int) -> Model:
    from jspec.models.decoder import Decoder  # which needs Flax

    rope = Rope(tuple(0.7**n for n in range(32)))
    config = Config(
        vocab_size=1000,
        max_length=2 * _CACHED,
        hidden_size=width,
        mlp_size=2 * width,
        heads=8,
        kv_heads=2,
        head_size=64,
        layers=(Layer(rope), Layer(rope, window=50)),
        activation="silu",
        norm_epsilon=1e-5,
        attention_scale=0.125,
        tied_head=True,
        norm_offset=1.0,
        qk_norm=True,
        attention_cap=5.0,
    )
    return jax.tree.map(lambda leaf: _like(rng, leaf), Decoder.blank(config))


def _like(rng: np.random.Generator, leaf: jax.ShapeDtypeStruct) -> Array:
    return jnp.asarray(
        rng.standard_normal(leaf.shape, np.float32) / np.float32(leaf.shape[-1] ** 0.5)
    )
