"""What is public must keep working. After adding to it, run this module to rewrite `api.txt`."""

import ast
import dataclasses
import enum
import importlib
import inspect
import re
from pathlib import Path

import pytest

import jspec
from docs import make_api
from docs.make_api import MODULES, signature

PINNED = Path(__file__).with_name("api.txt")
RELEASED = sorted(PINNED.parent.glob("api_*.txt"))  # never rewritten


def public():
    for path in MODULES:
        module = importlib.import_module(path)
        yield from ((f"{path}.{name}", getattr(module, name)) for name in module.__all__)


def describe(name, value):
    if inspect.ismodule(value):
        yield name
    elif not inspect.isclass(value):
        yield name + signature(value)
    elif issubclass(value, enum.Enum):
        yield from (f"{name}.{member.name} = {member.value}" for member in value)
    else:
        yield from describe_class(name, value)


def describe_class(name, cls):
    opaque = issubclass(cls, Exception) or getattr(cls, "_is_protocol", False)
    yield name if opaque else name + signature(cls)
    fields = (
        [field.name for field in dataclasses.fields(cls)] if dataclasses.is_dataclass(cls) else []
    )
    bases = [base for base in cls.__mro__ if re.match(r"jspec\.[a-z]", base.__module__)]
    for member in sorted({*fields, *(member for base in bases for member in vars(base))}):
        if not member.startswith("_"):
            value = getattr(cls, member, None)
            yield f"{name}.{member}" + (signature(value) if inspect.isroutine(value) else "")


def api():
    constant = (int, float)
    described = (
        [f"{name} = {value}"] if isinstance(value, constant) else describe(name, value)
        for name, value in public()
    )
    return [line for lines in described for line in lines]


def test_names_and_signatures_are_pinned():
    assert api() == PINNED.read_text().splitlines()
    assert len(jspec.__all__) <= 27


def parameters(line):
    """The positional ones in order and the others by name, each with its default or None."""
    listed = re.sub(r"<class '(\w+)'>", r"\1", line[line.index("(") :])
    arguments = ast.parse(f"def f{listed}: ...").body[0].args
    names = [one.arg for one in arguments.posonlyargs + arguments.args + arguments.kwonlyargs]
    defaults = [*arguments.defaults, *arguments.kw_defaults]
    defaults = [None] * (len(names) - len(defaults)) + defaults
    by_name = {name: one and ast.unparse(one) for name, one in zip(names, defaults, strict=True)}
    by_name |= {"*": "()"} if arguments.vararg else {}
    by_name |= {"**": "{}"} if arguments.kwarg else {}
    return names[: len(names) - len(arguments.kwonlyargs)], by_name


def still_serves(released, current):
    """Whether every use of the `released` line means the same under the `current` one."""
    if "(" not in released or "(" not in current:
        return released == current
    (old_order, old), (new_order, new) = parameters(released), parameters(current)
    kept = all(name in new and default in (None, new[name]) for name, default in old.items())
    optional = all(default is not None for name, default in new.items() if name not in old)
    same_order = new_order[: len(old_order)] == old_order
    return kept and optional and same_order and ("*" not in old or new_order == old_order)


def test_everything_that_was_released_still_works():
    def name_of(line):
        return re.match(r"[\w.]+", line)[0]

    current = {name_of(line): line for line in api()}
    released = [line for path in RELEASED for line in path.read_text().splitlines()]
    broken = [line for line in released if not still_serves(line, current.get(name_of(line), ""))]
    assert released and not broken


@pytest.mark.parametrize(
    ("current", "serves"),
    [
        ("f(a, b=1, c=2, *, e=0, d='x', **rest)", True),
        ("f(a=0, b=1, d='x', **rest)", True),
        ("f(a, *, d='x', **rest)", False),
        ("f(a, c=2, b=1, *, d='x', **rest)", False),
        ("f(a, *, b=1, d='x', **rest)", False),
        ("f(a, b=2, *, d='x', **rest)", False),
        ("f(a, b=1, *, d='y', **rest)", False),
        ("f(a, b=1, *, d='x', e, **rest)", False),
        ("f(a, b=1, *, d='x')", False),
        ("", False),
    ],
)
def test_only_additions_count_as_compatible(current, serves):
    assert still_serves("f(a, b=1, *, d='x', **rest)", current) == serves


def test_every_public_name_is_documented():
    assert make_api.PAGE.read_text("utf-8") == make_api.page(), "run docs/make_api.py"
    for name, value in public():
        assert value.__doc__ and not value.__doc__.startswith(
            f"{getattr(value, '__name__', name)}("
        ), name


if __name__ == "__main__":
    PINNED.write_text("\n".join(api()) + "\n")
