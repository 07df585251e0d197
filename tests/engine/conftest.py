import dataclasses

import pytest

from jspec._internal import _device
from tests.engine.small import PAGE


@pytest.fixture
def small_pages(use_plan):
    use_plan(dataclasses.replace(_device.CPU, page_size=PAGE, prefill_chunk=12, pass_tokens=12))
