import itertools

import jax

from jspec import DraftNode, DraftTree
from jspec.cli import bench_tables
from jspec.engine import step_timer
from jspec.engine.drafts import draft_programs
from jspec.engine.passes.scorer import forward, keep, observe
from jspec.engine.passes.verify import verify
from jspec.engine.step_timer import StepTimer


class Device:
    """As an accelerator: a launch returns at once, and the time passes when the host waits."""

    def __init__(self):
        self.now = self.queued = 0.0

    def launch(self, seconds):
        self.queued += seconds

    def wait(self, _):
        self.now, self.queued = self.now + self.queued, 0.0


def test_each_program_is_charged_its_own_time_though_launches_do_not_wait(monkeypatch):
    device = Device()
    monkeypatch.setattr(jax, "block_until_ready", device.wait)
    monkeypatch.setattr(step_timer, "perf_counter", lambda: device.now)
    timer = StepTimer(lambda: device.now, waits=True)
    for is_prefill in True, False, False:
        timer.begin_step(is_timed=not is_prefill)
        timer.run(draft_programs.draft, lambda: device.launch(0.002))
        timer.run(forward, lambda: device.launch(1.0 if is_prefill else 0.010))  # noqa: B023
        for function in draft_programs.learn, draft_programs.catch_up, observe:
            timer.run(function, lambda: device.launch(0.001))
        timer.run(verify, lambda: device.launch(0.003))
        timer.run(keep, lambda: device.launch(0.004))
        device.now += 0.001
    timer.begin_step(is_timed=False)
    row = bench_tables.step_times({"x": timer}, {"x": []}).splitlines()[1]
    assert row.split() == ["x", "5.00", "10.00", "3.00", "4.00", "1.00", "23.00", "-"]


def test_calibration_sets_promises_beside_outcomes_by_drafter_and_depth():
    drafts = [("Ngram", 1, 0.9, "accepted"), ("Ngram", 1, 0.5, "rejected")]
    drafts += [("Ngram", 4, 0.1, "cut"), ("Ngram", 7, 0.3, "accepted")]
    nodes = tuple(DraftNode(0, "", -1, depth, name, *rest) for name, depth, *rest in drafts)
    lines = bench_tables.calibration([DraftTree(0, 0, "", nodes, (), ())]).splitlines()[1:]
    assert [line.split() for line in itertools.takewhile(bool, lines)] == [
        ["Ngram", "1", "2", "70%", "50%"],
        ["Ngram", "4+", "2", "20%", "100%"],
    ]
    assert "no drafts" in bench_tables.calibration([])
