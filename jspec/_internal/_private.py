"""Every use of JAX's private modules."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np


def race_detecting_interpreter() -> object:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    # Newer JAX would raise inside a callback, which also fails every later call that has effects.
    warn: Any = {"on_race": "warn"} if hasattr(InterpretGPUParams, "on_race") else {}
    return InterpretGPUParams(detect_races=True, **warn)


def no_varying_checks() -> AbstractContextManager[None]:
    from jax._src import config

    return config._check_vma(False)


def compilation_key(lowered: Any, devices: Sequence[jax.Device]) -> str:
    """JAX's own hash of a program, its devices, the compiler's version and its flags.

    That leaves out which of its arguments it reads, so those are added.
    """
    from jax._src import cache_key, compiler

    options = compiler.get_compile_options(num_replicas=1, num_partitions=len(devices))
    key = cache_key.get(lowered.compiler_ir(), np.array(devices), options, devices[0].client)
    arguments = sorted(lowered._lowering.compile_args["kept_var_idx"]), lowered.args_info
    return f"{key} {arguments}"


def legacy_mesh() -> jax.sharding.Mesh:
    """The one that `with mesh:` has set in this thread, or an empty one."""
    from jax._src import mesh

    return mesh.thread_resources.env.physical_mesh


def has_started() -> bool:
    """Whether JAX has its devices, and so its threads. It takes no lock, so a fork can ask."""
    from jax._src import xla_bridge

    return bool(xla_bridge._backends)
