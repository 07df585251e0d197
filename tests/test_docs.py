"""Runs the code in the README, the docs and the docstrings, on a tiny checkpoint."""

import doctest
import re
from pathlib import Path

import pytest

import jspec.verification

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]

pytestmark = pytest.mark.usefixtures("as_a_user_with_tiny_models")


def marked(page):
    """What needs Tunix runs in the environment that has it."""
    marks = {"README.md": [], "tunix.md": [pytest.mark.tunix]}
    return pytest.param(page, marks=marks.get(page.name, [pytest.mark.slow]), id=page.name)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize(
    "page", [marked(page) for page in PAGES if "```python" in page.read_text()]
)
def test_a_pages_code_runs(page):
    text, namespace = page.read_text(), {"__name__": "page"}
    for block in re.findall(r"^```python\n(.*?)^```", text, re.M | re.S):
        exec(compile(block, str(page), "exec"), namespace)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for link, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / link if link else page
        assert linked.exists(), link
        assert not anchor or anchor in anchors(linked), f"{link}#{anchor}"


def test_docstring_examples():
    results = doctest.testmod(jspec.verification)
    assert results.attempted and not results.failed
