"""Which results one run of `jspec generate` is to write."""

import dataclasses
import hashlib
import json
from collections.abc import Sequence
from typing import TypeAlias

from jspec._internal._types import JsonObject

ResultId: TypeAlias = tuple[int, int | None]  # the prompt's index, and with --n the sample's


def fingerprint(prompt: object, settings: JsonObject) -> str:
    """Changes with anything that changes a prompt's result."""
    text = json.dumps([prompt, settings], sort_keys=True, default=str)
    return hashlib.sha256(text.encode()).hexdigest()[:16]


@dataclasses.dataclass(frozen=True)
class Job:
    """A file's prompts, and the part of their results that this run is for.

    `n` and `shard` change no sample's noise, so fingerprints leave them out.

    Attributes:
        prompts: all in the file, those of other shards too.
        identity: what a fingerprint covers, beside the prompt and the seed.
        seed: that of `--seed`. With None, each result says which one it has.
        n: the samples of each prompt. With None there is one, and it has no number.
        shard: I and N of `--shard I/N`.
    """

    prompts: Sequence[object]
    identity: JsonObject
    seed: int | None = None
    n: int | None = None
    shard: tuple[int, int] = (0, 1)

    def fingerprint(self, index: int, seed: int) -> str:
        return fingerprint(self.prompts[index], self.identity | {"seed": seed})

    @property
    def indices(self) -> range:
        """Every Nth prompt, so that a file that is sorted by length or by task splits evenly."""
        first, step = self.shard
        return range(first, len(self.prompts), step)

    @property
    def samples(self) -> Sequence[int | None]:
        return (None,) if self.n is None else range(self.n)

    @property
    def shard_name(self) -> str | None:
        """None for the whole file."""
        return "{}/{}".format(*self.shard) if self.shard[1] > 1 else None

    def __len__(self) -> int:
        return len(self.indices) * len(self.samples)

    def unfinished(self, done: set[ResultId]) -> list[int]:
        """The indices of the prompts that lack a sample."""
        return [i for i in self.indices if any((i, one) not in done for one in self.samples)]
