"""From a draft model's logits at a few nodes to their children and those children's chances."""

import jax.numpy as jnp
from jax import Array

from jspec import _control, noise
from jspec._pytree import Pytree, align, take
from jspec.drafters.draft import Draft, top_tokens
from jspec.drafters.protocol import Request
from jspec.logits import Logits
from jspec.sampling import divisor
from jspec.tree import first_true

_SPREAD = 0.9  # how far the target's logits stray from the draft's, as a Gumbel scale
_FIRST_DRAW_CHANCE, _LATER_DRAW_CHANCE = 0.7, 0.15


class Children(Pytree):
    """[B, W, K] the guesses below each of W nodes, best first."""

    tokens: Array
    chances: Array


def _filtered(logits: Array, request: Request) -> Array:
    rows = jnp.broadcast_to(jnp.arange(logits.shape[1], dtype=jnp.int32), logits.shape[:2])
    floor = Logits(logits, request.context.sampling, request.backend).floor(rows)
    return jnp.where(logits >= floor[..., None], logits, -jnp.inf)


def pick_children(
    logits: Array, nodes: Array, draft: Draft, request: Request, count: int, trust: Array
) -> tuple[Children, Draft]:
    """Ranks tokens with the very noise that the target will use at that position.

    Children that `nodes` ([B, W], or -1) already have get new chances in the returned draft: the
    model's own, as far as it has earned `trust` ([B]).
    """
    context = request.context
    temperature = context.sampling.temperature

    def perturbed() -> Array:
        positions = context.position[:, None] + take(draft._depths(), nodes)
        gumbel = noise.gumbel_noise(context.keys, positions, request.vocab_size)
        return _filtered(logits, request) + align(temperature, logits) * gumbel

    scores = _control.cond((temperature > 0).any(), perturbed, lambda: logits) / _SPREAD

    best, tokens = top_tokens(scores, count)
    log_total = best[..., 0] + jnp.log(jnp.exp(scores - best[..., :1]).sum(-1))

    lanes = first_true((nodes[:, None] == draft.parents[..., None]) & (nodes[:, None] >= 0))
    guessed = jnp.where(lanes >= 0, lanes * request.vocab_size + draft.tokens, -1)
    own = jnp.exp(take(scores.reshape(len(scores), -1), guessed) - take(log_total, lanes))
    revised = draft.chances + trust[:, None] * (own - draft.chances)
    revised = jnp.where((lanes >= 0) & ~jnp.isnan(revised), revised, draft.chances)

    places = jnp.arange(nodes.shape[1])[None, :, None] * request.vocab_size + tokens
    new = ~(places[..., None] == guessed[:, None, None]).any(-1)
    chances = jnp.where(new, jnp.exp(best - log_total[..., None]), 0.0)
    return Children(tokens, chances), draft.replace(chances=revised)


def sample_children(logits: Array, slots: Array, request: Request, count: int) -> Children:
    """Draws tokens without replacement, with fresh noise for each of `slots` ([B, W]).

    Chances depend only on the order of the draws. Choosing nodes by their tokens would bias
    `Rejection` and `Traversal`; this way the tree has a fixed shape.
    """
    context = request.context
    keys = noise.step_keys(context.keys, context.position, noise.DRAFTS)
    gumbel = noise.gumbel_noise(keys, slots, request.vocab_size)
    gumbel = jnp.where(align(context.sampling.temperature > 0, gumbel), gumbel, 0.0)
    scores = _filtered(logits, request) / align(divisor(context.sampling), logits) + gumbel
    _, tokens = top_tokens(scores, count)
    by_order = [_FIRST_DRAW_CHANCE, *(_LATER_DRAW_CHANCE / 2**n for n in range(count - 1))]
    return Children(tokens, jnp.broadcast_to(jnp.array(by_order, jnp.float32), tokens.shape))
