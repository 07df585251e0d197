"""The pool of guesses, against plain loops."""

import jax
import jax.numpy as jnp
import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from jspec import Tree
from jspec.drafters import Draft

DEPTH, NODES, VOCAB = 3, 9, 3


@jax.jit
def pooled(guesses):
    draft = Draft.start(jnp.array([1]), DEPTH)
    for tokens, parents, chances in guesses:
        draft = draft.merge(Tree(tokens[None], parents[None]), chances[None])
    tree, origins = draft.best(NODES, VOCAB)
    plain = Tree(tree.tokens, tree.parents, tree.longest_path)
    return draft, tree, origins, (plain.depths(), plain.mask())


def paths_of(tokens, parents):
    paths = {0: ()}
    for node in range(1, len(tokens)):
        if parents[node] in paths:
            paths[node] = (*paths[parents[node]], tokens[node])
    return paths


@settings(max_examples=60)
@given(st.integers(0, 2**20))
def test_the_best_tree_holds_the_likeliest_paths_with_their_depths_and_ancestors(seed):
    rng, misses, guesses = np.random.default_rng(seed), {}, []
    for _ in range(2):
        tokens, chances = rng.choice(4, 8, p=[0.4, 0.3, 0.2, 0.1]), rng.uniform(0.1, 0.9, 8)
        parents = np.maximum(np.arange(8) - rng.integers(1, 4, 8), 0) - (np.arange(8) == 0)
        guesses.append((tokens, parents, chances))
        for node, path in paths_of(tokens, parents).items():
            if 0 < len(path) <= DEPTH:
                misses[path] = misses.get(path, 1) * (1 - chances[node])
    scores = {p: sum(np.log(1 - misses[p[: n + 1]]) for n in range(len(p))) for p in misses}
    ranked = sorted(scores, key=scores.get, reverse=True)[: NODES - 1]

    draft, tree, origins, (depths, mask) = jax.device_get(pooled(guesses))
    found = paths_of(tree.tokens[0], tree.parents[0])
    assert list(found.values())[1:] == [path for path in ranked if max(path) < VOCAB]
    for node, path in found.items():
        np.testing.assert_allclose(
            draft.scores[0, origins[0, node]], scores.get(path, 0), atol=1e-3
        )
        assert draft.depths[0, origins[0, node]] == len(path)
    assert (tree.depths() == depths).all() and (tree.mask() == mask).all()


def test_added_nodes_and_replaced_fields_keep_the_scores_right():
    draft = Draft.start(jnp.array([9]), 2).reserve(3)
    for node, parent, chance in ((1, 0, 0.5), (2, 1, 0.5), (3, 1, np.nan)):
        draft = jax.jit(Draft.add)(
            draft, *(np.array([[x]]) for x in (node, node + 4, parent, chance))
        )
    assert draft.ancestors[0, :3].tolist() == [[0, -1, -1], [1, 0, -1], [2, 1, 0]]

    def path_chances(**changes):
        scores = jax.jit(Draft.replace)(draft, **changes).scores
        return np.exp(scores[0]).round(3).tolist()

    assert path_chances() == [1, 0.5, 0.25, 0]
    assert path_chances(chances=draft.chances.at[0, 1].set(0.25)) == [1, 0.25, 0.125, 0]
    assert path_chances(parents=jnp.array([[-1, 0, 0, -1]])) == [1, 0.5, 0.5, 0]
