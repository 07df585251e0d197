"""How a module's weights lie in a checkpoint's tensors, and over a mesh."""

import concurrent.futures
from collections.abc import Collection, Iterable, Mapping
from typing import Any, Generic, TypeVar

import jax
import numpy as np
from jax.sharding import Mesh
from jax.tree_util import KeyPath
from jax.typing import DTypeLike

from jspec._internal import _memory
from jspec.cpu import matrices
from jspec.encoded import Matrix, as_array, flatten, is_encoded
from jspec.models.checkpoints.errors import CheckpointError
from jspec.models.checkpoints.fusing import Weight, grouping_of
from jspec.models.checkpoints.narrow import is_stored_narrow, read_narrow
from jspec.models.checkpoints.placing import placed, shardings_of
from jspec.models.checkpoints.tensors import Readable
from jspec.models.config import Config, Layer
from jspec.models.weights import packing
from jspec.models.weights.quantizing import places_to_round, rounded
from jspec.models.weights.replacing import mismatch
from jspec.quantized import BITS, Kind

Module = TypeVar("Module")
# For each of a module's parts, the stored ones that make it. In those, "{}" stands for the
# layer's index and "{expert}" for each expert's.
Names = Mapping[str, tuple[str, ...]]

_THREADS = 2  # each holds a temporary copy of one weight


class WholeName(str):
    """The whole name of a stored tensor, which has no ".weight" at its end."""


class TensorLayout(Generic[Module]):
    """For a module whose layers are in `blocks`. Its weights may be mere shapes.

    Attributes:
        weights: in the order of the module's leaves.
    """

    def __init__(self, module: Module, config: Config, names: Names, transposed: bool = False):
        self._blank = module
        named, self._structure = jax.tree.flatten_with_path(module)
        self.weights = [
            describe(_parts_of(path), leaf.shape, config, names, transposed) for path, leaf in named
        ]

    @property
    def stored_shapes(self) -> dict[str, tuple[int, ...]]:
        return {name: shape for one in self.weights for name, shape in one.stored_shapes.items()}

    def check(self, tensors: Readable, spare: Collection[str] = ()) -> None:
        """Raises unless `tensors` are the module's, and perhaps some that are `spare`."""
        expected = self.stored_shapes
        missing = sorted(expected.keys() - tensors.shapes.keys())
        unknown = sorted(tensors.shapes.keys() - expected.keys() - set(spare))
        if missing or unknown:
            raise CheckpointError(f"{tensors} {mismatch('tensor', missing, unknown)}")
        for name, shape in expected.items():
            if tensors.shapes[name] != shape:
                raise CheckpointError(
                    f"{name} of {tensors} is {tensors.shapes[name]}, "
                    f"but config.json implies {shape}"
                )

    def read(
        self,
        tensors: Readable,
        dtype: DTypeLike,
        mesh: Mesh | None,
        packed: bool = False,
        wide: Collection[str] = (),
        quantize: Kind | None = None,
    ) -> Module:
        """The module, filled tensor by tensor. Quantised matrices stay so.

        If `packed`, its matrices are never widened. Weights from the `wide` tensors are float32.
        """
        dtype, device = np.dtype(dtype), jax.default_device.value
        all_matrices = {self.weights[place] for place in packing.matrix_places(self._blank)}
        to_round = {self.weights[place] for place in places_to_round(self._blank) if quantize}

        def size(weight: Weight) -> int:
            if weight in to_round and quantize:
                return weight.size * BITS[quantize] // 8
            if weight in all_matrices and is_stored_narrow(weight, tensors):
                kinds = filter(None, map(tensors.kinds.get, weight.sources))
                return weight.size * max(BITS[kind] for kind in kinds) // 8
            is_packed = packed and weight in all_matrices
            stored = np.dtype(tensors.dtypes[weight.sources[0]]) if is_packed else dtype
            return weight.size * min(stored.itemsize, dtype.itemsize)

        _memory.require_room(
            f"the weights of {tensors} in {dtype}",
            weights=sum(map(size, self.weights)),
            mesh=mesh,
            advice="use a smaller model, a narrower dtype or more devices",
        )

        def load(weight: Weight) -> Matrix:
            own = np.dtype(np.float32) if any(name in wide for name in weight.sources) else dtype
            codes = read_narrow(weight, tensors) if weight in all_matrices else None
            value: Any = codes.as_matrix(own) if codes else _read_plain(weight, tensors)
            del codes
            with jax.default_device(device):  # which is a setting of the caller's thread
                if weight in to_round and quantize:
                    value = rounded(value if is_encoded(value) else value.astype(own), quantize)
                if is_encoded(value):
                    value = placed(value, weight, mesh)
                    return jax.block_until_ready(packing.pack_matrix(value) if packed else value)
                if packed and weight in all_matrices:
                    return matrices.pack(value, own)
                value = value.astype(own, order="C", copy=False)
                return placed(value, weight, mesh).block_until_ready()

        # Largest first, so that the biggest temporary copies come and go while memory is empty.
        by_size = sorted(self.weights, key=lambda one: -one.size)
        with concurrent.futures.ThreadPoolExecutor(_THREADS) as threads:
            loaded = dict(zip(by_size, threads.map(load, by_size), strict=True))
        return jax.tree.unflatten(self._structure, [loaded[weight] for weight in self.weights])

    def stored(self, module: Module) -> dict[str, np.ndarray]:
        """The tensors from which `read` would make `module`, all at once."""
        tensors: dict[str, np.ndarray] = {}
        for weight, leaf in zip(self.weights, flatten(module)[0], strict=True):
            parts = weight.separated(np.asarray(as_array(leaf)))
            tensors.update(zip(weight.sources, parts, strict=True))
        return tensors

    def sharded(self, module: Module, mesh: Mesh) -> Module:
        leaves, structure = flatten(module)
        shardings = [shardings_of(*pair, mesh) for pair in zip(leaves, self.weights, strict=True)]
        return jax.device_put(module, structure.unflatten(shardings))


def _read_plain(weight: Weight, tensors: Readable) -> np.ndarray:
    parts = [tensors.read(name) for name in weight.sources]
    if len({part.dtype for part in parts}) > 1:
        parts = [part.astype(np.float32) for part in parts]
    return weight.joined(parts)


def closest(layouts: Iterable[TensorLayout[Module]], tensors: Readable) -> TensorLayout[Module]:
    """The layout that finds the most of its names in `tensors`."""
    return max(layouts, key=lambda one: len(one.stored_shapes.keys() & tensors.shapes.keys()))


def _parts_of(path: KeyPath) -> list[str]:
    return jax.tree_util.keystr(path[:-1], simple=True, separator=".").split(".")


def describe(
    parts: list[str], shape: tuple[int, ...], config: Config, names: Names, transposed: bool
) -> Weight:
    """The weight at a path such as ["blocks", "0", "mlp", "up", "weight"]."""
    index, layer = None, Layer()
    if parts[0] == "blocks":
        _, index, *parts = parts
        layer = config.layers[int(index)]
    kind = parts.pop() if parts[-1] in ("weight", "bias") else "weight"
    module = ".".join(parts)
    grouping = grouping_of(module, config, layer)
    # A layer may lack the last of the fused matrices, as attention may its keys and values.
    stored = names[module][: len(grouping.shares)] if grouping else names[module]
    patterns = [name if isinstance(name, WholeName) else f"{name}.{kind}" for name in stored]
    experts = shape[0] if "{expert}" in patterns[0] else 0
    sources = [name.format(index, expert=n) for name in patterns for n in range(experts or 1)]
    return Weight(tuple(sources), shape, grouping, transposed and index is not None, experts)
