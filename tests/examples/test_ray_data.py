"""The Ray example, on a cluster that stays on this machine."""

import runpy
import sys
from pathlib import Path

import pytest

import jspec

pytestmark = pytest.mark.ray

EXAMPLE = Path(__file__).parents[2] / "examples" / "ray_data.py"
COUNTRIES = ["France", "Italy", "Japan", "Peru", "Norway", "Egypt"]


@pytest.fixture
def cluster(tmp_path, monkeypatch):
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    # On Linux too, this binds Ray to 127.0.0.1. Otherwise it looks for a route to a public address.
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    # Without this file, Ray asks three clouds' metadata servers where it is, statistics or not.
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    monkeypatch.setenv("HOME", str(tmp_path))
    import ray  # only now: it reads those settings once

    # With no TPU declared, it asks no metadata server about one.
    ray.init("local", num_cpus=4, num_gpus=0, resources={"TPU": 0}, include_dashboard=False)
    yield
    ray.shutdown()


@pytest.mark.usefixtures("cluster")
def test_ray_data_answers_each_row_as_if_alone(checkpoint, capsys, monkeypatch):
    replicas, rows_per_batch = "2", "5"
    monkeypatch.setattr(sys, "argv", ["example", str(checkpoint), replicas, rows_per_batch])
    runpy.run_path(str(EXAMPLE), run_name="__main__")
    printed = capsys.readouterr().out

    llm = jspec.LLM(checkpoint, drafter=None)
    for row in range(2 * len(COUNTRIES)):
        question = f"What is the capital of {COUNTRIES[row // 2]}?"
        alone = llm.generate(
            [[{"role": "user", "content": question}]], 32, temperature=0.7, seed=[row]
        )[0]
        assert f"[{row}] {question} {alone.text!r} ({alone.finish_reason})" in printed
