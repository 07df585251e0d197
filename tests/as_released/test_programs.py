"""What release 30c55a2 gave for these calls is in `tokens.json`, and must not change.

Under every rule but the default the drafts shape the output, so this pins the drafts too.
"""

import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jspec
from jspec import rules
from jspec.drafters import Combined, DraftModel, Ngram, Recycle
from jspec.schedules import Schedule
from tests import tiny
from tests.as_released.programs import Bigrams, Transformer

RECORDED = Path(__file__).with_name("tokens.json")
TARGET, OWN = tiny.decoder(layers=1), Transformer(8, nnx.Rngs(0))
DRAFT = tiny.perturbed(TARGET, 0.08)
CALLS = {
    "a sampled tree": (
        TARGET,
        DraftModel(DRAFT, 5, width=3, nodes=24, sampled=True),
        rules.Traversal(),
    ),
    "a schedule": (TARGET, DraftModel(DRAFT, 7, schedule=Schedule(2, 1)), rules.Aligned(0.4)),
    "every drafter": (
        TARGET,
        Combined(Ngram(), Recycle(), DraftModel(DRAFT, 4, width=3, nodes=12)),
        rules.TargetOnly(),
    ),
    "a user's own": (OWN, Combined(Bigrams(), DraftModel(OWN, 1, width=2)), rules.Coupled()),
}


def run(name):
    target, drafter, rule = CALLS[name]
    sampling = jspec.Sampling(
        [0.9, 1.2, 0.7], top_k=[0, 9, 5], top_p=[0.9, 1, 0.8], repetition_penalty=[1, 1.2, 1]
    )
    arguments = {"max_new_tokens": 30, "drafter": drafter, "rule": rule, "sampling": sampling}
    out = jspec.generate(tiny.KEY, target, *tiny.prompts([3, 20, 33]), **arguments)
    return {"tokens": tiny.rows(out), "steps": out.steps.tolist(), "drafted": out.drafted.tolist()}


@pytest.mark.many_cases
@pytest.mark.parametrize("name", CALLS)
def test_a_seed_gives_the_releases_tokens_in_as_many_steps(name):
    assert run(name) == json.loads(RECORDED.read_text())[name]


def test_the_users_model_passes_the_check_and_its_own_inputs_still_work():
    jspec.models.check(OWN)
    assert OWN(jnp.ones((1, 4), int)).shape == (1, 4, 16)


def test_a_loaded_model_still_takes_a_dense_mask_and_returns_its_cache_written():
    ids = np.array([[3, 1, 4, 1, 5, 9]])

    @jax.jit
    def score(cache, tokens, slots):
        mask = jnp.arange(200)[None, None] <= slots[..., None]
        return TARGET.score(jspec.models.Inputs(tokens, slots, slots, mask), cache)

    first = score(TARGET.init_cache(1, 200), ids[:, :3], np.array([[0, 1, 2]]))
    second = score(first.cache, ids[:, 3:], np.array([[3, 4, 5]]))
    np.testing.assert_allclose(second.logits[0], tiny.forward(TARGET, ids[0])[3:], atol=1e-4)
