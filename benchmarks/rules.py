"""Tokens a step for each rule, on the same sampled drafts.

    python -m benchmarks.rules PROMPTS

SmolLM2-135M drafts for SmolLM2-360M at temperature 0.7. Both score each tree once, and every rule
then judges it with the same 16 keys.
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np

import jspec
from benchmarks import common
from benchmarks.common import smol
from jspec import rules
from jspec.models import passes
from jspec.text.tokenizer import load_tokenizer

SAMPLING = jspec.Sampling(0.7)
STEPS = 12
RULES = {
    "Coupled": rules.Coupled(),
    "TargetOnly": rules.TargetOnly(),
    "Rejection": rules.Rejection(),
    "Traversal": rules.Traversal(),
    "Aligned(0.5), lossy": rules.Aligned(0.5),
    "Typical(0.09, 0.3), lossy": rules.Typical(0.09, 0.3),
}


@jax.jit
def step(target, drafter, state):
    """The next state, and its tree with both models' logits."""
    after, info = jspec.step(target, state, drafter=drafter, rule=rules.Traversal())

    def score(model, cache):
        capacity = jax.tree.leaves(cache)[0].shape[-2]
        inputs = passes.tree_inputs(model, info.tree, state.context.lengths - 1, capacity)
        return passes.score(model, inputs, cache).logits

    # The later caches hold all the text before the root, which the draft's may not have before.
    return after, (
        info.tree,
        score(target, after.cache),
        score(drafter.model, after.drafter_state.progress.cache),
    )


def main(path):
    target, draft = (jspec.models.load(smol(size), "float32") for size in ("360M", "135M"))
    short = common.short(common.prompt_ids(load_tokenizer(smol("135M")), path))
    prompts = np.array([np.pad(ids, (0, common.SHORT_TOKENS - len(ids))) for ids in short])
    drafter = jspec.drafters.DraftModel(draft, 4, width=2, nodes=8, sampled=True)
    settings = {"max_new_tokens": 5 * STEPS, "drafter": drafter, "sampling": SAMPLING}
    state = jspec.init(jax.random.key(0), target, prompts, list(map(len, short)), **settings)
    kept = {name: [] for name in RULES}
    for _ in range(STEPS):
        running, position = state.running, state.context.position
        state, case = step(target, drafter, state)
        for name, rule in RULES.items():
            for key in jax.random.split(jax.random.key(1), 16):
                verdict = jspec.verify(key, *case, sampling=SAMPLING, position=position, rule=rule)
                kept[name].append(verdict.num_accepted[running])
    print(f"{len(jnp.concatenate(kept['Coupled'])) // 16} trees of 8 nodes, 4 deep\n")
    rows = [[name, f"{1 + jnp.concatenate(counts).mean():.2f}"] for name, counts in kept.items()]
    common.print_table(["rule", "tokens a step"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts")
    main(parser.parse_args().prompts)
