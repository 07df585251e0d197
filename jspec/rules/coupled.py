"""The default rule: accept a draft if it is the token that plain decoding would emit."""

import jax.numpy as jnp
from jax import Array

from jspec._internal._pytree import take
from jspec.cpu.library import or_jnp
from jspec.logits import Normalizer
from jspec.pallas.walk import follow_picks
from jspec.rules.base import Rule, Ruling, Trial, descend
from jspec.tree import first_true

# Up to this many logits a GPU scores every node in one launch. Above it, reading only the
# visited rows should outweigh a launch for each level. An estimate, not a measurement.
ONE_LAUNCH_LIMIT = 2**26


class Coupled(Rule):
    """Gumbel coupling (Daliri et al., arXiv 2408.07978). Lossless for any tree.

    The target's token depends only on the row's key and the output position, so every drafter
    gives the tokens of plain decoding.
    """

    def judge(self, trial: Trial) -> Ruling:
        if or_jnp(trial.target.backend) != "jnp" and trial.target.values.size <= ONE_LAUNCH_LIMIT:
            return _score_every_node(trial)
        leaf, (picks, normalizers) = descend(trial, lambda nodes: follow_pick(trial, nodes))
        return Ruling(leaf, take(picks, leaf), normalizers)


def follow_pick(trial: Trial, nodes: Array) -> tuple[Array, tuple[Array, Normalizer]]:
    """The child that holds the target's pick, or -1, with the pick and the row's normalizer."""
    position = trial.position + take(trial.tree.depths(), nodes)
    pick, normalizer = trial.target.pick(nodes, trial.keys, position)
    child = first_true(trial.children(nodes) & (trial.tree.tokens == pick[:, None]))
    return child, (pick, normalizer)


def _score_every_node(trial: Trial) -> Ruling:
    tree, target = trial.tree, trial.target
    nodes = jnp.broadcast_to(jnp.arange(tree.size, dtype=jnp.int32), tree.tokens.shape)
    picks, normalizers = target.pick(nodes, trial.keys, trial.position[:, None] + tree.depths())
    path = follow_picks(tree.tokens, *tree.links(), picks, tree.longest_path, target.backend)
    leaf = path.max(1)  # parents precede their children
    return Ruling(leaf, take(picks, leaf), normalizers)
