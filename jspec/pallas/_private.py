"""Every use of JAX's private modules."""

from typing import Any


def race_detecting_interpreter() -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    # Newer JAX would raise inside a callback, which also fails every later call that has effects.
    warn: Any = {"on_race": "warn"} if hasattr(InterpretGPUParams, "on_race") else {}
    return InterpretGPUParams(detect_races=True, **warn)


def no_varying_checks() -> Any:
    from jax._src import config

    return config._check_vma(False)
