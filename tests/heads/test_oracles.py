"""Heads give the logits of their own packages, which make_oracles.py recorded."""

import functools
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy

import jspec
import jspec.heads
from jspec._internal._pytree import Pytree
from jspec.drafters import DraftHead
from jspec.heads.targets import hidden_states
from tests.tiny import KEY

ORACLES = Path(__file__).parent / "oracles"
NAMES = sorted(path.parent.name for path in ORACLES.glob("*/expected.safetensors"))
WRONG = 47  # a token that the text lacks


@functools.cache
def target():
    return jspec.models.load(ORACLES / "target")


@functools.cache
def head_of(name):
    return jspec.heads.load(ORACLES / name, target())


@functools.cache
def expected(name):
    return safetensors.numpy.load_file(ORACLES / name / "expected.safetensors")


@functools.cache
def streams():
    """[T, L + 1, H] what enters each layer, and leaves the last."""
    taps = tuple(range(target().layer_count + 1))
    return np.asarray(hidden_states(target(), expected(NAMES[0])["tokens"][None], taps=taps))[0]


@functools.partial(jax.jit, static_argnames="depth")
def run_chains(head, *arguments, depth):
    return head.chains(*arguments, depth)


def chains(name, states=None):
    head, oracle = head_of(name), expected(name)
    states = streams()[:, head.taps] if states is None else states
    text = oracle["tokens"][None], states[None], oracle["roots"][None]
    found = run_chains(head, target(), *text, depth=oracle["logits"].shape[1])
    return jax.tree.map(lambda leaf: np.asarray(leaf)[0], found)


def assert_close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=0, atol=2e-4)


@pytest.mark.many_cases
@pytest.mark.parametrize("name", NAMES)
def test_training_pass_equals_the_oracle(name):
    found, oracle = chains(name), expected(name)
    assert_close(found.logits, oracle["logits"])
    assert (found.confidence is None) == ("chances" not in oracle)
    if "chances" in oracle:
        assert_close(1 / (1 + np.exp(-found.confidence)), oracle["chances"])


@pytest.mark.many_cases
@pytest.mark.parametrize("name", NAMES)
def test_any_tap_that_is_off_by_one_would_show(name):
    taps = np.array(head_of(name).taps)
    for one in np.eye(len(taps), dtype=int):
        for wrong in (taps + one, np.abs(taps - one)):  # nothing lies before the embedding
            logits = chains(name, streams()[:, wrong]).logits
            assert not np.allclose(logits, expected(name)["logits"], atol=0.05)


@pytest.mark.parametrize("name", [name for name in NAMES if "eagle" in name])
def test_eagle_without_its_shift_would_show(name):
    """Each token then meets the state at its own position, not the one before."""
    own_states = np.roll(streams()[:, head_of(name).taps], -1, axis=0)
    assert not np.allclose(chains(name, own_states).logits, expected(name)["logits"], atol=0.05)


class Reciting(Pytree):
    """`model`'s hidden states, with logits that always choose the next token of `text`."""

    model: Any
    text: jax.Array

    def __getattr__(self, name):
        return getattr(vars(self)["model"], name)

    def score(self, inputs, cache):
        following = self.text.at[inputs.positions + 1].get(mode="clip")
        logits = jax.nn.one_hot(following, self.model.vocab_size)
        return self.model.score(inputs, cache).replace(logits=logits)


class Steered(Pytree):
    """Makes `inner` draft below the true text, and keeps its logits there in the state.

    The true chain competes with a wrong one, so that its nodes and places are not the first.
    """

    inner: DraftHead
    text: jax.Array
    accepted: jax.Array  # [B] after this many drafts, the chain is spoiled for the target

    def __getattr__(self, name):
        return getattr(vars(self)["inner"], name)

    def init(self, request):
        logits = jnp.zeros((len(request.active), self.depth, request.vocab_size))
        return self.inner.init(request), logits

    def propose(self, state, request, draft):
        depth, level = self.depth, np.arange(self.depth)
        true = self.text.at[request.context.lengths[:, None] + level[None]].get(mode="clip")
        tokens = jnp.concatenate([draft.tokens, jnp.full_like(true, WRONG), true], axis=1)
        true_parents = np.where(level, depth + level, 0)
        parents = jnp.broadcast_to(np.r_[-1, level, true_parents], tokens.shape)
        draft = draft.merge(jspec.Tree(tokens, parents), jnp.ones(tokens.shape))

        # With no hits, the head is not trusted to lower the chains' chances.
        inner = state[0].replace(hit_rate=0 * state[0].hit_rate)
        inner, draft = self.inner.propose(inner, request.replace(wants_logits=True), draft)
        logits = draft.logits_at(jnp.broadcast_to(true_parents, true.shape))
        is_spoiled = jnp.arange(draft.size)[None] == 1 + depth + self.accepted[:, None]
        is_spoiled &= self.accepted[:, None] < depth
        spoiled = jnp.where(is_spoiled, WRONG, draft.tokens)
        return (inner, logits), draft.replace(tokens=spoiled, logits=None)

    def update(self, state, outcome):
        return self.inner.update(state[0], outcome), state[1]


@pytest.mark.many_cases
@pytest.mark.parametrize(
    "name",
    ["specforge_eagle3", "speculators_eagle31", "zlab_dflash2", "speculators_dspark_rnn_in_place"],
)
def test_decoding_equals_the_oracle_after_any_number_of_accepted_drafts(name):
    assert_decodes_as(expected(name), head_of(name), Reciting(target(), expected(name)["tokens"]))


def assert_decodes_as(oracle, head, model):
    text, depth, lengths = oracle["tokens"], oracle["logits"].shape[1], np.array([1, 2, 3, 7, 9])
    columns = slice(None) if head.vocabulary is None else head.vocabulary
    rows = np.arange(len(lengths), dtype=np.int32)
    drafter = Steered(DraftHead(head, depth, width=2, nodes=3 * depth, pass_cost=0), text, rows)
    prompts = np.where(np.arange(9) < lengths[:, None], text[:9], WRONG)
    state = jspec.init(KEY, model, prompts, lengths, max_new_tokens=32, drafter=drafter)

    before, seen = np.full(len(rows), -1), set()
    for step in range(7):
        roots, accepted = np.asarray(state.context.lengths) - 1, (rows + step) % (depth + 1)
        state, info = jspec.step(model, state, drafter=drafter.replace(accepted=accepted))
        known = np.isin(roots, oracle["roots"])
        logits = np.asarray(state.drafter_state[1])[known]
        assert_close(logits[..., columns], oracle["logits"][roots[known] - 1])
        np.testing.assert_array_equal(np.asarray(info.accepted)[known], accepted[known])
        seen |= set(before[known])
        before = accepted
    assert seen == set(range(-1, depth + 1))
