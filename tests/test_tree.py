import chex
import jax
import numpy as np
import pytest

from jspec import Tree

TREE = Tree([[7, 1, 2, 3, 4, 5, 6]], [[-1, 0, 0, 1, -1, 4, 2]])


@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_depths_masks_and_links_skip_padding_and_what_hangs_from_it(wrap):
    depths, mask, links = wrap(lambda tree: (tree.depths(), tree.mask(), tree.links()))(TREE)
    assert depths.tolist() == [[0, 1, 1, 2, -1, -1, 2]]
    chex.assert_shape(mask, (1, 7, 7))
    seen = [np.flatnonzero(row).tolist() for row in mask[0]]
    assert seen == [[0], [0, 1], [0, 2], [0, 1, 3], [4], [5], [0, 2, 6]]
    assert [link.tolist() for link in links] == [
        [[1, 3, 6, -1, -1, -1, -1]],
        [[-1, 2, -1, -1, -1, -1, -1]],
    ]


@pytest.mark.parametrize("longest", [1, 2, 3, 4, 5, 8, 9])
def test_nodes_beyond_the_longest_path_are_padding(longest):
    chain = Tree(np.zeros((1, 9), int), [np.arange(9) - 1], longest)
    assert chain.depths().tolist() == [[n if n < longest else -1 for n in range(9)]]


def test_no_path_is_longer_than_the_tree():
    assert Tree([[1, 2]], [[-1, 0]], 99).longest_path == 2


def test_a_token_outside_the_vocabulary_is_padding_with_all_below_it():
    tree = Tree([[0, 4, 1, -2, 3]], [[-1, 0, 1, 0, 0]])
    assert tree.sanitized(4).parents.tolist() == [[-1, -1, -1, -1, 0]]


def test_a_cycle_is_an_error_or_under_jit_padding():
    tokens, parents = np.zeros((1, 4), int), np.array([[-1, 2, 1, 0]])
    with pytest.raises(ValueError, match="parents must be -1 or the index of an earlier node"):
        Tree(tokens, parents)
    assert jax.jit(lambda p: Tree(tokens, p).depths())(parents).tolist() == [[0, -1, -1, 1]]


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        (([1, 2], [-1, 0]), ValueError, r"\[B, N\]"),
        (([[1, 2]], [[-1]]), ValueError, r"\[B, N\]"),
        (([[1, 2]], [[-1, 1]]), ValueError, "an earlier node"),
        (([[1, 2]], [[-1, -2]]), ValueError, "an earlier node"),
        (([[1.0]], [[-1]]), TypeError, "tokens must hold integers"),
        (([[2**40]], [[-1]]), ValueError, "32 bits"),
        ((np.zeros((1, 1025), int), np.full((1, 1025), -1)), ValueError, "from 1 to 1024"),
    ],
)
def test_bad_trees_are_refused(arguments, error, message):
    with pytest.raises(error, match=message):
        Tree(*arguments)


def test_prints_as_a_tree_with_the_accepted_path_marked():
    assert TREE.render(np.array([[0, 2, 6, -1]])) == "7 *\n├─ 1\n│  └─ 3\n└─ 2 *\n   └─ 6 *"
    assert Tree.chain([[1, 2], [3, 4]]).render([[0, 1], [0, -1]], row=1) == "3 *\n└─ 4"
    assert str(Tree.chain([[1, 2], [3, 4]])) == "1\n└─ 2\n\n3\n└─ 4"
