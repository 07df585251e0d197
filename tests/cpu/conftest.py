import jax
import pytest

from jspec.cpu import library


def _using(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(library, "instruction_set", lambda: name)
        jax.clear_caches()
        yield name
    jax.clear_caches()


@pytest.fixture(scope="module", params=library.instruction_sets())
def instruction_set(request):
    """Each that this CPU has."""
    yield from _using(request.param)


@pytest.fixture(
    scope="module", params=[*library.instruction_sets(), None], ids=lambda n: n or "jnp"
)
def backend(request):
    """The kernels in each instruction set, and then their twins."""
    for name in _using(request.param):
        yield library.CPU_KERNELS if name else "jnp"
