"""Tries the promise that a request's tokens and logprobs don't depend on how it is run."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jspec.drafters import Combined, Drafter, Ngram, Recycle
from jspec.llm import LLM
from jspec.models.checkpoints import rope_scaling
from jspec.models.config import Config, Layer
from jspec.models.decoder import Decoder
from jspec.models.protocol import Model
from jspec.text.results import Completion

_CONTEXT = 4096


class Comparison(NamedTuple):
    """Of one way to run some prompts, with each of them alone and without drafts."""

    way: str
    answers: int  # that differ in a token
    logprobs: int  # that differ in any bit


class _NoText:
    def encode(self, text: str) -> list[int]:
        raise TypeError("prompts must be ids")

    def decode(self, ids: list[int]) -> str:
        return "." * len(ids)


def compare_ways(
    model: Model, prompts: Sequence[list[int]], tokens: int, **settings: Any
) -> Iterator[Comparison]:
    """Samples that many tokens after each prompt. `settings` are for `LLM`."""

    def new_llm(drafter: Drafter | None, **own: Any) -> LLM:
        return LLM(model, tokenizer=_NoText(), drafter=drafter, tune=False, **own, **settings)

    def compared(way: str, results: Sequence[Completion]) -> Comparison:
        pairs = list(zip(results, alone, strict=True))
        answers = sum(ours.token_ids != theirs.token_ids for ours, theirs in pairs)
        return Comparison(way, answers, _differences([one.logprobs for one in results], alone))

    call: dict[str, Any] = {"max_new_tokens": tokens, "temperature": 1.0, "eos_ids": []}
    call["progress"], seeds = False, list(range(len(prompts)))
    with new_llm(None, prefix_bytes=0) as llm:
        alone = [llm.generate(prompts[seed], seed=seed, **call) for seed in seeds]
        yield compared("in one batch", llm.generate(prompts, seed=seeds, **call))
        scores = llm.score(prompts, [one.token_ids for one in alone], progress=False)
        yield Comparison("from score", 0, _differences([one.logprobs for one in scores], alone))

        requests = [llm.submit(prompts[seed], seed=seed, **call) for seed in seeds]
        next(iter(requests[-1]))
        llm.pause(free_memory=True)
        llm.resume()
        results = [request.result() for request in requests]
        yield compared(f"after {llm.stats().preemptions} preemptions", results)

    # One drafter knows the answers, and the other adds wrong branches.
    answers = [[prompt[-1], *one.token_ids] for prompt, one in zip(prompts, alone, strict=True)]
    with new_llm(Combined(Ngram(corpus=answers), Recycle(), nodes=16)) as llm:
        results = llm.generate(prompts, seed=seeds, **call)
        yield compared(f"with {sum(one.stats.accepted for one in results)} drafts kept", results)
        results = llm.generate(prompts, seed=seeds, **call)
        cached = sum(one.stats.cached_tokens for one in results)
        yield compared(f"with {cached} tokens from the prefix cache", results)


def random_prompts(vocab_size: int, shared: int) -> list[list[int]]:
    """Of many lengths. Half of them begin with the same `shared` tokens."""
    rng = np.random.default_rng(0)
    start, *own = (rng.integers(0, vocab_size, n).tolist() for n in (shared, 1, 9, 40, 70))
    return [*own, *(start + end for end in own)]


def random_decoder(width: int, vocab_size: int) -> Decoder:
    """In bfloat16, with grouped heads. One of its two layers has a sliding window."""
    rope = rope_scaling.from_parameters({"rope_theta": 10_000.0}, 128, _CONTEXT)
    config = Config(
        vocab_size=vocab_size,
        max_length=_CONTEXT,
        hidden_size=width,
        mlp_size=3 * width,
        heads=width // 64,
        kv_heads=max(width // 256, 1),
        head_size=128,
        layers=(Layer(rope), Layer(rope, window=100)),
        activation="silu",
        norm_epsilon=1e-6,
        attention_scale=128**-0.5,
        tied_head=False,
    )
    rng = np.random.default_rng(0)

    def random(leaf: jax.ShapeDtypeStruct) -> jax.Array:
        matrix = 2 * rng.standard_normal(leaf.shape, np.float32) / leaf.shape[-1] ** 0.5
        return jnp.asarray(matrix if leaf.ndim > 1 else np.ones(leaf.shape), jnp.bfloat16)

    return jax.tree.map(random, Decoder.blank(config))


def _differences(logprobs: Sequence[list[float]], alone: Sequence[Completion]) -> int:
    return int(np.sum(np.array(logprobs) != np.array([one.logprobs for one in alone])))
