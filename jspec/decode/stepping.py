"""One speculative step: draft, score, verify, commit."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks, _program
from jspec._internal._pytree import Pytree
from jspec.context import Context
from jspec.decode import commit
from jspec.decode import logprobs as reported
from jspec.decode.logprobs import TopLogprobs
from jspec.decode.proposal import Proposal
from jspec.decode.state import State
from jspec.drafters.calibration import Calibration
from jspec.drafters.draft import Draft
from jspec.drafters.protocol import (
    Drafter,
    Outcome,
    Prices,
    Request,
    observer_of,
    reads_cache,
    require_drafter,
)
from jspec.logits import Logits
from jspec.models import passes
from jspec.models.attention.cache import Path, keep_path
from jspec.models.observed import notes_in, observed, own_cache, unobserved
from jspec.models.protocol import Model, can_branch, with_bans
from jspec.pallas.backends import resolve
from jspec.processors import Processor, Processors
from jspec.rules import Rule
from jspec.tree import MAX_NODES, NO_TOKEN, Tree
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
        top_logprobs: [B, D, K] if they were asked for. Past `emitted` they mean nothing.
    """

    tokens: Array
    logprobs: Array
    emitted: Array
    drafted: Array
    accepted: Array
    tree: Tree
    sources: Array
    verdict: Verdict
    top_logprobs: TopLogprobs | None = None


@dataclasses.dataclass(frozen=True)
class StepOptions:
    """The static settings of a step."""

    nodes: int
    backend: str
    logprobs: str
    top_logprobs: int = 0
    depth: int = MAX_NODES  # the most drafts on one path


def step(
    target: Model,
    state: State,
    *,
    drafter: Drafter | None = None,
    rule: Rule | None = None,
    nodes: int | None = None,
    processors: Processor | Iterable[Processor] = (),
    logprobs: str = "raw",
    top_logprobs: int = 0,
    backend: str = "auto",
) -> tuple[State, StepInfo]:
    """Advances every running row by at least one token, with one pass of the target.

    Args:
        target: the model given to `init`.
        state: from `init` or an earlier step. Donate it under `jit` to update the cache in place.
        drafter: the drafter given to `init`, or None for a plain step. A `DraftHead` must see
            every step, so give it with `nodes=1` instead.
        rule: as in `generate`.
        nodes: scores only this many of the drafter's nodes, root included; 1 is a plain step.
        processors: as in `generate`.
        logprobs: as in `generate`.
        top_logprobs: as in `generate`.
        backend: as in `verify`.
    """
    rule, options = check_options(target, drafter, rule, nodes, logprobs, top_logprobs, backend)
    chain = Processors.of(processors).checked(len(state.finish), target.vocab_size)
    return advance(target, state, drafter, rule, with_bans(chain, target), options=options)


def check_options(
    target: Model,
    drafter: Drafter | None,
    rule: Rule | None,
    nodes: int | None,
    logprobs: str,
    top_logprobs: int,
    backend: str,
) -> tuple[Rule, StepOptions]:
    if drafter is not None:
        require_drafter(drafter)
    rule = checked_rule(rule)
    if rule.needs_sampled_drafts and drafter is not None and not drafter.sampled:
        raise ValueError(
            f"{type(rule).__name__} would bias the output on picked drafts such as "
            f"{type(drafter).__name__}'s: use DraftModel(..., sampled=True) or the default rule"
        )
    if logprobs not in reported.KINDS:
        raise ValueError(f'logprobs must be "raw", "tempered" or "processed", got {logprobs!r}')
    top_logprobs = _checks.count("top_logprobs", top_logprobs, 0, target.vocab_size)
    most = 1 if drafter is None else drafter.nodes
    nodes = most if nodes is None else _checks.count("nodes", nodes, 1, most)
    return rule, StepOptions(nodes, resolve(backend), logprobs, top_logprobs)


@_program.program(static_argnames=["options"])
def advance(
    target: Model,
    state: State,
    drafter: Drafter | None,
    rule: Rule,
    processors: Processors,
    options: StepOptions,
) -> tuple[State, StepInfo]:
    if (observer_of(drafter) is None) != (notes_in(state.cache) is None):
        raise ValueError(
            "a draft head sees every pass of the target, so give init and each step the same "
            "drafter; nodes=1 makes a step plain"
        )
    target = observed(target, observer_of(drafter))
    drafter = drafter if options.nodes > 1 else None
    target, drafter, processors = _program.without_gradient((target, drafter, processors))
    state, proposal = propose(target, state, drafter, rule, processors, options)
    return verify_and_commit(target, state, drafter, rule, processors, proposal, options)


