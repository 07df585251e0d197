"""From a tree and its logits to the accepted path."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jspec import noise
from jspec._internal import _checks, _fork, _mesh
from jspec._internal._checks import Numbers
from jspec._internal._pytree import Pytree, take
from jspec._internal._types import PyTree
from jspec.logits import Logits
from jspec.pallas.backends import resolve
from jspec.rules import Coupled, Rule
from jspec.rules.base import Ruling, Trial
from jspec.sampling import Sampling, is_penalized, per_row
from jspec.tree import NO_NODE, NO_TOKEN, Tree, first_true, path_to, resolved


class Verdict(Pytree):
    """The accepted path of each tree. D is the tree's `longest_path`.

    Attributes:
        indices: [B, D] the root, then the accepted nodes, then -1.
        tokens: [B, D] `tokens[b, i]` follows node `indices[b, i]`. The last is the target's own
            choice; then -1.
        num_accepted: [B] drafts kept. The row emits `num_accepted + 1` tokens.
        logprobs: [B, D] the target's raw log-softmax of those tokens; then 0.
        ok: [B] False where the path met a row of logits with NaN, +inf or only -inf. The path
            stops at that node, and its own token is -1. Also False, at the root, for a row whose
            traced arguments `verify` would have refused: penalties, or too few draft logits.
    """

    indices: Array
    tokens: Array
    num_accepted: Array
    logprobs: Array
    ok: Array


def verify(
    key: Array,
    tree: Tree,
    target_logits: Array,
    draft_logits: Array | None = None,
    *,
    sampling: Sampling = Sampling(),
    draft_sampling: Sampling | None = None,
    position: Numbers = 0,
    rule: Rule | None = None,
    backend: str = "auto",
) -> Verdict:
    """Decides which drafts to keep. Pure: works under `jit`, `vmap`, `scan` and `shard_map`.

    Args:
        key: [B] keys, or one that is folded with each row's index. Keep it the same from step
            to step and advance `position`.
        tree: the drafts, [B, N].
        target_logits: [B, N, V] raw float32, bfloat16 or float16; `[b, n]` scores the token
            after node n.
        draft_logits: the draft's logits likewise, for a `rule` that reads them. A chain of k drafts
            needs only [B, k, V], the rows that they were drawn from.
        sampling: the target's temperature and filters. Penalties need the text: here they are
            an error, and if they are traced, their rows are not `ok`.
        draft_sampling: the settings that the drafts were drawn with; `sampling` by default.
        position: a scalar or [B], the number of tokens that each row has emitted.
        rule: one of `jspec.rules`. The default, `Coupled`, is lossless for any tree, and keeps
            the most of drafts that were picked with the target's own `gumbel_noise`. Drafts that
            were sampled independently need `Rejection` or `Traversal`.
        backend: "auto" is Pallas on a GPU that can run the kernels, and jnp elsewhere. "pallas",
            "jnp", "interpret" and "interpret-mosaic" (the kernels on a CPU) never fall back.

    Example:
        >>> import jax, jspec
        >>> tree = jspec.Tree.chain([[0, 1, 2, 0]])
        >>> logits = jax.nn.one_hot(jax.numpy.array([[1, 2, 1, 0]]), 3)
        >>> jspec.verify(jax.random.key(0), tree, logits).tokens.tolist()
        [[1, 2, 1, -1]]
    """
    _fork.require_threads()
    if rule is None and not (draft_logits is None and draft_sampling is None):
        raise ValueError(
            "the default rule never reads draft_logits or draft_sampling, and keeps few drafts "
            "that were sampled independently. For those, give rule=jspec.rules.Rejection() or "
            "Traversal(). Or leave both out, and draft with the target's noise: "
            "argmax(logits / temperature + jspec.gumbel_noise(key, position, vocab_size))"
        )
    rule = checked_rule(rule)
    if not isinstance(tree, Tree):
        raise TypeError(f"tree must be a jspec.Tree, got {type(tree).__name__}")
    _check_logits("target_logits", target_logits, (*tree.tokens.shape, None))
    if draft_logits is not None:
        batch, nodes, vocab_size = target_logits.shape
        may_be_chains = not np.any(_checks.concrete(_branches(tree.parents)))
        lacks_last = np.shape(draft_logits)[1:2] == (nodes - 1,) and may_be_chains
        _check_logits("draft_logits", draft_logits, (batch, nodes - lacks_last, vocab_size))
    elif rule.needs_sampled_drafts:
        raise ValueError(f"{type(rule).__name__} needs the draft_logits that were sampled from")
    if isinstance(sampling, Sampling) and np.any(_checks.concrete(is_penalized(sampling))):
        raise ValueError(
            "verify doesn't see the text, so it can't apply penalties or min_new_tokens: "
            "apply them to the logits first, or use generate"
        )
    position = _checks.integers("position", position)
    _checks.require("position", position, lambda x: x >= 0, "at least 0")
    logits = (target_logits, draft_logits if rule.reads_draft_logits else None)
    samplings = (sampling, sampling if draft_sampling is None else draft_sampling)
    key = noise.typed_key(key)
    return _verify(key, tree, logits, samplings, position, rule, backend=resolve(backend))


def checked_rule(rule: Rule | None) -> Rule:
    if not isinstance(rule, Rule | None):
        raise TypeError(f"rule must be an instance such as jspec.rules.Coupled(), got {rule!r}")
    return Coupled() if rule is None else rule


def _branches(parents: Array) -> Array:
    """[B] whether a tree is anything but a chain with padding."""
    previous = np.arange(parents.shape[1])[None] - 1
    return ((parents != previous) & (parents != NO_NODE)).any(1)


def _check_logits(name: str, logits: Array, shape: tuple[int | None, ...]) -> None:
    chex.assert_shape(logits, shape, custom_message=f"{name} must be [B, N, V].")
    chex.assert_type(logits, float, custom_message=f"{name} must be floating point.")


@functools.partial(jax.jit, static_argnames="backend")
@_mesh.partitioned
def _verify(
    key: Array,
    tree: Tree,
    logits: PyTree,
    samplings: PyTree,
    position: Array,
    rule: Rule,
    backend: str,
) -> Verdict:
    batch, nodes, vocab_size = logits[0].shape
    refused = is_penalized(per_row(samplings[0], batch))
    if logits[1] is not None and logits[1].shape[1] < nodes:
        # NaN marks the last node of a chain as having no draft logits.
        logits = logits[0], jnp.pad(logits[1], ((0, 0), (0, 1), (0, 0)), constant_values=jnp.nan)
        refused |= _branches(tree.parents)
    target, draft = jax.lax.stop_gradient(
        [
            Logits(values, per_row(sampling, batch), backend)
            for values, sampling in zip(logits, samplings, strict=True)
        ]
    )
    keys, position = noise.row_keys(key, batch), _checks.per_row("position", position, batch)
    given = None if draft.values is None else draft
    trial = Trial(keys, position, resolved(tree, vocab_size), target, given)
    return _conclude(trial, rule.judge(trial), refused)


def verify_rows(
    keys: Array, position: Array, tree: Tree, target: Logits, draft: Logits | None, rule: Rule
) -> Verdict:
    """`verify` for a resolved tree, with every argument already given for each row."""
    trial = Trial(keys, position, tree, target, draft)
    return _conclude(trial, rule.judge(trial))


def _conclude(trial: Trial, ruling: Ruling, refused: Array | bool = False) -> Verdict:
    tree = trial.tree
    place = jnp.arange(tree.longest_path)[None]
    path = path_to(tree, ruling.leaf)
    drafts = take(tree.tokens, jnp.roll(path, -1, axis=1))
    tokens = jnp.where(path == ruling.leaf[:, None], ruling.token[:, None], drafts)

    normalizers = take(ruling.normalizers, path)
    first_bad = jnp.where(refused, 0, first_true((path >= 0) & ~normalizers.ok))
    ok = first_bad < 0
    num_accepted = jnp.where(ok, take(tree.depths(), ruling.leaf), first_bad)
    emitted = place < (num_accepted + ok.astype(jnp.int32))[:, None]
    return Verdict(
        indices=jnp.where(place <= num_accepted[:, None], path, NO_NODE),
        tokens=jnp.where(emitted, tokens, NO_TOKEN),
        num_accepted=num_accepted,
        logprobs=jnp.where(emitted, normalizers.log_prob(trial.target.at(path, tokens)), 0.0),
        ok=ok,
    )
