"""An `LLM` that follows a Tunix actor's weights."""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import jax
import numpy as np
from flax import nnx
from jax import Array
from jax.sharding import Mesh
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.rl import reshard
from tunix.rl.rollout.base_rollout import RolloutConfig

from jspec._internal._private import legacy_mesh
from jspec._internal._types import HfTokenizer, TunixModule
from jspec.integrations.tunix import lora
from jspec.integrations.tunix.conversion import Conversion, Weights
from jspec.llm import LLM

ADAPTER = "policy"  # the name of the actor's adapters in the `LLM`
_NO_MESH = Mesh(np.empty((), object), ())


class Version(NamedTuple):
    """A policy's weights at one time, in Tunix's layout and in the decoder's."""

    state: nnx.State
    weights: Weights


class Policy:
    """Any thread may use it. While the `LLM` is idle, its weights are made only on demand.

    Attributes:
        actor: as it was at the last update.
    """

    def __init__(
        self,
        actor: nnx.Module,
        tokenizer: HfTokenizer,
        mesh: Mesh,
        config: RolloutConfig,
        **settings: Any,
    ) -> None:
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self.tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        self.mesh = Mesh(jax.local_devices()[:1], "fsdp") if mesh.empty else mesh
        self._conversion = Conversion(actor, self.mesh, config.data_type)
        self._lock = threading.RLock()  # never held while waiting for a request
        self._calls = 0

        self.actor: TunixModule = nnx.clone(actor)
        self._update_actor(nnx.state(actor))
        with _without_meshes():
            self._weights: Weights | None = self._conversion.weights(self.actor)
            decoder = self._conversion.decoder(self._weights, (self.tokenizer.eos_id(),))
            mesh, self._routes_shape = self._conversion.mesh, decoder.config.routes_shape
            self._llm = LLM(decoder, tokenizer=self.tokenizer, mesh=mesh, **settings)
            self._blank = jax.eval_shape(lambda: decoder)
        self._load_adapter()

    @property
    def llm(self) -> LLM:
        """The `LLM`, with the actor's weights."""
        with self._lock:
            if self._weights is None:
                self._load()
            return self._llm

    @contextlib.contextmanager
    def serving(self) -> Iterator[LLM]:
        """Inside, the `LLM` keeps its weights, and all callers' requests can share a batch."""
        with self._lock:
            llm = self.llm
            self._calls += 1
        try:
            with _without_meshes():
                yield llm
        finally:
            with self._lock:
                self._calls -= 1

    def routes_for(self, *settings: Any) -> tuple[int, int] | None:
        """A mixture's `Config.routes_shape`, if any of Tunix's `settings` asks for its routes."""
        return self._routes_shape if any(one.return_routed_experts for one in settings) else None

    def encode(self, text: str) -> list[int]:
        start = self.tokenizer.bos_id()  # 0 and None both mean that there is none
        ids = self.tokenizer.encode(text)
        return self.tokenizer.dedup_bos_ids([start, *ids] if start else ids)

    def update(self, params: nnx.State) -> None:
        """Takes any part of the actor's state. Running requests go on under it."""
        with self._lock:
            self._update_actor(params)
            if self._weights is not None and lora.is_only_adapters(params):
                self._load_adapter()
            elif self._is_busy:
                self._load()
            else:
                self.release(free_weights=True)

    def release(self, free_weights: bool) -> None:
        """Frees the KV cache, and perhaps the weights, unless requests still need them."""
        with self._lock:
            if self._is_busy:
                return
            # This also waits out any step of requests that have just been cancelled.
            self._llm.pause(free_memory=True)
            self._llm.resume()
            if free_weights:
                for weight in jax.tree.leaves(self._weights):
                    weight.delete()
                self._weights = None

    def version(self) -> Version:
        """The current weights. They stay valid through updates made inside `serving`."""
        with self._lock, self.serving():
            assert self._weights is not None
            return Version(jax.tree.map(lambda leaf: leaf, nnx.state(self.actor)), self._weights)

    def restore(self, version: Version) -> None:
        with self._lock:
            nnx.update(self.actor, version.state)
            self._load(version.weights)

    def close(self) -> None:
        self._llm.close()

    @property
    def _is_busy(self) -> bool:
        stats = self._llm.stats()  # users may submit to it themselves
        return bool(self._calls or stats.running or stats.waiting)

    def _update_actor(self, params: nnx.State) -> None:
        _require_part_of(nnx.state(self.actor), params)
        memory_kind = jax.tree.leaves(params)[0].sharding.memory_kind  # the host's, if offloaded
        shardings = reshard.get_shardings_on_mesh(params, self.mesh, memory_kind)
        nnx.update(self.actor, reshard.reshard_pytree(params, shardings))
        # A learner sends no updates to a model whose arrays are all the actor's own.
        norm = self.actor.final_norm
        nnx.update(norm, jax.tree.map(_copied, nnx.state(norm)))

    def _load(self, weights: Weights | None = None) -> None:
        # Tunix forbids transfers while it syncs on a CPU, where jspec packs weights on the host.
        with _without_meshes(), jax.transfer_guard("allow"):
            # A snapshot, since Tunix's other threads may be offloading the actor weight by weight.
            weights = weights or self._conversion.weights(jax.tree.map(_on_device, self.actor))
            self._llm.set_params(weights)
        self._weights = weights
        self._load_adapter()

    def _load_adapter(self) -> None:
        with _without_meshes(), jax.transfer_guard("allow"):
            if adapter := lora.adapter_of(self.actor, self._blank):
                self._llm.set_adapter(ADAPTER, adapter, default=True)


@contextlib.contextmanager
def _without_meshes() -> Iterator[None]:
    """A caller's mesh has Tunix's axes, and requests made under two meshes can't share a batch."""
    # `with mesh` is deprecated, so only a caller that uses it anyway gets the warning.
    with jax.set_mesh(None), contextlib.nullcontext() if legacy_mesh().empty else _NO_MESH:
        yield


def _on_device(array: Array) -> Array:
    kind = jax.local_devices()[0].default_memory().kind
    if array.sharding.memory_kind == kind:
        return array
    return jax.device_put(array, array.sharding.with_memory_kind(kind))


def _copied(array: Array) -> Array:
    return jax.device_put(array, array.sharding, may_alias=False)


def _require_part_of(state: nnx.State, params: nnx.State) -> None:
    known, given = _shapes(state), _shapes(params)
    if not given:
        raise ValueError("the update has no weights")
    for name, shape in given.items():
        if name not in known:
            raise ValueError(f"the actor has no weight {name}")
        if shape != known[name]:
            raise ValueError(f"the actor's {name} has the shape {known[name]}, got {shape}")


def _shapes(state: nnx.State) -> dict[str, tuple[int, ...]]:
    return {
        jax.tree_util.keystr(path, simple=True, separator=".").removesuffix(".value"): leaf.shape
        for path, leaf in jax.tree.leaves_with_path(state)
    }