@jax.named_scope("draft")
def propose(
    target: Model,
    state: State,
    drafter: Drafter | None,
    rule: Rule,
    processors: Processors,
    options: StepOptions,
    wanted: Array | None = None,
    prices: Prices | None = None,
    calibration: Calibration | None = None,
) -> tuple[State, Proposal]:
    """The first half of a step. `target` comes `observed`, and the rest is an `LLM`'s."""
    request, depth = request_for(target, state, drafter, rule, options)
    draft = Draft.start(state.context.last_token, depth)
    if calibration is not None:
        draft = draft.calibrated(calibration, state.context)
    if drafter is not None:
        request = request.replace(wanted=wanted, prices=prices, processors=processors)
        if observer_of(drafter):  # other drafters may count on every leaf having a batch axis
            request = request.replace(target=unobserved(target), notes=notes_in(state.cache))
        if reads_cache(drafter):
            request = request.replace(target=unobserved(target), cache=own_cache(state.cache))
        drafter_state, draft = drafter.propose(state.drafter_state, request, draft)
        state = state.replace(drafter_state=drafter_state)
    return state, Proposal.best_of(draft, request)


def verify_and_commit(
    target: Model,
    state: State,
    drafter: Drafter | None,
    rule: Rule,
    processors: Processors,
    proposal: Proposal,
    options: StepOptions,
) -> tuple[State, StepInfo]:
    """The second half: scores the proposal, and keeps what the rule accepts of it."""
    context, drafter_state, root = state.context, state.drafter_state, state.context.lengths - 1
    request, _ = request_for(target, state, drafter, rule, options)
    tree = proposal.tree

    with jax.named_scope("score"):
        capacity = context.tokens.shape[1]
        inputs = passes.tree_inputs(target, tree, root, capacity, state.running, options.backend)
        scores = passes.score(target, inputs, state.cache)

    with jax.named_scope("verify"):
        raw = Logits(scores.logits, context.sampling, options.backend)
        logits = raw.replace(values=processors.apply(raw.values, context, draft_paths(tree)))
        verdict = verify_processed(context, tree, logits, proposal.logits, rule)
        wanted = options.logprobs, options.top_logprobs
        logprobs, top = reported.of_verdict(
            *wanted, verdict, raw, logits, processors.affect(context)
        )

    with jax.named_scope("commit"):
        # The last token emitted is the next root, so the cache keeps as many nodes as tokens.
        emitted, finish = commit.cut(target.max_length, state, verdict)
        is_chain = tree.size <= 2 or not request.branching
        path = Path(root, jnp.maximum(verdict.indices, 0), emitted, in_order=is_chain)
        cache = keep_path(target, scores.cache, path)
        context = commit.append(context, verdict.tokens, emitted)
        if drafter is not None:
            outcome = Outcome(request, tree.sanitized(), proposal.origins, scores.logits, verdict)
            drafter_state = drafter.update(drafter_state, outcome)

    info = _info(state.running, tree, proposal.sources, verdict, logprobs, emitted)
    return State(context, state.budgets, finish, cache, drafter_state), info.replace(
        top_logprobs=top
    )


def request_for(
    target: Model, state: State, drafter: Drafter | None, rule: Rule, options: StepOptions
) -> tuple[Request, int]:
    """What to draft, and the most drafts on one path."""
    branching = can_branch(target)
    depth = 0 if drafter is None else min(drafter.depth, options.nodes - 1, options.depth)
    request = Request(
        context=state.context,
        active=state.running,
        vocab_size=target.vocab_size,
        nodes=options.nodes if branching else depth + 1,
        branching=branching,
        wants_logits=rule.reads_draft_logits,
        backend=options.backend,
    )
    return request, depth


def draft_paths(tree: Tree) -> Array:
    """[B, N, N - 1] the drafts on the way to each node, as processors take them."""
    return jnp.where(tree.mask(), tree.tokens[:, None], NO_TOKEN)[..., 1:]


def verify_processed(
    context: Context, tree: Tree, logits: Logits, drafted: Array | None, rule: Rule
) -> Verdict:
    """The verdict on the target's processed `logits`, given those of the draft."""
    if drafted is None and rule.needs_sampled_drafts:
        drafted = jnp.full_like(logits.values, jnp.nan)  # the rule then samples from p
    drafts = None if drafted is None else logits.replace(values=drafted)
    return verify_rows(context.keys, context.position, tree, logits, drafts, rule)


def _info(
    running: Array, tree: Tree, sources: Array, verdict: Verdict, logprobs: Array, emitted: Array
) -> StepInfo:
    kept, is_draft = jnp.arange(tree.longest_path)[None] < emitted[:, None], tree.parents >= 0
    return StepInfo(
        tokens=jnp.where(kept, verdict.tokens, NO_TOKEN),
        logprobs=jnp.where(kept, logprobs, 0.0),
        emitted=emitted,
        drafted=jnp.where(running, is_draft.sum(1, dtype=jnp.int32), 0),
        accepted=jnp.minimum(verdict.num_accepted, emitted),
        tree=tree.sanitized(),
        sources=jnp.where(is_draft, sources, -1),
        verdict=verdict,
    )
