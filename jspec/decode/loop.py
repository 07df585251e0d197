"""Whole generations as one compiled program."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks, _control, _mesh, _program
from jspec._internal._checks import Numbers
from jspec._internal._pytree import Pytree, take
from jspec._internal._types import Carry
from jspec.decode.commit import write_step
from jspec.decode.logprobs import TopLogprobs
from jspec.decode.start import CheckedPrompts, check_prompts, start
from jspec.decode.stepping import StepOptions, advance, check_options
from jspec.drafters.protocol import Drafter, Memory
from jspec.models.attention.kv_copies import is_own_decoder, with_kv_copies
from jspec.models.protocol import Model, with_bans
from jspec.processors import Processor, Processors
from jspec.rules import Rule
from jspec.sampling import Sampling


class Generation(Pytree):
    """The output of B rows. T is `max_new_tokens`.

    Attributes:
        tokens: [B, T] the new tokens, then `pad_id`.
        logprobs: [B, T] the target's log-probability of each, then 0.
        mask: [B, T] which of them are real.
        lengths: [B] how many; an end-of-text token counts.
        steps: [B] passes of the target that the row took part in.
        drafted: [B] drafts that were scored.
        accepted: [B] drafts that were emitted.
        finish: [B] a `Finish` for each row.
        memory: what the drafter has learned, for the next call's `memory`.
        top_logprobs: `tokens` and `logprobs`, [B, T, K] each, if they were asked for; then 0.
    """

    tokens: Array
    logprobs: Array
    mask: Array
    lengths: Array
    steps: Array
    drafted: Array
    accepted: Array
    finish: Array
    memory: Memory
    top_logprobs: TopLogprobs | None = None


def generate(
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
    pad_id: Numbers = 0,
    rule: Rule | None = None,
    processors: Processor | Iterable[Processor] = (),
    logprobs: str = "raw",
    top_logprobs: int = 0,
    memory: Memory | None = None,
    backend: str = "auto",
) -> Generation:
    """Generates from token ids. Pure: callable inside `jit`, `scan` and `vmap`.

    New weights, keys, sampling settings, lengths and budgets compile nothing. No gradient flows
    through the result.

    Args:
        key: [B] keys, or one that is folded with each row's index.
        target: the model.
        prompts: [B, L] token ids, padded on the right.
        lengths: [B] the prompts' lengths; L if neither this nor `attention_mask` is given.
        max_new_tokens: the output's static capacity.
        attention_mask: [B, L] non-zero at real tokens, for prompts that are padded on the left.
        budgets: a scalar or [B], to stop rows before `max_new_tokens`.
        drafter: one of `jspec.drafters`. None is plain decoding.
        sampling: temperature, filters and penalties.
        eos_ids: the tokens that end a row; the model's own by default. [B, E]
            gives each row its own, padded with -1.
        pad_id: fills `tokens` past a row's end.
        rule: one of `jspec.rules`. Under the default every drafter gives the same tokens.
        processors: functions that change the logits, in this order, after the penalties. See
            `jspec.processors.Processor`.
        logprobs: "raw" for the target's plain log-softmax; "tempered" for that of its logits
            divided by the temperature; "processed" after penalties, processors and filters too,
            which is what was sampled.
        top_logprobs: how many of the likeliest tokens to report at each place, with such logprobs.
        memory: an earlier `Generation.memory`, which carries `Recycle`'s table over.
        backend: as in `verify`.
    """
    checked = check_prompts(
        key, target, prompts, lengths, attention_mask, max_new_tokens, budgets, sampling, eos_ids
    )
    rule, options = check_options(target, drafter, rule, None, logprobs, top_logprobs, backend)
    pad_id, size = _checks.integers("pad_id", pad_id), int(max_new_tokens)
    chain = Processors.of(processors).checked(len(checked.tokens), target.vocab_size)
    arguments = target, checked, drafter, rule, with_bans(chain, target), memory, pad_id
    return _generate(*arguments, size=size, options=options)


@_program.program(static_argnames=["size", "options"])
def _generate(
    target: Model,
    prompts: CheckedPrompts,
    drafter: Drafter | None,
    rule: Rule,
    processors: Processors,
    memory: Memory,
    pad_id: Array,
    size: int,
    options: StepOptions,
) -> Generation:
    prompts, rule, memory = jax.lax.stop_gradient((prompts, rule, memory))
    if _mesh.mesh_of(target) and is_own_decoder(target):
        target, drafter = with_kv_copies((target, drafter))

    def one_step(carry: Carry) -> Carry:
        before, reported, counts = carry
        after, info = advance(target, before, drafter, rule, processors, options=options)
        new = info.logprobs, info.top_logprobs
        reported = write_step(reported, before.context.position, info.emitted, new)
        added = jnp.stack([before.running.astype(jnp.int32), info.drafted, info.accepted])
        return after, reported, counts + added

    batch = len(prompts.tokens)
    shape = batch, max(size, 1), options.top_logprobs
    no_top = TopLogprobs(jnp.zeros(shape, jnp.int32), jnp.zeros(shape, jnp.float32))
    nothing = jnp.zeros(shape[:2], jnp.float32), no_top if options.top_logprobs else None
    empty = nothing, jnp.zeros((3, batch), jnp.int32)
    state, reported, (steps, drafted, accepted) = _control.while_loop(
        lambda carry: carry[0].running.any(),
        one_step,
        (start(target, prompts, drafter, memory, backend=options.backend), *empty),
    )
    logprobs, top_logprobs = jax.tree.map(lambda leaf: leaf[:, :size], reported)
    context, place = state.context, jnp.arange(size)[None]
    mask = place < context.position[:, None]
    tokens = take(context.tokens, context.prompt_lengths[:, None] + place)
    return Generation(
        tokens=jnp.where(mask, tokens, pad_id),
        logprobs=logprobs,
        mask=mask,
        lengths=context.position,
        steps=steps,
        drafted=drafted,
        accepted=accepted,
        finish=state.finish,
        memory=state.memory,
        top_logprobs=top_logprobs,
    )
