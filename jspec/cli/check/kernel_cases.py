"""One call for every op that has a kernel, on random inputs of a given size."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from jspec import rules, sgl
from jspec._internal._types import PyTree
from jspec.models.attention import delta_packed, packed_attention
from jspec.models.attention.paged import Paged
from jspec.models.attention.tree_attention import tree_attention
from jspec.models.layers import experts
from jspec.models.products import grouped_product, quantized_product
from jspec.pallas.backends import paged_attention_compiler, runs_attention, runs_tpu_kernels
from jspec.pallas.examples import random_delta_pass, random_pass, random_quantized
from jspec.quantized import Kind, Quantized
from jspec.sampling import Sampling
from jspec.tree import Tree
from jspec.verification import verify

_LIKELY = 3  # tokens that hold most of each row's mass, so that walks go deep
# As checkpoints have them: the kind, the group or None for a row, the scales' type, and any zeros.
QUANTIZED_FORMS: list[tuple[Kind, int | None, str, bool]] = [
    ("int4", 32, "bfloat16", False),
    ("int4", 128, "float16", True),
    ("int4", None, "float16", False),
    ("int8", 128, "float16", True),
    ("int8", None, "bfloat16", False),
    ("fp8", 128, "float32", False),
]


def _runs_gpu_kernels(backend: str) -> bool:
    return not runs_tpu_kernels(backend)


class Case(NamedTuple):
    name: str
    function: Callable[..., PyTree]  # takes `backend`
    arguments: tuple[PyTree, ...]
    tolerance: float = 1e-4
    runs_on: Callable[[str], bool] = _runs_gpu_kernels  # else that backend has no such kernel


def cases(batch: int, size: int, vocab_size: int) -> Iterator[Case]:
    rng = np.random.default_rng(0)
    likely = np.linspace(0, vocab_size - 1, _LIKELY).astype(np.int32)  # first and last slice too
    parents = (rng.random((batch, size)) * np.arange(size)).astype(np.int32) - (
        np.arange(size) == 0
    )
    tree = Tree(rng.choice(likely, (batch, size)), parents)

    def random_logits() -> np.ndarray:
        logits = rng.standard_normal((batch, size, vocab_size), np.float32)
        logits[..., likely] += 16
        return logits

    target, draft = random_logits(), random_logits()
    yield from _verify_cases(tree, target, draft)
    yield from _sgl_cases(rng, tree, target)
    yield from _attention_cases(rng, tree, slots=4096 if vocab_size > 10_000 else 256)
    yield from _packed_cases(length=vocab_size // 16 + 560)
    yield from _delta_cases(is_small=vocab_size < 10_000)
    yield from _expert_cases(rng, is_small=vocab_size < 10_000)
    yield from _product_cases(rng, batch * size, width=4096 if vocab_size > 10_000 else 512)


def form_name(kind: Kind, group: int | None, has_zeros: bool) -> str:
    return f"{kind} by {group or 'row'}" + (", zeros" if has_zeros else "")


def shared_pages(leaf: np.ndarray, page_size: int) -> Paged:
    """A dense cache's leaf as pages, of which all rows begin with the first row's first two."""
    batch, heads, slots, size = leaf.shape
    pages = leaf.reshape(batch, heads, -1, page_size, size).swapaxes(1, 2)
    table = 1 + np.arange(batch * slots // page_size, dtype=np.int32).reshape(batch, -1)
    table[:, :2] = table[0, :2]
    pool = jnp.pad(pages.reshape(-1, heads, page_size, size), ((1, 0), (0, 0), (0, 0), (0, 0)))
    return Paged(pool, table)  # type: ignore[arg-type]


def _reads_pages(backend: str) -> bool:
    return paged_attention_compiler(backend) is not None


def _attention_cases(rng: np.random.Generator, tree: Tree, slots: int) -> Iterator[Case]:
    batch, nodes = tree.tokens.shape

    def case(size: int, dtype: DTypeLike, slots: int = slots, **options: Any) -> Case:
        def normal(*shape: int) -> np.ndarray:
            return rng.standard_normal((batch, *shape, size), np.float32).astype(dtype)

        new = normal(nodes, 4), normal(nodes, 1), normal(nodes, 1)
        cache, lengths = (normal(1, slots), normal(1, slots)), rng.integers(0, slots, batch)
        name = ", ".join(["tree_attention", f"D={size}", f"S={slots}", *options])
        function = functools.partial(tree_attention, **options)
        return Case(name, function, (*new, cache, lengths, tree.mask()), 0.03, runs_attention)

    def paged(size: int, dtype: DTypeLike, nodes: int, slots: int = slots, **options: Any) -> Case:
        dense = case(size, dtype, slots, **options)
        *new, cache, lengths, mask = dense.arguments
        pages = tuple(shared_pages(leaf, 64) for leaf in cache)
        arguments = *(x[:, :nodes] for x in new), pages, lengths, mask[:, :nodes, :nodes]
        name = dense.name.replace("tree_attention", f"paged attention, N={nodes}")
        return Case(name, dense.function, arguments, 0.03, _reads_pages)

    yield paged(128, jnp.bfloat16, nodes)
    yield paged(64, jnp.float16, 2, window=100)  # rows share a tile
    yield paged(256, jnp.bfloat16, 1, slots=192, cap=5.0)
    yield case(128, jnp.bfloat16)
    yield case(64, jnp.float16, window=100)
    yield case(256, jnp.bfloat16, cap=5.0)
    yield case(128, jnp.bfloat16, slots=192)  # too few to split, as with many rows and heads


def _packed_cases(length: int) -> Iterator[Case]:
    def case(heads: int, group: int, size: int, dtype: DTypeLike, **options: Any) -> Case:
        queries, keys, values, *places = given = random_pass(length, heads, group, size, dtype)
        name = ", ".join(["packed attention", f"D={size}", *options])
        settings = {"scale": size**-0.5, "window": None, "cap": None} | options
        arguments = queries, (keys, values), packed_attention.Reach(*places)
        function = functools.partial(packed_attention.attend, **settings)

        def runs_on(backend: str) -> bool:
            kernels = (x for x in packed_attention.IMPLEMENTATIONS.values() if x.platform)
            return any(kernel.serves(backend) and kernel.covers(given) for kernel in kernels)

        return Case(name, function, arguments, 0.03, runs_on)

    is_small = length < 1000  # an interpreter's time goes by the heads
    yield case(2 if is_small else 8, 4, 128, jnp.bfloat16)
    yield case(1 if is_small else 3, 3, 64, jnp.float16, window=100)
    yield case(1 if is_small else 4, 2, 256, jnp.bfloat16, cap=5.0)


def _delta_cases(is_small: bool) -> Iterator[Case]:
    """The large pass has 256 tokens, and more jobs than a GPU's kernels have blocks of threads."""
    to_read, to_keep = random_delta_pass(1, 1, 5) if is_small else random_delta_pass(32, 24, 224)
    for op, arguments in ((delta_packed.read, to_read), (delta_packed.keep, to_keep)):
        name = f"packed delta rule, {op.__name__}"
        yield Case(name, op, tuple(arguments.values()), runs_on=delta_packed.has_kernels)


