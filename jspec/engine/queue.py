"""The requests that have no row yet, and which of them are samples of one prompt."""

import collections

import numpy as np

from jspec.engine.request import EngineRequest
from jspec.tree import NO_TOKEN

LEAD = 8  # of a prompt's last tokens go with an output, so that its first words match too
_REMEMBERED_SIBLINGS = 16


class FairQueue:
    """Calls take turns, so that one with a million prompts holds up no other.

    Attributes:
        budget: of all its requests together.
    """

    def __init__(self) -> None:
        self._by_call: collections.OrderedDict[object, collections.OrderedDict[EngineRequest, None]]
        self._by_call, self._length, self.budget = collections.OrderedDict(), 0, 0

    def __len__(self) -> int:
        return self._length

    def __contains__(self, request: EngineRequest) -> bool:
        return request in self._by_call.get(request.call, ())

    def append(self, request: EngineRequest) -> None:
        self._by_call.setdefault(request.call, collections.OrderedDict())[request] = None
        self._length += 1
        self.budget += request.budget

    def remove(self, request: EngineRequest) -> None:
        del self._by_call[request.call][request]
        if not self._by_call[request.call]:
            del self._by_call[request.call]
        self._length -= 1
        self.budget -= request.budget

    def first(self) -> EngineRequest:
        return next(iter(next(iter(self._by_call.values()))))

    def pop(self) -> EngineRequest:
        request = self.first()
        self._by_call.move_to_end(request.call)
        self.remove(request)
        return request


class Siblings:
    """The outputs of a prompt's samples, for later ones to draft from until the last has ended."""

    def __init__(self) -> None:
        self._unfinished: collections.Counter[int] = collections.Counter()
        self._outputs: dict[int, list[np.ndarray]] = {}

    def add(self, request: EngineRequest) -> None:
        self._unfinished[request.prompt_hash] += 1

    def remove(self, request: EngineRequest) -> None:
        family = request.prompt_hash
        self._unfinished[family] -= 1
        outputs = self._outputs.pop(family, [])
        if not self._unfinished[family]:
            del self._unfinished[family]
            return
        own = np.append(request.token_ids[max(len(request.prompt) - LEAD, 0) :], [NO_TOKEN])
        self._outputs[family] = [*outputs, own][-_REMEMBERED_SIBLINGS:]

    def outputs_for(self, request: EngineRequest) -> np.ndarray:
        """One after another, with -1 after each."""
        return np.concatenate([np.zeros(0, np.int32), *self._outputs.get(request.prompt_hash, [])])
