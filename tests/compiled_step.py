"""A step or a pass at Llama-3-8B's widths, compiled for a device that isn't there."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jspec
from benchmarks import shapes
from jspec.drafters import Combined, DraftHead, Ngram, Recycle
from jspec.models.attention.paged import Paged, is_paged
from tests import gpus, hlo, tiny

LAYERS, SLOTS = 2, 4096
POOL = 10_001, 8, 64, 128  # of a pass


@dataclasses.dataclass
class Step:
    program: hlo.Program
    temporaries: float  # as a share of one cache leaf
    cache_copies: list


def measured(compiled, leaf):
    program, memory = hlo.Program(compiled), compiled.memory_analysis()
    leaf_bytes = leaf.size * leaf.dtype.itemsize
    assert memory.alias_size_in_bytes >= 2 * LAYERS * leaf_bytes  # it is updated in place
    return Step(program, memory.temp_size_in_bytes / leaf_bytes, program.copies_of(leaf.size))


def pass_arguments():
    """256 tokens, with a context of 131,072."""
    reach = shapes.Rows(np.full(256, 100)).reach(256, width=2048)
    return shapes.pass_arguments(shapes.abstract_llama(LAYERS), reach, pages=POOL[0])


def mixture_pass_arguments():
    """512 tokens, at Qwen3-30B-A3B's widths."""
    reach = shapes.Rows(np.full(512, 100)).reach(512, width=2048)
    model = shapes.abstract_llama(LAYERS, shapes.QWEN3_30B_A3B)
    return shapes.pass_arguments(model, reach, pages=POOL[0])


def compile_pass(device):
    """An `LLM`'s forward program."""
    _, pools, *_ = arguments = pass_arguments()
    return measured(gpus.compiled(device, shapes.score_pass, *arguments, donate=1), pools[0][0])


def compile_step(device, *, rows, nodes=1, head=None, paged=False, filters=False, **changes):
    """`jspec.step`. With `paged` it runs on pages, as a draft model does in an `LLM`."""
    model, own = shapes.abstract_llama(LAYERS, **changes), []
    with gpus.pretend("H100"):
        if head:
            settings = {"kind": head, "vocabulary": np.arange(32_000)}
            made = jax.eval_shape(lambda m: jspec.heads.create(tiny.KEY, m, **settings), model)
            own = [DraftHead(jax.tree.map(lambda x: x.update(dtype=jnp.bfloat16), made))]
    drafter = Combined(Ngram(31), Recycle(), *own, nodes=32) if nodes > 1 else None

    def init(model, drafter):
        arguments = {"drafter": drafter, "sampling": jspec.Sampling(0.7)}
        prompts = np.ones((rows, 8), int)
        return jspec.init(jax.random.key(0), model, prompts, max_new_tokens=4050, **arguments)

    def step(model, state, drafter):
        return jspec.step(model, state, drafter=drafter, nodes=nodes)

    def paged_step(model, state, drafter, table):
        cache = jax.tree.map(lambda pool: Paged(pool, table), state.cache)
        results = step(model, state.replace(cache=cache), drafter)
        return jax.tree.map(lambda x: x.pages if is_paged(x) else x, results, is_leaf=is_paged)

    with gpus.pretend("H100"):
        state = jax.eval_shape(init, model, drafter)
    leaf = jax.tree.leaves(state.cache)[0]
    assert leaf.shape == (rows, 8, SLOTS, 128)
    arguments = model, state, drafter
    if paged:  # a pool of the same size
        pool = leaf.update(shape=(rows * SLOTS // 64, 8, 64, 128))
        state = state.replace(cache=jax.tree.map(lambda _: pool, state.cache))
        arguments = model, state, drafter, np.zeros((rows, SLOTS // 64), np.int32)
    with gpus.filter_sweeps(kept=filters):
        compiled = gpus.compiled(device, paged_step if paged else step, *arguments, donate=1)
    return measured(compiled, leaf)
