"""How many tokens a pass has. That follows from the device and the model, never from the job."""

from jspec._internal import _device, _mesh
from jspec.encoded import flatten, is_encoded
from jspec.models.protocol import Model, has_low_precision
from jspec.models.weights import packing

_TOKENS_A_ROW = 4  # with fewer rows there is less to fill a pass with
_ONE_SIZE_ON_A_CPU = 16  # which XLA scores for little more than the price of one


def usual_pass_tokens(target: Model, batch_size: int) -> int:
    """About what the device scores for the price of one token."""
    plan = _device.plan()
    if plan.pays_for_padding:
        is_padded = has_low_precision(target) and not packing.is_packed(target)
        return _ONE_SIZE_ON_A_CPU if is_padded else plan.pass_tokens
    tokens = plan.pass_tokens
    if any(map(is_encoded, flatten(target)[0])):  # narrow weights are read sooner
        tokens //= 2
    if getattr(getattr(target, "config", None), "routing", None):  # a token uses few of them
        tokens *= 2
    tokens *= _mesh.shards(_mesh.mesh_of(target), _mesh.DATA)
    return min(tokens, max(_TOKENS_A_ROW * batch_size, plan.pass_tokens // 2))


def pass_sizes(target: Model, tokens: int) -> tuple[int, ...]:
    """Smaller passes too, if padding costs time and their rounding is slight."""
    has_one_size = packing.is_packed(target) or has_low_precision(target)
    return (
        powers_of_four(tokens)
        if _device.plan().pays_for_padding and not has_one_size
        else (tokens,)
    )


def powers_of_four(most: int) -> tuple[int, ...]:
    """Those below `most`, and `most` itself."""
    return *(4**n for n in range(most.bit_length()) if 4**n < most), most
