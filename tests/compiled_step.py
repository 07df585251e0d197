"""One step at Llama-3-8B's widths and 4,096 slots, compiled for a device that isn't there."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

import jspec
from benchmarks.shapes import abstract_llama
from jspec.drafters import Combined, DraftHead, Ngram, Recycle
from jspec.engine.paged import as_arrays
from jspec.models.paged import Paged
from tests import gpus, hlo, tiny

SLOTS = 4096


@dataclasses.dataclass
class Step:
    program: hlo.Program
    temporaries: float  # as a share of one cache leaf
    cache_copies: list


def compile_step(device, *, rows, nodes=1, layers=2, head=None, paged=False, **changes):
    model, own = abstract_llama(layers, **changes), []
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
        return as_arrays(step(model, state.replace(cache=cache), drafter))

    with gpus.pretend("H100"):
        state = jax.eval_shape(init, model, drafter)
    leaf = jax.tree.leaves(state.cache)[0]
    assert leaf.shape == (rows, 8, SLOTS, 128)
    arguments = model, state, drafter
    if paged:  # a pool of the same size
        pool = leaf.update(shape=(rows * SLOTS // 64, 8, 64, 128))
        state = state.replace(cache=jax.tree.map(lambda _: pool, state.cache))
        arguments = model, state, drafter, np.zeros((rows, SLOTS // 64), np.int32)
    compiled = gpus.compiled(device, paged_step if paged else step, *arguments, donate=1)
    program, memory = hlo.Program(compiled), compiled.memory_analysis()
    leaf_bytes = leaf.size * leaf.dtype.itemsize
    assert memory.alias_size_in_bytes >= 2 * layers * leaf_bytes  # it is updated in place
    return Step(program, memory.temp_size_in_bytes / leaf_bytes, program.copies_of(leaf.size))
