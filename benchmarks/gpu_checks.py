"""The parts of `benchmarks.gpu` that check results. Each check raises if it fails."""

import functools
from collections.abc import Callable, Iterator

import jax
import numpy as np

import jspec
from benchmarks import shapes
from jspec.cli.check import command
from jspec.cli.check.kernel_cases import Case, cases
from jspec.models.attention import packed_attention

# The smallest model that takes every kernel.
SMALLEST = {
    "vocab_size": 320,
    "hidden_size": 256,
    "mlp_size": 256,
    "heads": 4,
    "kv_heads": 2,
    "head_size": 64,
}
NEAR_TIE = 0.15  # in logprob: a few units in the last place of a logit in bfloat16

Check = tuple[str, Callable[[], tuple[float, str]]]


class Ids:
    """A tokenizer for random weights."""

    def encode(self, text: str) -> list[int]:
        return [int(word) for word in text.split()]

    def decode(self, ids: list[int]) -> str:
        return "".join(f"{token} " for token in ids)


def kernels(size: tuple[int, int, int], backend: str) -> Iterator[Check]:
    """The cases of `jspec check`, at one size."""

    def compare(case: Case) -> tuple[float, str]:
        expected, in_jnp = command.measure(case, "jnp")
        fault, taken = command.compare(case, backend, expected)
        if fault:
            raise AssertionError(fault)
        return taken, f"agrees with jnp, in {taken / in_jnp:.2f} of its time"

    for case in cases(*size):
        if case.runs_on(backend):
            yield f"kernel: {case.name}", functools.partial(compare, case)


def tokens(is_tiny: bool, backend: str) -> Iterator[Check]:
    """An `LLM` that drafts for itself on the kernels, against plain decoding in jnp.

    In bfloat16 the two may part at a near tie. So jnp also scores each token that the kernels
    chose, which must be its own best or nearly so.
    """
    layers, sizes, budget = (1, SMALLEST, 6) if is_tiny else (2, shapes.LLAMA_3_8B, 48)
    rng = np.random.default_rng(0)
    shared = rng.integers(0, sizes["vocab_size"], 70).tolist()  # over a page
    prompts = [[*shared, token] for token in range(2 if is_tiny else 8)]

    def compare(quantize: str | None) -> tuple[float, str]:
        model = shapes.random_llama(layers, sizes)
        settings = {"tokenizer": Ids(), "quantize": quantize, "tune": False}
        with jspec.LLM(model, drafter="self", backend=backend, **settings) as llm:
            results = llm.generate(prompts, budget, progress=False)
        got = [result.token_ids for result in results]
        with jspec.LLM(model, drafter=None, backend="jnp", **settings) as llm:
            expected = llm.complete(prompts, budget, progress=False)
            gap = largest_gap(llm.score(prompts, got, top_logprobs=1, progress=False))
        if not (gap <= NEAR_TIE and all(len(ids) == budget for ids in got)):
            raise AssertionError(f"a token is {gap:.2f} below plain decoding's, or is missing")
        same, stats = sum(a == b for a, b in zip(got, expected, strict=True)), results[0].stats
        remark = f"{same} of {len(got)} the same, none further than {gap:.3f} from the best token"
        remark += f"; {stats.tokens_per_step:.1f} tokens a step"
        return 1e3 * stats.decode_seconds / stats.steps, remark

    for quantize in ("int4",) if is_tiny else (None, "int4"):  # int4 takes every kernel
        yield f"tokens of {quantize or 'bfloat16'} weights", functools.partial(compare, quantize)


def same_bits(sizes: dict, tokens: int, starts: tuple[int, ...], backend: str) -> Iterator[Check]:
    """Attention for the same positions of one text, as a prefill, as steps and as a tree."""
    heads, size, rng = sizes["kv_heads"], sizes["head_size"], np.random.default_rng(0)
    width = (max(starts) + 2 * tokens) // shapes.PAGE + 1
    table = np.arange(3 * width).reshape(3, width)  # the text, a copy, and a copy with the tree
    depth = min(tokens // 2, shapes.RECENT) - 1
    settings = {"scale": size**-0.5, "window": None, "cap": None, "backend": backend}

    def normal(seed: int, *shape: int) -> np.ndarray:
        return np.asarray(shapes.normal(jax.random.key(seed), (*shape, size)))

    def compare(start: int) -> tuple[float, str]:
        queries, texts = normal(0, tokens, sizes["heads"]), normal(1, 2, width * shapes.PAGE, heads)
        with_tree, path = texts.copy(), start + 2 * np.arange(depth)  # a wrong node after each
        with_tree[:, path] = texts[:, start : start + depth]
        slots = np.concatenate([texts, texts, with_tree], axis=1)
        pools = jax.device_put(tuple(slots.reshape(2, -1, shapes.PAGE, heads, size).swapaxes(2, 3)))

        def attended(reach: packed_attention.Reach) -> np.ndarray:
            own = queries[np.maximum(reach.positions - start, 0)]
            return np.asarray(packed_attention.attend(own, pools, reach, **settings), np.float32)

        def chains(table: np.ndarray, rows: np.ndarray, order: np.ndarray) -> shapes.Reach:
            return shapes.chain_reach(table, rows, start + order, tokens, width)

        everyone, order = np.arange(tokens), rng.permutation(tokens)
        prefilled = attended(chains(table, 0 * everyone, everyone))
        as_steps = attended(chains(table[rng.integers(0, 2, tokens)], everyone, order))
        levels = np.arange(depth).repeat(2)
        tree = chains(table, 0 * levels + 2, levels)
        for node, level in enumerate(levels):
            tree.recent[node, : level + 1] = start + node, *path[:level][::-1]
        in_tree = attended(tree)[: 2 * depth : 2]
        steps = (as_steps != prefilled[order]).any((1, 2)).sum()
        nodes = (in_tree != prefilled[:depth]).any((1, 2)).sum()
        if steps or nodes or not prefilled.any((1, 2)).all():
            raise AssertionError(f"{steps} steps and {nodes} nodes differ from the prefill")
        return 0.0, f"{tokens} steps and {depth} nodes have the bits of a prefill"

    for start in starts:
        yield f"the same bits from position {start}", functools.partial(compare, start)


def largest_gap(scores: list[jspec.Score]) -> float:
    """Between a token's logprob and that of the likeliest in its place. NaN if any is."""
    best = [max(top.values()) for score in scores for top in score.top_logprobs]
    return float(np.max(np.array(best) - np.concatenate([score.logprobs for score in scores])))
