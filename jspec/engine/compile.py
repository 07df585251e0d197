"""Compiles programs on other threads, so that steps can go on meanwhile, and keeps them."""

import atexit
import concurrent.futures
import contextlib
import dataclasses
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

from jspec._internal import _device, _disk_cache, _mesh
from jspec._internal._program import Argument, traced_leaves
from jspec._internal._types import PyTree
from jspec.engine.step_timer import StepTimer

T = TypeVar("T")
Function: TypeAlias = Callable[..., PyTree]
F = TypeVar("F", bound=Function)

logger = logging.getLogger("jspec")

_POLL_SECONDS = 0.05
_slots = threading.Semaphore(4)
_is_exiting = threading.Event()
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
    """A function that is being compiled, or has been."""

    def __init__(
        self, name: str, lowered: Lowered, devices: Sequence[jax.Device], folder: Path | None
    ) -> None:
        self._results, self._devices, self.has_run = lowered.out_info, devices, False
        path = _disk_cache.path_for(folder, lowered, devices) if folder else None
        self.future = _in_thread(lambda: _compile(name, lowered, devices, path), _slots)

    @property
    def results(self) -> PyTree:
        """The shapes of what it returns. On a mesh that waits, since XLA chooses the shardings."""
        if len(self._devices) == 1:
            there = jax.sharding.make_single_device_sharding(self._devices[0])
            return jax.tree.map(lambda shape: shape.update(sharding=there), self._results)
        shardings = self.future.result().output_shardings
        return jax.tree.map(lambda x, own: x.update(sharding=own), self._results, shardings)

    @property
    def has_failed(self) -> bool:
        """The cause, such as a lack of memory, may pass."""
        return self.future.done() and bool(self.future.exception())

    def __call__(self, *arguments: PyTree) -> PyTree:
        leaves = tuple(map(traced_leaves, arguments))
        if len(self._devices) > 1:  # the last program may have sharded its results otherwise
            leaves = jax.tree.map(_placed, leaves, self._shardings)
        self.has_run = True
        return self.future.result()(*leaves)

    @functools.cached_property
    def _shardings(self) -> PyTree:
        return self.future.result().input_shardings[0]


def _compile(
    name: str, lowered: Lowered, devices: Sequence[jax.Device], path: Path | None
) -> Compiled:
    logger.info("compiling %s", name)
    if path is None:
        return lowered.compile()
    if (compiled := _disk_cache.load(path, lowered, devices)) is None:
        _disk_cache.save(path, compiled := lowered.compile())
    return compiled


class Compiler:
    """Makes an engine's programs. They are kept in `folder` between processes, if there is one.

    Attributes:
        waited: the seconds for which it has held up the steps.
        compilations: how many programs it has started on.
        first_runs: how often a program has run for the first time, which is slow.
        is_wanted: asked now and then during a wait, which a no ends with a `CancelledError`.
        timer: while there is one, it is shown each step, and runs each program.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self.waited, self.compilations, self.first_runs = folder, 0.0, 0, 0
        self.is_wanted: Callable[[], bool] | None = None
        self.timer: StepTimer | None = None
        self._unfinished: dict[Future[Any], str] = {}

    @property
    def compiling(self) -> tuple[str, ...]:
        return tuple(name for future, name in self._unfinished.copy().items() if not future.done())

    def clock(self) -> float:
        """Seconds, leaving out the time spent tracing and waiting for the compiler."""
        return time.perf_counter() - self.waited

    def precompile(self, function: Function, *examples: PyTree, **static: Hashable) -> Program:
        """Traces now, under this thread's JAX settings, and compiles in the background."""
        if _is_exiting.is_set():  # or the exit would wait for the rest of a rehearsal
            raise CancelledError
        with self._waiting():
            split = [Argument.split(example) for example in examples]
            shapes = _on_one_mesh([list(map(shape_of, argument.traced)) for argument in split])
            hollow = tuple(jax.tree.structure(argument) for argument in split)
            shardings = tuple(shape.sharding for leaves in shapes for shape in leaves)
            # Unused weights slow each call, but they may be all that says which devices to use.
            jitted = _jitted(function, keep_unused=any(shardings))
            traced = jitted.trace(*shapes, hollow=hollow, **static)
            devices = _devices_of(shardings)
            known, key = _shared.setdefault(traced.jaxpr, {}), (shardings, devices, self._folder)
            if key not in known or known[key].has_failed:
                known[key] = Program(function.__name__, traced.lower(), devices, self._folder)
                self.compilations += 1
            self._watch(known[key].future, function.__name__)
            return known[key]

    def in_background(self, name: str, work: Callable[[], T]) -> Future[T]:
        """For tracing that nothing waits for. It takes no slot, since it may wait for programs."""
        self._watch(future := _in_thread(work, contextlib.nullcontext()), name)
        return future

    def wait(self, program: Program) -> None:
        """Raises what compiling it raised."""
        with self._waiting():
            while not concurrent.futures.wait([program.future], _POLL_SECONDS).done:
                if self.is_wanted and not self.is_wanted():
                    raise CancelledError
        program.future.result()

    def finish(self) -> None:
        """Waits until nothing is being compiled, and those threads have ended."""
        while self.compiling:
            time.sleep(_POLL_SECONDS)
        for thread, future in _threads.copy().items():
            if future.done():
                thread.join()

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


