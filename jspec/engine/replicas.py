"""An engine for each place along a mesh's data axes, which together act as one.

Each has its own thread, pages and prefix cache, and nothing crosses between their devices. They
share the weights' arrays. With no such axis there is just one.
"""

import dataclasses
import weakref
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from pathlib import Path

from jax.sharding import Mesh

from jspec._internal import _mesh
from jspec.engine.compile import Compiler
from jspec.engine.engine import Engine
from jspec.engine.layout import EngineSettings
from jspec.engine.loop import EngineLoop
from jspec.engine.models import Models
from jspec.engine.placement import on_replica, replica_meshes
from jspec.engine.replica_choice import ReplicaChooser
from jspec.engine.request import BatchKey, EngineRequest
from jspec.engine.stats import EngineStats, combined
from jspec.engine.worker import Worker


class Replicas:
    """Its methods are those of `Engine`. Two threads must not `add` at once.

    Args:
        models: the first weights, which say what devices there are.
        settings: for all the replicas together.
        folder: where compiled programs are kept.
    """

    def __init__(self, models: Models, settings: EngineSettings, folder: Path | None) -> None:
        meshes = replica_meshes(models.target)
        each = settings.shared_by(len(meshes))
        self.engines = [Engine(Worker(models, Compiler(folder), each, x)) for x in meshes]
        self.loops = [EngineLoop(engine) for engine in self.engines]
        self._chooser = ReplicaChooser(len(meshes), each.batch_size)
        self._examples = weakref.WeakKeyDictionary[EngineRequest, list[EngineRequest]]()

    @property
    def worker(self) -> Worker:
        """The first replica's."""
        return self.engines[0].worker

    @property
    def is_paused(self) -> bool:
        return self.engines[0].is_paused

    def add(self, requests: Sequence[EngineRequest], models: Models) -> None:
        shares = self._chooser.share_out(requests, [engine.load for engine in self.engines])
        for engine, share in zip(self.engines, shares, strict=True):
            if share:
                key = _key_on(engine.worker.mesh, share[0].key)
                for request in share:
                    request.key = key
                engine.add(share, models)

    def cancel(self, requests: Iterable[EngineRequest]) -> None:
        every = [copy for one in requests for copy in self._examples.get(one, [one])]
        for engine in self.engines:
            engine.cancel(every)

    def set_params(self, models: Models) -> Future[None]:
        return _all_of([engine.set_params(models) for engine in self.engines])

    def pause(self, frees_memory: bool = False) -> Future[None]:
        return _all_of([engine.pause(frees_memory) for engine in self.engines])

    def resume(self) -> None:
        for engine in self.engines:
            engine.resume()

    def warm_up(self, example: EngineRequest, models: Models) -> Future[None]:
        keys = [_key_on(engine.worker.mesh, example.key) for engine in self.engines]
        copies = self._examples[example] = [dataclasses.replace(example, key=key) for key in keys]
        pairs = zip(self.engines, copies, strict=True)
        return _all_of([engine.warm_up(copy, models) for engine, copy in pairs])

    def stats(self) -> EngineStats:
        return combined([engine.stats() for engine in self.engines])

    def close(self) -> None:
        """Cancels every request, and waits until the threads have ended."""
        for loop in self.loops:
            loop.close()


def _key_on(mesh: Mesh | None, key: BatchKey) -> BatchKey:
    """A replica's programs are for its own devices, whatever mesh the caller has set."""
    if mesh is None:
        return key
    key = dataclasses.replace(key, jax_settings=key.jax_settings.on(mesh.devices.flat[0]))
    if not _mesh.is_on_a_mesh(key.processors):
        return key
    return dataclasses.replace(key, processors=on_replica(key.processors, mesh))


def _all_of(futures: list[Future[None]]) -> Future[None]:
    """Done once they all are, with the first of their errors."""
    whole, waited = Future[None](), iter(futures)

    def wait_for_next(_: object = None) -> None:
        if (future := next(waited, None)) is not None:
            future.add_done_callback(wait_for_next)
        elif error := next(filter(None, (one.exception() for one in futures)), None):
            whole.set_exception(error)
        else:
            whole.set_result(None)

    wait_for_next()
    return whole
