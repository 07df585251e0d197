"""The seeds of a command that was given no `--seed`."""

import secrets
from collections.abc import Iterable, Mapping
from typing import NamedTuple

# Stands in a fingerprint where no seed was drawn: for a greedy job, for a record with a seed of its
# own, and throughout the files of versions 1 and 2.
UNDRAWN = 0


class EarlierSeed(NamedTuple):
    """The seed behind a stored result, and the N of the `--shard I/N` that wrote it."""

    seed: int
    shards: int


def fresh_seed() -> int:
    """Short enough to type, and to survive a JSON reader that takes every number as a double."""
    return secrets.randbits(32)


def continued_seeds(indices: Iterable[int], earlier: Mapping[int, EarlierSeed]) -> dict[int, int]:
    """For each prompt, the seed of the run that would have answered it, had that run gone on.

    `earlier` has the prompts with a result, and is not empty. Joined shards have a seed each. A
    shard that left no result takes another's, whose noise differs at each index.
    """
    by_shard = {(index % shards, shards): seed for index, (seed, shards) in earlier.items()}
    splits = sorted({shards for _, shards in by_shard}, reverse=True)
    first = next(iter(earlier.values())).seed

    def seed_for(index: int) -> int:
        if index in earlier:
            return earlier[index].seed
        owners = ((index % shards, shards) for shards in splits)
        return next((by_shard[owner] for owner in owners if owner in by_shard), first)

    return {index: seed_for(index) for index in indices}
