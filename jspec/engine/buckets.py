"""Rounds rows and lengths up to a few sizes, so that few programs are compiled."""

import itertools
from collections.abc import Sequence

from jspec import _mesh
from jspec.engine.jobs import Job
from jspec.models.protocol import Model, can_branch

_SHORT = 1024  # up to here, sharing a batch is cheaper than compiling another


def power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _length(target: Model, job: Job) -> int:
    length = power_of_two(len(job.ids) + job.budget)
    return min(length, target.max_length or length)


def by_length(target: Model, jobs: Sequence[Job]) -> list[list[Job]]:
    """Groups of jobs, shortest first, so that one long prompt doesn't lengthen every row."""

    def bucket(job: Job) -> int:
        return max(_length(target, job), _SHORT)

    return [list(group) for _, group in itertools.groupby(sorted(jobs, key=bucket), bucket)]


def rows_for(target: Model, samples: int, batch_size: int) -> int:
    mesh = _mesh.mesh_of(target)
    shards = mesh.shape.get(_mesh.DATA, 1) if mesh else 1
    return -(-min(batch_size, power_of_two(samples)) // shards) * shards


def capacity_for(target: Model, jobs: Sequence[Job], rows: int) -> int:
    # Spare slots cost little, unless the model has no cache and reads them all.
    least = (512 if rows == 1 else 256) if can_branch(target) else 32
    capacity = max(least, *(_length(target, job) for job in jobs))
    return min(capacity, target.max_length or capacity)
