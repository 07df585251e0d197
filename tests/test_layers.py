import ast
import collections
import functools
import re
import subprocess
import sys
from pathlib import Path

import jspec

PACKAGE = Path(jspec.__file__).parent
# A module imports only from its own layer and earlier ones, as in docs/architecture.md.
LAYERS = [
    ["_internal"],
    ["tree", "sampling", "noise", "context", "encoded", "quantized"],
    ["processors", "grammar"],
    ["pallas", "cpu"],
    ["logits", "rules", "verification"],
    ["sgl"],
    ["models"],
    ["heads"],
    ["drafters", "schedules"],
    ["decode"],
    ["text"],
    ["engine"],
    ["llm"],
    ["integrations", "server"],
    ["cli", "__main__", "__init__", "__version__"],
]
LAYER = {name: rank for rank, names in enumerate(LAYERS) for name in names}


@functools.cache
def imports():
    return list(find_imports())


def find_imports():
    for path in PACKAGE.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import | ast.ImportFrom):
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                yield from ((path.relative_to(PACKAGE), prefix + one.name) for one in node.names)


def test_imports_point_only_to_earlier_layers():
    own = [(path, name) for path, name in imports() if name.startswith("jspec.")]
    assert own
    for path, name in own:
        assert LAYER[name.split(".")[1]] <= LAYER[path.parts[0].removesuffix(".py")], (path, name)


def test_jaxs_private_modules_are_used_in_one_file_and_pytorch_in_none():
    assert {path for path, name in imports() if "._src" in name} == {Path("_internal/_private.py")}
    assert not [path for path, name in imports() if name.startswith("torch")]


def test_front_doors_reach_the_engine_only_through_the_llm():
    """Ruff keeps them from its private attributes."""
    doors = [name for path, name in imports() if path.parts[0] in ("cli", "integrations", "server")]
    assert "jspec.llm.LLM" in doors
    of_the_engine = {
        name for name in doors if name.startswith(("jspec.engine", "jspec.llm.client"))
    }
    assert of_the_engine == {"jspec.engine.step_timer.StepTimer"}  # which `LLM.timed_steps` gives


def test_no_module_imports_anothers_private_name():
    own = [(path, name) for path, name in imports() if name.startswith("jspec.")]
    private = [(path, name) for path, name in own if re.search(r"\._[a-zA-Z]\w*$", name)]
    assert {name.rpartition(".")[0] for _, name in private} == {"jspec._internal"}


def test_no_two_classes_share_a_name():
    nodes = (node for path in PACKAGE.rglob("*.py") for node in ast.parse(path.read_text()).body)
    names = [node.name.lstrip("_") for node in nodes if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1] == []


def test_importing_loads_neither_flax_nor_transformers():
    code = "from jspec import *; import sys; assert not {'flax', 'transformers'} & {*sys.modules}"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_twins_in_jnp_import_nothing_from_a_kernel():
    of_twins = [name for path, name in imports() if path.name.startswith("portable_")]
    of_kernels = [name for name in of_twins if name.startswith(("jspec.pallas", "jspec.cpu"))]
    # That module only says how weights are stored.
    assert of_twins and all(name.startswith("jspec.cpu.matrices.") for name in of_kernels)


def test_the_docs_and_comments_name_only_files_that_exist():
    root = PACKAGE.parent
    folders = "jspec", "tests", "benchmarks", "examples", "docs"
    files = [str(path) for folder in folders for path in (root / folder).rglob("*.py")]
    texts = [*root.glob("docs/*.md"), *PACKAGE.rglob("*.py")]
    named = {name for path in texts for name in re.findall(r"`([\w/]+\.py)`", path.read_text())}
    assert "engine/engine.py" in named
    assert not [name for name in named if not any(path.endswith(f"/{name}") for path in files)]
