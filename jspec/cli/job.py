"""Which results one run of `jspec generate` is to write."""

import dataclasses
from collections.abc import Sequence
from typing import TypeAlias

ResultId: TypeAlias = tuple[int, int | None]  # the prompt's index, and with --n the sample's


@dataclasses.dataclass(frozen=True)
class Job:
    """`n` and `shard` change no sample's noise, so fingerprints leave them out.

    Attributes:
        fingerprints: of every prompt in the file, those of other shards too.
        n: the samples of each prompt. With None there is one, and it has no number.
        shard: I and N of `--shard I/N`.
    """

    fingerprints: Sequence[str]
    n: int | None = None
    shard: tuple[int, int] = (0, 1)

    @property
    def indices(self) -> range:
        """Every Nth prompt, so that a file that is sorted by length or by task splits evenly."""
        first, step = self.shard
        return range(first, len(self.fingerprints), step)

    @property
    def samples(self) -> Sequence[int | None]:
        return (None,) if self.n is None else range(self.n)

    @property
    def shard_name(self) -> str | None:
        """None for the whole file."""
        return "{}/{}".format(*self.shard) if self.shard[1] > 1 else None

    def __len__(self) -> int:
        return len(self.indices) * len(self.samples)

    def unfinished(self, done: set[ResultId]) -> set[int]:
        """The indices of the prompts that lack a sample."""
        return {i for i in self.indices if any((i, one) not in done for one in self.samples)}
