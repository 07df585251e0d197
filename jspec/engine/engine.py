"""What an `LLM` keeps from call to call."""

import dataclasses
import threading
import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import jax

from jspec import _device, _memory
from jspec.drafters.combined import members
from jspec.drafters.network_drafter import NetworkDrafter
from jspec.drafters.protocol import Drafter, Memory
from jspec.engine.compiler import Compiler, Program
from jspec.engine.prefixes import Prefixes
from jspec.engine.speculation import Speculation
from jspec.engine.tuner import Tuner
from jspec.models.cache import has_only_slots
from jspec.models.protocol import Model, can_branch, has_low_precision

T = TypeVar("T")

_LEAST_PREFIX_BYTES = 2**28


@dataclasses.dataclass
class Engine:
    target: Model
    speculation: Speculation | None
    compiler: Compiler
    batch_size: int
    backend: str
    tune: bool
    prefix_bytes: int
    memory: Memory = ()  # what the drafter has learned
    quantized: Drafter | None = None  # the drafter to use where drafts can't change a token
    tuner: Tuner = dataclasses.field(init=False)
    programs: dict[Any, dict[Any, Program]] = dataclasses.field(default_factory=dict)  # by kind
    lock: Any = dataclasses.field(default_factory=threading.RLock)  # over all of this
    _prefixes: Prefixes | None = None
    _weights_read: "Snapshot | None" = None

    def __post_init__(self) -> None:
        drafters = members(self.speculation.drafter if self.speculation else None)
        self.tuner = Tuner(any(isinstance(drafter, NetworkDrafter) for drafter in drafters))

    @property
    def remembers(self) -> bool:
        """In 16 bits the shape of a pass can flip a near tie, so repeatable calls start alike."""
        return self.tune or not has_low_precision(self.target)

    def in_turn(self, work: Iterator[T]) -> Iterator[T]:
        """`work`, a piece at a time, between the pieces of other threads' work."""
        while True:
            with self.lock:
                try:
                    piece = next(work)
                except StopIteration:
                    return
                except KeyboardInterrupt:
                    self.compiler.cancel_queued()
                    raise
            yield piece

    def prefixes(self, model: Model) -> Prefixes | None:
        """Those that were read with the present weights of `model`: the target, and any head."""
        if not (self.prefix_bytes and can_branch(model) and has_only_slots(model)):
            return None
        if not (self.remembers and self._weights_read and self._weights_read.is_of(model)):
            self._prefixes = Prefixes(_device.plan().prefix_block, self.prefix_bytes)
            self._weights_read = Snapshot(model)
        return self._prefixes

    def drop_prefixes(self) -> None:
        self._prefixes, self._weights_read = None, None


class Snapshot:
    """Recognises weights that an optimiser may replace in place, without keeping them alive."""

    def __init__(self, model: Any) -> None:
        leaves, structure = jax.tree.flatten(model)
        self._structure: object = structure
        self._leaves = [weakref.ref(x) if isinstance(x, jax.Array) else x for x in leaves]

    def is_of(self, model: Any) -> bool:
        def same(old: Any, new: Any) -> bool:
            if isinstance(old, weakref.ref):
                return old() is new
            return old is new and not hasattr(new, "__setitem__")  # NumPy's can change inside

        leaves, structure = jax.tree.flatten(model)
        return self._structure == structure and all(map(same, self._leaves, leaves))


def default_prefix_bytes(target: Model) -> int:
    """A quarter of the weights' size or 256 MiB, within a tenth of the device's memory."""
    wanted = max(_memory.size_of(target) // 4, _LEAST_PREFIX_BYTES)
    return int(min(wanted, _memory.device_bytes() / 10))
