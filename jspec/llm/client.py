"""An `LLM`'s side of its engine. Any thread may use it."""

import collections
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager
from typing import Any, TypeVar

from jspec._internal import _fork
from jspec._internal._types import Params
from jspec.engine.models import Models
from jspec.engine.replicas import Replicas
from jspec.engine.request import EngineRequest
from jspec.llm.adapters import NamedAdapters
from jspec.llm.weights import Weights

R = TypeVar("R", bound=EngineRequest)


class ChangeSignal:
    """Take `next`, check what you are waiting for, and only then wait for that future."""

    def __init__(self) -> None:
        self.next, self._lock = _uncancellable(), threading.RLock()

    def announce(self) -> None:
        """Replicas' threads may do so at once."""
        new = _uncancellable()
        with self._lock:
            waited, self.next = self.next, new
        waited.set_result(None)


def _uncancellable() -> Future[None]:
    """A future for several waiters. asyncio would cancel a plain one with any of their tasks."""
    future = Future[None]()
    future.set_running_or_notify_cancel()
    return future


class EngineClient:
    """The weights as the user holds them, and the engine that runs them."""

    def __init__(self, weights: Weights, engine: Replicas) -> None:
        self.weights, self.engine, self._lock = weights, engine, threading.RLock()
        self.loop = engine.loops[0]  # for waiting, which any of them can do

    @property
    def lock(self) -> AbstractContextManager[object]:
        """Over `weights`. Holding it keeps messages in the order of their weights."""
        _fork.require_threads()
        return self._lock

    def models(self) -> Models:
        with self.lock:
            return self.weights.current()

    def add(self, requests: Sequence[EngineRequest]) -> None:
        with self.lock:
            models = self.weights.current()
            if not self.engine.is_paused:  # or new weights may still come
                models.require_alive()
            self.engine.add(requests, models)

    def set_params(
        self, params: Params, head: Params, version: int | None, keeps_kv_cache: bool
    ) -> None:
        with self.lock:
            self.weights.set_params(params, head, version, keeps_kv_cache)
        self._send_weights()

    def change_adapters(self, change: Callable[[NamedAdapters], NamedAdapters]) -> None:
        """If the device can't take the new ones, as for lack of memory, the old ones stay."""
        with self.lock:
            before = self.weights.adapters
            after = self.weights.adapters = change(before)
        try:
            self._send_weights()
        except Exception:
            with self.lock:
                if self.weights.adapters is after:
                    self.weights.adapters = before
            self._send_weights()
            raise

    def resume(self) -> None:
        """A trainer may have replaced the weights in place meanwhile, and donated the old ones."""
        if self.engine.is_paused:
            if (stats := self.engine.stats()).running or stats.waiting:
                self.models().require_alive()
            self._send_weights()
        self.engine.resume()

    def _send_weights(self) -> None:
        with self.lock:
            applied = self.engine.set_params(self.weights.current())
        self.loop.wait(applied)

    def warm_up(self, example: EngineRequest) -> None:
        with self.lock:
            models = self.weights.current()
            models.require_alive()
            warmed = self.engine.warm_up(example, models)
        try:
            self.loop.wait(warmed)
        finally:
            self.engine.cancel([example])

    def as_done(
        self, requests: list[R], listener: Callable[[R], None] = lambda _: None
    ) -> Iterator[R]:
        """Runs `requests`, and yields each as it ends. Leaving early cancels the rest.

        It takes them out of the list, so that each is freed once it has been dealt with.
        """
        unfinished, done, changes = set(requests), collections.deque[R](), ChangeSignal()

        def listen(request: Any) -> None:
            listener(request)
            if request.is_done:
                done.append(request)
                changes.announce()

        for request in requests:
            request.listener = listen
        try:
            self.add(requests)
            requests.clear()
            while unfinished:
                change = changes.next
                if not done:
                    self.loop.wait(change)
                while done:
                    unfinished.remove(request := done.popleft())
                    yield request
        finally:
            self.engine.cancel(unfinished)
