"""What a user's type checker sees."""

import pytest

from tests.examples.test_examples import EXAMPLES

OVERLOADS = """
from typing import assert_type
from jspec import LLM, Completion, Score

async def use(llm: LLM) -> None:
    assert_type(llm.generate("a").text, str)
    assert_type(llm.generate([{"role": "user", "content": "a"}], top_k=3), Completion)
    assert_type(llm.generate(["a", "b"], n=2), list[list[Completion]])
    assert_type(llm.complete([[1], [2]]), list[list[int]])
    assert_type(await llm.submit([1, 2]), Completion)
    assert_type(llm.submit("a", n=2).result(), list[Completion])
    assert_type(llm.score("a", ["b", "c"]), list[Score])
"""


@pytest.mark.slow
def test_the_examples_pass_and_each_overload_gives_its_type(tmp_path):
    api = pytest.importorskip("mypy.api")
    (program := tmp_path / "overloads.py").write_text(OVERLOADS)
    flags = ["--check-untyped-defs", "--allow-untyped-defs"]
    report, _, status = api.run([*flags, *map(str, [program, *EXAMPLES])])
    assert status == 0, report
