"""Compiles programs on other threads, so that steps can go on meanwhile, and keeps them."""

import atexit
import concurrent.futures
import contextlib
import functools
import logging
import threading
import time
import weakref
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np
from jax import Array
from jax.sharding import NamedSharding
from jax.stages import Compiled, Lowered

from jspec import _device, _disk_cache, _mesh
from jspec._program import Argument
from jspec._types import PyTree

T = TypeVar("T")
F = TypeVar("F", bound=Callable[..., PyTree])

Run: TypeAlias = Callable[..., PyTree]  # `ProgramCache.run`, or a `Rehearsal` of it

logger = logging.getLogger("jspec")

_POLL_SECONDS = 0.05
_slots = threading.Semaphore(4)
_threads: dict[threading.Thread, Future[Any]] = {}
# By JAX's trace, so that `LLM`s share programs, and `jax.clear_caches` frees them.
_shared: weakref.WeakKeyDictionary[object, dict[Hashable, "Program"]] = weakref.WeakKeyDictionary()


def donating(*places: int) -> Callable[[F], F]:
    """Marks the arguments that a program may write over. Its keywords are static."""

    def mark(function: F) -> F:
        function.donated = places  # type: ignore[attr-defined]
        return function

    return mark


class Program:
    """A function that is being compiled, or has been.

    Attributes:
        has_run: whether it is past its first run, which is slow.
    """

    def __init__(
        self, name: str, lowered: Lowered, devices: Sequence[jax.Device], folder: Path | None
    ) -> None:
        self.name, self._results, self._is_sharded = name, lowered.out_info, len(devices) > 1
        self.has_run, self._device = False, devices[0]
        key = _disk_cache.key_for(lowered, devices) if folder else None
        self._start = functools.partial(_compile, lowered, devices, folder, key)
        self.future = _in_thread(self._timed_compile, _slots)

    def _timed_compile(self) -> Compiled:
        logger.info("compiling %s", self.name)
        began, compiled = time.perf_counter(), self._start()
        del self._start  # the lowered program is large
        logger.debug("compiled %s in %.1f s", self.name, time.perf_counter() - began)
        return compiled

    @property
    def results(self) -> PyTree:
        """The shapes of what it returns. On a mesh that waits, since XLA chooses the shardings."""
        if not self._is_sharded:
            there = jax.sharding.SingleDeviceSharding(self._device)
            return jax.tree.map(lambda shape: shape.update(sharding=there), self._results)
        shardings = self.future.result().output_shardings
        return jax.tree.map(lambda x, own: x.update(sharding=own), self._results, shardings)

    @property
    def is_lost(self) -> bool:
        """Whether it failed or was cancelled. The cause, such as a lack of memory, may pass."""
        return self.future.cancelled() or (self.future.done() and bool(self.future.exception()))

    @property
    def is_ready(self) -> bool:
        return self.future.done() and not self.is_lost

    def restart_if_cancelled(self) -> None:
        if self.future.cancelled():
            self.future = _in_thread(self._timed_compile, _slots)

    def __call__(self, *arguments: PyTree) -> PyTree:
        leaves = tuple(Argument.split(argument).traced for argument in arguments)
        if self._is_sharded:  # one program's results may be sharded unlike the next one's arguments
            leaves = jax.tree.map(_placed, leaves, self._shardings)
        self.has_run = True
        return self.future.result()(*leaves)

    @functools.cached_property
    def _shardings(self) -> PyTree:
        return self.future.result().input_shardings[0]


def _compile(
    lowered: Lowered, devices: Sequence[jax.Device], folder: Path | None, key: str | None
) -> Compiled:
    if not (folder and key):
        return lowered.compile()
    if (compiled := _disk_cache.load(folder, key, lowered, devices)) is None:
        _disk_cache.save(folder, key, compiled := lowered.compile())
    return compiled


