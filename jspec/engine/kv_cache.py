"""Who holds how much of the KV cache, and the prefix cache. This is bookkeeping, with no arrays."""

import bisect
import collections
import dataclasses
import math
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

_FIRST_BLOCKS = 512  # for a tiny model, whose arrays cost more than their bytes
_REMEMBERED_EVICTIONS = 2**12


class Allotment(NamedTuple):
    bytes: int = 0
    tokens: int = 0


class KVCache:
    """
    Attributes:
        prompt_tokens: in the prompts that have been prefilled.
        cached_tokens: those of them that were not read again.
    """

    def __init__(self, prefixes: "PrefixCache") -> None:
        self.prefixes, self.prompt_tokens, self.cached_tokens = prefixes, 0, 0
        self._allotments: dict[object, Allotment] = {}

    def allot(self, holder: object, allotment: Allotment) -> None:
        self._allotments[holder] = allotment

    def free(self, holder: object) -> None:
        self._allotments.pop(holder, None)

    def allotted(self, besides: object = None) -> Allotment:
        others = [own for holder, own in list(self._allotments.items()) if holder is not besides]
        return Allotment(*map(sum, zip(*others, strict=True)))


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


@dataclasses.dataclass(eq=False)
class _Block:
    """The KV cache of `tokens`, after those of the blocks above. Only a full one has children."""

    tokens: tuple[int, ...]
    parent: "_Block | None"
    path_hash: int  # of all the tokens down to its last
    values: Any = None
    bytes: int = 0
    children: list["_Block"] = dataclasses.field(default_factory=list)  # sorted by their tokens

    def place_for(self, tokens: tuple[int, ...]) -> int:
        return bisect.bisect_left(self.children, tokens, key=lambda child: child.tokens)

    def closest_child(self, tokens: tuple[int, ...]) -> tuple[int, "_Block | None"]:
        """The one that shares the most with `tokens`, and how many it shares."""
        place = self.place_for(tokens)
        neighbours = self.children[max(place - 1, 0) : place + 1]
        shared = [
            (shared_length(np.array(one.tokens), np.array(tokens)), one) for one in neighbours
        ]
        return max(shared, key=lambda pair: pair[0], default=(0, None))


class PrefixCache:
    """A trie of blocks of `block_size` tokens. Past `most_bytes`, the least recently used go.

    Texts are kept apart by a `space`, which stands for all else that their values depend on.

    Args:
        ceiling: if given, `most_bytes` is only a start. It doubles, up to this, whenever a block
            that was evicted turns out to be wanted again.
    """

    def __init__(self, block_size: int, most_bytes: int, ceiling: int | None = None) -> None:
        self.block_size, self.most_bytes, self._ceiling = block_size, most_bytes, ceiling
        self._most_blocks = math.inf if ceiling is None else _FIRST_BLOCKS
        self.clear()

    def clear(self) -> None:
        self._roots: dict[Hashable, _Block] = {}
        # Every block comes before its parent, so the oldest has no children.
        self._by_age: collections.OrderedDict[_Block, None] = collections.OrderedDict()
        self._evicted: collections.OrderedDict[int, None] = collections.OrderedDict()
        self.bytes = 0

    def find(self, space: Hashable, tokens: np.ndarray) -> tuple[int, list[Any]]:
        """How many of `tokens` are cached, and the values of the blocks that hold them."""
        length, path = self._walk(space, tokens)
        whole = path[: length // self.block_size + 1]
        missed = self._tokens_of(tokens, len(whole) - 1)
        if self._ceiling and hash((whole[-1].path_hash, missed)) in self._evicted:
            self._evicted.clear()
            self.most_bytes = max(min(2 * self.most_bytes, self._ceiling), self.most_bytes)
            self._most_blocks *= 2
        return length, [block.values for block in path[1:]]

    def keep(
        self, space: Hashable, tokens: np.ndarray, copy: Callable[[int], Any], block_bytes: int
    ) -> None:
        """Adds what is new in `tokens`. `copy(start)` gives the values of the block from there."""
        length, path = self._walk(space, tokens)
        if length == len(tokens):
            return
        if length % self.block_size:
            partial = path.pop()
            if len(partial.tokens) == length % self.block_size:
                self._remove(partial)  # the new block will hold all that it does
        wanted = -(-len(tokens) // self.block_size)
        for index in range(len(path) - 1, int(min(wanted, self.most_bytes // block_bytes))):
            parent, own = path[-1], self._tokens_of(tokens, index)
            values = copy(index * self.block_size)
            path.append(_Block(own, parent, hash((parent.path_hash, own)), values, block_bytes))
            parent.children.insert(parent.place_for(own), path[-1])
            self.bytes += block_bytes
            self._touch(path)
            self._evict(keeping=len(path))

    def _walk(self, space: Hashable, tokens: np.ndarray) -> tuple[int, list[_Block]]:
        """The path begins with the root."""
        if space not in self._roots:
            self._roots[space] = _Block((), None, hash(space))
        length, path = 0, [self._roots[space]]
        while length == (len(path) - 1) * self.block_size:
            shared, child = path[-1].closest_child(self._tokens_of(tokens, len(path) - 1))
            if child is None or not shared:
                break
            length += shared
            path.append(child)
        self._touch(path)
        return length, path

    def _tokens_of(self, tokens: np.ndarray, block: int) -> tuple[int, ...]:
        return tuple(tokens[block * self.block_size :][: self.block_size].tolist())

    def _touch(self, path: list[_Block]) -> None:
        for block in reversed(path[1:]):
            self._by_age[block] = None
            self._by_age.move_to_end(block)

    def _evict(self, keeping: int) -> None:
        while self.bytes > self.most_bytes or len(self._by_age) > max(self._most_blocks, keeping):
            self._remove(oldest := next(iter(self._by_age)))
            if len(oldest.tokens) == self.block_size:
                self._evicted[oldest.path_hash] = None
            if len(self._evicted) > _REMEMBERED_EVICTIONS:
                self._evicted.popitem(last=False)

    def _remove(self, block: _Block) -> None:
        assert block.parent is not None and not block.children
        del block.parent.children[block.parent.place_for(block.tokens)]
        del self._by_age[block]
        self.bytes -= block.bytes
