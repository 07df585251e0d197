"""What each prompt's earlier samples wrote: text to draft from, and a hint of how long it runs.

It holds tokens and no model's state, so it outlasts new weights and a pool that was freed. A
request's row on the device gets its prompt's part once, as it joins.
"""

import collections
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jspec.engine.request import EngineRequest
from jspec.tree import NO_TOKEN

USUAL_BYTES = 2**28
LEAD = 8  # of a prompt's last tokens go with an output, so that its first words match too
_ENTRY_BYTES = 384  # in Python's objects
_LEAST_SHARE = 64  # tokens; rather than keep fewer of each prompt, it forgets the oldest


class _Past(NamedTuple):
    outputs: np.ndarray  # the latest first, each with -1 after it
    length: float  # that its samples have lately run to


class History:
    """Prompts share the memory equally, since a job that cycles through them needs them all.

    Those that have unfinished requests are kept whatever the limit.

    Args:
        most_tokens: of any one prompt's outputs.
        most_bytes: for all the other prompts.
    """

    def __init__(self, most_tokens: int, most_bytes: int) -> None:
        self._most_tokens, self._most_bytes, self._share = most_tokens, most_bytes, most_tokens
        self._unfinished: collections.Counter[int] = collections.Counter()
        self._open: dict[int, _Past] = {}
        self._kept: collections.OrderedDict[int, _Past] = collections.OrderedDict()

    def add(self, request: EngineRequest) -> None:
        self._unfinished[prompt := request.prompt_hash] += 1
        if prompt in self._kept:
            self._open[prompt] = self._kept.pop(prompt)

    def remove(self, request: EngineRequest) -> None:
        prompt = request.prompt_hash
        if request.finish_reason not in ("cancelled", "error") and not request.is_scored:
            self._open[prompt] = self._with_output(self._open.get(prompt), request)
        self._unfinished[prompt] -= 1
        if not self._unfinished[prompt]:
            del self._unfinished[prompt]
            if past := self._open.pop(prompt, None):
                self._keep(prompt, past)

    def forget(self) -> None:
        """All outputs."""
        self._open.clear()
        self._kept.clear()
        self._share = self._most_tokens

    def abandon(self) -> None:
        """After its requests were dropped without a word."""
        self._unfinished.clear()
        self.forget()

    def outputs_for(self, request: EngineRequest) -> np.ndarray:
        """With -1 after each. The latest comes last, which is where `Ngram` looks first."""
        if (past := self._open.get(request.prompt_hash)) is None:
            return np.zeros(0, np.int32)
        return np.concatenate(np.split(past.outputs, np.flatnonzero(past.outputs < 0) + 1)[::-1])

    def longest_first(self, requests: Sequence[EngineRequest]) -> list[EngineRequest]:
        """A job ends sooner if its long answers start early. A new prompt may be one of them.

        Where drafts shape the output, so may a request's neighbours, and the order stays.
        """
        if requests[0].key.drafts_shape_output:
            return list(requests)

        def expected_length(request: EngineRequest) -> float:
            past = self._open.get(request.prompt_hash) or self._kept.get(request.prompt_hash)
            return min(past.length, request.budget) if past else math.inf

        return sorted(requests, key=expected_length, reverse=True)

    def _with_output(self, past: _Past | None, request: EngineRequest) -> _Past:
        own = request.token_ids[max(len(request.prompt) - LEAD, 0) :]
        older, length = past or (np.zeros(0, np.int32), 0.0)
        outputs = np.concatenate([own, np.array([NO_TOKEN], np.int32), older])
        # A group waits for its longest sample, so shorter ones lower the estimate only slowly.
        length = max(request.emitted, 0.9 * length + 0.1 * request.emitted)
        return _Past(_cut(outputs, self._most_tokens), length)

    def _keep(self, prompt: int, past: _Past) -> None:
        self._kept[prompt] = past._replace(outputs=_cut(past.outputs, self._share))
        while len(self._kept) * (_ENTRY_BYTES + 4 * self._share) > self._most_bytes:
            if self._share // 2 < _LEAST_SHARE:
                self._kept.popitem(last=False)
                continue
            self._share //= 2
            for other, own in self._kept.items():
                self._kept[other] = own._replace(outputs=_cut(own.outputs, self._share))


def _cut(outputs: np.ndarray, tokens: int) -> np.ndarray:
    """Samples agree most at their start, so that is what stays of a long one."""
    kept = outputs[:tokens].copy()
    kept[-1:] = NO_TOKEN
    return kept
