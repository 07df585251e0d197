"""The default optimiser for heads."""

import jax
import optax
from jax import Array

from jspec._types import Params, PyTree

_BY_TOKEN = ("embedding", "output", "markov.table", "markov.readout", "selector", "confidence")
_ROWS_SHARE = 8  # Muon whitens blocks of rows that are this many times shorter than they are wide


def optimizer(learning_rate: optax.ScalarOrSchedule = 3e-3) -> optax.GradientTransformation:
    """Muon for a head's matrices and Adam for the rest, after clipping.

    On a CPU, Muon's products over whole matrices would cost more than the gradient does, so it
    takes them in blocks of rows.

    Args:
        learning_rate: a number or an Optax schedule. The default suits a hidden size of about 600;
            `train` lowers it with the square root of that.
    """

    def muon_axes(blocks: list[Array]) -> list[PyTree]:
        axes = optax.contrib.MuonDimensionNumbers(reduction_axis=2, output_axis=1)
        return jax.tree.map(lambda block: axes if block.ndim == 3 else None, blocks)

    muon = optax.contrib.muon(
        learning_rate,
        muon_weight_dimension_numbers=muon_axes,
        consistent_rms=0.2,
        adam_b2=0.95,
        beta=0.9,
    )
    inner = optax.chain(optax.clip_by_global_norm(1.0), muon)

    def init(params: Params) -> optax.OptState:
        return inner.init(_in_blocks(params))

    def update(
        gradients: Params, state: optax.OptState, params: Params = None
    ) -> tuple[Params, optax.OptState]:
        # Muon asks for the weights only to decay them, which is off.
        blocks, state = inner.update(_in_blocks(gradients), state, _in_blocks(gradients))
        updates = jax.tree.unflatten(jax.tree.structure(gradients), blocks)
        return jax.tree.map(lambda new, old: new.reshape(old.shape), updates, gradients), state

    return optax.GradientTransformation(init, update)


def _in_blocks(head: Params) -> list[Array]:
    """Its weights, with those that are Muon's as [blocks, rows, columns]."""

    def leaf(path: jax.tree_util.KeyPath, weight: Array) -> Array:
        name = jax.tree_util.keystr(path, simple=True, separator=".")
        if weight.ndim != 2 or name.startswith(_BY_TOKEN):
            return weight.ravel() if weight.ndim == 3 else weight
        most = max(min(weight.shape) // _ROWS_SHARE, 1)
        rows = next(n for n in range(most, 0, -1) if len(weight) % n == 0)
        return weight.reshape(-1, rows, weight.shape[1])

    return [leaf(*named) for named in jax.tree.leaves_with_path(head)]
