import pytest

from jspec.cpu import library
from tests import traces


@pytest.fixture(params=library.instruction_sets())
def instruction_set(request):
    """Each that this CPU has."""
    with traces.returning(library, "instruction_set", request.param):
        yield request.param


@pytest.fixture(params=[*library.instruction_sets(), None], ids=lambda name: name or "jnp")
def backend(request):
    """The kernels in each instruction set, and then their twins."""
    with traces.returning(library, "instruction_set", request.param):
        yield library.CPU_KERNELS if request.param else "jnp"
