"""What the host can tell about the free drafters, before any of them has been compiled."""

from collections.abc import Sequence

import numpy as np

from jspec import _device, _memory
from jspec.drafters.ngram import LONGEST_MATCH, chance_after
from jspec.engine.setup import Setup

_WORTH_COPYING = 96  # tokens of a prompt
_SLOW_MODEL_BYTES = 2 * 10**9


def repeat_length(text: np.ndarray) -> int:
    """How many of the last tokens have occurred before, in a row."""
    ends = np.arange(len(text) - 1)
    for length in range(LONGEST_MATCH):
        ends = ends[ends >= length]
        if not len(ends) or not len(ends := ends[text[ends - length] == text[-1 - length]]):
            return length
    return LONGEST_MATCH


def chances(texts: Sequence[np.ndarray], nodes: int) -> np.ndarray:
    """[nodes] roughly those of `Ngram`'s best chain, as a mean over `texts`."""
    matched = np.array([repeat_length(text) for text in texts])[:, None]
    each = chance_after(matched + np.arange(nodes - 1)[None]) * (matched > 0)
    return np.append(1.0, each.cumprod(1).mean(0))


def promise_little(setup: Setup) -> bool:
    """Short questions to a small model on a CPU are over before drafts repay their compiling."""
    is_quick = _memory.size_of(setup.target) < _SLOW_MODEL_BYTES and not _device.plan().launch_bound
    if setup.is_constrained:  # a grammar forces some text
        return False
    prompts = (job.ids for job in setup.work.jobs)
    return is_quick and all(len(ids) < _WORTH_COPYING and repeat_length(ids) < 3 for ids in prompts)
