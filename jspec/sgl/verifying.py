"""The two verification ops."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from jspec._internal import _checks, _control
from jspec._internal._checks import Numbers
from jspec._internal._pytree import put, take
from jspec.pallas.backends import resolve
from jspec.pallas.sweep import draw
from jspec.pallas.walk import follow_coins, follow_picks
from jspec.sgl import arguments
from jspec.sgl.convert import Links, checked_links, parents_and_ranks


class Accepted(NamedTuple):
    """The buffers of a verification op.

    Attributes:
        predicts: [B * N] at the place of each node on the path, the token that follows it.
        accept_index: [B, S] the places of the root and of the accepted nodes.
        accept_token_num: [B] the accepted drafts, without the root and the final token.
    """

    predicts: Array
    accept_index: Array
    accept_token_num: Array


def verify_tree_greedy(
    predicts: Numbers,
    accept_index: Numbers,
    accept_token_num: Numbers,
    candidates: Numbers,
    retrive_index: Numbers,
    retrive_next_token: Numbers,
    retrive_next_sibling: Numbers,
    target_predict: Numbers,
    *,
    backend: str = "auto",
) -> Accepted:
    """Follows, at most S - 1 times, the first child whose candidate is the target's prediction.

    The first three arguments are the buffers of `Accepted`, and the rest are [B, N].
    `target_predict` is read flat, at each node's place in `retrive_index`.
    """
    links = _links(candidates, retrive_index, retrive_next_token, retrive_next_sibling)
    buffers = _buffers(links, predicts, accept_index, accept_token_num)
    target = arguments.indices("target_predict", target_predict, links.candidates.shape)
    return _greedy(buffers, links, target, resolve(backend))


verify_tree_greedy_cpu = arguments.on_jnp(verify_tree_greedy)


def tree_speculative_sampling_target_only(
    predicts: Numbers,
    accept_index: Numbers,
    accept_token_num: Numbers,
    candidates: Numbers,
    retrive_index: Numbers,
    retrive_next_token: Numbers,
    retrive_next_sibling: Numbers,
    uniform_samples: Numbers,
    uniform_samples_for_final_sampling: Numbers,
    target_probs: Numbers,
    draft_probs: Numbers,
    threshold_single: Numbers = 1.0,
    threshold_acc: Numbers = 1.0,
    deterministic: bool = True,
    *,
    backend: str = "auto",
    legacy_rule: bool = False,
) -> Accepted:
    """Like `verify_tree_greedy`, but one coin a node picks among its children by probability.

    A child with p > 0 passes if `coin < sum / threshold_acc`, where the sum runs over it and its
    elder siblings, or if its own p reaches `threshold_single`. The final token is drawn from
    (p - draft_probs)+ without the rejected children, or from p after S - 1 drafts.

    `legacy_rule=True` gives the test that SGLang has since corrected: the coin is compared with
    `<=`, and a `threshold_single` of 0 accepts even a child of probability 0.

    `uniform_samples` is [B, N], the final coins are [B], and both probability arrays [B, N, V].
    `draft_probs` may be None, for zeros. Results are deterministic whatever `deterministic` says.
    """

    def floats(name: str, value: Numbers, shape: arguments.Shape) -> Array:
        return jnp.asarray(arguments.typed(name, value, jnp.float32, shape))

    def threshold(name: str, value: Numbers) -> Array:
        return _checks.per_row(name, _checks.fraction(name, value), batch)

    links = _links(candidates, retrive_index, retrive_next_token, retrive_next_sibling)
    buffers = _buffers(links, predicts, accept_index, accept_token_num)
    batch, size = links.candidates.shape
    coins = (
        floats("uniform_samples", uniform_samples, (batch, size)),
        floats("uniform_samples_for_final_sampling", uniform_samples_for_final_sampling, (batch,)),
    )
    probs = [floats("target_probs", target_probs, (batch, size, None))]
    if draft_probs is not None:
        probs.append(floats("draft_probs", draft_probs, probs[0].shape))
    drafts = _checks.integers("candidates", candidates)[:, 1:]
    arguments.indices("candidates", drafts, (batch, size - 1), 0, probs[0].shape[-1] - 1)
    single = threshold("threshold_single", threshold_single)
    thresholds = jnp.stack([single, threshold("threshold_acc", threshold_acc)], axis=1)
    return _sample(buffers, links, coins, probs, thresholds, resolve(backend), bool(legacy_rule))


def _links(
    candidates: Numbers, retrive_index: Numbers, next_token: Numbers, next_sibling: Numbers
) -> Links:
    tokens = arguments.indices("candidates", candidates, (None, None))
    _checks.count("the number of nodes in candidates", tokens.shape[1])
    places = arguments.indices("retrive_index", retrive_index, tokens.shape, 0, tokens.size - 1)
    return Links(tokens, places, *checked_links(tokens, next_token, next_sibling))


def _buffers(
    links: Links, predicts: Numbers, accept_index: Numbers, accept_token_num: Numbers
) -> Accepted:
    batch, size = links.candidates.shape
    buffers = Accepted(
        arguments.buffer("predicts", predicts, (batch * size,)),
        arguments.buffer("accept_index", accept_index, (batch, None)),
        arguments.buffer("accept_token_num", accept_token_num, (batch,)),
    )
    _checks.count("the width of accept_index", buffers.accept_index.shape[1])
    return buffers


@functools.partial(jax.jit, static_argnames="backend")
def _greedy(buffers: Accepted, links: Links, target: Array, backend: str) -> Accepted:
    picks = arguments.read(target.ravel(), links.retrive_index, jnp.int32(-1))
    path = follow_picks(links.candidates, *links[2:], picks, buffers.accept_index.shape[1], backend)
    return _record(buffers, links, path, take(picks, _leaf(path)))


@functools.partial(jax.jit, static_argnames=("backend", "legacy_rule"))
def _sample(
    buffers: Accepted,
    links: Links,
    coins: tuple[Array, Array],
    probs: list[Array],
    thresholds: Array,
    backend: str,
    legacy_rule: bool,
) -> Accepted:
    length = buffers.accept_index.shape[1]
    path = follow_coins(
        links.candidates, *links[2:], coins[0], probs[0], thresholds, length, backend, legacy_rule
    )
    leaf = _leaf(path)
    children = parents_and_ranks(*links[2:])[0] == leaf[:, None]
    tokens = jnp.where(children, links.candidates, -1)
    rejected = put(jnp.zeros_like(probs[0][:, 0]), tokens, jnp.ones(tokens.shape, jnp.float32))

    def weights(residual: Array, ids: Array, rejected: Array, p: Array, *q: Array) -> Array:
        # `residual` is 1 or 0; a scalar condition doesn't lower on every kernel backend.
        left = jnp.maximum(p - residual * q[0], 0.0) if q else p
        return jnp.where(rejected * residual > 0, 0.0, left)

    def sample(residual: Array) -> tuple[Array, Array]:
        arrays = [rejected[:, None], *probs]
        return draw(weights, arrays, leaf, residual.astype(jnp.float32), coins[1], backend)

    stopped_early = path[:, -1] < 0
    token, total = sample(stopped_early)
    token = _control.cond(
        (total == 0).any(), lambda: sample(stopped_early & (total > 0))[0], lambda: token
    )
    return _record(buffers, links, path, token)


def _leaf(path: Array) -> Array:
    return take(path, (path >= 0).sum(1) - 1)


def _record(buffers: Accepted, links: Links, path: Array, final_token: Array) -> Accepted:
    accepted = (path >= 0).sum(1) - 1
    places = jnp.where(path >= 0, take(links.retrive_index, path), -1)
    is_last = jnp.arange(path.shape[1])[None] == accepted[:, None]
    drafts = take(links.candidates, jnp.roll(path, -1, axis=1))
    old = buffers.accept_index
    return Accepted(
        arguments.write(buffers.predicts, places, jnp.where(is_last, final_token[:, None], drafts)),
        jnp.where(path >= 0, places.astype(old.dtype), old),
        accepted.astype(buffers.accept_token_num.dtype),
    )
