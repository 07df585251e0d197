"""From prompts to the loop's first state."""

import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec import noise
from jspec._internal import _checks, _fork, _memory, _mesh, _program
from jspec._internal._checks import Numbers
from jspec._internal._pytree import Pytree, put, static
from jspec.context import Context
from jspec.decode.state import Finish, State, first_reason, room
from jspec.drafters.protocol import (
    Drafter,
    Memory,
    Request,
    observer_of,
    require_drafter,
    require_memory_of,
    with_memory,
)
from jspec.models import passes
from jspec.models.observed import observed, unobserved
from jspec.models.protocol import Model, can_branch, require_model
from jspec.pallas.backends import resolve
from jspec.sampling import Sampling, per_row


class CheckedPrompts(Pytree):
    """Checked arguments, as `start` takes them."""

    capacity: int = static()  # the longest that a prompt and its output can get
    key: Array
    tokens: Array  # [B, L]
    mask: Array  # [B, L] which tokens are real
    budgets: Array
    sampling: Sampling
    eos_ids: Array  # [1 or B, E]


def init(
    key: Array,
    target: Model,
    prompts: Numbers,
    lengths: Numbers | None = None,
    *,
    max_new_tokens: int,
    attention_mask: Numbers | None = None,
    budgets: Numbers | None = None,
    drafter: Drafter | None = None,
    sampling: Sampling = Sampling(),
    eos_ids: Numbers | None = None,
    memory: Memory | None = None,
    backend: str = "auto",
) -> State:
    """Prefills the prompts, and returns the first `State`. Arguments are as in `generate`."""
    checked = check_prompts(
        key, target, prompts, lengths, attention_mask, max_new_tokens, budgets, sampling, eos_ids
    )
    if drafter is not None:
        require_drafter(drafter)
    return start(target, checked, drafter, memory, backend=resolve(backend))


def check_prompts(
    key: Array,
    target: Model,
    prompts: Numbers,
    lengths: Numbers | None,
    attention_mask: Numbers | None,
    max_new_tokens: int,
    budgets: Numbers | None,
    sampling: Sampling,
    eos_ids: Numbers | None,
) -> CheckedPrompts:
    _fork.require_threads()
    require_model("target", target)
    prompts = _checks.integers("prompts", prompts)
    if prompts.ndim != 2 or 0 in prompts.shape:
        raise ValueError(f"prompts must be [B, L] and not empty, got shape {prompts.shape}")
    mask = _real_tokens(prompts.shape, lengths, attention_mask)
    if (real := _checks.concrete(mask)) is not None:
        _checks.require("a prompt's length", real.sum(1), lambda n: n > 0, "at least 1, not empty")
        if limit := target.max_length:
            fits = f"at most the model's context of {limit} tokens"
            _checks.require("a prompt's length", real.sum(1), lambda n: n <= limit, fits)
        size = target.vocab_size
        known = f"token ids from 0 to {size - 1}"
        _checks.require("prompts", prompts, lambda ids: ~real | ((ids >= 0) & (ids < size)), known)

    most = _checks.count("max_new_tokens", max_new_tokens, 0)
    budgets = _checks.integers("budgets", most if budgets is None else budgets)
    _checks.require("budgets", budgets, lambda n: (n >= 0) & (n <= most), f"from 0 to {most}")
    if not isinstance(sampling, Sampling):
        raise TypeError(f"sampling must be a jspec.Sampling, got {type(sampling).__name__}")
    ends = _checks.integers("eos_ids", target.eos_ids if eos_ids is None else eos_ids)
    ends = ends if ends.ndim > 1 else ends.reshape(1, -1)
    if ends.ndim > 2 or len(ends) not in (1, len(prompts)):
        raise ValueError(f"eos_ids must be [E] or [{len(prompts)}, E], got shape {ends.shape}")
    if lengths is None and attention_mask is None:
        _require_unpadded(prompts, target.eos_ids)
    if eos_ids is not None:
        inside = f"below the vocabulary's size of {target.vocab_size}"
        _checks.require("eos_ids", ends, lambda ids: ids < target.vocab_size, inside)
    length = prompts.shape[1]
    capacity = max(length, min(length + most, target.max_length or length + most))
    key, budgets = noise.typed_key(key), budgets.clip(0, most)
    return CheckedPrompts(capacity, key, prompts, mask, budgets, sampling, ends)


