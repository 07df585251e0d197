"""One speculative step: draft, score, verify, commit."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from jspec import _checks, _control, _mesh
from jspec._pytree import Pytree, put, take
from jspec.context import Context, penalize
from jspec.decode.state import Finish, State, first_reason, room
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import Drafter, Outcome, Request, require_drafter
from jspec.logits import Logits
from jspec.models import cache as caches
from jspec.models.protocol import Model, can_branch
from jspec.pallas.backends import resolve
from jspec.rules import Rule
from jspec.sampling import is_penalized
from jspec.tree import NO_TOKEN, Tree, first_true
from jspec.verification import Verdict, checked_rule, verify_rows


class StepInfo(Pytree):
    """What one step did. Rows that had already finished emit and draft nothing.

    Attributes:
        tokens: [B, D] the tokens emitted, then -1.
        logprobs: [B, D] their log-probabilities, then 0.
        emitted: [B] how many tokens.
        drafted: [B] how many drafts were scored.
        accepted: [B] how many of them were emitted.
        tree: [B, N] the drafts, likeliest first.
        sources: [B, N] which drafter of a `Combined` guessed each of them, or -1.
        verdict: the accepted path, before budgets and end-of-text cut it.
    """

    tokens: Array
    logprobs: Array
    emitted: Array
    drafted: Array
    accepted: Array
    tree: Tree
    sources: Array
    verdict: Verdict


@dataclasses.dataclass(frozen=True)
class Options:
    """The static settings of a step."""

    nodes: int
    backend: str
    logprobs: str


def step(
    target: Model,
    state: State,
    *,
    drafter: Drafter | None = None,
    rule: Rule | None = None,
    nodes: int | None = None,
    logprobs: str = "raw",
    backend: str = "auto",
) -> tuple[State, StepInfo]:
    """Advances every running row by at least one token, with one pass of the target.

    Args:
        target: the model given to `init`.
        state: from `init` or an earlier step. Donate it under `jit` to update the cache in place.
        drafter: the drafter given to `init`, or None for a plain step.
        rule: as in `generate`.
        nodes: scores only this many of the drafter's nodes, root included; 1 is a plain step.
        logprobs: as in `generate`.
        backend: as in `verify`.
    """
    rule, options = check_options(drafter, rule, nodes, logprobs, backend)
    return advance(target, state, drafter, rule, options=options)


def check_options(
    drafter: Drafter | None, rule: Rule | None, nodes: int | None, logprobs: str, backend: str
) -> tuple[Rule, Options]:
    if drafter is not None:
        require_drafter(drafter)
    rule = checked_rule(rule)
    if rule.needs_sampled_drafts and drafter is not None and not drafter.sampled:
        raise ValueError(
            f"{type(rule).__name__} would bias the output on picked drafts such as "
            f"{type(drafter).__name__}'s: use DraftModel(..., sampled=True) or the default rule"
        )
    if logprobs not in ("raw", "processed"):
        raise ValueError(f'logprobs must be "raw" or "processed", got {logprobs!r}')
    most = 1 if drafter is None else drafter.nodes
    nodes = most if nodes is None else _checks.count("nodes", nodes, 1, most)
    return rule, Options(nodes, resolve(backend), logprobs)


@functools.partial(jax.jit, static_argnames="options")
@_mesh.partitioned
def advance(
    target: Model, state: State, drafter: Drafter | None, rule: Rule, options: Options
) -> tuple[State, StepInfo]:
    target, drafter = jax.lax.stop_gradient((target, drafter))
    drafter = drafter if options.nodes > 1 else None
    context, drafter_state = state.context, state.drafter_state
    branching = can_branch(target)
    depth = 0 if drafter is None else min(drafter.depth, options.nodes - 1)
    request = Request(
        context=context,
        active=state.running,
        vocab_size=target.vocab_size,
        nodes=options.nodes if branching else depth + 1,
        branching=branching,
        wants_logits=rule.reads_draft_logits,
        backend=options.backend,
    )

    draft = Draft._start(context.last_token, depth)
    if drafter is not None:
        drafter_state, draft = drafter.propose(drafter_state, request, draft)
    tree, origins = draft._best(request.nodes, branching)
    tree = tree.sanitized(target.vocab_size)

    root = context.lengths - 1
    inputs = caches.tree_inputs(tree, root, context.tokens.shape[1])
    scores = caches.score(target, inputs, state.cache)
    paths = jnp.where(tree.mask(), tree.tokens[:, None], NO_TOKEN)[..., 1:]
    logits = Logits(penalize(scores.logits, context, paths), context.sampling, options.backend)

    draft_logits = draft._logits_at(origins)
    if draft_logits is None and rule.needs_sampled_drafts:
        draft_logits = jnp.full_like(logits.values, jnp.nan)  # the rule then samples from p
    drafts = None if draft_logits is None else logits.replace(values=draft_logits)
    verdict = verify_rows(context.keys, context.position, tree, logits, drafts, rule)

    cache = scores.cache
    if branching and tree.size > 2:
        cache = caches.move(cache, root[:, None] + jnp.maximum(verdict.indices[:, 1:], 0), root + 1)
    if drafter is not None:
        outcome = Outcome(request, tree, origins, scores.logits, verdict)
        drafter_state = drafter.update(drafter_state, outcome)

    emitted, finish = _cut(target, state, verdict)
    kept = jnp.arange(tree.longest_path)[None] < emitted[:, None]
    info = StepInfo(
        tokens=jnp.where(kept, verdict.tokens, NO_TOKEN),
        logprobs=jnp.where(kept, _logprobs(verdict, scores.logits, logits, options), 0.0),
        emitted=emitted,
        drafted=jnp.where(state.running, (tree.parents >= 0).sum(1, dtype=jnp.int32), 0),
        accepted=jnp.minimum(verdict.num_accepted, emitted),
        tree=tree,
        sources=jnp.where(tree.parents >= 0, take(draft.sources, origins), -1),
        verdict=verdict,
    )
    return State(_append(context, info), state.budgets, finish, cache, drafter_state), info


def _cut(target: Model, state: State, verdict: Verdict) -> tuple[Array, Array]:
    """How many of the verdict's tokens each row emits, and why it then stops."""
    in_budget, in_context = room(target, state.context, state.budgets)
    tokens = verdict.tokens
    is_end = (tokens[..., None] == state.context.eos_ids[:, None]).any(-1) & (tokens >= 0)
    until_end = jnp.where(is_end.any(1), first_true(is_end) + 1, tokens.shape[1] + 1)
    offered = (tokens >= 0).sum(1, dtype=jnp.int32)
    emitted = jnp.stack([offered, until_end, in_budget, in_context]).min(0)
    finish = first_reason(
        (emitted == until_end, Finish.EOS),
        (emitted == in_budget, Finish.LENGTH),
        (emitted == in_context, Finish.CONTEXT),
        (~verdict.ok, Finish.BAD_LOGITS),
    )
    return jnp.where(state.running, emitted, 0), jnp.where(state.running, finish, state.finish)


def _append(context: Context, info: StepInfo) -> Context:
    tokens = write_step(context.tokens, context.lengths, info, info.tokens)
    return context.replace(tokens=tokens, lengths=context.lengths + info.emitted)


def write_step(buffer: Array, start: Array, info: StepInfo, values: Array) -> Array:
    """Writes the [B, D] `values` of a step's emitted tokens into `buffer`, from `start` on."""
    places = start[:, None] + jnp.arange(values.shape[1])[None]
    return put(buffer, jnp.where(info.tokens >= 0, places, -1), values)


def _logprobs(verdict: Verdict, raw: Array, penalized: Logits, options: Options) -> Array:
    path, tokens = verdict.indices, verdict.tokens
    if options.logprobs == "processed":
        return penalized.log_prob(penalized.softmax(path), path, tokens)

    def before_penalties() -> Any:
        logits = penalized.replace(values=raw)
        return logits.normalizer(path).log_prob(logits.at(path, tokens))

    changed = is_penalized(penalized.sampling).any()
    return _control.cond(changed, before_penalties, lambda: verdict.logprobs)
