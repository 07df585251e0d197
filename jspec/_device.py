"""Facts about the device that the program being traced will run on."""

from typing import Any

import jax

# An abstract device has a name but no compute capability.
_MAJOR_VERSIONS = {
    10: ("B100", "B200", "B300"),
    9: ("H100", "H200", "H800", "H20"),
    8: ("A100", "A800", "A10", "A30", "A40", "A6000", "L4", "RTX 30", "RTX 40"),
}


def current() -> Any:
    """The abstract mesh's device when lowering ahead of time, else JAX's default device."""
    chosen = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def is_cpu() -> bool:
    return current().platform == "cpu"


def cuda_major() -> int:
    """The major compute capability of an NVIDIA GPU, and 0 for any other device."""
    device = current()
    if "NVIDIA" not in device.device_kind:
        return 0
    if capability := getattr(device, "compute_capability", None):
        return int(str(capability).split(".")[0])
    for major, names in _MAJOR_VERSIONS.items():
        if any(name in device.device_kind for name in names):
            return major
    return 0
