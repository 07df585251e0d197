"""The default optimiser for heads."""

import jax
import jax.numpy as jnp
import optax
from jax import Array

from jspec._internal._types import Params, PyTree
from jspec.heads.products import rough_product, transposed

_BY_TOKEN = ("embedding", "output", "markov.table", "markov.readout", "selector", "confidence")
_ROWS_SHARE = 6  # Muon whitens blocks of rows that are this many times shorter than they are wide
_WHITENING_ROUNDS = 4
_QUINTIC = 3.4445, -4.775, 2.0315  # Muon's, which lifts small singular values fastest
_UPDATE_RMS = 0.2  # as Adam's, so that one learning rate serves both


def optimizer(learning_rate: optax.ScalarOrSchedule = 3e-3) -> optax.GradientTransformation:
    """Muon for a head's matrices and Adam for the rest, after clipping.

    On a CPU, Muon's products over whole matrices would cost more than the gradient does, so it
    takes them in blocks of rows.

    Args:
        learning_rate: a number or an Optax schedule. The default suits a hidden size of about 600;
            `train` lowers it with the square root of that.
    """
    whiten = optax.stateless_with_tree_map(lambda update, _: _whitened(update))
    parts = {
        "muon": optax.chain(optax.trace(0.9, nesterov=True), whiten),
        "adam": optax.scale_by_adam(b2=0.95),
    }

    def init(params: Params) -> optax.OptState:
        return inner(params).init(jax.tree.leaves(params))

    def update(
        gradients: Params, state: optax.OptState, params: Params = None
    ) -> tuple[Params, optax.OptState]:
        leaves, structure = jax.tree.flatten(gradients)
        updates, state = inner(gradients).update(leaves, state)
        return jax.tree.unflatten(structure, updates), state

    def inner(head: PyTree) -> optax.GradientTransformation:
        return optax.chain(
            optax.clip_by_global_norm(1.0),
            optax.partition(parts, [_part(*named) for named in jax.tree.leaves_with_path(head)]),
            optax.scale_by_learning_rate(learning_rate),
        )

    return optax.GradientTransformation(init, update)


def _part(path: jax.tree_util.KeyPath, weight: Array) -> str:
    name = jax.tree_util.keystr(path, simple=True, separator=".")
    return "muon" if weight.ndim == 2 and not name.startswith(_BY_TOKEN) else "adam"


def _whitened(update: Array) -> Array:
    """Newton-Schulz rounds. Optax's own take transposed products, and a third of a CPU's step."""
    most = max(min(update.shape) // _ROWS_SHARE, 1)
    rows = next(n for n in range(most, 0, -1) if len(update) % n == 0)
    x = update.reshape(-1, rows, update.shape[1]).astype(jnp.float32)
    x /= jnp.sqrt(jnp.square(x).sum((1, 2), keepdims=True)) + 1e-12
    a, b, c = _QUINTIC
    for _ in range(_WHITENING_ROUNDS):
        gram = rough_product(x, transposed(x))
        x = rough_product(a * jnp.eye(rows)[None] + b * gram + c * rough_product(gram, gram), x)
    return (_UPDATE_RMS * update.shape[1] ** 0.5 * x).reshape(update.shape).astype(update.dtype)
