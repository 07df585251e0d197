"""An `LLM` on the pages of the fixture `small_pages`."""

import dataclasses

import jax
import numpy as np

from jspec import LLM, _memory
from tests import tiny
from tests.engine.inside import worker

PAGE = 4
MODEL = tiny.decoder(layers=1)


def page_bytes(*models):
    return _memory.size_of([model.init_cache(1, PAGE) for model in models])


def new_llm(model=MODEL, **settings):
    return LLM(model, **{"tokenizer": tiny.Ids(), "drafter": None, "tune": False} | settings)


def pool_of(llm):
    (pool,) = worker(llm).kv_cache.pools.values()
    return pool


def with_nan_pages(llm, monkeypatch):
    """What no token has written must count for nothing. The pool is kept from here on."""
    pool = pool_of(llm)
    pool.leaves = [
        x if k is None else x * np.nan for x, k in zip(pool.leaves, pool.kinds, strict=True)
    ]
    monkeypatch.setattr(type(pool), "drop", lambda self: self.pages.clear())


def mixed_windows(window=6, **settings):
    """One layer has a window, and the other hasn't."""
    model = tiny.decoder(**settings)
    layers = dataclasses.replace(model.config.layers[0], window=window), model.config.layers[1]
    blank = model.blank(dataclasses.replace(model.config, layers=layers))
    return jax.tree.unflatten(jax.tree.structure(blank), jax.tree.leaves(model))
