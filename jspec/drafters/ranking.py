"""From a network's logits at a few nodes to their children, with acceptance probabilities."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from jspec import noise
from jspec._internal import _control, _mesh
from jspec._internal._pytree import align
from jspec.cpu import sampling as cpu_kernels
from jspec.cpu.library import CPU_KERNELS
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import Request
from jspec.drafters.vocabulary import Vocabulary
from jspec.logits import Logits
from jspec.models.weights.packing import has_kernels
from jspec.sampling import divisor
from jspec.tree import first_true

SPREAD = 0.9  # how far the target's logits stray from the draft's, as a Gumbel scale
_FIRST_DRAW_CHANCE, _LATER_DRAW_CHANCE = 0.7, 0.15


def top_tokens(scores: Array, count: int, backend: str = "jnp") -> tuple[Array, Array]:
    """`lax.top_k` over a vocabulary, looking closely only at the blocks with the highest peaks."""
    if backend == CPU_KERNELS:
        return cpu_kernels.top_tokens(scores, count)

    def of_own_tokens(first_id: Array | None, rows: Array) -> tuple[Array, Array]:
        best, columns = _top_by_blocks(rows, min(count, rows.shape[-1]))
        return best, columns if first_id is None else first_id + columns

    best, tokens = _mesh.by_vocabulary(of_own_tokens, 1, scores.reshape(-1, scores.shape[-1]))
    if best.shape[1] > count:  # each device of a mesh has given its own best
        best, places = lax.top_k(best, count)
        tokens = jnp.take_along_axis(tokens, places, axis=1)
    return best.reshape(*scores.shape[:-1], count), tokens.reshape(*scores.shape[:-1], count)


def _top_by_blocks(scores: Array, count: int) -> tuple[Array, Array]:
    block, size = 128, scores.shape[-1]
    if size <= 4 * block * count:
        return tuple(lax.top_k(scores, count))  # type: ignore[return-value]

    def row(scores: Array) -> tuple[Array, Array]:
        blocks = jnp.pad(scores, (0, -size % block), constant_values=-jnp.inf).reshape(-1, block)
        chosen = jnp.sort(lax.top_k(blocks.max(-1), count)[1])
        values, places = lax.top_k(blocks[chosen].ravel(), count)
        return values, chosen[places // block] * block + places % block

    return jax.vmap(row)(scores)


def filtered(logits: Array, request: Request) -> Array:
    """[B, W, V] with -inf at the tokens that top-k, top-p and min-p remove."""
    rows = jnp.broadcast_to(jnp.arange(logits.shape[1], dtype=jnp.int32), logits.shape[:2])
    floor = Logits(logits, request.context.sampling, request.backend).floor(rows)
    return jnp.where(logits >= floor[..., None], logits, -jnp.inf)


def _has_kernels(logits: Array, backend: str) -> bool:
    """They give jnp's noise and order, so they serve that backend too, on one device."""
    is_on_mesh = not jax.sharding.get_abstract_mesh().empty or _mesh.mesh_of(logits) is not None
    return backend == CPU_KERNELS or (backend == "jnp" and not is_on_mesh and has_kernels())


def _scaled_noise(logits: Array, depths: Array, request: Request, vocabulary: Vocabulary) -> Array:
    context = request.context
    positions = context.position[:, None] + depths
    ids = vocabulary.tokens(jnp.arange(logits.shape[-1], dtype=jnp.int32))
    has_kernel = _has_kernels(logits, request.backend)
    gumbel = (cpu_kernels if has_kernel else noise).gumbel_at(context.keys, positions, ids)
    return align(context.sampling.temperature, logits) * gumbel


def targets_noise(logits: Array, depths: Array, request: Request, vocabulary: Vocabulary) -> Array:
    """[B, W, V] the very noise that the target will add to its logits at `depths` ([B, W])."""
    return _control.when(
        "temperature",
        request.context.sampling.temperature > 0,
        lambda: _scaled_noise(logits, depths, request, vocabulary),
        lambda: jnp.zeros_like(logits),
    )


def with_targets_noise(
    logits: Array, depths: Array, request: Request, vocabulary: Vocabulary
) -> Array:
    """[B, W, V] scores: the logits, filtered and with that noise."""

    def perturbed() -> Array:
        return filtered(logits, request) + _scaled_noise(logits, depths, request, vocabulary)

    is_sampled = request.context.sampling.temperature > 0
    return _control.when("temperature", is_sampled, perturbed, lambda: logits) / SPREAD


def with_fresh_noise(logits: Array, places: Array, request: Request) -> Array:
    """[B, W, V] scores whose order is a draw without replacement, anew for each of `places`."""
    context = request.context
    keys = noise.step_keys(context.keys, context.position, noise.DRAFTS)
    gumbel = noise.gumbel_noise(keys, places, logits.shape[-1])
    gumbel = jnp.where(align(context.sampling.temperature > 0, gumbel), gumbel, 0.0)
    return filtered(logits, request) / align(divisor(context.sampling), logits) + gumbel


def best_children(
    scores: Array,
    nodes: Array,
    draft: Draft,
    count: int,
    trust: Array,
    vocabulary: Vocabulary,
    confidence: Array | None = None,
    backend: str = "jnp",
) -> tuple[Array, Array, Draft]:
    """For one row, the [W, count] best tokens after `nodes` ([W], or -1), and their chances.

    A child that a node already has gets the chance 0 here, and a new chance in the returned
    draft: the network's own, as far as it has earned `trust`. The chances below a node add up to
    its `confidence` ([W]), or to 1.
    """
    # Under `vmap`, XLA would sort each row on a CPU.
    best, columns = top_tokens(
        scores, count, CPU_KERNELS if _has_kernels(scores, backend) else "jnp"
    )
    tokens = vocabulary.tokens(columns)
    log_total = best[:, 0] + jnp.log(jnp.exp(scores - best[:, :1]).sum(1))
    if confidence is not None:
        log_total -= jnp.log(confidence)

    is_child = (draft.parents[:, None] == nodes[None]) & (nodes[None] >= 0)  # [P, W]
    lanes = first_true(is_child)
    columns, is_scored = vocabulary.columns(draft.tokens)
    own = jnp.exp(scores[lanes, columns] - log_total[lanes])
    revised = draft.revise(jnp.where((lanes >= 0) & is_scored, own, jnp.nan), trust)

    known = (is_child[..., None] & (draft.tokens[:, None, None] == tokens[None])).any(0)
    chances = jnp.where(known, 0.0, jnp.exp(best - log_total[:, None]))
    return tokens, chances, revised


def drawn_children(scores: Array, count: int, vocabulary: Vocabulary) -> tuple[Array, Array]:
    """For one row, the first [W, count] draws, with chances that depend only on their order.

    Choosing nodes by their tokens would bias `Rejection` and `Traversal`. This way the tree has a
    fixed shape.
    """
    tokens = vocabulary.tokens(top_tokens(scores, count)[1])
    by_order = [_FIRST_DRAW_CHANCE, *(_LATER_DRAW_CHANCE / 2**n for n in range(count - 1))]
    return tokens, jnp.broadcast_to(jnp.array(by_order, jnp.float32), tokens.shape)
