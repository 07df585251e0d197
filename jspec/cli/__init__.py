"""The `jspec` command. It parses its arguments before importing JAX, so `--help` is instant."""

import contextlib
import importlib
import os
import sys
import warnings
from collections.abc import Sequence

from jspec.cli.parser import make_parser
from jspec.cli.terminal import printable


def main(argv: Sequence[str] | None = None) -> int:
    args = make_parser().parse_args(argv)
    try:
        _prepare_libraries()
        status = importlib.import_module(f"jspec.cli.{args.command}").run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        print("\njspec: interrupted", file=sys.stderr, flush=True)
        if argv is None:  # a compilation can't be stopped, and Python would wait for it
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(130)
        return 130
    except BrokenPipeError:
        # Python would otherwise complain as it flushes standard output on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError, MemoryError, ImportError) as error:
        _report("error", str(error) or "out of memory")  # a MemoryError has no message
        return 2


def _report(kind: str, message: object) -> None:
    print(f"jspec: {kind}: {printable(' '.join(str(message).split()))}", file=sys.stderr)


def _prepare_libraries() -> None:
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    os.environ.setdefault("HF_HUB_VERBOSITY", "error")
    warnings.showwarning = lambda message, *_, **__: _report("warning", message)
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
