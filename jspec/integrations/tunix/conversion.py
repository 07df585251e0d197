"""Copies a Tunix model's weights into the layout of jspec's decoder."""

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from jax.typing import DTypeLike

from jspec._internal import _mesh, _resharding
from jspec._internal._types import PyTree, TunixModule
from jspec.integrations.tunix import architectures, lora
from jspec.models.decoder import Decoder

Weights = dict[Any, PyTree]  # arrays, nested as in the decoder

_TENSOR_AXIS = "tp"
# For each of the decoder's norms, its names in Tunix's models.
_BLOCK_NORMS = {
    "attention_norm": ("input_layernorm", "pre_attention_norm"),
    "attention_output_norm": ("post_attn_norm", "post_attention_norm"),
    "mlp_norm": ("post_attention_layernorm", "pre_ffw_norm"),
    "mlp_output_norm": ("post_ffw_norm",),
}
_ATTENTION_NORMS = {"q_norm": ("q_norm", "_query_norm"), "k_norm": ("k_norm", "_key_norm")}


class Conversion:
    """For one model, whose weights may change. It copies them one by one, to need little memory.

    Attributes:
        mesh: the devices of Tunix's mesh, with its axis "tp" as "model" and the rest as "data".
    """

    def __init__(self, model: TunixModule, mesh: Mesh, dtype: DTypeLike | None = None) -> None:
        """`dtype` is by default the type that the model computes in."""
        config = architectures.config_of(model)
        lora.rules_of(model)  # so that it is refused before its weights are copied
        stored = model.embedder.input_embedding[...].dtype
        computed = jnp.dtype(dtype or getattr(model.config, "dtype", stored))
        self._dtype = stored if stored.itemsize < computed.itemsize else computed
        self._config = dataclasses.replace(config, compute_dtype=computed.name)
        self.mesh = _with_jspecs_axes(mesh)

    def decoder(self, weights: Weights, eos_ids: tuple[int, ...]) -> Decoder:
        decoder = nnx.eval_shape(
            lambda: Decoder(dataclasses.replace(self._config, eos_ids=eos_ids))
        )
        nnx.update(decoder, weights)
        return decoder

    def weights(self, model: TunixModule) -> Weights:
        """New arrays, which share no memory with the model's. They leave out its adapters."""
        weights = {
            "embedding": self._copy(model.embedder.input_embedding, self._config.vocab_size),
            "blocks": dict(enumerate(map(self._block, model.layers))),
            **self._norms(model, {"norm": ("final_norm",)}),
        }
        if not self._config.tied_head:
            weights["head"] = self._fused(
                _matrices(model.lm_head), inputs=(0,), groups=self._config.vocab_size
            )
        return weights

    def _block(self, layer: TunixModule) -> Weights:
        weights = self._norms(layer, _BLOCK_NORMS)
        if hasattr(layer, "linear_attn"):
            weights["delta"] = self._delta(layer.linear_attn)
        else:
            weights["attention"] = self._attention(layer.attn)
        return weights | {"mlp": (self._mixture if self._config.routing else self._mlp)(layer.mlp)}

    def _mlp(self, mlp: TunixModule) -> Weights:
        units, gate_and_up = self._config.mlp_size, _matrices(mlp.gate_proj, mlp.up_proj)
        up = self._fused(gate_and_up, inputs=(0,), groups=units)
        down = self._fused(_matrices(mlp.down_proj), inputs=(0,), input_groups=units)
        return {"up": {"weight": up}, "down": {"weight": down}}

    def _mixture(self, mlp: TunixModule) -> Weights:
        """Each of Tunix's stacks is [experts, inputs, outputs]."""
        experts, _, units = mlp.gate_proj.shape

        def stack(parts: list[nnx.Param], groups: int) -> Array:
            fuse = functools.partial(_interleave, inputs=(0,), groups=groups, dtype=self._dtype)
            return self._placed(jax.vmap(fuse)([part[...] for part in parts]), experts)

        router = {"weight": self._fused(_matrices(mlp.router), inputs=(0,))}
        up, down = stack([mlp.gate_proj, mlp.up_proj], units), stack([mlp.down_proj], 1)
        return {"experts": {"router": router, "up": up, "down": down}}

    def _delta(self, layer: TunixModule) -> Weights:
        def by_key_head(parts: Sequence[Array]) -> Array:
            return self._fused(parts, inputs=(0,), groups=layer.num_k_heads)

        def apart(qkv: Array) -> list[Array]:
            return jnp.split(qkv, [layer.key_dim, 2 * layer.key_dim], axis=-1)

        gates = _matrices(layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)
        out = self._fused(_matrices(layer.out_proj), (0,), input_groups=layer.num_k_heads)
        return {
            "qkv": {"weight": by_key_head(apart(*_matrices(layer.in_proj_qkv)))},
            "convolution": by_key_head(apart(layer.conv1d.kernel[...][:, 0]))[:, None],
            "gates": {"weight": by_key_head(gates)},
            "log_decay_speeds": self._copy(layer.A_log),
            "decay_biases": self._copy(layer.dt_bias),
            "out": {"weight": out},
            **self._norms(layer, {"norm": ("norm",)}),
        }

    def _attention(self, attention: TunixModule) -> Weights:
        if hasattr(attention, "q_proj"):  # each is [hidden, heads, head_size]
            parts = _matrices(attention.q_proj, attention.k_proj, attention.v_proj)
            hidden_axis, output = 0, _matrices(attention.o_proj)
        else:
            parts = self._gemmas_qkv(attention)
            hidden_axis, output = 1, _matrices(attention.attn_vec_einsum)
        groups = self._config.kv_heads
        qkv = {"weight": self._fused(parts, inputs=(hidden_axis,), groups=groups)}
        if self._config.qkv_bias:
            biases = [bias[...] for bias in (attention.q_bias, attention.k_bias, attention.v_bias)]
            qkv["bias"] = self._fused(biases, inputs=(), groups=groups)
        out = {"weight": self._fused(output, inputs=(0, 1), input_groups=self._config.heads)}
        return {"qkv": qkv, "out": out, **self._norms(attention, _ATTENTION_NORMS)}

    def _gemmas_qkv(self, attention: TunixModule) -> list[Array]:
        """Each [heads, hidden, head_size]. Gemma stacks those that have equal shapes."""
        if attention.use_qkv_einsum:
            (stacked,) = _matrices(attention.qkv_einsum)
            return list(jnp.unstack(stacked))
        queries, stacked = _matrices(attention.q_einsum, attention.kv_einsum)
        return [queries, *jnp.unstack(stacked)]

    def _norms(self, module: TunixModule, names: Mapping[str, tuple[str, ...]]) -> Weights:
        norms = {}
        for ours, theirs in names.items():
            for norm in (getattr(module, name) for name in theirs if hasattr(module, name)):
                norms[ours] = {"weight": self._copy(norm.w if hasattr(norm, "w") else norm.scale)}
        return norms

    def _copy(self, weight: nnx.Param, groups: int = 1) -> Array:
        return self._placed(jnp.array(weight[...], self._dtype, copy=True), groups)

    def _placed(self, array: Array, *groups: int) -> Array:
        """Each device has whole groups, of which the leading axes have so many."""
        spec = [
            _mesh.split(self.mesh, _mesh.MODEL, count) if count > 1 else None for count in groups
        ]
        return _resharding.moved(array, NamedSharding(self.mesh, P(*spec)))

    def _fused(
        self,
        parts: Sequence[Array],
        inputs: tuple[int, ...],
        groups: int = 1,
        input_groups: int = 1,
    ) -> Array:
        """As `_interleave` makes it, and sharded so that each device has whole groups."""
        fused = _interleave(parts, inputs, groups, self._dtype)
        return self._placed(fused, *((groups, input_groups) if inputs else (groups,)))


