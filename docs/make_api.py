"""Writes api.md from the docstrings of the public names: `python docs/make_api.py`."""

import enum
import importlib
import inspect
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path
from typing import Any

PAGE = Path(__file__).with_name("api.md")
MODULES = [
    "jspec",
    *(f"jspec.{name}" for name in ("drafters", "heads", "models", "processors", "rules")),
    *(f"jspec.{name}" for name in ("schedules", "server", "sgl")),
]
INTRODUCTION = """\
<!-- Made from the docstrings by make_api.py. -->
# API

These names are public, and keep working in later releases. So do `JspecLM` for
[lm-evaluation-harness](evaluation.md#lm-evaluation-harness), and `SpeculativeRollout` and
`SpeculativeSampler` for [Tunix](tunix.md). Every other module is internal.

In shapes, B is the batch, N the nodes of a tree, D its longest path and V the vocabulary. Results
are frozen dataclasses, and pytrees where they hold arrays.
"""


def signature(function: Any) -> str:
    """Without types, and with only the defaults that are simple values."""

    def bare(parameter: inspect.Parameter) -> inspect.Parameter:
        simple = isinstance(parameter.default, int | float | str | tuple | type | None)
        default = parameter.default if simple else ...
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([bare(one) for one in parameters if one.name != "self"]))


def as_markdown(docstring: str) -> str:
    def section(match: re.Match[str]) -> str:
        title, body = match[1], textwrap.dedent(match[2])
        if body.startswith(">>>"):
            return f"```pycon\n{body.rstrip()}\n```\n"
        body = re.sub(r"\n +", " ", body)
        if title != "Returns":
            body = re.sub(r"^([*\w, ]+):", r"- `\1`:", body, flags=re.M)
        return f"*{title}*\n\n{body}"

    return re.sub(r"^(\w+):\n((?:    .*\n)+)", section, docstring + "\n", flags=re.M)


def entry(level: int, name: str, value: Any) -> str:
    is_opaque = inspect.isclass(value) and (
        issubclass(value, Exception | enum.Enum) or getattr(value, "_is_protocol", False)
    )
    call = name + signature(value) if callable(value) and not is_opaque else name
    call = re.sub(r"<class '(\w+)'>", r"\1", call).replace("=Ellipsis", "=...")
    return f"{'#' * level} `{call}`\n\n{as_markdown(inspect.getdoc(value) or '')}"


def entries(name: str, value: Any) -> Iterator[str]:
    if isinstance(value, enum.EnumType):
        yield entry(3, name, value)
        yield ", ".join(f"`{member}`" for member in value.__members__) + "\n"
    elif inspect.isclass(value):
        yield entry(3, name, value)
        for member, own in vars(value).items():
            is_code = inspect.isroutine(own) or isinstance(own, property)
            if is_code and own.__doc__ and not member.startswith("_"):
                yield entry(4, f"{name}.{member}", getattr(value, member))
    elif callable(value):
        yield entry(3, name, value)
    elif not inspect.ismodule(value):
        yield f"### `{name} = {value}`\n"


def page() -> str:
    parts = [INTRODUCTION]
    for path in MODULES:
        module = importlib.import_module(path)
        parts.append(f"## {path}\n\n{inspect.getdoc(module)}\n")
        parts += [part for name in module.__all__ for part in entries(name, getattr(module, name))]
    return "\n".join(parts)


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
