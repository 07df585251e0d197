"""How much of the KV cache is in use, and what the prefix caches have in common. No arrays here."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from jspec._types import Cache, PyTree
from jspec.engine.request import EngineRequest

_FIRST_BLOCKS = 512  # for a tiny model, whose bookkeeping costs more than its bytes
_REMEMBERED_EVICTIONS = 2**12


class OutOfPages(Exception):
    """The pool is full, so a request must be preempted."""


class RequestTooLong(MemoryError):
    """Its text doesn't fit in the KV cache, even alone."""


class Usage(NamedTuple):
    bytes: int = 0  # allotted
    used_bytes: int = 0  # by running requests
    prefix_bytes: int = 0


class KVCache:
    """The memory budget of all an engine's batches, and their prefix caches.

    Attributes:
        most_bytes: for all of it; None leaves that to the device's memory.
        pools: the `PagePool` of each set of models that can be paged.
        dense: the `DenseCache` of each other batch.
        prefixes: the prefix cache of those.
        prompt_tokens: in the prompts that have been prefilled.
        cached_tokens: those of them that were not read again.
    """

    def __init__(
        self, most_bytes: int | None, prefix_limit: "PrefixLimit", block_size: int
    ) -> None:
        self.most_bytes, self.prefix_limit = most_bytes, prefix_limit
        self.pools: dict[Hashable, Any] = {}
        self.dense: set[Any] = set()
        self.prefixes = PrefixCache(block_size, prefix_limit)
        self.prompt_tokens = self.cached_tokens = 0

    def usage(self, besides: object = None) -> Usage:
        """From any thread."""
        holders = [*self.pools.copy().values(), *self.dense.copy()]
        each = [holder.usage() for holder in holders if holder is not besides]
        return Usage(*map(sum, zip(*each, (0, 0, self.prefixes.bytes), strict=True)))

    def count_prompt(self, request: EngineRequest, cached: int) -> None:
        """Counts a prompt's prefix hits. A prefill after preemption isn't counted."""
        if request.cached_tokens is None:
            request.cached_tokens = cached
            self.prompt_tokens += request.length
            self.cached_tokens += cached

    def clear_prefixes(self) -> None:
        self.prefixes.clear()
        for pool in self.pools.values():
            pool.pages.clear()

    def free(self) -> None:
        """No runner may be open, although one that failed may have been left unclosed."""
        self.dense.clear()
        self.prefixes.clear()
        for pool in self.pools.values():
            pool.users.clear()
            pool.drop()

    def drop_unused(self, besides: object = None) -> None:
        for pool in self.pools.values():
            if pool is not besides and pool.size and not pool.users:
                pool.drop()


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclasses.dataclass(eq=False)
class PrefixBlock:
    """A node of a trie: `tokens`, after those of the blocks above. Only a full one has children."""

    tokens: tuple[int, ...]
    parent: "PrefixBlock | None"
    path_hash: int  # of all the tokens down to its last
    values: PyTree = None
    children: list["PrefixBlock"] = dataclasses.field(
        default_factory=list
    )  # sorted by their tokens

    @staticmethod
    def tokens_of(text: np.ndarray, index: int, size: int) -> tuple[int, ...]:
        return tuple(text[index * size :][:size].tolist())

    def walk(self, text: np.ndarray, size: int) -> tuple[int, list["PrefixBlock"]]:
        """How many tokens of `text` are below this root, and the path to them from the root."""
        length, path = 0, [self]
        while length == (len(path) - 1) * size:
            shared, child = path[-1].closest_child(self.tokens_of(text, len(path) - 1, size))
            if child is None or not shared:
                break
            length += shared
            path.append(child)
        return length, path

    def closest_child(self, tokens: tuple[int, ...]) -> tuple[int, "PrefixBlock | None"]:
        """How many of `tokens` the child that shares the most has, and that child."""
        place = self._place_for(tokens)
        if place < len(self.children) and self.children[place].tokens == tokens:
            return len(tokens), self.children[place]
        neighbours = self.children[max(place - 1, 0) : place + 1]
        shared = [
            (shared_length(np.array(one.tokens), np.array(tokens)), one) for one in neighbours
        ]
        return max(shared, key=lambda pair: pair[0], default=(0, None))

    def add_child(self, tokens: tuple[int, ...], values: PyTree) -> "PrefixBlock":
        child = PrefixBlock(tokens, self, hash((self.path_hash, tokens)), values)
        self.children.insert(self._place_for(tokens), child)
        return child

    def detach(self) -> None:
        assert self.parent is not None
        del self.parent.children[self.parent._place_for(self.tokens)]

    def _place_for(self, tokens: tuple[int, ...]) -> int:
        return bisect.bisect_left(self.children, tokens, key=lambda child: child.tokens)


