"""Refuses to work in a process that was forked after JAX started, where it would hang."""

import os
import sys

_has_lost_threads = False


def _note_fork() -> None:
    global _has_lost_threads
    if "jax" in sys.modules:  # `import jspec` doesn't load it
        from jspec._internal import _private

        _has_lost_threads = _private.has_started()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)


def has_lost_threads() -> bool:
    """A fork copies only the thread that calls it, and JAX waits for ever for its others."""
    return _has_lost_threads


def require_threads() -> None:
    if _has_lost_threads:
        raise RuntimeError(
            "this process was forked after JAX had started, so it would hang. Start it by spawn, "
            'as with multiprocessing.get_context("spawn"), and make the LLM there'
        )
