"""Every public name is documented, and the page of them is up to date."""

import importlib

from docs import make_api


def test_every_public_name_is_documented():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run docs/make_api.py"
    for module in map(importlib.import_module, make_api.MODULES):
        for name in module.__all__:
            value = getattr(module, name)
            generated = f"{getattr(value, '__name__', name)}("  # as a dataclass's is by default
            assert value.__doc__ and not value.__doc__.startswith(generated), name
