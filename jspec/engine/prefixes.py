"""The cache of text that has been read, kept in blocks for later prompts that begin alike."""

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from jspec import _memory


@dataclasses.dataclass(eq=False)
class _Block:
    """The cache of `tokens`, after those of the blocks above. Only a full block has children."""

    tokens: np.ndarray
    values: Any
    parent: "_Block | None"
    children: list["_Block"] = dataclasses.field(default_factory=list)


def shared_length(first: np.ndarray, second: np.ndarray) -> int:
    length = min(len(first), len(second))
    differs = first[:length] != second[:length]
    return int(differs.argmax()) if differs.any() else length


class Prefixes:
    """A trie of blocks of `size` slots. Past `most_bytes`, the longest unused go first."""

    def __init__(self, size: int, most_bytes: int) -> None:
        self.size, self.most_bytes = size, most_bytes
        self._clear()

    def _clear(self) -> None:
        self._root = _Block(np.zeros(0, np.int32), None, None)
        # Every block comes before its parent, so the oldest has no children.
        self._by_age: collections.OrderedDict[_Block, None] = collections.OrderedDict()
        self._block_bytes, self._is_changing = 0, False

    @contextlib.contextmanager
    def _change(self) -> Iterator[None]:
        """One that Ctrl-C cuts short may leave the trie half linked, so the next drops it."""
        if self._is_changing:
            self._clear()
        self._is_changing = True
        yield
        self._is_changing = False

    @property
    def bytes(self) -> int:
        return len(self._by_age) * self._block_bytes

    def find(self, tokens: np.ndarray) -> tuple[int, list[Any]]:
        """How many of `tokens` are kept, and the blocks that hold them."""
        with self._change():
            length, blocks = self._walk(tokens)
            self._touch(blocks)
        return length, [block.values for block in blocks]

    def keep(self, tokens: np.ndarray, copy: Callable[[int], Any]) -> None:
        """Adds what is new in `tokens`. `copy(start)` gives the block from that slot on."""
        with self._change():
            self._add(tokens, copy)

    def _add(self, tokens: np.ndarray, copy: Callable[[int], Any]) -> None:
        length, blocks = self._walk(tokens)
        self._touch(blocks)
        if length == len(tokens):
            return
        chain = blocks[: length // self.size]
        if blocks[len(chain) :] and len(blocks[-1].tokens) == length % self.size:
            self._remove(blocks[-1])  # the new block will hold all that it does
        for start in range(len(chain) * self.size, len(tokens), self.size):
            if (len(chain) + 1) * self._block_bytes > self.most_bytes:
                break
            parent = chain[-1] if chain else self._root
            chain.append(_Block(tokens[start : start + self.size].copy(), copy(start), parent))
            parent.children.append(chain[-1])
            self._block_bytes = self._block_bytes or _memory.size_of(chain[-1].values)
            self._touch(chain)
            while self.bytes > self.most_bytes:
                self._remove(next(iter(self._by_age)))

    def _walk(self, tokens: np.ndarray) -> tuple[int, list[_Block]]:
        block, length, blocks = self._root, 0, list[_Block]()
        while block.children and length == len(blocks) * self.size:
            shared = [shared_length(child.tokens, tokens[length:]) for child in block.children]
            if not max(shared):
                break
            block = block.children[int(np.argmax(shared))]
            length += max(shared)
            blocks.append(block)
        return length, blocks

    def _touch(self, chain: list[_Block]) -> None:
        for block in reversed(chain):
            self._by_age[block] = None
            self._by_age.move_to_end(block)

    def _remove(self, block: _Block) -> None:
        assert block.parent is not None and not block.children
        block.parent.children.remove(block)
        del self._by_age[block]
