import dataclasses

import pytest

from jspec._internal import _device
from tests.engine.small import PAGE


@pytest.fixture(scope="module")
def small_pages():
    plan = dataclasses.replace(_device.CPU, page_size=PAGE, prefill_chunk=12, pass_tokens=12)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(_device, "plan", lambda: plan)
        yield
