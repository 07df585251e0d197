"""Runs the code in the README, the docs, the docstrings and the examples, on a tiny checkpoint."""

import doctest
import re
import runpy
import sys
from pathlib import Path

import jax
import pytest

import jspec.text.tokenizer
import jspec.verification
from jspec.models.checkpoints.source import Source

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
EXAMPLES = sorted(ROOT.glob("examples/*.py"))


@pytest.fixture(autouse=True)
def as_a_user_with_tiny_models(checkpoint, monkeypatch):
    locate = Source.__init__

    def locate_the_tiny_model(source, uri, *_):
        locate(source, uri if (Path(uri) / "adapter_config.json").exists() else checkpoint)

    monkeypatch.setattr(Source, "__init__", locate_the_tiny_model)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr(sys, "argv", ["example"])
    with jax.numpy_rank_promotion("allow"):
        yield


def marked(paths):
    """What needs Tunix runs in the environment that has it."""
    return [pytest.param(one, marks=[pytest.mark.tunix] * ("tunix" in one.name)) for one in paths]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", marked(PAGES), ids=lambda page: page.name)
def test_a_pages_code_runs_and_its_links_lead_somewhere(page):
    text, namespace = page.read_text(), {"__name__": "page"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        exec(compile(block, str(page), "exec"), namespace)
    for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", text):
        linked = page.parent / link if link else page
        assert linked.exists(), link
        assert not anchor or anchor in anchors(linked), f"{link}#{anchor}"


@pytest.mark.many_cases
@pytest.mark.parametrize("example", marked(EXAMPLES), ids=lambda path: path.stem)
def test_an_example_runs(example, capsys, monkeypatch):
    if example.stem == "harness":
        pytest.importorskip("lm_eval")
    if example.stem == "ray_data":
        pytest.skip("it starts a cluster, whose workers would load the real model")
    if example.stem == "demo":  # the tiny model's context is too short for the first prompt
        encode = jspec.text.tokenizer.encode_text
        monkeypatch.setattr(
            jspec.text.tokenizer, "encode_text", lambda *a, **k: encode(*a, **k)[:99]
        )
    runpy.run_path(str(example), run_name="__main__")
    printed = capsys.readouterr().out
    assert printed and "False" not in printed


def test_docstring_examples():
    results = doctest.testmod(jspec.verification)
    assert results.attempted and not results.failed
