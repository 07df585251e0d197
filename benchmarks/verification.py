"""`verify` on whatever device is there, against SGLang's method in jitted jnp.

    python -m benchmarks.verification [headline] [grid] [scaling]

The baseline turns every row of logits into probabilities, then walks the tree. Three drafts are
accepted in every request, so four rows of logits must be read.
"""

import argparse
import functools
import itertools
import time

import jax
import jax.numpy as jnp
import numpy as np

import jspec
from benchmarks import common
from jspec import rules, sgl
from jspec._internal import _memory

KEY = jax.random.key(0)
VISITED = 4
SHAPES = {"chain 4": (5, 1), "chain 8": (9, 1), "tree 32": (32, 3), "tree 64": (64, 3)}
WARM, TOP_P = jspec.Sampling(0.7), jspec.Sampling(0.7, top_p=0.9)
BACKENDS = ["jnp"] if jax.default_backend() != "gpu" else ["jnp", "pallas"]


def milliseconds(function, *arguments, repeats=9):
    """The median time of a compiled call."""
    program, times = jax.jit(function).lower(*arguments).compile(), []
    for _ in range(repeats + (repeats > 1)):
        began = time.perf_counter()
        jax.block_until_ready(program(*arguments))
        times.append(time.perf_counter() - began)
    return 1e3 * float(np.median(times[-repeats:]))


def make_case(batch, shape, vocab_size):
    size, fan = SHAPES[shape]
    parents = np.append(-1, np.arange(size - 1) // fan)
    tree = jspec.Tree(np.tile(np.arange(size), (batch, 1)), np.tile(parents, (batch, 1)))
    rng = np.random.default_rng(0)
    rows = 2 * rng.standard_normal((size, vocab_size), np.float32)
    rows[:, :size] = -50
    node = 0
    for _ in range(VISITED - 1):
        rows[node, node * fan + 1] = 50
        node = node * fan + 1
    return tree, jnp.tile(rows[None], (batch, 1, 1))


def verify(tree, logits, sampling, rule=rules.TargetOnly(), backend="auto"):
    return jspec.verify(KEY, tree, logits, sampling=sampling, rule=rule, backend=backend)


def probabilities(logits, sampling, top_p=False):
    probs = jax.nn.softmax(logits / sampling.temperature)
    if not top_p:
        return probs
    ranked = -jnp.sort(-probs)
    kept = ranked.cumsum(-1) - ranked < sampling.top_p
    probs = jnp.where(probs >= jnp.where(kept, ranked, 1).min(-1, keepdims=True), probs, 0)
    return probs / probs.sum(-1, keepdims=True)


def baseline(tree, logits, sampling, top_p=False):
    batch, size = tree.tokens.shape
    buffers = [jnp.full(shape, -1) for shape in (batch * size, (batch, size), batch)]
    coins = jax.random.uniform(KEY, (batch, size + 1))
    probs = probabilities(logits, sampling, top_p)
    return sgl.tree_speculative_sampling_target_only(
        *buffers, *sgl.from_tree(tree), coins[:, 1:], coins[:, 0], probs, None, backend="jnp"
    )


def headline():
    tree, logits = case = make_case(8, "tree 32", 128_256)
    assert (verify(*case, TOP_P).num_accepted == VISITED - 1).all()
    assert (jax.jit(baseline)(*case, WARM).accept_token_num == VISITED - 1).all()
    pairs = {
        "a softmax of every row alone": (WARM, milliseconds(probabilities, logits, WARM)),
        "the baseline": (WARM, milliseconds(baseline, *case, WARM)),
        "the baseline with a sort, top-p 0.9": (
            TOP_P,
            milliseconds(functools.partial(baseline, top_p=True), *case, TOP_P, repeats=1),
        ),
    }
    rows = []
    for name, (sampling, theirs) in pairs.items():
        ours = milliseconds(verify, tree, logits, sampling)
        rows.append([name, f"{theirs:.1f}", f"{ours:.1f}", f"{theirs / ours:.1f}x"])
    common.print_table(["against", "its ms", "TargetOnly ms", "faster"], rows)


def grid():
    matrix = jnp.ones((16384, 8192))
    bandwidth = matrix.nbytes / milliseconds(jnp.matmul, matrix, matrix[0])
    print(f"Memory bandwidth, from a matrix times a vector: {bandwidth / 1e6:.1f} GB/s\n")
    modes = list(itertools.product((rules.TargetOnly(), rules.Coupled()), BACKENDS))
    rows = []
    for vocab_size, batch, shape in itertools.product((32_000, 128_256), (1, 8, 64), SHAPES):
        if 3 * 4 * batch * SHAPES[shape][0] * vocab_size > _memory.device_bytes():
            continue
        case = make_case(batch, shape, vocab_size)
        rows.append(
            [vocab_size, batch, shape, f"{milliseconds(baseline, *case, WARM, repeats=3):.1f}"]
        )
        for rule, backend in modes:
            spent = milliseconds(functools.partial(verify, rule=rule, backend=backend), *case, WARM)
            share = 4 * batch * VISITED * vocab_size / spent / bandwidth
            rows[-1].append(f"{spent:.2f} ({share:.0%})")
    names = [f"{type(rule).__name__}, {backend}: ms (bandwidth)" for rule, backend in modes]
    common.print_table(["V", "B", "drafts", "baseline ms", *names], rows)


def scaling():
    sizes = [(8, 128_256), (24, 128_256), (80, 128_256), (8, 384_768), (8, 1_282_560)]
    rows = []
    for batch, vocab_size in sizes:
        spent = milliseconds(verify, *make_case(batch, "tree 32", vocab_size), WARM)
        rows.append(
            [batch, vocab_size, f"{spent:.1f}", f"{1e6 * spent / (batch * vocab_size):.1f}"]
        )
    common.print_table(["B", "V", "TargetOnly ms", "ns for each of B x V"], rows)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (headline, grid, scaling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(parts))
    print(common.machine(), end="\n\n")
    for name in parser.parse_args().parts:
        parts[name]()
