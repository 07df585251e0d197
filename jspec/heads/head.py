"""What all heads share."""

import abc
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec._internal import _device, _memory, _mesh
from jspec._internal._flax import nnx
from jspec._internal._types import Notes, PyTree
from jspec.heads.config import HeadConfig
from jspec.heads.corrections import Selector
from jspec.heads.nodes import Nodes, Root
from jspec.heads.targets import as_tapped, compute_dtype, embedding_of, output_of
from jspec.models.inputs import FINAL
from jspec.models.layers.attention_layer import KeysAndValues
from jspec.models.layers.basic import Matrix, Norm, project, rows_of, weight
from jspec.models.observed import Kept
from jspec.models.protocol import Model, TappedModel


class Chains(NamedTuple):
    """A head's guesses along the true text, K deep from each of R roots."""

    logits: Array  # [B, R, K, Vd]; `[b, r, k]` scores the token k + 1 after the root
    confidence: Array | None = None  # [B, R, K] the logit of its probability of acceptance
    block_logits: Array | None = None  # [B, R, K, Vd] from which a selector's candidates came


class BlockPass(NamedTuple):
    """What one pass of a block head says of K depths, whatever the drafts will be."""

    slots: Array  # [B, K, H]
    logits: Array  # [B, K, Vd]


class Head(nnx.Module):
    """A draft head: a Flax NNX module, and an `Observer` of its target.

    It borrows the target's embedding and output layer wherever it has none of its own.
    """

    blocks: nnx.List
    selector: Selector | None = None  # if it has one, it has a `block` too
    matrices: tuple[str, ...] = ("embedding", "output")

    def __init__(self, config: HeadConfig) -> None:
        self.config, layer = config, config.layer
        size = layer.hidden_size
        self.embedding = weight(layer.vocab_size, size) if config.own_embedding else None
        self.norm = Norm(size, layer)
        self.output = weight(self.draft_vocab_size, size) if config.own_output else None

    @property
    def taps(self) -> tuple[int, ...]:
        """The target's hidden states that it reads, numbered as in `Inputs.taps`."""
        return self.config.taps

    @property
    def vocabulary(self) -> np.ndarray | None:
        """[Vd] the token of each logit, ascending; None if it scores every token."""
        return np.frombuffer(self.config.vocabulary, np.int32) if self.config.vocabulary else None

    @property
    def draft_vocab_size(self) -> int:
        """Vd."""
        return self.config.layer.vocab_size if self.vocabulary is None else len(self.vocabulary)

    @property
    def most_drafts(self) -> int | None:
        """The longest chain that it can draft, if there is a limit."""
        return None

    @property
    def paged_rounds(self) -> int:
        """As in `jspec.models.observed.paged_rounds`."""
        return 1

    def require_target(self, target: Model) -> None:
        """Raises a ValueError that names the difference, if it was made for another model."""
        target = as_tapped(target)
        config, layers = self.config, target.layer_count
        sizes = {
            "hidden size": (config.target_size, embedding_of(target).shape[1]),
            "vocabulary size": (config.layer.vocab_size, target.vocab_size),
            "number of layers": (config.target_layers or layers, layers),
        }
        made_for = config.target_name or "another model"
        for name, (expected, found) in sizes.items():
            if expected != found:
                raise ValueError(
                    f"this head was made for {made_for}, whose {name} is {expected}, "
                    f"but the target's is {found}"
                )
        if outside := [tap for tap in self.taps if not FINAL <= tap <= layers]:
            raise ValueError(
                f"this head was made for {made_for}: it taps layer {outside[0]}, "
                f"but the target has {layers} layers"
            )

    def with_own_output(self, target: TappedModel) -> Self:
        """With a copy of the rows that it would otherwise pick from the target's in every pass."""
        if self.output is not None or self.vocabulary is None:
            return self
        copy = jax.tree.map(lambda leaf: leaf, self)
        copy.output = nnx.data(nnx.Param(self._output_matrix(target)))
        return copy

    def pass_bytes(self, target: TappedModel) -> int:
        """The weights that scoring one more level of a tree reads."""
        borrowed = self.draft_vocab_size * _memory.size_of(output_of(target)) // target.vocab_size
        return _memory.active_size_of(self.blocks) + borrowed

    @abc.abstractmethod
    def init_notes(self, target: TappedModel, batch: int, capacity: int) -> Notes:
        """As in `Observer`."""

    @abc.abstractmethod
    def observe(self, target: TappedModel, notes: Notes, kept: Kept) -> Notes:
        """As in `Observer`."""

    @abc.abstractmethod
    def begin(self, root: Root, places: int) -> tuple[PyTree, PyTree]:
        """What every `expand` of one step starts from, and blank [B, places, ...] node states."""

    @abc.abstractmethod
    def expand(self, root: Root, start: PyTree, nodes: Nodes) -> tuple[Array, PyTree]:
        """[B, W, Vd] logits for the children of `nodes`, and the [B, W, ...] states of `nodes`."""

    def confidence_in(self, states: PyTree) -> Array | None:
        """[...] from nodes' `states`, its own estimate that it can guess their next tokens."""
        return None

    def block(self, root: Root, depth: int) -> BlockPass:
        """The pass whose logits `selector` corrects."""
        raise NotImplementedError

    @abc.abstractmethod
    def chains(
        self, target: TappedModel, tokens: Array, taps: Array, roots: Array, depth: int
    ) -> Chains:
        """Drafts from many roots of a text at once, as if each guess had been right.

        Args:
            target: the model.
            tokens: [B, L] padded on the right.
            taps: [B, L, M, H] the target's hidden states at `self.taps`.
            roots: [B, R] positions, from 1.
            depth: K.
        """

    def _empty_keys(self, target: TappedModel, batch: int, capacity: int) -> list[KeysAndValues]:
        layer = self.config.layer
        shape = (batch, layer.kv_heads, capacity, layer.head_size)
        dtype = self._notes_dtype(target)
        keys = [(jnp.zeros(shape, dtype), jnp.zeros(shape, dtype)) for _ in layer.layers]
        return _mesh.constrain(keys, _mesh.mesh_of(target), [_mesh.DATA, _mesh.MODEL])

    def _notes_dtype(self, target: TappedModel) -> np.dtype:
        return np.dtype(jnp.float32) if _device.plan().wide_cache else compute_dtype(target)

    def _embed(self, target: TappedModel, tokens: Array) -> Array:
        table = embedding_of(target) if self.embedding is None else self.embedding[...]
        rows = rows_of(table, jnp.maximum(tokens, 0))
        return rows.astype(compute_dtype(target)) * self.config.layer.embedding_scale

    def _logits(self, target: TappedModel, normed: Array) -> Array:
        return project(normed, self._output_matrix(target)).astype(jnp.float32)

    def _output_matrix(self, target: TappedModel) -> Matrix:
        if self.output is not None:
            return self.output[...]
        matrix = output_of(target)
        return matrix if self.vocabulary is None else rows_of(matrix, jnp.asarray(self.vocabulary))


def require_head(head: object) -> None:
    if not isinstance(head, Head):
        raise TypeError(
            f"head must come from jspec.heads.load or create, got a {type(head).__name__}"
        )