def routed_tokens(
    rng: np.random.Generator, count: int, width: int, among: int, dtype: DTypeLike
) -> experts.RoutedTokens:
    """Each has the first expert and another, but never the last. The last token is padding."""
    chosen = np.stack([np.zeros(count), rng.integers(1, among - 1, count)], axis=1)
    chosen[-1] = -1
    rows, gates = rng.standard_normal((count, width)), rng.random((count, 2), np.float32)
    return experts.RoutedTokens(rows.astype(dtype), gates, chosen.astype(np.int32))  # type: ignore[arg-type]


def _expert_cases(rng: np.random.Generator, is_small: bool) -> Iterator[Case]:
    count, among, width = (3, 3, 256) if is_small else (300, 16, 1024)
    tokens, shapes = routed_tokens(rng, count, width, among, jnp.bfloat16), [2 * width, width]

    def case(name: str, stack: Callable[[tuple[int, ...]], PyTree]) -> Case:
        def runs_on(backend: str) -> bool:
            return any(kernel.serves(backend) for kernel in grouped_product.KERNELS.values())

        up, down = (stack((among, outputs, width)) for outputs in shapes)
        mix = functools.partial(experts.mix, activation="silu")
        return Case(f"experts, {name}", mix, (tokens, up, down), 0.03, runs_on)

    yield case("bfloat16", lambda shape: (rng.normal(0, width**-0.5, shape)).astype(jnp.bfloat16))
    yield case("int4", lambda shape: random_quantized(shape, "int4", 32, "float16", True))