class Compiler:
    """An engine's programs. They are kept in `folder` between processes, if there is one.

    Attributes:
        waited: the seconds for which it has held up the steps.
        compilations: how many programs it has started on.
        first_runs: how often it has run a program for the first time.
        is_wanted: asked now and then during a wait, which a no ends with a `CancelledError`.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self.waited, self.compilations, self.first_runs = folder, 0.0, 0, 0
        self.is_wanted: Callable[[], bool] | None = None
        self._caches: dict[Hashable, ProgramCache] = {}
        self._unfinished: dict[Future[Any], str] = {}

    def programs_for(self, arguments: PyTree, *settings: Hashable) -> "ProgramCache":
        """The programs for arguments of these shapes, and these settings."""
        return self._caches.setdefault((signature_of(arguments), settings), ProgramCache(self))

    @property
    def compiling(self) -> tuple[str, ...]:
        return tuple(name for future, name in self._unfinished.copy().items() if not future.done())

    def clock(self) -> float:
        """Seconds, leaving out the time spent tracing and waiting for the compiler."""
        return time.perf_counter() - self.waited

    def precompile(
        self, name: str, function: Callable[..., PyTree], *examples: PyTree, **static: Hashable
    ) -> Program:
        """Traces now, under this thread's JAX settings, and compiles in the background."""
        with self._waiting():
            split = [Argument.split(example) for example in examples]
            shapes = _on_one_mesh([list(map(shape_of, argument.traced)) for argument in split])
            hollow = tuple(jax.tree.structure(argument) for argument in split)
            traced = _jitted(function).trace(*shapes, hollow=hollow, **static)
            shardings = tuple(shape.sharding for leaves in shapes for shape in leaves)
            devices = _devices_of(shardings)
            known, key = _shared.setdefault(traced.jaxpr, {}), (shardings, devices, self._folder)
            if key not in known or known[key].is_lost:
                known[key] = Program(name, traced.lower(), devices, self._folder)
                self.compilations += 1
            self._watch(known[key].future, name)
            return known[key]

    def in_background(self, name: str, work: Callable[[], T]) -> Future[T]:
        """For tracing that nothing waits for. It takes no slot, since it may wait for programs."""
        self._watch(future := _in_thread(work, contextlib.nullcontext()), name)
        return future

    def wait(self, programs: Iterable[Program]) -> None:
        """Raises what compiling any of them raised."""
        with self._waiting():
            for program in programs:
                while not concurrent.futures.wait([program.future], _POLL_SECONDS).done:
                    program.restart_if_cancelled()  # by another `LLM` that shares it
                    if self.is_wanted and not self.is_wanted():
                        self._cancel_queued()
                        raise CancelledError
                program.restart_if_cancelled()
                program.future.result()

    def finish(self) -> None:
        """Waits until nothing is being compiled."""
        while unfinished := [future for future in self._unfinished.copy() if not future.done()]:
            concurrent.futures.wait(unfinished, _POLL_SECONDS)

    def close(self) -> None:
        """A compilation that has started can't be stopped, so this waits for those."""
        while self.compiling:
            self._cancel_queued()
            time.sleep(_POLL_SECONDS)
        for thread, future in _threads.copy().items():
            if future.done():
                thread.join(_POLL_SECONDS)

    def _cancel_queued(self) -> None:
        for future in self._unfinished.copy():
            future.cancel()

    def _watch(self, future: Future[Any], name: str) -> None:
        unfinished = self._unfinished
        unfinished[future] = name
        future.add_done_callback(lambda done: unfinished.pop(done, None))

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        if threading.current_thread() not in _threads:
            self.waited += time.perf_counter() - began


class ProgramCache:
    """Programs whose arguments' shapes follow from a `variant`, which is quick to look up.

    Attributes:
        has_rehearsed: whether its first request has started all that it would need compiling.
        prepared: by any name, the tracing of programs that nothing waits for.
    """

    def __init__(self, compiler: Compiler) -> None:
        self.compiler, self._lock = compiler, threading.Lock()
        self.programs: dict[tuple[Callable[..., PyTree], Hashable], Program] = {}
        self.has_rehearsed = False
        self.prepared: dict[Hashable, Future[list[Program]]] = {}

    def find(self, function: Callable[..., PyTree], variant: Hashable) -> Program | None:
        program = self.programs.get((function, variant))
        return None if program is None or program.is_lost else program

    def precompile(
        self,
        function: Callable[..., PyTree],
        variant: Hashable,
        *examples: PyTree,
        **static: Hashable,
    ) -> Program:
        if (program := self.find(function, variant)) is None:
            program = self.compiler.precompile(function.__name__, function, *examples, **static)
            # Another thread may have traced it too, and be waiting for its own.
            with self._lock:
                program = self.programs[function, variant] = self.find(function, variant) or program
        return program

    def run(
        self,
        function: Callable[..., PyTree],
        variant: Hashable,
        *arguments: PyTree,
        **static: Hashable,
    ) -> PyTree:
        program = self.precompile(function, variant, *arguments, **static)
        if not program.is_ready:
            self.compiler.wait([program])
        self.compiler.first_runs += not program.has_run
        return program(*arguments)


