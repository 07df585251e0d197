"""A selector's tables give the chances that scoring each path would, and the best paths."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special

import jspec
from jspec import noise
from jspec.drafters import Draft, DraftHead, Request
from jspec.drafters.ranking import SPREAD
from jspec.heads.targets import hidden_states
from jspec.processors import LogitBias, Processors
from tests import tiny
from tests.heads import made

TARGET = tiny.decoder()
TEXT = tiny.prompts([9])[0][0].tolist()
FEW = made.VOCABULARY[:12]  # all are candidates
DEPTH = 3


@jax.jit
def drafted(drafter, target, state, draft, processors):
    settings = target.vocab_size, 16, True, False, "jnp"
    request = Request(state.context, state.running, *settings, target=target)
    request = request.replace(notes=state.cache.notes, processors=processors)
    return drafter.propose(state.drafter_state, request, draft)[1]


def pool_of(head, guesses=(), temperature=0.0, processors=None, target=TARGET):
    """The chance of each path in the draft, and the state from which it was made."""
    drafter, sampling = DraftHead(head, DEPTH, width=3), jspec.Sampling(temperature)
    state = jspec.init(
        tiny.KEY, target, [TEXT], max_new_tokens=4, drafter=drafter, sampling=sampling
    )
    draft = Draft.start(state.context.last_token, DEPTH)
    if guesses:
        chain = jspec.Tree.chain([[TEXT[-1], *guesses]])
        draft = jax.jit(Draft.merge)(draft, chain, jnp.full(chain.tokens.shape, 0.5))
    draft = drafted(drafter, target, state, draft, Processors.of(processors))
    pool = jax.tree.map(lambda leaf: np.asarray(leaf)[0], draft)
    return state, {
        tuple(int(pool.tokens[n]) for n in pool.ancestors[node][::-1] if n > 0): pool.chances[node]
        for node in np.flatnonzero(pool.scores > -np.inf)[1:]
    }


def chains_along(head, paths, target=TARGET):
    texts = np.array([[*TEXT, *path, *[0] * (DEPTH - len(path))] for path in paths])
    taps, roots = hidden_states(target, texts, taps=head.taps), np.full((len(texts), 1), 8)
    chains = jax.jit(type(head).chains, static_argnums=5)(head, target, texts, taps, roots, DEPTH)
    return jax.tree.map(lambda leaf: np.asarray(leaf)[:, 0], chains)


@pytest.mark.parametrize("temperature", [0.0, 0.8])
def test_the_tree_is_a_beam_search_with_the_targets_noise(temperature):
    head = made.head("selector", FEW)
    state, pool = pool_of(head, temperature=temperature)
    gumbel = noise.gumbel_at(state.context.keys, np.arange(DEPTH)[None], np.array(FEW))[0]
    expected, beam = {}, {(): 1.0}
    for level in range(DEPTH):
        parents = (list(beam) * 3)[:3]
        scores = chains_along(head, parents).logits[:, level] + temperature * gumbel[level][None]
        chances = {
            (*parent, token): chance
            for parent, row in zip(parents, scipy.special.softmax(scores / SPREAD, 1), strict=True)
            for token, chance in zip(FEW, row, strict=True)
        }
        reach = {path: beam[path[:-1]] * chance for path, chance in chances.items()}
        beam = {path: reach[path] for path in sorted(reach, key=reach.get)[-3:]}
        expected |= {path: chances[path] for path in beam}
    assert pool == pytest.approx(expected, rel=1e-3)


def test_it_judges_other_drafters_guesses_unless_it_lacks_their_tokens():
    head, unknown = made.head("selector", FEW), 5
    alone = pool_of(head)[1]
    first = next(token for token in FEW if (token,) not in alone)
    guesses = first, unknown, FEW[3]
    pool, logits = pool_of(head, guesses)[1], chains_along(head, [guesses] * 3).logits[0]
    for level in (0, 2):
        own = scipy.special.softmax(logits[level] / SPREAD)[FEW.index(guesses[level])]
        assert pool[guesses[: level + 1]] == pytest.approx(0.05 * 0.5 + 0.95 * own, rel=1e-3)
    assert pool[guesses[:2]] == 0.5


@pytest.mark.slow
def test_a_forbidden_token_is_drafted_at_no_depth():
    head = made.head("selector", FEW)
    banned = {path[-1] for path in pool_of(head)[1]}
    pool = pool_of(head, processors=LogitBias(dict.fromkeys(banned, -np.inf)))[1]
    assert max(map(len, pool)) == DEPTH and not banned & {path[-1] for path in pool}


@pytest.mark.slow
def test_a_loaded_dflash_2_head_grows_by_look_ups_and_can_be_trained():
    oracles = Path(__file__).with_name("oracles")
    target = jspec.models.load(oracles / "target")
    head = jspec.heads.load(oracles / "zlab_dflash2", target)
    pool = pool_of(head, target=target)[1]
    chains = chains_along(head, list(pool), target)
    for row, path in enumerate(pool):
        block, own = (x[row, len(path) - 1] for x in (chains.block_logits, chains.logits))
        covered = scipy.special.softmax(block / SPREAD)[own > -np.inf].sum()
        chance = covered * scipy.special.softmax(own / SPREAD)[path[-1]]
        assert pool[path] == pytest.approx(chance, rel=1e-3)

    gradient = jax.jit(jax.grad(jspec.heads.loss, has_aux=True))
    of_head, _ = gradient(head, target, np.array([TEXT]), np.ones((1, len(TEXT))))
    assert all(0 < np.abs(leaf).max() < np.inf for leaf in jax.tree.leaves(of_head))


@pytest.mark.slow
def test_dsparks_confidence_scales_the_chances_below_each_node():
    head = made.head("dspark")
    pool = pool_of(head)[1]
    chains = chains_along(head, list(pool))
    for row, path in enumerate(pool):
        level, column = len(path) - 1, made.VOCABULARY.index(path[-1])
        share = scipy.special.softmax(chains.logits[row, level] / SPREAD)[column]
        confidence = scipy.special.expit(chains.confidence[row, level])
        assert pool[path] == pytest.approx(confidence * share, rel=1e-3)
