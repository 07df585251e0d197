"""Flax, which leans on JAX's private modules, and so works only with some versions of it."""

import sys
from importlib import metadata

# As in constraints.txt.
WORKING_PAIR = (
    "jax==0.12.1 flax==0.12.12" if sys.version_info >= (3, 12) else "jax==0.10.2 flax==0.12.8"
)

try:
    from flax import nnx
except (ImportError, AttributeError, TypeError) as error:
    raise ImportError(
        f"Flax {metadata.version('flax')} doesn't work with JAX {metadata.version('jax')} "
        f"({error}). This pair does: pip install {WORKING_PAIR}"
    ) from error

__all__ = ["nnx"]
