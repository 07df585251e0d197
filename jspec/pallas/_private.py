"""Every use of JAX's private modules."""

from typing import Any


def race_detecting_interpreter() -> Any:
    from jax._src.pallas.mosaic_gpu.interpret.params import InterpretGPUParams

    return InterpretGPUParams(detect_races=True)


def found_race() -> bool:
    """Whether the last kernel that the Mosaic GPU interpreter ran had a data race."""
    from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks

    return bool(gpu_callbacks.get_races().races_found)


def no_varying_checks() -> Any:
    from jax._src import config

    return config._check_vma(False)
