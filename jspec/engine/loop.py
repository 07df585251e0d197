"""The thread that runs an engine's steps for as long as it has work."""

import atexit
import threading
import weakref
from concurrent.futures import Future
from typing import TypeVar

import jax

from jspec._internal import _fork
from jspec.engine.engine import Engine

T = TypeVar("T")


class EngineLoop:
    """Steps are taken in a thread that exists only while there is work.

    Under `jax.distributed` every process must launch the same programs in the same order, which
    rules a thread out. There, steps are taken by whoever waits for something.
    """

    def __init__(self, engine: Engine) -> None:
        self._engine, self._stepping = engine, threading.Lock()
        self._threads: list[threading.Thread] = []
        self.has_thread = jax.process_count() == 1
        own = weakref.proxy(self)  # so that an idle engine is freed along with its `LLM`
        engine.on_message = lambda: own.wake()
        _loops.add(self)

    def wait(self, future: Future[T], timeout: float | None = None) -> T:
        _fork.require_threads()
        if self.has_thread:
            return future.result(timeout)
        if timeout is not None:
            raise ValueError("processes would disagree on when time is up: leave out the timeout")
        with self._stepping:
            while not future.done():
                if not self._engine.has_work:
                    raise RuntimeError("this would wait for ever: call resume first")
                try:
                    self._engine.step()
                except BaseException as error:
                    self._engine.abort(error)
                    raise
        return future.result()

    def close(self) -> None:
        """Cancels every request, and waits until the threads have ended."""
        self.wait(self._engine.reset())
        if not self._engine.has_work:  # or else another thread has begun to use it again
            self._join()
            self._engine.worker.compiler.finish()

    def shut_down(self) -> None:
        """Stops the loop at exit, since a thread that is inside XLA would abort the process."""
        had_thread, self.has_thread = self.has_thread, False
        if had_thread and not _fork.has_lost_threads():
            self.wait(self._engine.reset())
            self._join()

    def wake(self) -> None:
        """Must not lock: `__del__` may call this on a thread that already holds the lock."""
        if self.has_thread and not (self._stepping.locked() or _fork.has_lost_threads()):
            thread = threading.Thread(target=self._serve, name="jspec-engine", daemon=True)
            thread.start()
            self._threads.append(thread)

    def _serve(self) -> None:
        engine = self._engine
        # Work that arrives just before the lock is released starts no thread, so look again.
        while engine.has_work and self._stepping.acquire(blocking=False):
            try:
                self._threads[:] = filter(threading.Thread.is_alive, self._threads)
                while engine.has_work:
                    engine.step()
            except BaseException as error:
                engine.abort(error)
            finally:
                self._stepping.release()

    def _join(self) -> None:
        for thread in self._threads.copy():
            thread.join()


_loops: weakref.WeakSet[EngineLoop] = weakref.WeakSet()


@atexit.register
def _shut_down_all() -> None:
    for loop in list(_loops):
        loop.shut_down()
