"""The samples of one prompt, as text for each other to copy from."""

import collections
from collections.abc import Sequence

import numpy as np

from jspec.engine.jobs import Job
from jspec.engine.rows import Sample, occupied
from jspec.engine.setup import Setup
from jspec.tree import NO_TOKEN

_USUAL_SAMPLES = 8  # with more, a row searches those that started last
_MOST_TOKENS = 2**14  # that a row searches
_LEAD = 8  # of the prompt's last tokens, so that the first words of an answer match too


class Siblings:
    """Equal prompts count as one, whether they came from `n` or were given several times.

    Attributes:
        width: the tokens that each row searches; 0 if no prompt has two samples.
    """

    def __init__(self, setup: Setup) -> None:
        counts = collections.Counter(map(_family, setup.work.jobs))
        self._unfinished = {family: count * setup.work.samples for family, count in counts.items()}
        self._members: dict[int, list[Sample]] = collections.defaultdict(list)
        is_searched = setup.is_automatic and max(self._unfinished.values()) > 1
        self.width = min(_USUAL_SAMPLES * setup.slots, _MOST_TOKENS) * is_searched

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
