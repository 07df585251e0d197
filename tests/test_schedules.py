import math

import numpy as np
import pytest

from jspec.schedules import MAX_K, Schedule


@pytest.mark.parametrize("scheduler", [0, 0.1, 0.5, 1, 2, 3.7, 1e-12, 1e12])
def test_every_step_follows_the_formula(scheduler):
    def expected(k, accepted):
        if scheduler == 0:
            return k
        if accepted == k:
            return min(k + math.floor(k * scheduler), MAX_K)
        return max(k - (k - accepted - 1) // scheduler, 1)

    pairs = [(k, accepted) for k in range(1, MAX_K + 1) for accepted in range(k + 1)]
    got = Schedule(5, scheduler).next(*np.array(pairs).T)
    assert got.tolist() == [expected(*pair) for pair in pairs]


@pytest.mark.parametrize("scheduler", [-1, math.inf, math.nan, True, "2"])
def test_a_bad_scheduler_is_refused(scheduler):
    with pytest.raises((TypeError, ValueError), match="scheduler must be"):
        Schedule(5, scheduler)
