"""The device that the program being traced will run on, and how each op is done there."""

import dataclasses
import re
from typing import Any

import jax

# An abstract device has a name but no compute capability.
_MAJOR_VERSIONS = {
    10: ("B100", "B200", "B300"),
    9: ("H100", "H200", "H800", "H20"),
    8: ("A100", "A800", "A10", "A30", "A40", "A6000", "L4", "RTX 30", "RTX 40"),
}


@dataclasses.dataclass(frozen=True)
class DevicePlan:
    """Sizes and methods that suit one kind of device. Any plan is right on any device.

    Whether an op runs as a kernel is for `jspec.pallas.backends` to say.
    """

    # Products
    weights_left: bool  # a CPU streams a left operand without repacking it
    packs_weights: bool  # for jspec's CPU kernels, in an `LLM`
    rounds_float32: bool  # unless a product asks for the highest precision
    # Loops and launches
    cheap_loops: bool  # if not, a `while_loop` syncs with the host
    launch_bound: bool  # whether kernel launches dominate a small model's step
    threshold_bits: int  # of a top-k or top-p cut that one sweep decides
    writes_slices: bool  # to the cache; on a TPU they would change its layout, unlike a scatter
    wide_cache: bool  # float32 always; a CPU would widen all of a 16-bit one to write to it
    plain_seconds: float  # of decoding before a drafter is compiled, which slows a CPU's steps
    # Sizes
    slot_multiple: int  # of a cache's capacity
    prefill_chunk: int  # tokens, in `jspec.generate` and a draft model's prefill
    page_size: int  # slots; the attention kernels take one at a time
    pass_tokens: int  # in an `LLM`'s pass; see `engine/pass_size.py` for what changes it
    pays_for_padding: bool  # if not, a pass costs the same however few of its tokens are live
    free_tokens: int  # roughly how many a pass can score for the price of one
    single_lane: bool  # whether a pass of one token is much cheaper than one of two
    history_tokens: int  # of a prompt's earlier outputs, which each of its rows searches
    # Defaults
    weight_dtype: str | None  # None is the checkpoint's own
    batch_size: int
    draft_width: int
    self_draft_width: int
    # Passes over whole texts
    text_block: int  # queries and keys that attention takes at a time
    logit_rows: int  # tokens whose logits a device holds at a time
    schedules_for_memory: bool  # whether XLA puts off what `jax.checkpoint` computes again
    # Training a head
    keeps_states: (
        bool  # the target's, on disk; an accelerator computes them sooner than it reads them
    )
    head_depth: int  # the drafts in a row that it learns
    head_mlp_widths: int  # in hidden sizes; with little arithmetic, a narrow one learns sooner
    head_batch: int  # texts in a step


CPU = DevicePlan(
    weights_left=True,
    packs_weights=True,
    rounds_float32=False,
    cheap_loops=True,
    launch_bound=False,
    threshold_bits=1,
    writes_slices=True,
    wide_cache=True,
    plain_seconds=10.0,  # about twice what compiling takes on two cores
    slot_multiple=1,
    prefill_chunk=64,  # longer chunks only add padding, and 48 tokens cost AVX-512 as much
    page_size=64,
    pass_tokens=64,
    pays_for_padding=True,
    free_tokens=8,
    single_lane=True,
    history_tokens=2048,
    weight_dtype="float32",
    batch_size=8,
    draft_width=4,
    self_draft_width=2,
    text_block=256,
    logit_rows=512,
    schedules_for_memory=False,
    keeps_states=True,
    head_depth=2,
    head_mlp_widths=1,
    head_batch=4,
)
ACCELERATOR = DevicePlan(
    weights_left=False,
    packs_weights=False,
    rounds_float32=True,
    cheap_loops=False,
    launch_bound=True,
    threshold_bits=4,
    writes_slices=False,
    wide_cache=False,
    plain_seconds=1.0,
    slot_multiple=128,
    prefill_chunk=512,
    page_size=64,
    pass_tokens=256,
    pays_for_padding=False,
    free_tokens=128,
    single_lane=False,
    history_tokens=16_384,
    weight_dtype=None,
    batch_size=64,
    draft_width=8,
    self_draft_width=8,
    text_block=512,
    logit_rows=1024,
    schedules_for_memory=True,
    keeps_states=False,
    head_depth=5,
    head_mlp_widths=3,
    head_batch=8,
)


def plan() -> DevicePlan:
    return CPU if is_cpu() else ACCELERATOR


def current() -> Any:
    """The abstract mesh's device when lowering ahead of time, else JAX's default device."""
    chosen = jax.sharding.get_abstract_mesh().abstract_device or jax.default_device.value
    return jax.local_devices(backend=chosen)[0] if isinstance(chosen, str | None) else chosen


def attached() -> jax.Device | None:
    """A device like the current one that can run programs now; None when compiling ahead."""
    device = current()
    if isinstance(device, jax.Device):
        return device
    return next((one for one in jax.local_devices() if one.device_kind == device.device_kind), None)


def is_cpu() -> bool:
    return current().platform == "cpu"


def tpu_generation() -> int:
    """As in "TPU v5 lite" or "TPU7x", and 0 for any other device."""
    found = re.match(r"TPU ?v?(\d+)", current().device_kind)
    return int(found[1]) if found else 0


def cuda_major() -> int:
    """The major compute capability of an NVIDIA GPU, and 0 for any other device."""
    device = current()
    if "NVIDIA" not in device.device_kind:
        return 0
    if capability := getattr(device, "compute_capability", None):
        return int(str(capability).split(".")[0])
    for major, names in _MAJOR_VERSIONS.items():
        if any(name in device.device_kind for name in names):
            return major
    return 0