def _product_cases(rng: np.random.Generator, tokens: int, width: int) -> Iterator[Case]:
    def multiply(rows: jax.Array, matrix: Quantized, backend: str) -> jax.Array:
        return quantized_product.multiply(rows, quantized_product.with_backend(matrix, backend))

    for number, (kind, group, scales, has_zeros) in enumerate(QUANTIZED_FORMS):
        if kind == "int4" or group:  # XLA fuses the others
            inputs = width + 256 * (number % 2)  # an odd number of tiles isn't split
            rows = rng.standard_normal((tokens, inputs), np.float32).astype(jnp.bfloat16)
            matrix = random_quantized(
                (width // 4, inputs), kind, group or inputs, scales, has_zeros
            )
            name = f"product with {form_name(kind, group, has_zeros)}"
            yield Case(name, multiply, (rows, matrix), 0.03, runs_attention)


def _verify_cases(tree: Tree, target: np.ndarray, draft: np.ndarray) -> Iterator[Case]:
    def case(
        name: str, rule: rules.Rule, sampling: Sampling, dtype: DTypeLike = np.float32
    ) -> Case:
        def call(key: Array, tree: Tree, logits: Array, sampling: Sampling, backend: str) -> PyTree:
            return verify(key, tree, *logits, sampling=sampling, rule=rule, backend=backend)

        logits = (target.astype(dtype), draft.astype(dtype))
        return Case(f"verify, {name}", call, (jax.random.key(0), tree, logits, sampling))

    warm, filtered = Sampling(0.8), Sampling(0.8, top_k=20, top_p=0.9, min_p=0.01)
    yield case("Coupled, greedy, bfloat16", rules.Coupled(), Sampling(), jnp.bfloat16)
    yield case("Coupled", rules.Coupled(), warm)
    yield case("TargetOnly, filtered", rules.TargetOnly(), filtered)
    yield case("Rejection", rules.Rejection(), warm)
    yield case("Traversal", rules.Traversal(), warm)
    yield case("Aligned", rules.Aligned(0.5), warm)
    yield case("Typical", rules.Typical(0.09, 0.3), warm)


def _sgl_cases(rng: np.random.Generator, tree: Tree, logits: np.ndarray) -> Iterator[Case]:
    def case(op: Callable[..., PyTree], *arguments: PyTree, **static: int) -> Case:
        return Case(op.__name__, functools.partial(op, **static), arguments)

    def blank(*shape: int) -> np.ndarray:
        return np.full(shape, -1, np.int32)

    batch, size = tree.tokens.shape
    walk = (blank(batch * size), blank(batch, size), blank(batch), *sgl.from_tree(tree))
    yield case(sgl.verify_tree_greedy, *walk, logits.argmax(-1).astype(np.int32))
    coins = rng.random((batch, size), np.float32), rng.random(batch, np.float32)
    yield case(
        sgl.tree_speculative_sampling_target_only, *walk, *coins, jax.nn.softmax(logits), None
    )

    lengths = rng.integers(0, 100, batch, np.int32)
    buffers = (blank(batch * size), *[blank(batch, size)] * 3)
    mask = tree.mask().ravel()
    # With topk = N, node n's children are group n, and group n's parent is node n's own index.
    selected = np.asarray(tree.parents) * size + np.arange(size)
    parent_list = np.pad(selected, ((0, 0), (0, 1)))
    yield case(
        sgl.build_tree_kernel_efficient,
        *(parent_list, selected[:, 1:], lengths, jnp.zeros_like(mask), *buffers),
        topk=size,
        depth=2,
        draft_token_num=size,
        tree_mask_mode=1,
    )
    op = sgl.reconstruct_indices_from_tree_mask
    yield case(op, mask, lengths, *buffers, batch_size=batch, draft_token_num=size)

    starts, places = (np.append(0, np.cumsum(n)) for n in (lengths, (lengths + 7) // 8))
    booleans, packed = rng.random(starts[-1]) < 0.5, np.zeros(places[-1], np.uint8)
    yield case(sgl.segment_packbits, booleans, starts, places, packed, batch_size=batch)
