"""Compiles programs on other threads, so that decoding can go on meanwhile."""

import concurrent.futures
import contextlib
import functools
import time
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding
from jax.stages import Compiled, Lowered

from jspec import _device, _mesh
from jspec._program import Argument
from jspec.engine import disk_cache

_threads = concurrent.futures.ThreadPoolExecutor(4, thread_name_prefix="jspec-compile")
# By JAX's trace, so that `LLM`s share programs, and `jax.clear_caches` frees them.
_programs: weakref.WeakKeyDictionary[Any, dict[Any, "Program"]] = weakref.WeakKeyDictionary()


class Program:
    """A function that is being compiled, or has been.

    Attributes:
        results: the shapes of what it returns.
        seconds: the time that has gone into making it.
        has_run: whether it is past its first run, which is slow.
    """

    def __init__(self, lowered: Lowered, devices: Sequence[jax.Device], folder: Path | None):
        self.results, self.seconds, self._sharded = lowered.out_info, 0.0, len(devices) > 1
        self.has_run = False
        key = disk_cache.key_for(lowered, devices) if folder else None
        self._start = functools.partial(_compile, lowered, devices, folder, key)
        self._future = _threads.submit(self._timed_compile)

    def _timed_compile(self) -> Compiled:
        began, compiled = time.perf_counter(), self._start()
        self.seconds += time.perf_counter() - began
        del self._start  # the lowered program is large
        return compiled

    @property
    def future(self) -> concurrent.futures.Future[Compiled]:
        """If it was cancelled, asking for it starts it again."""
        if self._future.cancelled():
            self._future = _threads.submit(self._timed_compile)
        return self._future

    def cancel(self) -> None:
        """Unless it has started."""
        self._future.cancel()

    @property
    def has_failed(self) -> bool:
        future = self._future
        return future.done() and not future.cancelled() and future.exception() is not None

    @property
    def ready(self) -> bool:
        return self.future.done()

    def __call__(self, *arguments: Any) -> Any:
        leaves = tuple(Argument.split(argument).traced for argument in arguments)
        if self._sharded:  # one program's results may lie otherwise than the next one takes them
            leaves = jax.tree.map(_placed, leaves, self._shardings)
        self.has_run = True
        return self.future.result()(*leaves)

    @functools.cached_property
    def _shardings(self) -> Any:
        return self.future.result().input_shardings[0]


def _compile(
    lowered: Lowered, devices: Sequence[jax.Device], folder: Path | None, key: str | None
) -> Compiled:
    if not (folder and key):
        return lowered.compile()
    if (compiled := disk_cache.load(folder, key, lowered, devices)) is None:
        disk_cache.save(folder, key, compiled := lowered.compile())
    return compiled


class Compiler:
    """Keeps programs in `folder` between processes, if there is one.

    Attributes:
        waited: the seconds for which it has held up its caller.
    """

    def __init__(self, folder: Path | None) -> None:
        self._folder, self.waited = folder, 0.0
        self._ordered: weakref.WeakSet[Program] = weakref.WeakSet()

    def order(
        self, function: Callable[..., Any], *examples: Any, donate: int | None, **static: Any
    ) -> Program:
        """Traces now, under the caller's JAX settings, and compiles in the background."""
        with self._waiting():
            began = time.perf_counter()
            split = [Argument.split(example) for example in examples]
            shapes = _on_one_mesh([list(map(shape_of, argument.traced)) for argument in split])
            hollow = tuple(jax.tree.structure(argument) for argument in split)
            traced = _jitted(function, donate).trace(*shapes, hollow=hollow, **static)
            shardings = tuple(shape.sharding for leaves in shapes for shape in leaves)
            devices = _devices_of(shardings)
            known, key = _programs.setdefault(traced.jaxpr, {}), (shardings, devices, self._folder)
            if key not in known or known[key].has_failed:
                known[key] = Program(traced.lower(), devices, self._folder)
                known[key].seconds += time.perf_counter() - began
            self._ordered.add(known[key])
            return known[key]

    def cancel_queued(self) -> None:
        """After Ctrl-C, since Python would run them all before it exits."""
        for program in list(self._ordered):
            program.cancel()

    def first_ready(self, programs: Iterable[Program]) -> None:
        """Waits until one of `programs` is ready."""
        with self._waiting():
            futures = [program.future for program in programs]
            concurrent.futures.wait(futures, return_when=concurrent.futures.FIRST_COMPLETED)

    def all_ready(self, programs: Iterable[Program]) -> None:
        with self._waiting():
            concurrent.futures.wait([program.future for program in programs])

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        began = time.perf_counter()
        try:
            yield
        except KeyboardInterrupt:
            self.cancel_queued()
            raise
        self.waited += time.perf_counter() - began


def shape_of(leaf: Any) -> jax.ShapeDtypeStruct:
    if isinstance(leaf, jax.ShapeDtypeStruct):
        return leaf
    kind = jax.typeof(leaf)
    sharding = leaf.sharding if isinstance(leaf, jax.Array) and leaf.committed else None
    if sharding is not None and sharding.device_set == {_device.current()}:
        sharding = None  # the same program serves arrays that are pinned there, as Orbax's are
    return jax.ShapeDtypeStruct(kind.shape, kind.dtype, sharding=sharding, weak_type=kind.weak_type)


@functools.cache
def _jitted(function: Callable[..., Any], donate: int | None) -> Any:
    """`function` over flat lists of arrays, which are the quickest to pass."""

    def flat(*leaves: list[Any], hollow: Sequence[Any], **static: Any) -> Any:
        parts = zip(hollow, leaves, strict=True)
        return function(*(structure.unflatten(own).join() for structure, own in parts), **static)

    flat.__name__ = flat.__qualname__ = function.__name__  # for profiles
    code = function.__code__
    keywords = code.co_varnames[code.co_argcount :][: code.co_kwonlyargcount]
    return jax.jit(
        _mesh.partitioned(flat),
        static_argnames=["hollow", *keywords],
        donate_argnums=() if donate is None else donate,
        keep_unused=True,  # the weights say which devices to use
    )


def _on_one_mesh(shapes: list[list[Any]]) -> list[list[Any]]:
    """If any argument lies on a mesh, those that lie nowhere yet are replicated over it."""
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


def _placed(leaf: Any, sharding: jax.sharding.Sharding) -> Any:
    """What the host made is left to the call, which gives every process's devices their copy."""
    if not (isinstance(leaf, jax.Array) and leaf.committed):
        return leaf
    is_there = leaf.sharding.is_equivalent_to(sharding, leaf.ndim)
    return leaf if is_there else jax.device_put(leaf, sharding)
