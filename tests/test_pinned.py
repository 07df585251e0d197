"""Users' seeds depend on these values, so they must never change."""

import jax
import numpy as np
import pytest

import jspec
from jspec.drafters import DraftModel
from tests import tiny

TARGET = tiny.decoder(layers=1)


def test_the_noise_and_a_stated_seeds_tokens():
    noise = jspec.gumbel_noise(jax.random.key(0), 0, 3)
    np.testing.assert_allclose(noise, [0.13791, -0.42599, 3.34404], atol=1e-5)

    llm, prompts = jspec.LLM(TARGET, tokenizer=tiny.Ids(), drafter=None), [[1, 2, 3], [4]]
    assert llm.complete(prompts, 8, n=2, temperature=1.0, top_p=0.9, seed=7) == [
        [[17, 19, 22, 3, 3, 7, 19, 22], [0, 20, 16, 5, 4, 16, 12, 20]],
        [[17, 10, 18, 20, 23, 22, 15, 11], [20, 22, 21, 20, 21, 3, 10, 8]],
    ]
    assert llm.complete(prompts, 8, temperature=1.0, seed=[0, 2**40]) == [
        [3, 3, 2, 21, 20, 13, 7, 3],
        [5, 17, 10, 19, 17, 17, 10, 9],
    ]


@pytest.mark.slow
def test_a_stated_seeds_tokens_where_they_depend_on_the_order_of_a_trees_nodes():
    drafter = DraftModel(tiny.perturbed(TARGET, 0.08), 7, width=4, nodes=64, sampled=True)
    settings = {"rule": jspec.rules.Traversal(), "sampling": jspec.Sampling(1.0)}
    prompts = tiny.prompts([3, 9, 5, 7])
    out = jspec.generate(tiny.KEY, TARGET, *prompts, max_new_tokens=60, drafter=drafter, **settings)
    assert out.tokens[:, -8:].tolist() == [
        [12, 6, 7, 3, 21, 4, 12, 8],
        [23, 6, 22, 7, 18, 8, 2, 7],
        [7, 17, 1, 1, 14, 2, 19, 20],
        [18, 8, 13, 10, 21, 17, 10, 10],
    ]
