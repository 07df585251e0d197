"""The trie in which the prefix cache finds pages by their text, and its limit. No arrays here."""

import bisect
import collections
import dataclasses

import numpy as np

from jspec._internal._types import PyTree

_FIRST_BLOCKS = 512  # for a tiny model, whose bookkeeping costs more than its bytes
_REMEMBERED_EVICTIONS = 2**12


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
    children: list["PrefixBlock"] = dataclasses.field(default_factory=list)  # in order of tokens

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
        place = self.place_for(tokens)
        if place < len(self.children) and self.children[place].tokens == tokens:
            return len(tokens), self.children[place]
        neighbours = self.children[max(place - 1, 0) : place + 1]
        shared = [
            (shared_length(np.array(one.tokens), np.array(tokens)), one) for one in neighbours
        ]
        return max(shared, key=lambda pair: pair[0], default=(0, None))

    def add_child(self, tokens: tuple[int, ...], values: PyTree) -> "PrefixBlock":
        child = PrefixBlock(tokens, self, hash((self.path_hash, tokens)), values)
        self.children.insert(self.place_for(tokens), child)
        return child

    def detach(self) -> None:
        assert self.parent is not None
        del self.parent.children[self.parent.place_for(self.tokens)]

    def place_for(self, tokens: tuple[int, ...]) -> int:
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

    def most_blocks(self, block_bytes: int) -> int:
        return self._ceiling // block_bytes if self._is_fixed else self.wanted_blocks(block_bytes)

    def is_exceeded(self, size: int, blocks: int) -> bool:
        return size > self.most_bytes or (blocks > self._wanted_blocks and not self._is_fixed)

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
