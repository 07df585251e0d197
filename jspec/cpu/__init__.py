"""Kernels for CPUs: C++ behind JAX's FFI. `docs/cpu.md` describes them."""
