"""Training a head: its loss, its optimiser, its examples and the loop over them."""

from jspec.heads.training.loop import train

__all__ = ["train"]
