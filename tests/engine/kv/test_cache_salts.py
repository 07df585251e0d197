"""Nothing that one request has read or written reaches a request with another salt."""

import jax.numpy as jnp
import numpy as np
import pytest

import jspec
from jspec.drafters import Recycle
from jspec.engine.drafts.history import History
from jspec.engine.request import EngineRequest
from tests import tiny
from tests.engine.small import MODEL, new_llm

pytestmark = pytest.mark.usefixtures("small_pages")

SECRET = [3, 1, 4, 1, 5, 9, 2, 6, 5, 3]


@pytest.mark.usefixtures("either_cache")
def test_a_prefix_is_shared_only_within_one_salt():
    llm, expected = new_llm(batch_size=2), tiny.plain(MODEL, SECRET, 3)
    for salt in None, "a", "b", "":
        first, second = (llm.generate(SECRET, 3, cache_salt=salt) for _ in range(2))
        assert (first.stats.cached_tokens, second.stats.cached_tokens) == (0, len(SECRET) - 1)
        assert first.token_ids == second.token_ids == expected

    together = llm.generate([SECRET] * 3, 3, cache_salt=["c", "d", "c"])
    assert [one.stats.cached_tokens for one in together] == [0, 0, len(SECRET) - 1]
    assert [one.token_ids for one in together] == [expected] * 3

    cached = [llm.score(SECRET, [1], cache_salt=salt).cached_tokens for salt in ("e", "e", "a")]
    assert cached == [0, len(SECRET) - 1, len(SECRET) - 1]


def test_samples_draft_only_from_those_with_their_salt():
    history, prompt = History(99, 0), np.array(SECRET, np.int32)
    requests = [EngineRequest(prompt=prompt, budget=1, key=None, cache_salt=x) for x in "aab"]
    for request in requests:
        history.add(request)
    history.remove(requests[0])
    assert [history.outputs_for(one).tolist() for one in requests[1:]] == [[*SECRET[2:], -1], []]
    assert requests[0].prompt_hash == requests[1].prompt_hash != requests[2].prompt_hash


def test_recycled_tokens_stay_within_their_salt():
    secret = np.random.default_rng(0).permutation(200)
    table = 9 * np.eye(200, dtype=np.float32)[np.roll(secret, -1)][np.argsort(secret)]
    model = jspec.models.from_function(lambda table, ids: table[ids], jnp.array(table))
    llm = new_llm(model, drafter=Recycle(width=1), batch_size=1)

    def accepted(salt):
        result = llm.generate(secret[:1], 12, cache_salt=salt)
        assert result.token_ids == secret[1:13].tolist()
        return result.stats.accepted

    for salt in "a", "b":
        assert accepted(salt) <= 1 and accepted(salt) >= 8
    assert accepted(None) <= 1
