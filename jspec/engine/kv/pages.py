"""Who holds which pages of the KV cache. This is bookkeeping, with no arrays.

Full pages are shared by reference count. The prefix cache is the pages that nobody holds.
"""

import collections
import dataclasses
import heapq
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jspec._internal._types import PyTree
from jspec.engine.kv.prefixes import PrefixBlock, PrefixLimit
from jspec.models.attention.paged import FULL, WINDOW

NO_PAGE = 0

Table = list[list[int]]  # a request's pages of each kind, with NO_PAGE for those given back
_StatePlace = tuple[PrefixBlock, tuple[int, ...]]


class Allocator:
    """The pages of one kind.

    Attributes:
        size: how many there are, page 0 included.
        touched: how many have ever been handed out. The lowest free page is always next.
        holders: for each page that is held, by how many requests.
        blocks: for each page that can be found by its text, its place in the trie.
        cached: those of them that nobody holds, least recently used first.
    """

    def __init__(self, page_bytes: int) -> None:
        self.page_bytes, self.size, self.touched = page_bytes, 1, 1
        self.holders: collections.Counter[int] = collections.Counter()
        self.blocks: dict[int, PrefixBlock] = {}
        self.cached: collections.OrderedDict[int, None] = collections.OrderedDict()
        self._free: list[int] = []

    @property
    def available(self) -> int:
        """The pages that are free, or could be evicted."""
        return self.size - 1 - len(self.holders)

    def take_free(self) -> int:
        """NO_PAGE if there is none."""
        if not self._free and self.touched < self.size:
            self._free.append(self.touched)
            self.touched += 1
        return self.hold(heapq.heappop(self._free)) if self._free else NO_PAGE

    def hold(self, page: int) -> int:
        if page:
            self.holders[page] += 1
            self.cached.pop(page, None)
        return page

    def release(self, page: int) -> None:
        if not page:
            return
        self.holders[page] -= 1
        if not self.holders[page]:
            del self.holders[page]
            if page in self.blocks:
                self.cached[page] = None
            else:
                heapq.heappush(self._free, page)

    def forget(self, page: int) -> None:
        """Takes it out of the prefix cache."""
        if self.blocks.pop(page, None) and page in self.cached:
            del self.cached[page]
            heapq.heappush(self._free, page)

    def renumber(self, kind: int, size: int) -> list[int]:
        """Moves the cached pages, which must be all that are in use, to the start of `size`."""
        before = [NO_PAGE, *self.cached]
        self.blocks = {page: self.blocks[old] for page, old in enumerate(before) if old}
        for page, block in self.blocks.items():
            block.values.pages[kind] = page
        self.cached = collections.OrderedDict.fromkeys(self.blocks)
        self.size, self.touched, self._free = size, len(before), []
        return before + [NO_PAGE] * (size - len(before))


@dataclasses.dataclass
class _Entry:
    """One block of the trie.

    Attributes:
        pages: one of each kind.
        states: of the recurrent layers, by the few tokens after this block that each has read too.
    """

    pages: list[int]
    states: dict[tuple[int, ...], PyTree] = dataclasses.field(default_factory=dict)


class PrefixHit(NamedTuple):
    """The part of a text that is cached."""

    length: int = 0
    blocks: Sequence[PrefixBlock] = ()
    state: PyTree = None  # of the recurrent layers after it
    matched: int = 0  # the tokens that have pages, whether or not it can resume there


