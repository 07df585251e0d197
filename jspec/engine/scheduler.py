"""Who waits, who runs, and whose turn it is. Nothing here touches the device."""

import collections
import dataclasses
import math

from jspec.engine.request import BatchKey, EngineRequest

MOST_OPEN_BATCHES = 4  # each has a KV cache of its own, and they take steps in turn
PREFILL_CHUNKS = 2  # between two steps, for each long prompt that joins others
_REMEMBERED_SIBLINGS = 64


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

    def prepend(self, request: EngineRequest) -> None:
        self.append(request)
        self._by_call[request.call].move_to_end(request, last=False)
        self._by_call.move_to_end(request.call, last=False)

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
    """The samples of each prompt, which share its prefill and draft from each other's text.

    A finished sample stays until the last of its siblings has finished.

    Attributes:
        exist: whether any prompt has had two at once.
    """

    def __init__(self) -> None:
        self._unfinished: collections.Counter[int] = collections.Counter()
        self._admitted: dict[int, dict[EngineRequest, None]] = collections.defaultdict(dict)
        self.exist = False

    def add(self, request: EngineRequest) -> None:
        self._unfinished[request.prompt_hash] += 1
        self.exist |= not self.is_alone(request)

    def admit(self, request: EngineRequest) -> None:
        family = self._admitted[request.prompt_hash]
        family[request] = None
        if len(family) > _REMEMBERED_SIBLINGS:
            del family[next(iter(family))]

    def remove(self, request: EngineRequest) -> None:
        self._unfinished[request.prompt_hash] -= 1
        if not self._unfinished[request.prompt_hash]:
            del self._unfinished[request.prompt_hash]
            self._admitted.pop(request.prompt_hash, None)

    def is_alone(self, request: EngineRequest) -> bool:
        return self._unfinished[request.prompt_hash] <= 1

    def of(self, request: EngineRequest) -> list[EngineRequest]:
        """The samples of its prompt that have started, itself included."""
        return list(self._admitted[request.prompt_hash])


@dataclasses.dataclass(eq=False)
class Batch:
    """All the unfinished requests that have one key.

    Attributes:
        running: those that have a row, oldest first. Some may still be prefilling.
        length: the tokens that each row has room for.
        lacks_memory: whether its last turn came to nothing, because other batches held the memory.
        is_full: whether it has run out of memory since a request last ended.
    """

    key: BatchKey
    waiting: FairQueue = dataclasses.field(default_factory=FairQueue)
    running: list[EngineRequest] = dataclasses.field(default_factory=list)
    siblings: Siblings = dataclasses.field(default_factory=Siblings)
    length: int = 0
    lacks_memory: bool = False
    is_full: bool = False

    def __len__(self) -> int:
        return len(self.waiting) + len(self.running)

    @property
    def served(self) -> list[EngineRequest]:
        """The requests that this batch's turn advances."""
        return list(self.running) or ([self.waiting.first()] if self.waiting else [])

    @property
    def prefilling(self) -> list[EngineRequest]:
        return [request for request in self.running if not request.is_prefilled]

    @property
    def prefill_chunks(self) -> float:
        """How much to prefill before the next step."""
        prefilling = self.prefilling
        if any(request.preemptions > 1 for request in prefilling):
            return math.inf  # or weights that change often enough would keep it from ever decoding
        return max(PREFILL_CHUNKS, len(prefilling))

    @property
    def should_decode(self) -> bool:
        """A call waits for its own prefills, since full steps end it sooner. Other calls don't."""
        prefilling = {request.call for request in self.prefilling}
        decoding = {request.call for request in self.running if request.is_prefilled}
        return bool(decoding) and (not prefilling or len(prefilling | decoding) > 1)


class Scheduler:
    def __init__(self) -> None:
        self.batches: dict[BatchKey, Batch] = {}
        self._open: list[Batch] = []  # oldest first
        self._queued: collections.OrderedDict[Batch, None] = collections.OrderedDict()
        self._turns: collections.deque[Batch] = collections.deque()  # the open ones

    def add(self, request: EngineRequest, length: int) -> None:
        """`length` is the room that its row needs."""
        if (batch := self.batches.get(request.key)) is None:
            batch = self.batches[request.key] = Batch(request.key)
            self._queued[batch] = None
        batch.length = max(batch.length, length)
        batch.waiting.append(request)
        batch.siblings.add(request)

    def remove(self, request: EngineRequest) -> None:
        batch = self.batches[request.key]
        (batch.waiting if request in batch.waiting else batch.running).remove(request)
        batch.siblings.remove(request)
        for other in self._open:
            other.is_full = False
        if not batch:
            del self.batches[batch.key]
            self._close(batch)

    def is_open(self, batch: Batch) -> bool:
        return batch in self._open

    def next_batch(self) -> Batch | None:
        """The open batch that has waited longest for a turn."""
        is_short_of_memory = any(batch.lacks_memory for batch in self._open)
        while self._queued and len(self._open) < MOST_OPEN_BATCHES and not is_short_of_memory:
            self._open.append(self._queued.popitem(last=False)[0])
            self._turns.append(self._open[-1])
        # One that lacks memory tries again once a request has ended, or if nothing else runs.
        is_any_running = any(batch.running for batch in self._open)
        for _ in range(len(self._turns)):
            self._turns.rotate(-1)
            if not (is_any_running and self._turns[-1].lacks_memory and self._turns[-1].is_full):
                return self._turns[-1]
        return None

    def admit(self, batch: Batch, rows: int) -> None:
        """Fills that many rows. If more are running, the youngest go back to wait."""
        while len(batch.running) > rows:
            batch.waiting.prepend(batch.running.pop())
        batch.lacks_memory = rows == 0
        batch.is_full |= batch.lacks_memory
        if (batch.is_full and batch.running) or self._must_make_way(batch):
            return
        while batch.waiting and len(batch.running) < rows:
            batch.running.append(request := batch.waiting.pop())
            batch.siblings.admit(request)

    def pause_youngest(self, batch: Batch) -> None:
        """Preempts it for lack of pages. It is the first to be admitted again."""
        batch.waiting.prepend(batch.running.pop())
        batch.is_full, batch.lacks_memory = True, not batch.running

    def requeue_if_drained(self, batch: Batch) -> None:
        """A batch that made way for another goes to the back of the line."""
        if batch and not batch.running and not batch.lacks_memory and self._is_contended():
            self._close(batch)
            self._queued[batch] = None

    def _must_make_way(self, batch: Batch) -> bool:
        """So that no key starves, the oldest batch admits nobody while another can't start.

        One that has an owner will end by itself.
        """
        shared = (one for one in self._open if one.running and one.key.owner is None)
        return self._is_contended() and batch is next(shared, None)

    def _is_contended(self) -> bool:
        return bool(self._queued) or any(batch.lacks_memory for batch in self._open)

    def _close(self, batch: Batch) -> None:
        self._queued.pop(batch, None)
        if batch in self._open:
            self._open.remove(batch)
            self._turns.remove(batch)