@dataclasses.dataclass(frozen=True)
class ProgramCache:
    """Programs whose arguments' shapes follow from a `variant`, which is quick to look up.

    Attributes:
        rehearsed: if not None, `run` only starts compiling, notes the program here, and returns
            the shapes of its results.
        prepared: by any name, the end of a rehearsal and of its compiling.
    """

    compiler: Compiler
    rehearsed: list[Program] | None = None
    prepared: dict[Hashable, Future[None]] = dataclasses.field(default_factory=dict)
    programs: dict[tuple[Function, Hashable], Program] = dataclasses.field(default_factory=dict)
    narrower: dict[Hashable, "ProgramCache"] = dataclasses.field(default_factory=dict)

    def narrowed(self, arguments: PyTree, *settings: Hashable) -> "ProgramCache":
        """For programs that also depend on the shapes of these arguments, and on these settings."""
        key = signature_of(arguments), settings
        cache = self.narrower.setdefault(key, ProgramCache(self.compiler))
        return dataclasses.replace(cache, rehearsed=self.rehearsed)

    def has(self, function: Function, variant: Hashable) -> bool:
        program = self.programs.get((function, variant))
        return program is not None and not program.has_failed

    def run(self, function: Function, variant: Hashable, *given: PyTree, **static: Any) -> PyTree:
        key = function, variant
        if (program := self.programs.get(key)) is None:
            # If another thread traces it sooner, that one's program stays.
            made = self.compiler.precompile(function, *given, **static)
            program = self.programs.setdefault(key, made)
        elif program.has_failed:
            program = self.programs[key] = self.compiler.precompile(function, *given, **static)
        if self.rehearsed is not None:
            self.rehearsed.append(program)
            return program.results
        if not program.has_run:
            self.compiler.wait(program)
            self.compiler.first_runs += 1
        if timer := self.compiler.timer:
            return timer.run(function, lambda: program(*given))
        return program(*given)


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
    _is_exiting.set()
    while threads := _threads.copy():
        for future in threads.values():
            future.cancel()
        for thread in threads:
            if thread.is_alive():
                thread.join()
            _threads.pop(thread, None)
    _is_exiting.clear()


def shape_of(leaf: object) -> jax.ShapeDtypeStruct:
    kind = leaf if isinstance(leaf, jax.ShapeDtypeStruct) else jax.typeof(leaf)
    is_placed = kind is leaf or (isinstance(leaf, jax.Array) and leaf.committed)
    sharding = leaf.sharding if is_placed else None  # type: ignore[attr-defined]
    if sharding is not None and sharding.device_set == {_device.current()}:
        sharding = None  # the same program serves arrays that are pinned there, as Orbax's are
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


@functools.cache
def _jitted(function: Function, keep_unused: bool) -> jax.stages.Wrapped:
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
        keep_unused=keep_unused,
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
