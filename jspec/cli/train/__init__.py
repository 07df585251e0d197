"""`jspec train`: the target answers prompts, and a head learns from that, in a given time."""

from jspec.cli.train.command import run

__all__ = ["run"]
