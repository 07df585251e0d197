"""Every way to run the kernels on this machine."""

import pytest

from jspec.pallas.backends import has_triton, resolve

KERNELS = (
    ["interpret"] * has_triton() + ["interpret-mosaic"] + ["pallas"] * (resolve("auto") != "jnp")
)
ALL = ["jnp", *KERNELS]

every_backend = pytest.mark.parametrize("backend", ALL)


def examples(backend, usual=25):
    """The Mosaic GPU interpreter calls into Python for every load, so it gets fewer."""
    return 2 if backend == "interpret-mosaic" else usual
