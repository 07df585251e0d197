"""How a module's weights lie in a checkpoint's tensors, and over a mesh."""

import concurrent.futures
import dataclasses
import math
from collections.abc import Collection, Mapping
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec import _memory, _mesh
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.tensors import Tensors
from jspec.models.config import Config
from jspec.models.weights import mismatch

Module = TypeVar("Module")
Names = Mapping[str, tuple[str, ...]]  # for each of a module's parts, the stored ones that make it

_THREADS = 2  # each holds a temporary copy of one weight


@dataclasses.dataclass(frozen=True)
class _Weight:
    """One of the module's weights, and the stored tensors that make it."""

    module: str  # such as "attention.qkv"
    sources: tuple[str, ...]
    shape: tuple[int, ...]
    transposed: bool


class Layout(Generic[Module]):
    """For a module whose layers are in `blocks`. Its weights may be mere shapes."""

    def __init__(self, module: Module, config: Config, names: Names, transposed: bool = False):
        named, self._structure = jax.tree.flatten_with_path(module)
        self._weights = [_describe(path, leaf.shape, names, transposed) for path, leaf in named]
        self._config = config

    def check(self, tensors: Tensors, spare: Collection[str] = ()) -> None:
        """Raises unless `tensors` are the module's, and perhaps some that are `spare`."""
        expected = {}
        for weight in self._weights:
            counts = self._row_counts(weight) if len(weight.sources) > 1 else weight.shape[:1]
            for name, rows in zip(weight.sources, counts, strict=True):
                expected[name] = (rows, *weight.shape[1:])[:: -1 if weight.transposed else 1]
        missing = sorted(expected.keys() - tensors.shapes.keys())
        unknown = sorted(tensors.shapes.keys() - expected.keys() - set(spare))
        if missing or unknown:
            raise CheckpointError(f"{tensors.source} {mismatch('tensor', missing, unknown)}")
        for name, shape in expected.items():
            if tensors.shapes[name] != shape:
                raise CheckpointError(
                    f"{name} of {tensors.source} is {tensors.shapes[name]}, "
                    f"but config.json implies {shape}"
                )

    def read(self, tensors: Tensors, dtype: Any, mesh: Mesh | None) -> Module:
        """The module, filled tensor by tensor."""
        dtype, device = np.dtype(dtype), jax.default_device.value
        _memory.require_room(
            f"the weights of {tensors.source} in {dtype}",
            weights=sum(math.prod(weight.shape) for weight in self._weights) * dtype.itemsize,
            mesh=mesh,
            advice="use a smaller model, a narrower dtype or more devices",
        )

        def load(weight: _Weight) -> jax.Array:
            host = self._assemble(weight, tensors).astype(dtype, order="C", copy=False)
            with jax.default_device(device):  # which is a setting of the caller's thread
                return self._place(host, weight, mesh).block_until_ready()

        # Largest first, so that the biggest temporary copies come and go while memory is empty.
        by_size = sorted(self._weights, key=lambda one: -math.prod(one.shape))
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
            placed = dict(zip(by_size, threads.map(load, by_size), strict=True))
        return jax.tree.unflatten(self._structure, [placed[weight] for weight in self._weights])

    def stored(self, module: Module) -> dict[str, np.ndarray]:
        """The tensors from which `read` would make `module`."""
        tensors: dict[str, np.ndarray] = {}
        for weight, leaf in zip(self._weights, jax.tree.leaves(module), strict=True):
            parts = [np.asarray(leaf)]
            if len(weight.sources) > 1:
                groups, rest = self._groups(weight), weight.shape[1:]
                ends = np.cumsum(self._row_counts(weight))[:-1] // groups
                grouped = np.split(parts[0].reshape(groups, -1, *rest), ends, axis=1)
                parts = [part.reshape(-1, *rest) for part in grouped]
            tensors.update(zip(weight.sources, map(np.ascontiguousarray, parts), strict=True))
        return tensors

    def sharded(self, module: Module, mesh: Mesh) -> Module:
        specs = [NamedSharding(mesh, self._spec(weight, mesh)) for weight in self._weights]
        return jax.device_put(module, jax.tree.unflatten(self._structure, specs))

    def _row_counts(self, weight: _Weight) -> list[int]:
        """The rows of each matrix that was fused into this one."""
        config = self._config
        if weight.module == "attention.qkv":
            return [n * config.head_size for n in (config.heads, config.kv_heads, config.kv_heads)]
        return [weight.shape[0] // len(weight.sources)] * len(weight.sources)

    def _groups(self, weight: _Weight) -> int:
        """How many independent parts a module has: key heads, or hidden units."""
        is_attention = weight.module.startswith("attention")
        return self._config.kv_heads if is_attention else self._config.mlp_size

    def _assemble(self, weight: _Weight, tensors: Tensors) -> np.ndarray:
        parts = [tensors.read(name) for name in weight.sources]
        if weight.transposed:
            parts = [part.T for part in parts]
        if weight.module == "attention.qkv" and len(parts) == 1:
            parts = np.split(parts[0], np.cumsum(self._row_counts(weight))[:-1])
        if len(parts) == 1:
            return parts[0]
        grouped = [part.reshape(self._groups(weight), -1, *part.shape[1:]) for part in parts]
        return np.concatenate(grouped, axis=1).reshape(weight.shape)

    def _spec(self, weight: _Weight, mesh: Mesh) -> P:
        axis = _mesh.split(mesh, _mesh.MODEL, self._groups(weight))
        if weight.module in ("attention.qkv", "mlp.up"):
            return P(axis)
        if weight.module in ("attention.out", "mlp.down") and len(weight.shape) == 2:
            return P(None, axis)
        return P()

    def _place(self, host: np.ndarray, weight: _Weight, mesh: Mesh | None) -> jax.Array:
        if mesh is None:
            return jax.device_put(host)
        sharding = NamedSharding(mesh, self._spec(weight, mesh))
        return jax.make_array_from_callback(host.shape, sharding, host.__getitem__)


def _describe(path: Any, shape: tuple[int, ...], names: Names, transposed: bool) -> _Weight:
    parts = jax.tree_util.keystr(path[:-1], simple=True, separator=".").split(".")
    layer = None
    if parts[0] == "blocks":
        _, layer, *parts = parts
    kind = parts.pop() if parts[-1] in ("weight", "bias") else "weight"
    module = ".".join(parts)
    sources = tuple(f"{name.format(layer)}.{kind}" for name in names[module])
    return _Weight(module, sources, shape, transposed and layer is not None)