def _matrices(*modules: TunixModule) -> list[Array]:
    """Of each `nnx.Linear`, or `Einsum` of Tunix's."""
    return [(one.kernel if isinstance(one, nnx.Linear) else one.w)[...] for one in modules]


@functools.partial(jax.jit, static_argnames=["inputs", "groups", "dtype"])
def _interleave(
    parts: Sequence[Array], inputs: tuple[int, ...], groups: int, dtype: DTypeLike
) -> Array:
    """[outputs, inputs], with the first group of each part's outputs, then the second, and so on.

    `inputs` are the axes of a part that a product sums over. A bias has none, and gives [outputs].
    """
    width = [math.prod(parts[0].shape[axis] for axis in inputs)] if inputs else []
    last = range(-len(inputs), 0)
    grouped = [jnp.moveaxis(part, inputs, last).reshape(groups, -1, *width) for part in parts]
    return jnp.concatenate(grouped, axis=1).reshape(-1, *width).astype(dtype)


def _with_jspecs_axes(mesh: Mesh) -> Mesh:
    devices, ways = mesh.devices, mesh.shape.get(_TENSOR_AXIS, 1)
    if ways > 1:
        devices = np.moveaxis(devices, mesh.axis_names.index(_TENSOR_AXIS), -1)
    return Mesh(devices.reshape(-1, ways), ("data", "model"))
