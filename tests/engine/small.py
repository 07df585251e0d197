"""An `LLM` on the pages of the fixture `small_pages`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jspec import LLM
from jspec._internal import _memory
from jspec.engine.kv.pool import Pool
from tests import tiny
from tests.engine.inside import worker

PAGE = 4
MODEL = tiny.decoder(layers=1)


def page_bytes(*models):
    return _memory.size_of([model.init_cache(1, PAGE) for model in models])


def new_llm(model=MODEL, **settings):
    return LLM(model, **{"tokenizer": tiny.Ids(), "drafter": None, "tune": False} | settings)


def pool_of(llm):
    return worker(llm).pool


def pool_bytes(pages, model, **settings):
    """The `kv_cache_bytes` that give such an `LLM` that many pages of each kind."""
    probe = new_llm(model, **settings | {"tune": True})
    probe.score([1, 2, 3], [3])
    return pages * sum(pool_of(probe).layout.page_bytes)


def with_nan_pages(monkeypatch):
    """What no token has written must count for nothing."""
    wake = Pool.wake

    def poisoned(pool, *models):
        is_new = not pool.is_awake and pool._resting is None
        wake(pool, *models)
        if is_new:
            pool._leaves = [jnp.array(np.full(x.shape, np.nan, x.dtype)) for x in pool._leaves]

    monkeypatch.setattr(Pool, "wake", poisoned)


def mixed_windows(window=6, **settings):
    """One layer has a window, and the other hasn't."""
    model = tiny.decoder(**settings)
    layers = dataclasses.replace(model.config.layers[0], window=window), model.config.layers[1]
    blank = model.blank(dataclasses.replace(model.config, layers=layers))
    return jax.tree.unflatten(jax.tree.structure(blank), jax.tree.leaves(model))
