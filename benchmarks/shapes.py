"""Decoders and passes of a given shape, with no checkpoint."""

import functools
import itertools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jspec.models.attention.paged import Paged, is_paged
from jspec.models.attention.reach import Reach
from jspec.models.checkpoints.architectures import llama, qwen3_moe
from jspec.models.checkpoints.layout import TensorLayout
from jspec.models.config import Config, Layer, Rope, Routing
from jspec.models.decoder import Decoder
from jspec.models.packed import PackedInputs

PAGE, RECENT = 64, 32  # slots
ROLLOUTS = (1000 * 16 ** np.random.default_rng(0).random(256)).astype(int)  # their tokens
LLAMA_3_8B = {
    "vocab_size": 128_256,
    "hidden_size": 4096,
    "mlp_size": 14_336,
    "heads": 32,
    "kv_heads": 8,
    "head_size": 128,
}

QWEN3_30B_A3B = LLAMA_3_8B | {
    "vocab_size": 151_936,
    "hidden_size": 2048,
    "kv_heads": 4,
    "qk_norm": True,
    "routing": Routing(experts=128, chosen=8, expert_size=768),
}


def abstract_llama(layers: int, sizes: dict = LLAMA_3_8B, **changes) -> Decoder:
    """Its weights are bfloat16 shapes."""
    pairs = sizes["head_size"] // 2
    rope = Rope(tuple(500_000.0 ** (-n / pairs) for n in range(pairs)))
    config = Config(
        **sizes,
        max_length=131_072,
        layers=(Layer(rope, routed="routing" in sizes),) * layers,
        activation="silu",
        norm_epsilon=1e-5,
        attention_scale=sizes["head_size"] ** -0.5,
        tied_head=False,
        **changes,
    )
    shapes = jax.eval_shape(lambda: Decoder(config))
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, jnp.bfloat16), shapes)


def layout_of(model: Decoder) -> TensorLayout[Decoder]:
    """Which says how `load` would split it over a mesh."""
    return TensorLayout(model, model.config, {**llama.TENSORS, **qwen3_moe.QWEN3_MOE.tensors})


def weight_bytes(model: Decoder) -> int:
    """That a pass reads: all but the embedding, in bfloat16."""
    weights = sum(leaf.size for leaf in jax.tree.leaves(model))
    return 2 * (weights - model.embedding.get_value().size)


@functools.partial(jax.jit, static_argnames="shape")
def normal(key: jax.Array, shape: tuple[int, ...], scale: float = 1.0) -> jax.Array:
    return (scale * jax.random.normal(key, shape)).astype(jnp.bfloat16)


def filled(tree: Any) -> Any:
    """On the device, with random numbers for each leaf that is only a shape.

    A vector is taken for a norm's weight, and a matrix for a layer's.
    """
    keys = (jax.random.key(seed) for seed in itertools.count())

    def fill(leaf: Any) -> jax.Array:
        if not isinstance(leaf, jax.ShapeDtypeStruct):
            return jax.device_put(leaf)
        if leaf.ndim == 1:
            return jnp.ones(leaf.shape, leaf.dtype)
        scale = leaf.shape[1] ** -0.5 if leaf.ndim == 2 else 1.0
        return normal(next(keys), leaf.shape, scale).astype(leaf.dtype)

    return jax.tree.map(fill, tree)


def random_llama(layers: int, sizes: dict) -> Decoder:
    """In bfloat16. Its weights are made on the device."""
    return filled(abstract_llama(layers, sizes))


def tiny_llama() -> Decoder:
    """With random weights, and so small that the host's share is as large as it can be."""
    sizes = {"vocab_size": 4096, "hidden_size": 32, "mlp_size": 64, "heads": 2, "kv_heads": 1}
    rng = np.random.default_rng(0)
    return jax.tree.map(
        lambda leaf: jax.device_put(rng.standard_normal(leaf.shape, "f")),
        abstract_llama(1, sizes | {"head_size": 16}),
    )


class Rows(NamedTuple):
    """What a pass scores: a chain of `nodes` tokens after each row's text."""

    lengths: np.ndarray
    nodes: int = 1
    prompt: int = 0  # tokens, which the rows of a group share
    groups: np.ndarray | None = None  # each row's, ascending; by default eight rows make one

    @property
    def first_of_group(self) -> np.ndarray:
        groups = np.arange(len(self.lengths)) // 8 if self.groups is None else self.groups
        return np.searchsorted(groups, groups)

    def table(self) -> np.ndarray:
        """[rows, as wide as the longest]. The pages lie in a random order."""
        counts = -(-(self.lengths + self.nodes) // PAGE)
        is_used = np.arange(counts.max())[None] < counts[:, None]
        table = np.zeros(is_used.shape, np.int32)
        table[is_used] = 1 + np.random.default_rng(0).permutation(counts.sum())
        shared = slice(self.prompt // PAGE)
        table[:, shared] = table[self.first_of_group, shared]
        return table

    def distinct_slots(self) -> int:
        repeats = len(self.lengths) - len(np.unique(self.first_of_group))
        return int((self.lengths + self.nodes).sum()) - repeats * (self.prompt // PAGE * PAGE)

    def reach(self, tokens: int, width: int) -> Reach:
        """Padded to that many tokens and rows, and that width of table."""
        positions = (self.lengths[:, None] + np.arange(self.nodes)).ravel()
        rows = np.arange(len(self.lengths)).repeat(self.nodes)
        return chain_reach(self.table(), rows, positions, tokens, width)


def chain_reach(
    table: np.ndarray, rows: np.ndarray, positions: np.ndarray, tokens: int, width: int
) -> Reach:
    """Of tokens whose positions all lie in their own slots, and then padding."""
    table = np.pad(table, ((0, tokens - len(table)), (0, width - table.shape[1])))
    rows, positions = (
        np.pad(array, (0, tokens - len(array)), constant_values=filler)
        for array, filler in ((rows, 0), (positions, -1))
    )
    recent = positions[:, None] - np.arange(RECENT)
    return Reach(*(array.astype(np.int32) for array in (table, rows, positions, recent)))


def pass_arguments(model: Decoder, reach: Reach, pages: int) -> tuple:
    """For `score_pass`. The pools are only shapes, and every token's logits are wanted."""
    config, count = model.config, len(reach.rows)
    pool = jax.ShapeDtypeStruct((pages, config.kv_heads, PAGE, config.head_size), jnp.bfloat16)
    everyone = np.arange(count, dtype=np.int32)
    inputs = PackedInputs(
        tokens=everyone % config.vocab_size,
        rows=reach.rows,
        positions=reach.positions,
        recent=reach.recent,
        segments=reach.rows,
        segment_rows=everyone,
        segment_offsets=everyone,  # only recurrent layers read the segments
        wanted=everyone,
        wanted_count=np.int32(count),
    )
    return model, [(pool, pool)] * len(config.layers), reach.table, inputs


def score_pass(
    model: Decoder, pools: list, table: jax.Array, inputs: PackedInputs, backend: str = "auto"
) -> tuple[list, jax.Array]:
    """The pools and the logits after a pass, as an `LLM`'s forward program runs it."""
    cache = jax.tree.map(lambda pool: Paged(pool, table), pools)
    scores, _ = model.score_packed(inputs, cache, (), backend)
    return jax.tree.map(lambda leaf: leaf.pages, scores.cache, is_leaf=is_paged), scores.logits