class PrefixLimit:
    """How large a prefix cache may get.

    It wants `first_bytes`, and twice as much whenever an evicted block is asked for again, up to
    `ceiling`. If `is_fixed`, it may use all of that from the start, wherever there is room.
    """

    def __init__(self, first_bytes: int, ceiling: int, is_fixed: bool) -> None:
        self._wanted_bytes, self._ceiling = min(first_bytes, ceiling), ceiling
        self._wanted_blocks, self._is_fixed = _FIRST_BLOCKS, is_fixed
        self._evicted: collections.OrderedDict[int, None] = collections.OrderedDict()

    @property
    def most_bytes(self) -> int:
        return self._ceiling if self._is_fixed else self._wanted_bytes

    def wanted_blocks(self, block_bytes: int) -> int:
        return min(self._wanted_bytes // block_bytes, self._wanted_blocks)

    def is_exceeded(self, size: int, blocks: int) -> bool:
        return size > self.most_bytes or blocks > (
            math.inf if self._is_fixed else self._wanted_blocks
        )

    def notice_eviction(self, block: PrefixBlock, size: int) -> None:
        if len(block.tokens) == size:
            self._evicted[block.path_hash] = None
        if len(self._evicted) > _REMEMBERED_EVICTIONS:
            self._evicted.popitem(last=False)

    def notice_miss(
        self, path: list[PrefixBlock], text: np.ndarray, length: int, size: int
    ) -> None:
        """`path` is as from `PrefixBlock.walk`."""
        missed = PrefixBlock.tokens_of(text, length // size, size)
        if hash((path[length // size].path_hash, missed)) in self._evicted:
            self._evicted.clear()
            self._wanted_bytes = min(2 * self._wanted_bytes, self._ceiling)
            self._wanted_blocks *= 2


class PrefixCache:
    """For dense caches: copies of blocks of `block_size` slots. The least recently used go first.

    Texts are kept apart by a `space`, which stands for all else that their values depend on.
    """

    def __init__(self, block_size: int, limit: PrefixLimit) -> None:
        self.block_size, self._limit, self.bytes = block_size, limit, 0
        self._roots: dict[Hashable, PrefixBlock] = {}
        # Every block comes before its parent, so the oldest has no children.
        self._bytes_of: collections.OrderedDict[PrefixBlock, int] = collections.OrderedDict()

    def clear(self) -> None:
        for block in self._bytes_of:
            block.values = None  # blocks refer to each other, so this frees the arrays sooner
        self._roots, self._bytes_of, self.bytes = {}, collections.OrderedDict(), 0

    def find(self, space: Hashable, tokens: np.ndarray) -> tuple[int, list[Cache]]:
        """How many of `tokens` are cached, and the values of the blocks that hold them."""
        length, path = self._walk(space, tokens)
        self._limit.notice_miss(path, tokens, length, self.block_size)
        return length, [block.values for block in path[1:]]

    def keep(
        self, space: Hashable, tokens: np.ndarray, copy: Callable[[int], Cache], block_bytes: int
    ) -> None:
        """Adds what is new in `tokens`. `copy(start)` gives the values of the block from there."""
        (length, path), size = self._walk(space, tokens), self.block_size
        if length == len(tokens):
            return
        if length % size and len((partial := path.pop()).tokens) == length % size:
            self._remove(partial)  # the new block will hold all that it does
        for index in range(len(path) - 1, -(-len(tokens) // size)):
            if self._limit.is_exceeded((index + 1) * block_bytes, index + 1):
                break
            path.append(
                path[-1].add_child(PrefixBlock.tokens_of(tokens, index, size), copy(index * size))
            )
            self._bytes_of[path[-1]] = block_bytes
            self.bytes += block_bytes
            self._touch(path)
            while self._limit.is_exceeded(self.bytes, len(self._bytes_of)):
                self._limit.notice_eviction(oldest := next(iter(self._bytes_of)), size)
                self._remove(oldest)

    def _walk(self, space: Hashable, tokens: np.ndarray) -> tuple[int, list[PrefixBlock]]:
        root = self._roots.setdefault(space, PrefixBlock((), None, hash(space)))
        length, path = root.walk(tokens, self.block_size)
        self._touch(path)
        return length, path

    def _touch(self, path: list[PrefixBlock]) -> None:
        for block in reversed(path[1:]):
            self._bytes_of.move_to_end(block)

    def _remove(self, block: PrefixBlock) -> None:
        block.detach()
        self.bytes -= self._bytes_of.pop(block)
