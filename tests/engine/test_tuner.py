"""The tuner on simulated devices, with a clock that only the simulation advances."""

import dataclasses
import math

import numpy as np
import pytest

from jspec.engine.estimates import Shape, StepSummary
from jspec.engine.tuner import Tuner


def limited_by_bandwidth(shape):
    return 1 + math.prod(shape) / 200


def limited_by_arithmetic(shape):
    return 0.3 + 0.7 * math.prod(shape)


def like_a_cpu(shape):
    return 1.0 if shape == (1, 1) else 1.25 + math.prod(shape) / 25


@dataclasses.dataclass
class Machine:
    """Runs jobs with a drafter whose tree is a chain, and that always expects `promise` a draft."""

    cost: object
    noise: float = 0.05
    resume_seconds: float = 0.0
    promise: float = 0.6

    def __post_init__(self):
        self.tuner, self.rng = Tuner(), np.random.default_rng(0)

    def shapes(self, rows):
        return [Shape(rows, nodes) for nodes in (1, 2, 4, 8, 16, 32) if rows * nodes <= 32]

    def job(self, chance, steps, rows=1, slowdown=1.0, hard_steps=0):
        """Returns the speed as a share of the best shape's, and as a multiple of plain's."""
        self.tuner.begin_job()
        self.used, tokens, seconds, paused = [], 0.0, 0.0, False
        for step in range(steps):
            resuming = paused * self.resume_seconds
            choice = self.tuner.choose(self.shapes(rows), steps - step, resuming)
            shape, paused = choice.shape, choice.shape.nodes == 1
            kept = self.rng.geometric(1 - chance * (step >= hard_steps), rows)
            kept = np.minimum(kept, shape.nodes)
            hits = (np.arange(shape.nodes)[None] < kept[:, None]).mean(0)
            taken = slowdown * self.cost(shape) * self.rng.lognormal(0, self.noise)
            path_probs, resuming = (
                (None, 0.0) if paused else (self.promise ** np.arange(32), resuming)
            )
            scored = self.promise ** np.arange(shape.nodes)
            self.tuner.record(StepSummary(shape, hits, path_probs, scored, taken, 0.0, resuming))
            tokens, seconds = tokens + kept.mean(), seconds + taken + resuming
            self.used.append(shape.nodes)
        rates = [sum(chance**n for n in range(s.nodes)) / self.cost(s) for s in self.shapes(rows)]
        rate = tokens / seconds * slowdown * math.exp(self.noise**2 / 2)
        return rate / max(rates), rate / rates[0]


@pytest.mark.parametrize("chance", [0.0, 0.2, 0.5, 0.8])
@pytest.mark.parametrize("cost", [limited_by_bandwidth, limited_by_arithmetic, like_a_cpu])
def test_it_comes_close_to_the_best_fixed_size(cost, chance):
    of_best, of_plain = Machine(cost).job(chance, 1500)
    assert of_best > 0.9 and of_plain > 0.95


@pytest.mark.parametrize("chance", [0.0, 0.7])
def test_noisy_timings_cost_little(chance):
    of_best, of_plain = Machine(like_a_cpu, noise=0.3).job(chance, 1500)
    assert of_best > 0.88 and of_plain > 0.93


def test_it_follows_a_workload_that_changes_and_a_machine_that_slows():
    machine = Machine(like_a_cpu)
    for chance, slowdown in [(0.0, 1), (0.85, 1), (0.0, 4), (0.85, 0.5), (0.0, 1)]:
        of_best, of_plain = machine.job(chance, 600, slowdown=slowdown)
        assert of_best > 0.8 and of_plain > 0.94


def test_a_job_of_misleading_steps_does_not_trap_the_next():
    machine = Machine(like_a_cpu)
    machine.job(0.3, 200, rows=8)
    # Wide trees look free and perfect, and plain steps slow.
    machine.cost = lambda shape: 5.0 if shape.nodes == 1 else 0.5
    machine.job(0.99, 24, rows=8)
    machine.cost = like_a_cpu
    speeds = [machine.job(0.05, 200, rows=8)[1] for _ in range(3)]
    assert speeds[0] > 0.93 and min(speeds[1:]) > 0.97


@pytest.mark.parametrize("resume", [1, 3])
def test_answers_that_begin_with_misses_do_not_pause_a_good_draft_model(resume):
    machine = Machine(
        lambda shape: like_a_cpu(shape) + 0.3 * (shape.nodes > 1), resume_seconds=resume
    )
    machine.tuner, machine.promise = Tuner(has_draft_model=True), 0.8
    for _ in range(12):
        machine.job(0.75, 24, hard_steps=2)
        assert machine.used.count(1) <= 4


def test_plain_steps_are_timed_again_however_well_drafts_do():
    machine = Machine(limited_by_bandwidth)
    machine.job(0.8, 1000)
    assert 0 < machine.used[500:].count(1) < 25


def test_a_drafter_that_is_slow_to_wake_is_seldom_woken():
    assert Machine(like_a_cpu, resume_seconds=5).job(0.0, 2000)[1] > 0.95


def test_a_confident_draft_gets_a_wider_tree_than_an_unsure_one():
    machine = Machine(like_a_cpu)
    machine.job(0.6, 300)

    def nodes(chance):
        return machine.tuner.revise(machine.shapes(1), chance ** np.arange(32)).nodes

    assert nodes(0.02) == 1 and 2 <= nodes(0.6) <= 8 and nodes(0.98) >= 16


def test_what_drafting_costs_one_row_keeps_a_batch_from_trying_it():
    def first_choice_for_a_batch(draft_seconds):
        tuner, path_probs = Tuner(has_draft_model=True), 0.9 ** np.arange(32)
        for step in range(20):
            seconds = draft_seconds * (step % 2 == 0)  # as when every other draft is a sure copy
            hits = path_probs[:8]
            tuner.record(StepSummary(Shape(1, 8), hits, path_probs, hits, 1.0, seconds))
        return tuner.choose([Shape(16, 1), Shape(16, 2)], 100, 0.0).shape.nodes

    assert first_choice_for_a_batch(0.001) == 2 and first_choice_for_a_batch(0.5) == 1
