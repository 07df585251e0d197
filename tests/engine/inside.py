"""Looks into an `LLM`'s engine, and forces the choices that its clock would make."""

import itertools

from jspec.engine.drafts.tuner import DraftBudget, Tuner
from jspec.engine.runner import Runner


def worker(llm):
    return llm._client.engine.worker


def compiled(llm, function):
    """The variants of `function` that are compiled or compiling."""
    caches, found = [worker(llm)._programs], []
    for cache in caches:
        caches += cache.narrower.values()
        found += [variant for own, variant in cache.programs if own is function]
    return found


def wait_for_drafts(monkeypatch):
    """Steps wait for the drafter's programs, where they would go on plainly."""
    monkeypatch.setattr(Runner, "_can_draft", lambda *_: True)


def force(monkeypatch, nodes):
    """Takes each number of `nodes` in turn."""
    turns = itertools.cycle(nodes)

    def choose(_, rows, sizes, *__):
        tokens = min(rows * next(turns), len(sizes.work))
        return DraftBudget(tokens) if tokens > rows else None

    monkeypatch.setattr(Tuner, "choose", choose)
    wait_for_drafts(monkeypatch)