class Rehearsal:
    """Stands in for `ProgramCache.run`. It only starts compiling, and returns shapes.

    Attributes:
        programs: all that it was asked to run.
    """

    def __init__(self) -> None:
        self.programs: list[Program] = []

    def of(self, cache: ProgramCache) -> Run:
        def run(*arguments: Any, **static: Any) -> PyTree:
            self.programs.append(cache.precompile(*arguments, **static))
            return self.programs[-1].results

        return run


def signature_of(arguments: PyTree) -> Hashable:
    leaves, structure = jax.tree.flatten(Argument.split(arguments))
    return structure, tuple(map(shape_of, leaves))


def _in_thread(work: Callable[[], T], turn: AbstractContextManager[object]) -> Future[T]:
    """A pool's threads would outlive the work, and Python would run all that is queued at exit."""

    def run() -> None:
        with turn:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(work())
                except BaseException as error:
                    future.set_exception(error)
        _threads.pop(thread, None)

    future, thread = Future[T](), threading.Thread(target=run, name="jspec-compile", daemon=True)
    _threads[thread] = future
    thread.start()
    return future


@atexit.register
def _finish_threads() -> None:
    """A thread that is inside XLA while Python shuts down would abort the process."""
    while threads := _threads.copy():
        for future in threads.values():
            future.cancel()
        for thread in threads:
            if thread.is_alive():
                thread.join()
            _threads.pop(thread, None)


def shape_of(leaf: object) -> jax.ShapeDtypeStruct:
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    is_placed = kind is leaf or (isinstance(leaf, jax.Array) and leaf.committed)
    sharding = leaf.sharding if is_placed else None  # type: ignore[attr-defined]
    if sharding is not None and sharding.device_set == {_device.current()}:
        sharding = None  # the same program serves arrays that are pinned there, as Orbax's are
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


@functools.cache
def _jitted(function: Callable[..., PyTree]) -> jax.stages.Wrapped:
    """`function` over flat lists of arrays, which are the quickest to pass."""

    def flat(
        *leaves: list[Array], hollow: Sequence[jax.tree_util.PyTreeDef], **static: Hashable
    ) -> PyTree:
        parts = zip(hollow, leaves, strict=True)
        return function(*(structure.unflatten(own).join() for structure, own in parts), **static)

    flat.__name__ = flat.__qualname__ = function.__name__  # for profiles
    code = function.__code__
    keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    return jax.jit(
        _mesh.partitioned(flat),
        static_argnames=["hollow", *keywords],
        donate_argnums=getattr(function, "donated", ()),
        keep_unused=True,  # the weights say which devices to use
    )


def _on_one_mesh(shapes: list[list[jax.ShapeDtypeStruct]]) -> list[list[jax.ShapeDtypeStruct]]:
    """If any argument lies on a mesh, those with no sharding yet are replicated over it."""
    shardings = (shape.sharding for leaves in shapes for shape in leaves)
    named = next((sharding for sharding in shardings if isinstance(sharding, NamedSharding)), None)
    if named is None:
        return shapes
    everywhere = NamedSharding(named.mesh, jax.P())
    return jax.tree.map(lambda shape: shape.update(sharding=shape.sharding or everywhere), shapes)


def _devices_of(shardings: Iterable[Any]) -> tuple[jax.Device, ...]:
    for sharding in filter(None, shardings):
        is_named = isinstance(sharding, NamedSharding)
        return tuple(np.ravel(sharding.mesh.devices) if is_named else sharding.device_set)
    mesh = jax.sharding.get_mesh()
    return (_device.current(),) if mesh.empty else tuple(mesh.devices.flat)


def _placed(leaf: object, sharding: jax.sharding.Sharding) -> object:
    """What the host made is left to the call, which gives every process's devices their copy."""
    if not (isinstance(leaf, jax.Array) and leaf.committed):
        return leaf
    is_there = leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    return leaf if is_there else jax.device_put(leaf, sharding)
