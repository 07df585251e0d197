"""A smaller output layer, for a model that only drafts."""

from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jspec._internal._types import PyTree
from jspec.encoded import EncodedMatrix
from jspec.models.weights.quantizing import require_quantizable
from jspec.quantized import Quantized

M = TypeVar("M")


def with_outputs(model: M, ids: np.ndarray | None) -> M:
    """A copy that has logits only for `ids`, and still reads any token. None changes nothing."""
    from jspec._internal._flax import nnx

    if ids is None:
        return model
    require_quantizable(model, "draft with a smaller vocabulary")
    copy: PyTree = jax.tree.map(lambda leaf: leaf, model)
    table, rows = copy.tables[1], jnp.asarray(ids)
    if len(table) != copy.vocab_size:
        raise ValueError("this model has a smaller vocabulary already: give the whole one")
    if ids[-1] >= len(table):
        raise ValueError(f"vocabulary must be token ids below {len(table)}, got {ids[-1]}")
    if isinstance(table, Quantized):
        table = table.with_rows(rows)
    else:
        table = table.rows(rows) if isinstance(table, EncodedMatrix) else table[rows]
    copy.head = nnx.data(nnx.Param(table))
    return copy
