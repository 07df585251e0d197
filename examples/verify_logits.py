"""Verification alone: a tree and its logits in, the accepted path out."""

import jax
import jax.numpy as jnp

import jspec

WORDS = ["the", "cat", "dog", "sat", "ran", "down"]

tree = jspec.Tree(tokens=[[0, 2, 1, 4, 3]], parents=[[-1, 0, 0, 2, 2]])
# logits[b, n] scores the token after node n. Here the target wants "the cat sat down".
logits = 8 * jax.nn.one_hot(jnp.array([[1, 4, 3, 5, 5]]), len(WORDS))

verdict = jax.jit(jspec.verify)(jax.random.key(0), tree, logits, sampling=jspec.Sampling(0.7))

print(tree.render(verdict.indices, label=WORDS.__getitem__))
emitted = [WORDS[token] for token in verdict.tokens[0, : verdict.num_accepted[0] + 1]]
print("emitted:", *emitted)
assert emitted == ["cat", "sat", "down"]
