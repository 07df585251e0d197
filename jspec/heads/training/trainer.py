"""Takes optimiser steps on a folder of examples."""

import functools
import math
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import safetensors.numpy
from jax import Array, lax

from jspec._internal import _device, _mesh, _program
from jspec._internal._files import write_atomically
from jspec.heads.head import Head
from jspec.heads.products import roughened
from jspec.heads.targets import compute_dtype, mesh_under
from jspec.heads.training import losses
from jspec.heads.training.examples import Examples
from jspec.heads.training.optimizers import optimizer
from jspec.models.protocol import Model, TappedModel

_LONGEST_TEXT = 2048  # tokens; the rest of a text is left out
_LENGTH_MULTIPLE = 32
_SIZING_SAMPLE = 256  # examples
_FITTING_STEPS = 0.9  # the share in which no text is longer than the usual length
_MOST_LOGITS = 2**28  # in a step, on one device
_MOST_ROOTS = 256
_RATE, _RATE_SIZE = 3e-3, 576  # a learning rate, and the hidden size that it suits
_WARM_UP, _COOL_DOWN = 0.02, 0.6  # shares of the training


class Trainer:
    """Most steps have one shape. For a longer text, the length is doubled until it fits.

    Attributes:
        head: the latest, in float32.
        steps: those taken so far.
    """

    def __init__(
        self,
        head: Head,
        target: TappedModel,
        examples: Examples,
        *,
        batch_size: int | None = None,
        learning_rate: float | None = None,
        depth: int | None = None,
        seed: int = 0,
    ) -> None:
        self._target = _mesh.automatic(target)
        self._examples, self._seed, self.steps = examples, seed, 0
        self.head = jax.tree.map(lambda x: jnp.array(x, jnp.float32), _mesh.automatic(head))
        self._state = optimizer().init(self.head)
        self._depth = losses.checked_depth(head, depth)
        usual_rate = _RATE * math.sqrt(_RATE_SIZE / max(head.config.layer.hidden_size, 64))
        self._rate = learning_rate or usual_rate

        self.batch_size, shards = batch_size or usual_batch_size(target), _data_shards(target)
        self._length, roots = self._usual_lengths()
        each_root = -(-self.batch_size // shards) * self._depth * head.draft_vocab_size
        self._roots = max(min(roots, _MOST_ROOTS, _MOST_LOGITS // each_root), 1)

    @property
    def epochs(self) -> float:
        return self.steps * self.batch_size / len(self._examples)

    def step(self, progress: float) -> dict[str, Array]:
        """One step, `progress` of the way through the training. Returns the loss and metrics."""
        warming = (self.steps + 1) / 10, progress / _WARM_UP
        rate = self._rate * min(max(warming), max(1 - progress, 0.01) / _COOL_DOWN, 1)
        batch = self._batch(self._next_indices())
        self.head, self._state, metrics = _step(
            *(self.head, self._state, self._target, batch, np.int32(self.steps), np.float32(rate)),
            depth=self._depth,
            roots=self._roots,
        )
        self.steps += 1
        return metrics

    def save(self, path: Path) -> None:
        leaves = jax.tree.leaves((self.steps, self.head, self._state))
        stored = {str(place): np.asarray(leaf, order="C") for place, leaf in enumerate(leaves)}
        write_atomically(path, safetensors.numpy.save(stored))

    def restore(self, path: Path) -> None:
        stored = safetensors.numpy.load_file(path)
        leaves, structure = jax.tree.flatten((self.head, self._state))
        restored = [
            jax.device_put(stored[str(place)], leaf.sharding if leaf.committed else None)
            for place, leaf in enumerate(leaves, 1)
        ]
        self.steps = int(stored["0"])
        self.head, self._state = jax.tree.unflatten(structure, restored)

    def _usual_lengths(self) -> tuple[int, int]:
        """The padded lengths of a text, and of its answer."""
        stride = -(-len(self._examples) // _SIZING_SAMPLE)
        sample = map(self._examples.__getitem__, range(0, len(self._examples), stride))
        lengths = np.array([(len(one.tokens), len(one.tokens) - one.first) for one in sample])
        text = np.quantile(lengths[:, 0], _FITTING_STEPS ** (1 / self.batch_size))
        answer = np.median(lengths[:, 1])
        longest = longest_text(self._target)
        text = min(math.ceil(text / _LENGTH_MULTIPLE) * _LENGTH_MULTIPLE, longest)
        return text, math.ceil(answer)

    def _next_indices(self) -> list[int]:
        """Each epoch has an order of its own, which follows from the step's number."""
        first, count = self.steps * self.batch_size, len(self._examples)
        draws = [divmod(draw, count) for draw in range(first, first + self.batch_size)]
        return [int(_order(self._seed, epoch, count)[place]) for epoch, place in draws]

    def _batch(self, indices: Sequence[int]) -> tuple[np.ndarray, np.ndarray, np.ndarray | Array]:
        """Tokens, which of them to learn, and the target's hidden states."""
        examples, length = [self._examples[index] for index in indices], self._length
        while length < max(len(one.tokens) for one in examples):
            length *= 2
        length = min(length, longest_text(self._target))
        tokens = np.stack([_fitted(one.tokens, length) for one in examples])
        place = np.arange(length)
        mask = np.stack([(place >= one.first) & (place < len(one.tokens)) for one in examples])
        kept = [_fitted(one.states, length) for one in examples if one.states is not None]
        if len(kept) == len(examples):
            return tokens, mask, np.stack(kept)
        states = losses.states_for(self.head, self._target, jnp.asarray(tokens))
        for row, (index, one) in enumerate(zip(indices, examples, strict=True)):
            if one.states is None and self._examples.has_room:
                own = np.asarray(states)[row, : len(one.tokens) - 1]
                self._examples.put(index, one._replace(states=own))
        # As they are on disk, so that one program serves both.
        return tokens, mask, states.astype(jnp.bfloat16) if self._examples.keeps_states else states


def longest_text(target: Model) -> int:
    return min(target.max_length or _LONGEST_TEXT, _LONGEST_TEXT)


@functools.lru_cache(maxsize=1)
def _order(seed: int, epoch: int, count: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(count)


def usual_batch_size(target: TappedModel) -> int:
    return _device.plan().head_batch * _data_shards(target)


def _data_shards(target: TappedModel) -> int:
    return _mesh.shards(mesh_under(target), _mesh.DATA)


def _fitted(values: np.ndarray, length: int) -> np.ndarray:
    fitted = np.zeros((length, *values.shape[1:]), values.dtype)
    fitted[: len(values)] = values[:length]
    return fitted


def _partly_fixed(head: Head) -> Head:
    """The taps' norms stay as they are: the matrix after them can learn the same for far less."""

    def leaf(path: jax.tree_util.KeyPath, weight: Array) -> Array:
        is_fixed = jax.tree_util.keystr(path, simple=True).startswith("tap_norms")
        return lax.stop_gradient(weight) if is_fixed else weight

    return jax.tree.map_with_path(leaf, head)


@_program.program(static_argnames=["depth", "roots"], donate_argnums=(0, 1))
def _step(
    head: Head,
    state: optax.OptState,
    target: TappedModel,
    batch: tuple[Array, Array, Array],
    number: Array,
    rate: Array,
    *,
    depth: int,
    roots: int,
) -> tuple[Head, optax.OptState, dict[str, Array]]:
    tokens, mask, states = _mesh.constrain(batch, _mesh.mesh_of(target), [_mesh.DATA])
    given = tokens, mask, states.astype(compute_dtype(target)), jax.random.key(number)

    def loss_of(head: Head) -> tuple[Array, dict[str, Array]]:
        head = roughened(_partly_fixed(head).with_own_output(target))
        return losses.loss_on_states(head, target, *given, depth, roots)

    (loss, metrics), gradients = jax.value_and_grad(loss_of, has_aux=True)(head)
    # One text on which the target overflows must not end hours of training.
    gradients = jax.tree.map(lambda x: jnp.where(jnp.isfinite(x), x, 0), gradients)
    updates, state = optimizer(rate).update(gradients, state)
    return optax.apply_updates(head, updates), state, metrics | {"loss": loss}
