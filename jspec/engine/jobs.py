"""What the engine is asked to do."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from jspec.grammar import Grammar, Lexicon
from jspec.processors import LogitBias, Processors
from jspec.rules import Rule
from jspec.sampling import Sampling


@dataclasses.dataclass(frozen=True, eq=False)
class Job:
    """One prompt, with a key for each of its samples."""

    index: int
    ids: np.ndarray
    budget: int
    sampling: Sampling
    key_data: np.ndarray  # [samples, 2]
    is_chat: bool = False
    bias: LogitBias | None = None  # of one row; either all jobs of a batch have one, or none
    grammar: Grammar | None = None


@dataclasses.dataclass(frozen=True)
class Work:
    """Jobs that can share a batch."""

    jobs: Sequence[Job]
    samples: int  # of each job
    rule: Rule
    logprobs: str
    eos_ids: np.ndarray
    top_logprobs: int = 0
    processors: Processors = Processors()
    lexicon: Lexicon | None = None  # if any job has a grammar
    scores: bool = False  # whether the outputs are given, and read in chunks
