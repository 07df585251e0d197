"""`jspec check`: tries the kernels, and the promise of the same bits, on this machine."""

from jspec.cli.check.command import run

__all__ = ["run"]
