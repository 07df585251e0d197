"""The tuner on simulated devices, with a clock that only the simulation advances."""

import dataclasses
import math

import numpy as np
import pytest

from jspec.engine.drafts.estimates import Costs
from jspec.engine.drafts.sharing import evenly, likeliest
from jspec.engine.drafts.tuner import StepSizes, StepSummary, Tuner

NODES, PASS = 16, 64
LIVE = np.arange(1, 257)
PASSES = -(-LIVE // PASS)
CPU = StepSizes(LIVE, np.hypot(1, LIVE / 8))
ACCELERATOR = StepSizes(PASS * PASSES, 2.0 * PASSES)


def limited_by_bandwidth(tokens):
    return 1 + tokens / 200


def limited_by_arithmetic(tokens):
    return 0.3 + 0.7 * tokens


def like_a_cpu(tokens):
    return 1 + tokens / 12


@dataclasses.dataclass
class Machine:
    """Runs jobs with a calibrated drafter of chains. A row is `chance` sure, or half as sure."""

    cost: object
    noise: float = 0.05
    drafting: float = 0.05  # of the time for one token
    resume_seconds: float = 0.0
    sizes: StepSizes = CPU
    foresees_resume: bool = True

    def __post_init__(self):
        self.tuner, self.rng = Tuner(), np.random.default_rng(0)

    def path_probs(self, chance, rows):
        return (chance / self.rng.integers(1, 3, (rows, 1))) ** np.arange(NODES)[None]

    def job(self, chance, steps, rows=1, slowdown=1.0, hard_steps=0):
        """Returns the speed as a share of the best fixed budget's, and against plain's."""
        self.tuner.begin_job()
        sizes = StepSizes(*(each[: rows * NODES] for each in self.sizes))
        self.used, tokens, seconds, paused = [], 0.0, 0.0, False
        for step in range(steps):
            resuming = paused * self.resume_seconds
            budget = self.tuner.choose(rows, sizes, steps - step, resuming * self.foresees_resume)
            if budget:
                self.tuner.record_resume(resuming)
            probs = self.path_probs(chance if step >= hard_steps else 0.1, rows) if budget else None
            size, paused = budget.tokens if budget else rows, not budget
            if budget and not budget.is_firm and self.sizes is CPU:
                size = self.tuner.revise(sizes, probs)
            taken = self.seconds(size, bool(budget)) * self.rng.lognormal(0, self.noise) * slowdown
            self.tuner.record(sizes, StepSummary(rows, size, probs, taken))
            tokens += np.sort(probs, axis=None)[-size:].sum() if budget else rows
            seconds += taken + resuming * bool(budget)
            self.used.append(size if budget else 0)
        best_first = np.sort(self.path_probs(chance, 100 * rows), axis=None)[::-1].cumsum() / 100
        fixed = [best_first[100 * n - 1] / self.seconds(n) for n in LIVE[rows : rows * NODES]]
        plain = rows / self.seconds(rows, has_drafts=False)
        rate = tokens / seconds * slowdown * math.exp(self.noise**2 / 2)
        return rate / max(plain, *fixed), rate / plain

    def seconds(self, tokens, has_drafts=True):
        return self.cost(tokens) + has_drafts * self.drafting * self.cost(1)


@pytest.mark.parametrize("rows", [1, 16])
@pytest.mark.parametrize("chance", [0.0, 0.3, 0.6, 0.9])
@pytest.mark.parametrize("cost", [limited_by_bandwidth, limited_by_arithmetic, like_a_cpu])
def test_it_comes_close_to_the_best_fixed_budget_and_never_far_behind_plain(cost, chance, rows):
    of_best, of_plain = Machine(cost).job(chance, 600, rows)
    assert of_best > 0.93 and of_plain > 0.975


@pytest.mark.parametrize("chance", [0.0, 0.7])
def test_noisy_timings_cost_little(chance):
    of_best, of_plain = Machine(like_a_cpu, noise=0.3).job(chance, 1000)
    assert of_best > 0.92 and of_plain > 0.95


def test_it_follows_a_workload_that_changes_and_a_machine_that_slows():
    machine = Machine(like_a_cpu, drafting=0.2)
    for chance, slowdown in [(0.0, 1), (0.95, 1), (0.0, 4), (0.95, 0.5), (0.0, 1)]:
        of_best, of_plain = machine.job(chance, 600, slowdown=slowdown)
        assert of_best > 0.9 and of_plain > 0.96


def test_a_job_of_misleading_steps_does_not_trap_the_next():
    machine = Machine(lambda tokens: 5.0 if tokens == 8 else 0.5)
    machine.job(0.99, 24, rows=8)
    machine.cost = like_a_cpu
    machine.job(0.05, 50, rows=8)  # by its end a trial has shown what plain steps cost
    speeds = [machine.job(0.05, 200, rows=8)[1] for _ in range(3)]
    assert speeds[0] > 0.95 and min(speeds[1:]) > 0.98


@pytest.mark.parametrize("resume", [1, 3])
def test_answers_that_begin_unsure_do_not_pause_a_good_draft_model(resume):
    machine = Machine(like_a_cpu, drafting=0.3, resume_seconds=resume)
    machine.tuner = Tuner(has_network=True)
    for _ in range(12):
        machine.job(0.95, 24, hard_steps=2)
        assert machine.used.count(0) <= 2


def test_plain_steps_are_timed_again_however_well_drafts_do():
    machine = Machine(limited_by_bandwidth)
    machine.job(0.8, 1000)
    assert 0 < machine.used[500:].count(0) < 15


@pytest.mark.parametrize("foresees_resume", [True, False])
def test_a_drafter_that_is_slow_to_wake_is_seldom_woken(foresees_resume):
    machine = Machine(like_a_cpu, drafting=0.3, resume_seconds=5, foresees_resume=foresees_resume)
    assert machine.job(0.0, 2000)[1] > 0.975


def test_a_long_run_of_plain_steps_is_seldom_looked_at(monkeypatch):
    looks, record = [], Costs.record
    monkeypatch.setattr(Costs, "record", lambda *given: looks.append(record(*given)))
    machine = Machine(limited_by_arithmetic)
    machine.job(0.1, 800, rows=16)
    assert 100 <= len(looks) < 140 and any(machine.used[400:])


def test_a_confident_draft_gets_a_wider_tree_than_an_unsure_one():
    machine = Machine(like_a_cpu)
    machine.job(0.6, 300)

    def nodes(chance):
        return machine.tuner.revise(CPU, chance ** np.arange(NODES)[None])

    assert nodes(0.02) == 1 and 2 <= nodes(0.6) <= 8 and nodes(0.98) == NODES


def test_what_drafting_costs_one_row_keeps_a_batch_from_trying_it():
    def drafts_for_a_batch(draft_seconds):
        tuner, path_probs = Tuner(has_network=True), 0.95 ** np.arange(NODES)[None]
        for step in range(20):
            seconds = draft_seconds * (step % 2 == 0)  # as when every other draft is a sure copy
            tuner.record(CPU, StepSummary(1, 8, path_probs, 1.0, seconds))
        tuner.begin_job()
        tuner.choose(6, CPU, 100, 0.0, draft_work=6)  # may be a trial
        return tuner.choose(6, CPU, 100, 0.0, draft_work=6) is not None

    assert drafts_for_a_batch(0.001) and not drafts_for_a_batch(2.0)


@pytest.mark.parametrize(("attention", "passes"), [(0.0, 1), (8.0, 2)])
def test_a_full_batch_takes_a_second_pass_only_if_long_texts_make_that_cheap(attention, passes):
    machine = Machine(lambda tokens: attention + math.ceil(tokens / PASS), sizes=ACCELERATOR)
    of_best, _ = machine.job(0.5, 1500, rows=PASS)
    assert of_best > 0.93
    assert max(np.median(machine.used[1000:]) / PASS, 1) == pytest.approx(passes, abs=passes - 1)


def test_drafts_fill_the_room_that_an_accelerators_pass_has_anyway():
    machine = Machine(lambda tokens: math.ceil(tokens / PASS), sizes=ACCELERATOR)
    machine.job(0.5, 100, rows=20)
    assert np.median(machine.used) == PASS


def test_nodes_go_to_the_likeliest_guesses_of_any_request():
    path_probs = np.array([[1, 0.2, 0.1, 0.1], [1, 1, 0.8, 0.3], [1, -1, -1, -1]])
    shares = [likeliest(path_probs, tokens).tolist() for tokens in (3, 5, 7)]
    assert shares == [[1, 1, 1], [1, 3, 1], [2, 4, 1]]


@pytest.mark.parametrize(("rows", "tokens"), [(3, 8), (8, 16), (11, 16), (11, 24), (20, 21)])
def test_even_shares_fill_whole_passes(rows, tokens):
    ends = np.cumsum(evenly(rows, tokens, 8, NODES))
    assert len(ends) == rows and ends[-1] == tokens
    assert tokens % 8 or set(range(8, tokens, 8)) <= set(ends.tolist())
