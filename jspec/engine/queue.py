"""The requests that have no row yet."""

import collections
from collections.abc import Iterator

from jspec.engine.request import EngineRequest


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

    def __iter__(self) -> Iterator[EngineRequest]:
        return (request for own in self._by_call.values() for request in own)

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
