"""Looks into an `LLM`'s engine, and forces the choices that its clock would make."""

import itertools

from jspec.engine import decoding, programs
from jspec.engine.estimates import Shape
from jspec.engine.tuner import Choice, Tuner


def worker(llm):
    return llm._client.engine.worker


def compiled(llm, function):
    """The variants of `function` that are compiled or compiling."""
    caches = worker(llm).compiler._caches.values()
    return [variant for cache in caches for own, variant in cache.programs if own is function]


def compiled_steps(llm):
    return [shape for shape, _ in compiled(llm, programs.step)]


def force(monkeypatch, nodes, pick_rows=min):
    """Takes the fewest rows, and each number of `nodes` in turn, waiting for their programs."""
    turns = itertools.cycle(nodes)

    def choose(self, candidates):
        rows = pick_rows(shape.rows for shape in (*candidates.ready, *candidates.missing))
        return Choice(Shape(rows, next(turns)))

    monkeypatch.setattr(Tuner, "choose", choose)
    monkeypatch.setattr(decoding, "_RUN_SECONDS", 0)
    monkeypatch.setattr(decoding, "_SHRINK_PATIENCE", 0)
