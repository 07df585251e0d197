"""What the device holds of each request, in a row that it keeps for life."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _device, _mesh
from jspec._internal._pytree import Pytree
from jspec.context import Context
from jspec.decode import Finish
from jspec.decode.logprobs import KINDS
from jspec.engine.compile import donating
from jspec.engine.passes.scorer import Tables
from jspec.engine.request import EngineRequest, Features
from jspec.processors import LogitBias
from jspec.sampling import Sampling
from jspec.tree import NO_TOKEN

TABLES_AT_ONCE = 8


class Rows(Pytree):
    """What passes change.

    Attributes:
        tokens: [R, C] the prompt, then the output.
        lengths: [R].
        finish: [R] a `Finish`. The host may launch a step before it knows that a row has ended.
        earlier: [R, M] its prompt's `History` when it joined, then -1.
    """

    tokens: Array
    lengths: Array
    finish: Array
    earlier: Array
    tables: Tables

    @classmethod
    def empty(cls, rows: int, length: int, table_width: int, kinds: int) -> "Rows":
        earlier = min(_device.plan().history_tokens, 8 * length)
        return cls(
            tokens=jnp.zeros((rows, length), jnp.int32),
            lengths=jnp.ones(rows, jnp.int32),
            finish=jnp.full(rows, Finish.LENGTH.value, jnp.int32),
            earlier=jnp.full((rows, earlier), NO_TOKEN, jnp.int32),
            tables=tuple(jnp.zeros((rows, table_width), jnp.int32) for _ in range(kinds)),
        )

    @property
    def running(self) -> Array:
        return self.finish == Finish.RUNNING.value


@donating(0)
def join(rows: Rows, row: Array, tokens: Array, length: Array, earlier: Array) -> Rows:
    joined = rows.replace(
        tokens=rows.tokens.at[row].set(tokens),
        lengths=rows.lengths.at[row].set(length),
        finish=rows.finish.at[row].set(Finish.RUNNING.value),
        earlier=rows.earlier.at[row].set(earlier),
    )
    return _mesh.replicate(joined, _mesh.mesh_of(rows))


@donating(0)
def set_tables(tables: Tables, rows: Array, pages: Array) -> Tables:
    """`pages` are [kinds, M, width], for M `rows`. A row out of range is left out."""
    pairs = zip(tables, pages, strict=True)
    written = tuple(table.at[rows].set(own, mode="drop") for table, own in pairs)
    return _mesh.replicate(written, _mesh.mesh_of(tables))


class RowSettings(Pytree):
    """What passes only read: [R, ...] arrays, which the host writes in place and then sends."""

    keys: Any
    prompt_lengths: Any
    budgets: Any
    sampling: Sampling
    eos_ids: Any
    salts: Any
    logprob_kinds: Any
    bias: LogitBias | None

    @classmethod
    def empty(cls, rows: int, features: Features) -> "RowSettings":
        return cls(
            keys=np.zeros((rows, 2), np.uint32),
            prompt_lengths=np.ones(rows, np.int32),
            budgets=np.ones(rows, np.int32),
            sampling=jax.tree.map(lambda value: np.full(rows, value), Sampling()),
            eos_ids=np.full((rows, features.end_tokens), NO_TOKEN, np.int32),
            salts=np.zeros(rows, np.int32),
            logprob_kinds=np.zeros(rows, np.int32),
            bias=empty_bias(rows, features.biases) if features.biases else None,
        )

    def write(self, request: EngineRequest) -> None:
        row = request.row
        self.keys[row], self.salts[row] = request.noise_key, request.salt_digest >> 32
        self.prompt_lengths[row], self.budgets[row] = len(request.prompt), request.budget
        self.logprob_kinds[row] = KINDS.index(request.logprobs)
        _fill(self.eos_ids[row], request.eos_ids, NO_TOKEN)
        for name, values in vars(self.sampling).items():
            values[row] = getattr(request.sampling, name)
        if self.bias is not None:
            write_bias(self.bias, row, request)

    def sent(self) -> "RowSettings":
        """Copies, since a CPU device would share the memory that the host goes on writing."""
        return jax.device_put(jax.tree.map(np.copy, self))

    def of(self, rows: Array) -> "RowSettings":
        return jax.tree.map(lambda leaf: leaf[rows], self)

    def context(self, tokens: Any, lengths: Array) -> Context:
        keys = jax.random.wrap_key_data(self.keys, impl="threefry2x32")
        fixed = self.prompt_lengths, self.sampling, self.eos_ids, self.salts
        return Context(keys, tokens, lengths, *fixed)


def empty_bias(rows: int, width: int) -> LogitBias:
    ids = np.full((rows, width), NO_TOKEN, np.int32)
    return LogitBias({}).replace(ids=ids, biases=np.zeros(ids.shape, np.float32))


def write_bias(bias: LogitBias, row: int, request: EngineRequest) -> None:
    """As much of the request's as `bias`, which holds NumPy arrays, has room for."""
    own, width = request.bias or LogitBias({}), bias.ids.shape[1]
    _fill(bias.ids[row], own.ids[0, :width], NO_TOKEN)
    _fill(bias.biases[row], own.biases[0, :width], 0)


def _fill(row: Any, values: Any, padding: int) -> None:
    row[: len(values)], row[len(values) :] = values, padding
