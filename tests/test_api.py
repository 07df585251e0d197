"""What is public must keep working. After adding to it, run this file to rewrite `api.txt`."""

import dataclasses
import enum
import importlib
import inspect
from pathlib import Path

import jspec

PINNED = Path(__file__).with_name("api.txt")
MODULES = [
    "jspec",
    *(f"jspec.{name}" for name in ("drafters", "models", "rules", "schedules", "sgl")),
]


def public():
    for path in MODULES:
        module = importlib.import_module(path)
        yield from ((f"{path}.{name}", getattr(module, name)) for name in module.__all__)


def signature(function):
    def bare(parameter):
        simple = isinstance(parameter.default, int | float | str | tuple | type | None)
        default = parameter.default if simple else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(one) for one in parameters if one.name != "self"]))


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
    for member in sorted({*fields, *vars(cls)}):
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
    assert len(jspec.__all__) <= 25


def test_every_public_name_is_documented():
    manual = "".join(page.read_text() for page in (PINNED.parents[1] / "docs").glob("*.md"))
    for name, value in public():
        assert name.rpartition(".")[2].removesuffix("_cpu") in manual, name
        assert value.__doc__ and not value.__doc__.startswith(
            f"{getattr(value, '__name__', name)}("
        ), name


if __name__ == "__main__":
    PINNED.write_text("\n".join(api()) + "\n")
