"""Opens the compiled kernels, and chooses their instruction set."""

import ctypes
import functools
import itertools
import os
import warnings
from collections.abc import Sequence
from pathlib import Path

import jax
import numpy as np
from jax import Array
from jax.typing import ArrayLike

VARIABLE = "JSPEC_CPU"
NO_KERNELS = "jnp"
CPU_KERNELS = "cpu"  # the `backend` that a model with packed weights gives its own layers
PATH = Path(__file__).with_name("libkernels.so")

_HANDLERS = (
    "jspec_multiply",
    "jspec_mix_experts",
    "jspec_add_low_rank",
    "jspec_split_heads",
    "jspec_attend",
    "jspec_attend_packed",
    "jspec_write_path",
    "jspec_write_slots",
    "jspec_move_slots",
    "jspec_allocate",
    "jspec_normalize",
    "jspec_softmax",
    "jspec_pick",
    "jspec_top_tokens",
    "jspec_gumbel",
)


@functools.cache
def instruction_sets() -> tuple[str, ...]:
    """The instruction sets of this CPU, slowest first. With no kernels it warns, and is empty."""
    if not PATH.exists():
        return _go_without("they were not built: install a C++ compiler, then jspec again")
    jax.local_devices(backend="cpu")  # or a refusal would surface when the backend starts
    try:
        library = ctypes.CDLL(str(PATH))
        for name in _HANDLERS:
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(getattr(library, name)), "cpu")
    except (OSError, jax.errors.JaxRuntimeError) as error:
        return _go_without(f"they don't load here ({error}): install jspec again from source")
    library.jspec_instruction_set.restype = ctypes.c_char_p
    names = itertools.takewhile(bool, map(library.jspec_instruction_set, itertools.count()))
    return tuple(name.decode() for name in names)


def _go_without(reason: str) -> tuple[str, ...]:
    warnings.warn(
        f"jspec is running without its CPU kernels, at half its speed or less, because {reason}. "
        f"{VARIABLE}={NO_KERNELS} silences this",
        stacklevel=1,
    )
    return ()


@functools.cache
def instruction_set() -> str | None:
    """The instruction set in use, or None for jnp."""
    wanted = os.environ.get(VARIABLE, "").lower()
    if wanted == NO_KERNELS or not (available := instruction_sets()):
        return None
    if wanted and wanted not in available:
        choices = ", ".join([NO_KERNELS, *available])
        raise ValueError(f"on this CPU, {VARIABLE} must be one of {choices}; got {wanted!r}")
    return wanted or available[-1]


def or_jnp(backend: str) -> str:
    """The backend for an op that has no CPU kernel."""
    return NO_KERNELS if backend == CPU_KERNELS else backend


def call(
    handler: str,
    shapes: Sequence[tuple[int, ...]],
    *operands: ArrayLike,
    integer_shapes: Sequence[tuple[int, ...]] = (),
    aliases: dict[int, int] | None = None,
    **attributes: object,
) -> Sequence[Array]:
    """Runs a kernel whose results are float32 arrays of `shapes`, and then any int32 ones."""
    results = [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]
    results += [jax.ShapeDtypeStruct(shape, np.int32) for shape in integer_shapes]
    kernel = jax.ffi.ffi_call(
        handler, results, vmap_method="sequential", input_output_aliases=aliases
    )
    chosen = np.int32(instruction_sets().index(instruction_set()))
    return kernel(*operands, instruction_set=chosen, **attributes)


def floats(array: Array | None, rank: int) -> Array | np.ndarray:
    """An operand in float32. An absent one becomes an empty array."""
    return np.zeros((0,) * rank, np.float32) if array is None else array.astype(np.float32)


def count(live: Array | None, everything: int) -> Array | np.int32:
    """An operand that says how many leading rows to compute."""
    return np.int32(everything) if live is None else live.astype(np.int32)
