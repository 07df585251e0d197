"""Heads that jspec saves open in the speculators package. Run with `make test-speculators`."""

from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest

import jspec
import jspec.heads
from jspec.heads.targets import hidden_states
from tests.tiny import KEY, perturbed

pytestmark = pytest.mark.speculators

TARGET = Path(__file__).parent / "oracles" / "target"
TOKENS = np.random.default_rng(0).integers(0, 48, 16)
DEPTH = 3


@pytest.fixture(scope="module")
def target():
    return jspec.models.load(TARGET)


def in_speculators(folder):
    """Its guesses from every root, with the states of transformers' copy of the target."""
    import torch
    import transformers

    from tests.heads import references

    speculators = references.import_speculators()
    config = speculators.SpeculatorModelConfig.from_pretrained(folder)
    config.transformer_layer_config._attn_implementation = "eager"  # the default needs compiling
    # It takes a missing table from the target only if the memory under it happens to hold a NaN.
    with mock.patch.object(torch, "empty_like", torch.zeros_like):
        model = speculators.SpeculatorModel.from_pretrained(folder, config=config)
    target, tokens = transformers.LlamaForCausalLM.from_pretrained(TARGET), torch.tensor(TOKENS)
    with torch.no_grad():
        streams = target(tokens[None], output_hidden_states=True).hidden_states
        features = torch.cat([streams[tap] for tap in model.target_layer_ids], -1)
        if config.speculators_model_type == "eagle3":
            return model, references.eagle_chains(model, tokens, features, DEPTH)
        return model, references.block_chains(model, tokens, features)


@pytest.mark.parametrize("vocabulary", [None, np.arange(2, 48, 3)], ids=["all", "some"])
@pytest.mark.parametrize("kind", ["eagle3", "dspark"])
def test_a_saved_head_has_the_same_logits_in_speculators(target, kind, vocabulary, tmp_path):
    block_size = DEPTH if kind == "dspark" else None
    head = jspec.heads.create(
        KEY, target, kind, vocabulary=vocabulary, layers=2, block_size=block_size
    )
    head = perturbed(head, 0.2)  # some weights start as zeros or ones, which would hide a mistake
    jspec.heads.save(head, tmp_path, target=target)
    model, theirs = in_speculators(tmp_path)

    tokens, roots = TOKENS[None], np.arange(1, len(TOKENS) - DEPTH)[None]
    states = hidden_states(target, tokens, taps=head.taps)
    ours = jax.jit(lambda head: head.chains(target, tokens, states, roots, DEPTH))(head)
    np.testing.assert_allclose(ours.logits[0], theirs["logits"], rtol=0, atol=2e-4)
    if kind == "dspark":
        np.testing.assert_allclose(jax.nn.sigmoid(ours.confidence[0]), theirs["chances"], atol=2e-4)
    assert jspec.heads.load(tmp_path, target).config == head.config  # it drops the copies again
    if vocabulary is not None:
        np.testing.assert_array_equal(np.arange(len(vocabulary)) + model.d2t.numpy(), vocabulary)
        np.testing.assert_array_equal(np.flatnonzero(model.t2d.numpy()), vocabulary)
