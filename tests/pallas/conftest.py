import pytest

from tests import traces


@pytest.fixture(autouse=True, scope="module")
def own_traces():
    """These tests patch the kernels, and pretend to have other devices."""
    with traces.apart():
        yield
