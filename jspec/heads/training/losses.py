"""How far a head's guesses are from its target's distribution."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import Array, lax

from jspec._internal import _checks, _device, _program
from jspec._internal._checks import Numbers
from jspec._internal._pytree import put, take
from jspec.heads.head import Head, require_head
from jspec.heads.products import BothWays, is_rough
from jspec.heads.targets import as_tapped, hidden_states
from jspec.models.config import Config
from jspec.models.inputs import FINAL
from jspec.models.layers.basic import project, soft_cap
from jspec.models.protocol import Model, TappedModel

_DEPTH_DECAY = 0.8  # a deeper guess counts only if those before it were right
_BLOCK_WEIGHT = 0.3  # of the logits that choose a selector's candidates
_USUAL_ROOTS = 256
_TINY = 1e-18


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
    the KL divergence from the target's distribution over the head's vocabulary, plus the chance
    that the Coupled rule would reject the draft, with deeper guesses weighted less. A selector is
    judged among its candidates. DSpark's confidence is trained too.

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
        wanted, entropy = _target_probs(head, target, take(final, places))
    else:
        wanted, entropy = take(_target_probs(head, target, final), places)
    columns = jnp.asarray(_columns(head))[take(tokens, places + 1)]

    if chains.block_logits is None:
        guessed, cross_entropy = _compared(chains.logits, wanted)
        losses = cross_entropy - entropy
    else:
        guessed, losses = _among_candidates(chains.logits, wanted)
        losses += _BLOCK_WEIGHT * (_compared(chains.block_logits, wanted)[1] - entropy)
    overlap = lax.stop_gradient(jnp.minimum(wanted, guessed).sum(-1))
    if chains.confidence is not None:
        losses += 0.1 * optax.sigmoid_binary_cross_entropy(chains.confidence, overlap)
    losses += 1 - match_probability(wanted, guessed, columns)
    # Where the text leaves the head's vocabulary, what is left of the distribution is noise.
    reachable = learned & (columns >= 0)
    weights = reachable * _DEPTH_DECAY ** jnp.arange(depth)[None, None]

    def mean(values: Array) -> Array:
        return (values * reachable).sum((0, 1)) / jnp.maximum(learned.sum((0, 1)), 1)

    # An `argmax` would take a CPU longer than all of the above.
    at_best_guess = jnp.where(guessed == guessed.max(-1, keepdims=True), wanted, 0.0).max(-1)
    right = (at_best_guess == wanted.max(-1)) & reachable
    metrics = {
        "accuracy": mean(right),
        "overlap": mean(overlap),
        "tokens_per_step": 1 + mean(right.cumprod(-1)).sum(),
    }
    return (weights * losses).sum() / jnp.maximum(weights.sum(), 1), metrics


def match_probability(target: Array, draft: Array, tokens: Array) -> Array:
    """[...] how likely the Coupled rule is to keep a draft, given that the target picks `tokens`.

    Both pick by the same Gumbel noise, from their [..., V] probabilities p and q. Given y, they
    agree with probability 1 / sum(max(p, q * p[y] / q[y])).
    """
    p, q = (jnp.take_along_axis(x, tokens[..., None], -1, mode="clip") for x in (target, draft))
    return q[..., 0] / (jnp.maximum(target * q, draft * p).sum(-1) + _TINY)


def _compared(logits: Array, wanted: Array) -> tuple[Array, Array]:
    """The probabilities of `logits`, and their cross-entropy with `wanted`."""
    log_total = jax.nn.logsumexp(logits, axis=-1, keepdims=True)
    return jnp.exp(logits - log_total), log_total[..., 0] - (wanted * logits).sum(-1)


def _among_candidates(logits: Array, wanted: Array) -> tuple[Array, Array]:
    """A selector's probabilities, and their divergence from `wanted` where they aren't 0."""
    is_candidate, logprobs = logits > -jnp.inf, jax.nn.log_softmax(logits)
    wanted = jnp.where(is_candidate, wanted, 0.0)
    shares = jnp.log(wanted / (wanted.sum(-1, keepdims=True) + _TINY) + _TINY)
    return jnp.exp(logprobs), (wanted * (shares - jnp.where(is_candidate, logprobs, 0.0))).sum(-1)


def _columns(head: Head) -> np.ndarray:
    """[V] each token's place among the head's logits, or -1."""
    columns = np.full(head.config.layer.vocab_size, -1, np.int32)
    columns[... if head.vocabulary is None else head.vocabulary] = np.arange(head.draft_vocab_size)
    return columns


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


def _target_probs(head: Head, target: TappedModel, final: Array) -> tuple[Array, Array]:
    """[..., Vd] and their [...] entropy, from the states after the last norm."""
    matrix = target.output_matrix
    matrix = matrix if head.vocabulary is None else matrix[head.vocabulary]
    logits = project(final, BothWays.of(matrix) if is_rough(head) else matrix)
    config = getattr(target, "config", None)
    logits = logits.astype(jnp.float32) * (config.logit_scale if isinstance(config, Config) else 1)
    logprobs = jax.nn.log_softmax(soft_cap(logits, getattr(config, "logit_cap", None)))
    return jnp.exp(logprobs), -(jnp.exp(logprobs) * logprobs).sum(-1)
