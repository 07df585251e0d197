"""One configurable transformer decoder, for every supported architecture."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jspec._internal import _checks, _device, _mesh
from jspec._internal._flax import nnx
from jspec.cpu.library import CPU_KERNELS
from jspec.cpu.matrices import PackedMatrix
from jspec.encoded import Matrix, as_array
from jspec.models.adapters.low_rank import TokenAdapters
from jspec.models.attention.cache import CacheAxes, Path
from jspec.models.attention.paged import map_cache
from jspec.models.config import Config, Layer
from jspec.models.inputs import FINAL, Inputs
from jspec.models.layers.attention_layer import AttentionPass
from jspec.models.layers.basic import Norm, project, rows_of, soft_cap, weight
from jspec.models.layers.block import Block, BlockCache, BlockPass
from jspec.models.layers.delta_layer import DeltaPass
from jspec.models.layers.layer_inputs import LayerInputs
from jspec.models.layers.view import View
from jspec.models.packed import PackedInputs, PackedView
from jspec.models.products.quantized_product import with_backend
from jspec.models.protocol import Scores
from jspec.models.training import trainer_passes
from jspec.models.training.remat import rematerialised
from jspec.models.training.texts import (
    TextView,
    checked_kept_tokens,
    checked_routes,
    checked_texts,
    require_readable,
)
from jspec.models.weights.packing import live_rows_of, with_live_rows
from jspec.processors import Bans
from jspec.sampling import Sampling

# Layers are unrolled, since a scan would copy each one's weights. This traces them only once.
_run_block = jax.jit(Block.__call__)
_run_block_on_texts = rematerialised(Block.__call__)


class Decoder(nnx.Module):
    """A `Model`, as `jspec.models.load` returns it. `logprobs` is its pass for a trainer."""

    matrices = ("embedding", "head")
    adapters: TokenAdapters | None = None  # of the output layer, as in `Linear`

    def __init__(self, config: Config) -> None:
        self.config = config
        size = config.hidden_size
        self.embedding = weight(config.vocab_size, size)
        self.positions = weight(config.max_length, size) if config.learned_positions else None
        self.layer_inputs = LayerInputs(config) if config.layer_input_size else None
        self.blocks = nnx.List([Block(config, layer) for layer in config.layers])
        self.norm = Norm(size, config)
        self.head = None if config.tied_head else weight(config.vocab_size, size)

    @classmethod
    def blank(cls, config: Config) -> "Decoder":
        """A decoder whose weights are only shapes."""
        return jax.eval_shape(lambda: cls(config))

    @property
    def vocab_size(self) -> int:
        return self.config.vocab_size

    @property
    def logit_count(self) -> int:
        """`vocab_size`, but for a draft that `with_outputs` has made."""
        return len(self.tables[1])

    @property
    def max_length(self) -> int:
        return self.config.max_length

    @property
    def eos_ids(self) -> tuple[int, ...]:
        return self.config.eos_ids

    @property
    def bans(self) -> Bans | None:
        return self.config.bans

    @property
    def layer_count(self) -> int:
        return len(self.blocks)

    @property
    def embedding_matrix(self) -> Array:
        return as_array(self.tables[0])

    @property
    def output_matrix(self) -> Array:
        return as_array(self.tables[1])

    @property
    def tables(self) -> tuple[Matrix, Matrix]:
        """The embedding and output matrices as stored, for `rows_of` and `project`."""
        return self.embedding[...], (self.embedding if self.head is None else self.head)[...]

    @property
    def is_packed(self) -> bool:
        """Whether it runs on the CPU kernels."""
        return isinstance(self.embedding.get_value(), PackedMatrix)

    @property
    def compute_dtype(self) -> np.dtype:
        """The type of activations, and on an accelerator of the cache."""
        return jnp.dtype(self.config.compute_dtype or self.embedding.dtype)

    @property
    def cache_axes(self) -> CacheAxes | list[CacheAxes]:
        if self.config.delta is None:
            return CacheAxes()
        return [CacheAxes(slot=None if layer.recurrent else -2) for layer in self.config.layers]

    def init_cache(self, batch: int, capacity: int) -> list[BlockCache]:
        least = jnp.float32 if _device.plan().wide_cache else self.compute_dtype
        dtype, mesh = jnp.promote_types(self.compute_dtype, least), _mesh.mesh_of(self)
        return [block.cache_owner.init_cache(batch, capacity, dtype, mesh) for block in self.blocks]

    def score(self, inputs: Inputs, cache: list[BlockCache]) -> Scores:
        return self._forward(
            inputs.replace(backend=CPU_KERNELS) if self.is_packed else inputs, cache
        )

    def keep_path(self, cache: list[BlockCache | BlockPass], path: Path) -> list[BlockCache]:
        path = path.replace(backend=CPU_KERNELS) if self.is_packed else path

        def keep(entry: BlockCache | BlockPass) -> BlockCache:
            if isinstance(entry, AttentionPass | DeltaPass):
                return entry.keep(path)
            return map_cache(path.move, entry)

        return list(map(keep, cache))

    def __call__(self, tokens: ArrayLike, attention_mask: ArrayLike | None = None) -> Array:
        """[B, L, V] float32 logits for `tokens` ([B, L]), with no cache.

        Args:
            tokens: ids. Padding on the right needs no mask.
            attention_mask: [B, L] non-zero at real tokens, wherever the padding is.
        """
        return trainer_passes.logits(self, checked_texts(self.config, tokens, attention_mask, None))

    def logprobs(
        self,
        tokens: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
        temperature: ArrayLike = 1.0,
        routed_experts: ArrayLike | None = None,
        kept_tokens: ArrayLike | None = None,
    ) -> Array:
        """[B, L] float32: entry t is the logprob of token t after those before it.

        It is 0 at a text's first token and at padding. It is differentiable, in memory that grows
        in line with L.

        Args:
            tokens: [B, L] ids.
            attention_mask: [B, L] non-zero at real tokens, wherever the padding is.
            segment_ids: [B, L] for rows of several texts. A new one begins where the id changes.
            temperature: divides the logits; a scalar or [B]. 0 counts as 1, as it does in the
                sampler's "tempered" logprobs.
            routed_experts: [B, L, routed layers, K] the experts to send each token to, such as
                the sampler's. At -1 the router chooses. The last token's may be left out.
            kept_tokens: [B, L, N] the ids among which each token's probability is renormalised,
                padded with -1. With none it is among all.
        """
        given = checked_texts(self.config, tokens, attention_mask, segment_ids)
        require_readable(self.config, *given)
        temperatures = _checks.per_row(
            "temperature", Sampling(temperature).temperature, len(given[0])
        )
        routes = checked_routes(self.config, routed_experts, given[0].shape)
        kept = checked_kept_tokens(self.config, kept_tokens, given[0].shape)
        return trainer_passes.logprobs(self, given, temperatures, routes, kept)

    def hidden_states(
        self,
        tokens: ArrayLike,
        attention_mask: ArrayLike | None = None,
        *,
        segment_ids: ArrayLike | None = None,
    ) -> Array:
        """[B, L, H] after the last norm, and 0 at padding. Otherwise it is as `logprobs`."""
        given = checked_texts(self.config, tokens, attention_mask, segment_ids)
        require_readable(self.config, *given)
        return trainer_passes.final_states(self, given)

    def score_packed(
        self,
        inputs: PackedInputs,
        cache: list[BlockCache],
        taps: tuple[int, ...],
        backend: str,
    ) -> tuple[Scores, Array | None]:
        """A packed pass over a cache whose leaves are `Paged`, or a recurrent state for each row.

        Returns:
            [T, V] logits for `inputs.wanted`; the cache with all keys and values written, and a
            `PackedDeltaPass` in place of each recurrent state; and [T, M, H] taps. Beside those,
            a mixture's [T, routed layers, K] experts.
        """
        backend = CPU_KERNELS if self.is_packed else backend
        positions = jnp.clip(inputs.positions, 0, self.max_length - 1)[None]
        kinds = dict.fromkeys(self.config.layers)
        views = {layer: PackedView.of(inputs, layer, positions, backend) for layer in kinds}
        tokens = _mesh.constrain(inputs.tokens[None], _mesh.mesh_of(self), [None, _mesh.DATA])
        model = with_backend(self, backend)
        table = with_live_rows(model.tables[1], inputs.wanted_count)
        model = with_live_rows(model, inputs.live_count)
        with self.matmul_precision():
            x, after, tapped, routes = model.run_layers(tokens, positions, views, cache, taps)
            wanted = _mesh.constrain(x[:, inputs.wanted], _mesh.mesh_of(self), [None, _mesh.DATA])
            logits = self.output_layer(wanted, table)
        tapped, routes = jax.tree.map(lambda leaf: leaf[0], (tapped, routes))
        return Scores(logits[0], _written(after), tapped), routes

    def _forward(self, inputs: Inputs, cache: Sequence[BlockCache]) -> Scores:
        model = with_backend(self, inputs.backend)
        views = {layer: View.of(inputs, layer) for layer in dict.fromkeys(self.config.layers)}
        with self.matmul_precision():
            x, after, taps, _ = model.run_layers(
                inputs.tokens, inputs.positions, views, cache, inputs.taps
            )
            logits = self.output_layer(x, model.tables[1])
        return Scores(logits, after if inputs.tentative else _written(after), taps)

    def matmul_precision(self) -> AbstractContextManager[None]:
        # Rounded float32 products would flip near ties.
        exact = self.compute_dtype == jnp.float32 and _device.plan().rounds_float32
        precision = jax.default_matmul_precision.value or ("highest" if exact else None)
        return jax.default_matmul_precision(precision)

    def run_layers(
        self,
        tokens: Array,
        positions: Array,
        views: Mapping[Layer, View | PackedView | TextView],
        cache: Sequence[BlockCache],
        taps: tuple[int, ...],
        forced_routes: Array | None = None,
    ) -> tuple[Array, list[Any], Array | None, Array | None]:
        """The last block's output, each `BlockPass`, the states at `taps`, and any experts used."""
        config, dtype = self.config, self.compute_dtype
        x = rows_of(self.embedding[...], tokens).astype(dtype) * config.embedding_scale
        if self.positions is not None:
            x += self.positions[...][positions].astype(dtype)
        own_inputs = self.layer_inputs(tokens, x) if self.layer_inputs else None
        after, states, routes = list[Any](), {0: x}, list[Array]()
        for index, (block, layer) in enumerate(zip(self.blocks, config.layers, strict=True)):
            borrowed = None if layer.keys_from is None else after[layer.keys_from]
            own_input = own_inputs[index] if own_inputs else None
            run: Callable[..., Any] = _run_block
            if isinstance(views[layer], TextView):
                # Or weights that are split over a data axis would split the states likewise.
                x, run = _mesh.constrain(x, _mesh.mesh_of(x), [_mesh.DATA]), _run_block_on_texts
            forced = None
            if layer.routed and forced_routes is not None:
                forced = forced_routes[:, :, len(routes)]
            x, entry, chosen = run(
                block, x, views[layer], cache[index], borrowed, own_input, forced
            )
            if isinstance(views[layer], PackedView):
                # Without a barrier a head's tap could change what XLA rounds. It has the shape
                # that products see, or a CPU would copy it.
                x = jax.lax.optimization_barrier(x[0])[None]
            after.append(entry)
            states[index + 1] = x
            if chosen is not None:
                routes.append(chosen)
        states[FINAL] = self.norm(x)
        tapped = jnp.stack([states[tap] for tap in taps], axis=2) if taps else None
        return x, after, tapped, jnp.stack(routes, axis=2) if routes else None

    @jax.named_scope("logits")
    def output_layer(self, x: Array, table: Matrix) -> Array:
        cap, live = self.config.logit_cap, live_rows_of(table)
        bias = self.adapters.biases(x, self.norm, None, live) if self.adapters else None
        logits = project(x, table, norm=self.norm, bias=bias, scale=self.config.logit_scale)
        logits = logits.astype(jnp.float32)
        logits = _mesh.constrain(logits, _mesh.mesh_of(self), [None, None, _mesh.MODEL])
        if cap is None or live is None:
            return soft_cap(logits, cap)

        def cap_row(row: Array, logits: Array) -> Array:
            return logits.at[:, row].set(soft_cap(logits[:, row], cap))

        return jax.lax.fori_loop(0, live, cap_row, logits)  # the kernels skip padding too


def _written(after: Sequence[BlockPass]) -> list[Any]:
    """For a pass in which attention has written its cache already."""
    return [one.cache if isinstance(one, AttentionPass) else one for one in after]
