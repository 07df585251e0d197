"""Every use of JAX's private modules."""

from typing import Any


def race_detecting_interpreter() -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(detect_races=True)


def no_varying_checks() -> Any:
    from jax._src import config

    return config._check_vma(False)
