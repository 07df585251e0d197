"""Shares a step's budget of tokens out between the requests' trees."""

from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _device, _mesh
from jspec.cpu.library import CPU_KERNELS
from jspec.decode.proposal import Proposal
from jspec.engine.drafts.tuner import StepSizes
from jspec.engine.layout import EngineLayout
from jspec.engine.passes.segments import Segments

Numbers = TypeVar("Numbers", np.ndarray, Array)


def step_sizes(layout: EngineLayout) -> StepSizes:
    """Up to two passes more than twice the roots of a full batch: larger steps gain no more."""
    scorer, plan, size = layout.scorer, _device.plan(), layout.scorer.pass_tokens
    live = np.arange(1, size + 1)
    if not plan.pays_for_padding:
        in_a_pass = np.full(size, size)
    elif layout.sampler == CPU_KERNELS:  # which skip the padding
        in_a_pass = live
    else:
        in_a_pass = np.array([scorer.padded(count) for count in live.tolist()])
    full_passes = np.arange(2 + -(-2 * layout.rows // size))[:, None]
    reads = layout.routed.reads(live) if layout.routed else 1
    work = np.hypot(reads, in_a_pass / plan.free_tokens)
    if layout.routed and not plan.pays_for_padding:  # its experts skip the padding
        in_a_pass = live
    return StepSizes(*((full_passes * x[-1] + x[None]).ravel() for x in (in_a_pass, work)))


def likeliest(path_probs: Numbers, tokens: int | Array) -> Numbers:
    """[B] how many nodes of each tree are among the `tokens` likeliest of all.

    `path_probs` ([B, N]) fall along each tree. Ties go to the earlier node, so roots come first.
    """
    xp, by_node = path_probs.__array_namespace__(), path_probs.T.ravel()
    ranks = xp.argsort(xp.argsort(-by_node, stable=True))
    return (ranks < tokens).reshape(path_probs.shape[::-1]).sum(0, dtype=xp.int32)


def evenly(rows: int, tokens: int, pass_tokens: int, most_nodes: int) -> list[int]:
    """Shares that fill each of the fewest passes alike, for `share_out` to improve on.

    None is larger than a tree, so that the device can use up each pass's sum. The host counts on
    that to find the tokens that follow the trees.
    """
    passes = min(-(-tokens // pass_tokens), rows)
    pairs = zip(
        _parts(min(tokens, passes * pass_tokens), passes), _parts(rows, passes), strict=True
    )
    shares = [share for room, count in pairs for share in _parts(room, count)]
    return np.clip(shares, 1, most_nodes).tolist()


def _parts(whole: int, count: int) -> list[int]:
    return [whole // count + (place < whole % count) for place in range(count)]


def share_out(trees: Proposal, table: Array, most_nodes: Array) -> Array:
    """`table`, with its trees' tokens given to the likeliest nodes, so the host needn't look."""
    segments = Segments(*table)
    is_allowed = segments.are_trees[:, None] & (jnp.arange(trees.tree.size) < most_nodes)[None]
    path_probs = jnp.where(is_allowed, trees.path_probs[segments.rows].at[:, 0].set(1.0), -1.0)
    counts = likeliest(path_probs, segments.counts.sum(where=segments.are_trees))
    shared = segments._replace(counts=jnp.where(segments.are_trees, counts, segments.counts))
    return _mesh.replicate(jnp.stack(shared), _mesh.mesh_of(trees))
