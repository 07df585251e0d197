"""The parts of `benchmarks.gpu` that check results. Each check raises if it fails."""

import functools
from collections.abc import Callable, Iterator

import numpy as np

import jspec
from benchmarks import shapes
from jspec.cli import check
from jspec.cli.kernel_cases import Case, cases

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
        expected, in_jnp = check.measure(case, "jnp")
        fault, taken = check.compare(case, backend, expected)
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

    for quantize in None, "int4":
        yield f"tokens of {quantize or 'bfloat16'} weights", functools.partial(compare, quantize)


def largest_gap(scores: list[jspec.Score]) -> float:
    """Between a token's logprob and that of the likeliest in its place. NaN if any is."""
    best = [max(top.values()) for score in scores for top in score.top_logprobs]
    return float(np.max(np.array(best) - np.concatenate([score.logprobs for score in scores])))
