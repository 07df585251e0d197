"""How far a head's guesses are from its target's distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jspec import _checks, _device, _program
from jspec._checks import Numbers
from jspec._pytree import put, take
from jspec.heads.head import Head, require_head
from jspec.heads.targets import as_tapped, hidden_states
from jspec.models.inputs import FINAL
from jspec.models.layers import project, soft_cap
from jspec.models.protocol import Model, TappedModel

_DEPTH_DECAY = 0.8  # a deeper guess counts only if those before it were right
_USUAL_ROOTS = 256


def loss(
    head: Head,
    target: Model,
    tokens: Numbers,
    mask: Numbers,
    *,
    attention_mask: Numbers | None = None,
    depth: int | None = None,
    roots: int = _USUAL_ROOTS,
) -> tuple[Array, dict[str, Array]]:
    """The head's loss on some texts, and metrics. Pure, and no gradient reaches `target`.

    From each root the head drafts a chain along the true text, as it would in decoding. The loss is
    the KL divergence from the target's distribution over the head's vocabulary, with deeper guesses
    weighted less. DSpark's confidence is trained too.

    Args:
        head: the head.
        target: the model, which reads the texts once.
        tokens: [B, L] ids, padded on the right: prompts, then the target's own answers.
        mask: [B, L] non-zero at the tokens to learn, which are those of the answers.
        attention_mask: [B, L] non-zero at real tokens, if there is padding elsewhere.
        depth: K, the drafts in a chain. By default a block's, or 2 on a CPU and 5 elsewhere.
        roots: the most in a row. A longer answer is learned from a sample of its positions.

    Returns:
        The loss, and `accuracy` ([K], how often the best guess at each depth is the target's best
        token), `overlap` ([K], the probability that both distributions share) and
        `tokens_per_step` (of such a chain, greedily).
    """
    require_head(head)
    target = as_tapped(target)
    head.require_target(target)
    tokens = _checks.integers("tokens", tokens)
    real = np.ones(tokens.shape) if attention_mask is None else attention_mask
    if tokens.ndim != 2 or not tokens.shape == np.shape(mask) == np.shape(real):
        shapes = ", ".join(str(np.shape(one)) for one in (tokens, mask, real))
        raise ValueError(f"tokens, mask and attention_mask must all be [B, L], got {shapes}")
    sizes = {"depth": checked_depth(head, depth), "roots": _checks.count("roots", roots)}
    return _loss(head, target, tokens, jnp.asarray(mask) != 0, jnp.asarray(real) != 0, **sizes)


def checked_depth(head: Head, depth: int | None) -> int:
    if getattr(head, "selector", None):
        raise ValueError("a DFlash 2 head can't be trained here: there is no loss for its selector")
    if getattr(head, "centroids", None):
        raise ValueError("this assistant can't be trained here: there is no loss for its clusters")
    if depth is None:
        return head.most_drafts or _device.plan().head_depth
    return _checks.count("depth", depth, 1, head.most_drafts or 32)


def states_for(head: Head, target: TappedModel, tokens: Array) -> Array:
    """[B, L, M + 1, H] the head's taps, and last the state from which the target's logits come."""
    return hidden_states(_program.without_gradient(target), tokens, taps=(*head.taps, FINAL))


@_program.program(static_argnames=["depth", "roots"])
def _loss(
    head: Head,
    target: TappedModel,
    tokens: Array,
    mask: Array,
    real: Array,
    *,
    depth: int,
    roots: int,
) -> tuple[Array, dict[str, Array]]:
    places = jnp.where(real, real.cumsum(1) - 1, -1)
    tokens, mask = put((jnp.zeros_like(tokens), jnp.zeros_like(mask)), places, (tokens, mask))
    key = jax.random.key(tokens.sum())  # other texts, other roots
    states = states_for(head, target, tokens)
    return loss_on_states(head, target, tokens, mask, states, key, depth, roots)


def loss_on_states(
    head: Head,
    target: TappedModel,
    tokens: Array,
    mask: Array,
    states: Array,
    key: Array,
    depth: int,
    most_roots: int,
) -> tuple[Array, dict[str, Array]]:
    target = _program.without_gradient(target)
    roots, learned = _choose_roots(key, mask, depth, most_roots)
    chains = head.chains(target, tokens, states[:, :, :-1], roots, depth)
    places = roots[..., None] + jnp.arange(depth)[None, None]
    final = states[:, :, -1]
    if places[0].size < tokens.shape[1]:  # whichever makes fewer rows of logits
        wanted = _target_logprobs(head, target, take(final, places))
    else:
        wanted = take(_target_logprobs(head, target, final), places)
    guessed = jax.nn.log_softmax(chains.logits)

    losses = (jnp.exp(wanted) * (wanted - guessed)).sum(-1)
    overlap = lax.stop_gradient(jnp.exp(jnp.minimum(wanted, guessed)).sum(-1))
    if chains.confidence is not None:
        losses += 0.1 * optax.sigmoid_binary_cross_entropy(chains.confidence, overlap)
    # Where the text leaves the head's vocabulary, what is left of the distribution is noise.
    known = np.ones(target.vocab_size, bool)
    if head.vocabulary is not None:
        known = np.isin(np.arange(target.vocab_size), head.vocabulary)
    reachable = learned & jnp.asarray(known)[take(tokens, places + 1)]
    weights = reachable * _DEPTH_DECAY ** jnp.arange(depth)[None, None]

    def mean(values: Array) -> Array:
        return (values * reachable).sum((0, 1)) / jnp.maximum(learned.sum((0, 1)), 1)

    right = (guessed.argmax(-1) == wanted.argmax(-1)) & reachable
    metrics = {
        "accuracy": mean(right),
        "overlap": mean(overlap),
        "tokens_per_step": 1 + mean(right.cumprod(-1)).sum(),
    }
    return (weights * losses).sum() / jnp.maximum(weights.sum(), 1), metrics


def _choose_roots(key: Array, mask: Array, depth: int, most: int) -> tuple[Array, Array]:
    """[B, R] positions, and [B, R, K] which of the tokens after each are to be learned."""
    length = mask.shape[1]
    padded = jnp.pad(mask, ((0, 0), (0, depth)))
    usable = (
        padded[:, 1 : length + 1] & (jnp.arange(length) > 0)[None]
    )  # a root needs a state before it
    _, roots = lax.top_k(usable + jax.random.uniform(key, mask.shape) / 2, min(most, length))
    following = take(padded, roots[..., None] + 1 + jnp.arange(depth)[None, None])
    return jnp.maximum(roots, 1), (following.cumprod(-1) > 0) & take(usable, roots)[..., None]


def _target_logprobs(head: Head, target: TappedModel, final: Array) -> Array:
    """[..., Vd] from the states after the last norm."""
    matrix = target.output_matrix
    logits = project(final, matrix if head.vocabulary is None else matrix[head.vocabulary])
    cap = getattr(getattr(target, "config", None), "logit_cap", None)
    return jax.nn.log_softmax(soft_cap(logits.astype(jnp.float32), cap))
