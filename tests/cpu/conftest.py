import pytest

from jspec.cpu import library
from tests import traces

# The quick tests take the one that this CPU uses.
EACH_SET = [
    pytest.param(name, marks=[pytest.mark.slow] * (name != library.instruction_set()))
    for name in library.instruction_sets()
]


@pytest.fixture(params=EACH_SET)
def instruction_set(request):
    """Each that this CPU has."""
    with traces.returning(library, "instruction_set", request.param):
        yield request.param


@pytest.fixture(params=[*EACH_SET, None], ids=lambda name: name or "jnp")
def backend(request):
    """The kernels in each instruction set, and then their twins."""
    with traces.returning(library, "instruction_set", request.param):
        yield library.CPU_KERNELS if request.param else "jnp"
