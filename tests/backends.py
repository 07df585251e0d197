"""Every way to run the kernels on this machine."""

import contextlib
import io

import jax
import pytest

from jspec.pallas.launch import has_triton, resolve

KERNELS = (
    ["interpret"] * has_triton() + ["interpret-mosaic"] + ["pallas"] * (resolve("auto") != "jnp")
)
ALL = ["jnp", *KERNELS]

every_backend = pytest.mark.parametrize("backend", ALL)


def examples(backend, usual=25):
    """The Mosaic GPU interpreter calls into Python for every load, so it gets fewer."""
    return 2 if backend == "interpret-mosaic" else usual


@contextlib.contextmanager
def watch_for_races():
    """The interpreter forgets its races after each kernel, but prints them as it finds them."""
    found, printed = [], io.StringIO()
    with contextlib.redirect_stdout(printed):
        yield found
        jax.effects_barrier()
    found += [line for line in printed.getvalue().splitlines() if "RACE" in line]