def _require_unpadded(prompts: Array, eos_ids: tuple[int, ...]) -> None:
    """An end token is the only kind of padding that can be told without the tokenizer."""
    if (known := _checks.concrete(prompts)) is None or known.shape[1] < 2:
        return
    for token in eos_ids:
        if any((edge == token).all(1).any() for edge in (known[:, :2], known[:, -2:])):
            raise ValueError(
                f"a prompt starts or ends with a run of {token}, which may be padding or text: "
                "give lengths or attention_mask"
            )


def _real_tokens(
    shape: tuple[int, ...], lengths: Numbers | None, attention_mask: Numbers | None
) -> Array:
    if attention_mask is not None:
        if lengths is not None:
            raise ValueError("give lengths or attention_mask, not both")
        if np.shape(attention_mask) != shape:
            raise ValueError(f"attention_mask must be {shape}, got {np.shape(attention_mask)}")
        return _checks.as_array("attention_mask", attention_mask) != 0
    batch, length = shape
    lengths = _checks.integers("lengths", np.full(batch, length) if lengths is None else lengths)
    if lengths.shape != (batch,):
        raise ValueError(f"lengths must have shape ({batch},), got {lengths.shape}")
    _checks.require("lengths", lengths, lambda n: n <= length, f"at most L = {length}")
    return lengths[:, None] > np.arange(length, dtype=np.int32)[None]


def _cache_bytes(target: Model, capacity: int) -> int:
    """The bytes of one row's KV cache, extrapolated from small ones: it may exceed any limit."""

    def row_bytes(slots: int) -> int:
        return _memory.size_of(_program.shapes_of(lambda model: model.init_cache(1, slots), target))

    # A recurrent state doesn't grow with the slots. Each slot also has a token and a logprob.
    one, two = row_bytes(1), row_bytes(2)
    return one + capacity * (two - one + 8)


@_program.program(static_argnames=["backend"])
def start(
    target: Model, prompts: CheckedPrompts, drafter: Drafter | None, memory: Memory, *, backend: str
) -> State:
    target, drafter = _program.without_gradient((target, drafter))
    target = observed(target, observer_of(drafter))
    batch, length = prompts.tokens.shape
    nodes = 1 if drafter is None else drafter.nodes
    # There is room for a whole tree after the last token.
    capacity = passes.capacity_for(target, length, prompts.capacity + nodes)

    _memory.require_room(
        f"the weights and {batch} rows of {capacity} tokens",
        weights=_memory.size_of((unobserved(target), drafter)),
        cache=batch * _cache_bytes(target, capacity),
        mesh=_mesh.mesh_of(target),
        advice="lower the batch or max_new_tokens, or shorten the prompts",
    )

    # Real tokens move to the front, wherever the padding was.
    places = jnp.where(prompts.mask, prompts.mask.cumsum(1) - 1, -1)
    tokens = put(jnp.zeros((batch, capacity), jnp.int32), places, prompts.tokens)
    lengths = prompts.mask.sum(1, dtype=jnp.int32)
    invalid = (lengths == 0) | ((tokens < 0) | (tokens >= target.vocab_size)).any(1)
    lengths = jnp.maximum(lengths, 1)
    context = Context(
        keys=noise.row_keys(prompts.key, batch),
        tokens=_mesh.constrain(tokens, _mesh.mesh_of(target, tokens), [_mesh.DATA]),
        lengths=lengths,
        prompt_lengths=lengths,
        sampling=per_row(prompts.sampling, batch),
        eos_ids=jnp.broadcast_to(prompts.eos_ids, (batch, prompts.eos_ids.shape[1])),
    )
    budgets = _checks.per_row("budgets", prompts.budgets, batch)
    in_budget, in_context = room(target.max_length, context, budgets)
    finish = first_reason(
        (invalid, Finish.BAD_PROMPT),
        (in_budget <= 0, Finish.LENGTH),
        (in_context <= 0, Finish.CONTEXT),
    )

    # The last token stays out of the cache: it is the first tree's root.
    cache = passes.prefill(target, context.tokens[:, :length], lengths - 1, capacity, backend)
    state = State(context, budgets, finish, cache, None)
    if drafter is None:
        return state
    fresh = drafter.init(first_request(target, state, drafter, state.running, backend))
    if memory:
        require_memory_of(fresh, memory)
    return state.replace(drafter_state=with_memory(fresh, memory) if memory else fresh)


def first_request(
    target: Model, state: State, drafter: Drafter, rows: Array, backend: str
) -> Request:
    """For a drafter that is to start on the text of `rows` ([B])."""
    shape = target.vocab_size, drafter.nodes, can_branch(target)
    return Request(state.context, rows, *shape, wants_logits=False, backend=backend)
