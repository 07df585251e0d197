"""The error for every checkpoint that can't be used."""


class CheckpointError(ValueError, OSError):
    """A checkpoint can't be found, read or used. The message names the cause."""
