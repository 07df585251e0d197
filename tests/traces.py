"""Tests share JAX's traces and programs, so one that changes how jspec traces must keep its own."""

import contextlib
from unittest import mock

import jax

# JAX keys its caches by this. It is set for all threads, since an engine has its own.
_labels = jax.make_user_context(())


def start_anew(label=None):
    """What has been traced so far no longer counts, unless that was under the same label."""
    _labels.set_global((*_labels.get_global(), label or object()))


@contextlib.contextmanager
def apart(label=None):
    """Meanwhile, traces are shared only with other blocks that have this label, if there is one."""
    before = _labels.get_global()
    start_anew(label)
    try:
        yield
    finally:
        _labels.set_global(before)


@contextlib.contextmanager
def returning(module, function, value):
    """Meanwhile, that function of the module returns `value`."""
    with mock.patch.object(module, function, lambda: value), apart((function, value)):
        yield
