"""How much memory the KV cache takes."""

import bisect
import math
from typing import NamedTuple

import jax

from jspec._internal import _device, _memory, _mesh
from jspec._internal._types import PyTree
from jspec.engine.compile import Compiler
from jspec.engine.kv.pool import PoolSize, allocate
from jspec.engine.kv.prefixes import PrefixLimit
from jspec.engine.layout import EngineLayout, engine_model, usual_drafter
from jspec.engine.models import Models
from jspec.engine.request import power_of_two
from jspec.engine.scheduler import PREFILL_PASSES
from jspec.models.weights import packing

_SHARE_OF_FREE_MEMORY = 0.8
_SHARE_IF_TAKEN_AT_ONCE = 0.1  # of a CPU's memory, where it can't be left untouched
_LEAST_PREFIX_BYTES = 2**28


def prefix_limit(weights: PyTree, most_bytes: int | None) -> PrefixLimit:
    first = max(_memory.size_of(weights) // 4, _LEAST_PREFIX_BYTES)
    if most_bytes is not None:
        return PrefixLimit(first, most_bytes, is_fixed=True)
    return PrefixLimit(first, int(min(_memory.device_bytes() / 10, 2**63)), is_fixed=False)


class Footprint(NamedTuple):
    """What one device holds.

    Attributes:
        weights: bytes.
        rows: the bytes that don't depend on the number of pages.
        page_share: of each page's bytes.
    """

    weights: int
    rows: int
    page_share: float = 1.0

    def free_bytes(self) -> float:
        """For pages, over all the devices that split them."""
        # What else is on the device may be a trainer's. Processes must agree, so they can't ask.
        in_use = _memory.bytes_in_use() if jax.process_count() == 1 else 0
        return (_memory.device_bytes() - max(self.weights, in_use) - self.rows) / self.page_share


def footprint_of(layout: EngineLayout, models: Models, compiler: Compiler) -> Footprint:
    """On a mesh, by the shardings that XLA gives a pool of one page."""
    model, drafter = engine_model(models), usual_drafter(models)
    weights = models.target, drafter
    if _mesh.mesh_of(weights) is None or _device.is_cpu():  # CPU devices share one memory
        in_rows = layout.rows * layout.state_bytes + layout.draft_bytes
        return Footprint(_memory.size_of(weights), in_rows)
    size = PoolSize((1,) * len(layout.page_bytes), is_lazy=False)
    program = compiler.precompile(allocate, model, drafter, layout=layout, size=size)
    cache, draft_pages, _, rows, route_pages = program.results
    on_a_device, pages = _memory.size_on_a_device, (cache.pages, draft_pages, route_pages)
    page_share = on_a_device(pages) / _memory.size_of(pages) if sum(layout.page_bytes) else 1.0
    in_rows = on_a_device((cache.states, rows)) + layout.draft_bytes
    return Footprint(on_a_device(weights), in_rows, page_share)


def usual_bytes(layout: EngineLayout, weights: PyTree, free_bytes: float) -> float:
    """The bound on the pool if the user gives none."""
    most = _SHARE_OF_FREE_MEMORY * free_bytes
    if layout.scorer.chunk_alone:  # a dense model's pass gathers as much again
        most /= 2
    if _device.is_cpu() and not _is_lazy(weights):
        one_row = layout.table_width * sum(layout.page_bytes)
        most = min(most, max(_SHARE_IF_TAKEN_AT_ONCE * _memory.device_bytes(), 2 * one_row))
    # Rounded up, since free memory varies from run to run, and each size has its own programs.
    return most + -most % (power_of_two(int(most)) / 32) if 0 < most < math.inf else most


def stated_bytes(layout: EngineLayout, kv_cache_bytes: int) -> int:
    """What the user's bound leaves for the pool."""
    if kv_cache_bytes <= layout.draft_bytes:
        raise ValueError(
            f"the draft model's cache alone takes {layout.draft_bytes:,} bytes for {layout.rows} "
            "rows: raise kv_cache_bytes, or lower batch_size or the drafter's window"
        )
    return kv_cache_bytes - layout.draft_bytes


def pool_size(
    layout: EngineLayout, weights: PyTree, limit: PrefixLimit, most_bytes: float
) -> PoolSize:
    """As much as its rows and the prefix cache could ever use, within `most_bytes`."""
    page_bytes = max(sum(layout.page_bytes), 1)
    most_windowed = _windowed_pages(layout, most_bytes)

    def pages_at(size: int) -> tuple[int, ...]:
        return (size, min(size, most_windowed))[: len(layout.page_bytes)]

    wanted = 2 + layout.rows * layout.table_width + limit.most_blocks(page_bytes)
    fitting = bisect.bisect_right(
        range(wanted + 1), most_bytes, key=lambda size: bytes_of(layout, pages_at(size))
    )
    return PoolSize(pages_at(max(fitting - 1, 1)), _is_lazy(weights))


def bytes_of(layout: EngineLayout, pages: tuple[int, ...]) -> int:
    return sum(count * size for count, size in zip(pages, layout.page_bytes, strict=True))


def _windowed_pages(layout: EngineLayout, most_bytes: float) -> int:
    """A window for each row and as many for the prefix cache, within half of the memory."""
    scorer = layout.scorer
    if not scorer.window:
        return 0
    in_a_row = -(-(scorer.window + layout.most_emitted + layout.overhang) // scorer.page_size) + 2
    in_a_prefill = -(-PREFILL_PASSES * scorer.pass_tokens // scorer.page_size) + 1
    wanted: float = 2 * (layout.rows * in_a_row + in_a_prefill)
    if layout.page_bytes[0]:
        wanted = min(wanted, most_bytes / 2 / layout.page_bytes[1])
    return max(int(wanted), in_a_row + in_a_prefill)


def _is_lazy(weights: PyTree) -> bool:
    return packing.has_kernels() and _mesh.mesh_of(weights) is None