class PageManager:
    """Hands out pages of each kind, and keeps those of finished texts as the prefix cache.

    Args:
        page_bytes: of each kind, over all layers.
        window: the tokens that the layers with pages of the second kind see.
        state_bytes: of one row's recurrent layers. If there are any, a text can be resumed only
            where their state was kept.

    Attributes:
        drafted: for each full page, the leading slots that a draft model has filled too.
    """

    def __init__(
        self,
        page_size: int,
        page_bytes: Sequence[int],
        limit: PrefixLimit,
        window: int = 0,
        state_bytes: int = 0,
    ) -> None:
        self.page_size, self.window, self.state_bytes = page_size, window, state_bytes
        self.kinds, self._limit = [Allocator(size) for size in page_bytes], limit
        self.drafted: dict[int, int] = {}
        self._root = PrefixBlock((), None, id(self), _Entry([]))
        self._states: collections.OrderedDict[_StatePlace, None] = collections.OrderedDict()

    @property
    def held_bytes(self) -> int:
        return sum(len(kind.holders) * kind.page_bytes for kind in self.kinds)

    @property
    def cached_bytes(self) -> int:
        pages = sum(len(kind.cached) * kind.page_bytes for kind in self.kinds)
        return pages + len(self._states) * self.state_bytes

    def count(self, tokens: int) -> int:
        """The pages for that many tokens."""
        return -(-tokens // self.page_size)

    def find(self, tokens: np.ndarray) -> PrefixHit:
        """The longest prefix of `tokens` that is cached for every layer."""
        length, path = self._root.walk(tokens, self.page_size)
        self._limit.notice_miss(path, tokens, length, self.page_size)
        blocks, last_full = path[1:], length - length % self.page_size
        lengths = [length, *range(last_full, 0, -self.page_size)]
        places = self._states_along(path, tokens[:length])
        for end in filter(None, sorted(places, reverse=True) if self.state_bytes else lengths):
            needed = blocks[: self.count(end)]
            if all(all(block.values.pages) for block in needed[self._first_in_window(end) :]):
                return PrefixHit(end, needed, self._use_state(places.get(end)), length)
        return PrefixHit(matched=length)

    def share(self, hit: PrefixHit) -> Table:
        """Holds the pages of `hit`. If the last is partly filled, it must be replaced by a copy."""
        first = [0, self._first_in_window(hit.length)]
        return [
            [
                allocator.hold(block.values.pages[kind] if index >= first[kind] else NO_PAGE)
                for index, block in enumerate(hit.blocks)
            ]
            for kind, allocator in enumerate(self.kinds)
        ]

    def extend(self, table: Table, kind: int, tokens: int) -> bool:
        """Gives `table` pages for that many tokens, evicting as needed. False if they run out."""
        allocator, own = self.kinds[kind], table[kind]
        while len(own) < self.count(tokens):
            if page := allocator.take_free():
                own.append(page)
                if kind == FULL:
                    self.drafted[page] = 0
            elif allocator.cached:
                self._evict(kind, next(iter(allocator.cached)))
            else:
                return False
        return True

    def drafted_length(self, table: Table) -> int:
        """The leading tokens of a text whose slots a draft model has filled too."""
        length = 0
        for page in table[FULL]:
            length += self.drafted[page]
            if self.drafted[page] < self.page_size:
                break
        return length

    def note_drafted(self, table: Table, length: int) -> None:
        for index, page in enumerate(table[FULL][: self.count(length)]):
            filled = min(length - index * self.page_size, self.page_size)
            self.drafted[page] = max(self.drafted[page], filled)

    def give_back(self, table: Table, length: int) -> None:
        """Frees the pages that are behind the sliding window of a text of that length."""
        if self.window:
            own = table[WINDOW]
            for index in reversed(range(min(self._first_in_window(length), len(own)))):
                if not own[index]:
                    break
                self.kinds[WINDOW].release(own[index])
                own[index] = NO_PAGE

    def keep(self, table: Table, tokens: np.ndarray, state: PyTree = None) -> None:
        """Lets later texts find the pages that hold `tokens`, and any state after them."""
        path = [self._root]
        for index in range(self.count(len(tokens))):
            own = PrefixBlock.tokens_of(tokens, index, self.page_size)
            path.append(self._child(path[-1], own, [pages[index] for pages in table]))
        if state and len(tokens):
            full = len(tokens) // self.page_size
            block, rest = path[full], PrefixBlock.tokens_of(tokens, full, self.page_size)
            block.values.states[rest], self._states[block, rest] = state, None
            self._states.move_to_end((block, rest))
            # The newest always stays, for the other samples of its prompt.
            while len(self._states) > max(self._limit.most_bytes // 2 // self.state_bytes, 1):
                self._forget_oldest_state()

    def release(self, table: Table) -> None:
        """The end of a text is evicted before its beginning."""
        for allocator, own in zip(self.kinds, table, strict=True):
            for page in reversed(own):
                allocator.release(page)

    def trim(self) -> None:
        """Evicts down to the prefix cache's limit."""
        full = self.kinds[FULL]
        while full.cached and self._limit.is_exceeded(self.cached_bytes, len(full.cached)):
            self._evict(FULL, next(iter(full.cached)))
        while self._states and not self._root.children:
            self._forget_oldest_state()

    def forget_states(self) -> None:
        """Before it is dropped: blocks refer to each other, and states are large."""
        while self._states:
            self._forget_oldest_state()

    def compact(self, sizes: Sequence[int]) -> list[list[int]]:
        """Keeps the most recently used pages that fit, in the first places. None may be held.

        Returns:
            For each kind, the page that each new one was before.
        """
        for kind, (allocator, size) in enumerate(zip(self.kinds, sizes, strict=True)):
            while len(allocator.cached) >= size:
                self._evict(kind, next(iter(allocator.cached)))
        before = [
            allocator.renumber(kind, size)
            for kind, (allocator, size) in enumerate(zip(self.kinds, sizes, strict=True))
        ]
        self.drafted = {page: self.drafted.get(old, 0) for page, old in enumerate(before[FULL])}
        return before

    def grow(self, sizes: Sequence[int]) -> None:
        for allocator, size in zip(self.kinds, sizes, strict=True):
            allocator.size = size

    def _states_along(self, path: list[PrefixBlock], tokens: np.ndarray) -> dict[int, _StatePlace]:
        """By the length of the prefix of `tokens` that each follows."""
        return {
            index * self.page_size + len(rest): (block, rest)
            for index, block in enumerate(path[: len(tokens) // self.page_size + 1])
            for rest in block.values.states
            if rest == PrefixBlock.tokens_of(tokens, index, self.page_size)[: len(rest)]
        }

    def _use_state(self, place: _StatePlace | None) -> PyTree:
        if place is None:
            return None
        self._states.move_to_end(place)
        return place[0].values.states[place[1]]

    def _forget_oldest_state(self) -> None:
        (block, rest), _ = self._states.popitem(last=False)
        del block.values.states[rest]

    def _first_in_window(self, length: int) -> int:
        return max(length - self.window, 0) // self.page_size if self.window else 0

    def _child(self, parent: PrefixBlock, tokens: tuple[int, ...], pages: list[int]) -> PrefixBlock:
        """The block that holds `tokens`. If there is none, these `pages` become it."""
        shared, child = parent.closest_child(tokens)
        if child is None or shared < len(tokens):
            if child is not None and shared == len(child.tokens):  # the new one holds all it does
                self._remove(child)
            child = parent.add_child(tokens, _Entry([NO_PAGE] * len(pages)))
        for kind, page in enumerate(pages):
            is_wanted = not child.values.pages[kind] and child.tokens == tokens
            if is_wanted and page:
                if earlier := self.kinds[kind].blocks.get(page):  # as it was when it held less
                    self._unlist(kind, earlier)
                child.values.pages[kind], self.kinds[kind].blocks[page] = page, child
        return child

    def _evict(self, kind: int, page: int) -> None:
        block = self.kinds[kind].blocks[page]
        if kind == FULL:
            self._limit.notice_eviction(block, self.page_size)
        self._unlist(kind, block)

    def _unlist(self, kind: int, block: PrefixBlock) -> None:
        if kind == FULL:
            self._remove(block)
        else:
            self.kinds[kind].forget(block.values.pages[kind])
            block.values.pages[kind] = NO_PAGE

    def _remove(self, top: PrefixBlock) -> None:
        """Removes a block and its descendants, which would be unreachable."""
        for block in _subtree(top):
            for allocator, page in zip(self.kinds, block.values.pages, strict=True):
                allocator.forget(page)
            for rest in block.values.states:
                del self._states[block, rest]
            block.values = None  # blocks refer to each other, and states are large
        top.detach()


def _subtree(top: PrefixBlock) -> Iterator[PrefixBlock]:
    waiting = [top]
    while waiting:
        yield (block := waiting.pop())
        waiting += block.children
