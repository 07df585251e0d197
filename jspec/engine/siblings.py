"""The samples of one prompt, as text for each other to copy from."""

import collections
from collections.abc import Sequence

import numpy as np

from jspec.engine.jobs import Job
from jspec.engine.rows import Sample, occupied
from jspec.tree import NO_TOKEN

_MOST_TOKENS = 2**14  # that a row searches
_LEAD = 8  # of the prompt's last tokens, so that the first words of an answer match too


class Siblings:
    """Equal prompts count as one, whether they came from `n` or were given several times.

    Attributes:
        width: the tokens that each row searches; 0 if no prompt has two samples.
    """

    def __init__(self, jobs: Sequence[Job], samples: int, searched: bool) -> None:
        counts = collections.Counter(map(_family, jobs))
        self._unfinished = {family: count * samples for family, count in counts.items()}
        self._members: dict[int, list[Sample]] = collections.defaultdict(list)
        most = max(self._unfinished.values())
        longest = 1 << max(job.budget for job in jobs).bit_length()
        self.width = min(max(most * longest, 2048), _MOST_TOKENS) if searched and most > 1 else 0

    def add(self, sample: Sample) -> None:
        self._members[_family(sample.job)].append(sample)

    def retire(self, sample: Sample) -> None:
        """Its text stays until the last of its siblings has finished."""
        family = _family(sample.job)
        self._unfinished[family] -= 1
        if not self._unfinished[family]:
            del self._members[family]

    def corpus(self, samples: Sequence[Sample | None]) -> np.ndarray | None:
        """[B, width] for each row, the outputs of its prompt with -1 around them."""
        if not self.width:
            return None
        corpus, texts = np.full((len(samples), self.width), NO_TOKEN, np.int32), {}
        for row, sample in occupied(samples):
            if (family := _family(sample.job)) not in texts:
                start = max(len(sample.job.ids) - _LEAD, 0)
                outputs = [np.append(one.text[start:], NO_TOKEN) for one in self._members[family]]
                texts[family] = np.concatenate(outputs)[-self.width :]
            corpus[row, : len(texts[family])] = texts[family]
        return corpus


def _family(job: Job) -> int:
    """A collision would cost only speed."""
    return hash(job.ids.tobytes())
