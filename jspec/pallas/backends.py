"""Decides whether an op runs as a kernel, and through which compiler."""

import importlib.util

import jax

from jspec._internal import _device

BACKENDS = ("auto", "pallas", "interpret", "interpret-mosaic", "interpret-tpu", "jnp")
ON_TRIAL = "on trial"  # a backend too: the compiled kernel, with no trial of its own
_COMPILED = ("auto", "pallas", ON_TRIAL)


def gpu_compiler() -> str | None:
    major = _device.cuda_major()
    if major >= 9:
        return "mosaic"
    return "triton" if major == 8 and has_triton() else None


def has_triton() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def resolve(backend: str) -> str:
    """Checks `backend`, and gives what it means for an op whose kernels are all for GPUs.

    "auto" stays only where there is a GPU for it to use.
    """
    if backend not in BACKENDS:
        raise ValueError(f"backend must be one of {', '.join(BACKENDS)}; got {backend!r}")
    if backend == "interpret-tpu":
        return "jnp"
    if backend in ("auto", "pallas") and gpu_compiler() is None:
        if backend == "auto":
            return "jnp"
        raise ValueError(
            f'backend="pallas" needs an NVIDIA GPU, Ampere or newer, and this device is '
            f'{_device.current().device_kind}: use "auto", "jnp" or "interpret"'
        )
    return backend


def runs_tpu_kernels(backend: str) -> bool:
    """Takes a backend that `resolve` hasn't changed. Before v4, scalar memory is too small."""
    return backend == "interpret-tpu" or (backend in _COMPILED and _device.tpu_generation() >= 4)


def runs_attention(backend: str) -> bool:
    """Its kernel uses `wgmma`, which is Hopper's alone and needs a recent Mosaic GPU."""
    if backend == "interpret-mosaic":  # before 0.12 it can't add to an accumulator
        return jax.__version_info__ >= (0, 12)
    is_on_hopper = backend in _COMPILED and _device.cuda_major() == 9
    return is_on_hopper and jax.__version_info__ >= (0, 11)


def paged_attention_compiler(backend: str) -> str | None:
    """Over pages there is a kernel for other GPUs too, since jnp would have to gather them."""
    if runs_attention(backend):
        return "mosaic"
    is_on_gpu = backend in _COMPILED and _device.cuda_major() >= 8
    return "triton" if has_triton() and (is_on_gpu or backend == "interpret") else None
