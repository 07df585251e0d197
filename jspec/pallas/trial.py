"""Tries each kernel against jnp on the device at hand, before anything relies on it."""

import concurrent.futures
import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar, cast

import jax
import numpy as np

from jspec._internal import _device
from jspec._internal._types import PyTree
from jspec.pallas.backends import ON_TRIAL

Op = TypeVar("Op", bound=Callable[..., PyTree])
Example = Callable[..., dict[str, Any]]

_passed: set[tuple[str, str]] = set()  # the device's kind, and the program that was tried
_failed: dict[tuple[str, str], str] = {}  # the reason, by the device's kind and kernel's name
_warned: set[tuple[str, str]] = set()


class KernelError(RuntimeError):
    """A kernel failed to compile on this device, or disagreed with jnp."""


def tried_first(*examples: Example, tolerance: float = 1e-3) -> Callable[[Op], Op]:
    """Guards an op that takes a resolved `backend`.

    Args:
        examples: each gives small arrays for the op's arguments, for one of the kernel's paths.
            The first bears the kernel's name.
        tolerance: how far the kernel's floats may be from jnp's.
    """

    def decorate(op: Op) -> Op:
        @functools.wraps(op)
        def guarded(*arguments: PyTree, **keywords: PyTree) -> PyTree:
            given = inspect.signature(op).bind(*arguments, **keywords).arguments
            backend = given.pop("backend")
            if backend in ("auto", "pallas") and (device := _device.attached()):
                key = device.device_kind, examples[0].__name__
                for example in examples:
                    if key in _failed:
                        break
                    # A new thread is outside the caller's jit, vmap and mesh.
                    with concurrent.futures.ThreadPoolExecutor(1) as thread:
                        trial = thread.submit(_try, op, given | example(**given), device, tolerance)
                    if fault := trial.result():
                        _failed[key] = f"jspec's kernel {key[1]} {fault}"
                if key in _failed:
                    backend = _fall_back(key, backend)
            return op(**given, backend=backend)

        return cast(Op, guarded)

    return decorate


def _fall_back(key: tuple[str, str], backend: str) -> str:
    if backend == "pallas":
        raise KernelError(f'{_failed[key]}. backend="auto" would use jnp instead')
    if key not in _warned:
        _warned.add(key)
        warnings.warn(f"{_failed[key]}. Using jnp instead", stacklevel=3)
    return "jnp"


def _try(
    op: Callable[..., PyTree], arguments: dict[str, PyTree], device: jax.Device, tolerance: float
) -> str | None:
    """What went wrong, if anything."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {place: leaf for place, leaf in enumerate(leaves) if isinstance(leaf, np.ndarray)}

    @functools.partial(jax.jit, static_argnums=1)
    def run(arrays: dict[int, PyTree], backend: str) -> PyTree:
        given = [arrays.get(place, leaf) for place, leaf in enumerate(leaves)]
        return op(**jax.tree.unflatten(structure, given), backend=backend)

    with jax.default_device(device):
        # Types and static settings make variants of a kernel. Each is tried, but not each size.
        variant = device.device_kind, str(run.trace(arrays, "jnp").jaxpr)
        if variant in _passed:
            return None
        try:
            got = jax.block_until_ready(run(arrays, ON_TRIAL))
        except Exception as error:  # tracing, lowering and the compilers each raise their own
            cause = str(error).strip().partition("\n")[0]
            return f"failed on {device.device_kind} ({type(error).__name__}: {cause:.200})"
        if not agree(got, run(arrays, "jnp"), tolerance):
            return f"disagrees with jnp on {device.device_kind}"
    _passed.add(variant)
    return None


def agree(got: PyTree, expected: PyTree, tolerance: float) -> bool:
    """Integers must be equal, and floats close."""

    def same(ours: np.ndarray, theirs: np.ndarray) -> bool:
        if ours.dtype.kind in "biu":
            return np.array_equal(ours, theirs)
        return np.allclose(ours.astype(np.float32), theirs.astype(np.float32), tolerance, tolerance)

    return jax.tree.all(jax.tree.map(same, *jax.device_get((got, expected))))
