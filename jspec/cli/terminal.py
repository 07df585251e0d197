"""Makes a model's text safe to print."""

import os
import re
import sys

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """Spells out every control character but the tab and the newline."""
    return _CONTROL.sub(lambda match: f"\\x{ord(match[0]):02x}", text)


def colored(text: str, code: int | None) -> str:
    return printable(text) if code is None else f"\x1b[{code}m{printable(text)}\x1b[0m"


def wants_color() -> bool:
    return sys.stdout.isatty() and not os.environ.get("NO_COLOR")
