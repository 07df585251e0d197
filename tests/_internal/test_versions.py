"""The versions that jspec names as working are those that it is tested with."""

import runpy
import sys
import tomllib
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from jspec._internal import _flax

ROOT = Path(__file__).parents[2]


def locked():
    lines = (ROOT / "constraints.txt").read_text().splitlines()
    pins = [Requirement(line) for line in lines if not line.startswith("#")]
    return {
        pin.name: next(iter(pin.specifier)).version
        for pin in pins
        if pin.marker is None or pin.marker.evaluate()
    }


def test_every_dependency_is_locked_at_a_version_that_is_allowed():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    for wanted in map(Requirement, project["dependencies"]):
        assert locked()[wanted.name.replace("_", "-")] in wanted.specifier, "run make lock"


def test_a_flax_that_clashes_with_jax_is_named_along_with_a_pair_that_works(tmp_path, monkeypatch):
    (tmp_path / "flax.py").write_text("from jax._src.tree_util import what_was_removed")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "flax")
    pair = f"pip install jax=={locked()['jax']} flax=={locked()['flax']}"
    with pytest.raises(ImportError, match=rf"Flax \d.* JAX \d.*what_was_removed.*{pair}"):
        runpy.run_path(_flax.__file__)
