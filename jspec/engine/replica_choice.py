"""Which replica takes a prompt. Nothing here touches a device."""

import collections
from collections.abc import Sequence

from jspec.engine.request import EngineRequest

_BLOCK = 64  # tokens, by which prompts are compared
_MOST_BLOCKS = 2**16  # for each replica: more text than its KV cache could hold


class ReplicaChooser:
    """Prefers the replica that was sent the longest part of a prompt before, unless it is too busy.

    That one probably has it in its prefix cache, and the outputs of its earlier samples.

    Args:
        replicas: how many there are.
        rows: in each one's batch.
    """

    def __init__(self, replicas: int, rows: int) -> None:
        self._rows = rows
        self._seen = [collections.OrderedDict[int, None]() for _ in range(replicas)]

    def share_out(
        self, requests: Sequence[EngineRequest], loads: Sequence[int]
    ) -> list[list[EngineRequest]]:
        """The requests for each replica, which have `loads` unfinished ones already.

        A prompt's samples stay together, as many as fit in a batch.
        """
        if len(loads) == 1:
            return [list(requests)]
        by_prompt, shares = collections.defaultdict(list), [list[EngineRequest]() for _ in loads]
        for request in requests:
            by_prompt[request.prompt_hash].append(request)
        for samples in by_prompt.values():
            prefixes = _hashes_of_prefixes(samples[0])
            for first in range(0, len(samples), self._rows):
                now = [load + len(share) for load, share in zip(loads, shares, strict=True)]
                chosen = self._choose(prefixes, now)
                shares[chosen] += samples[first : first + self._rows]
                self._note(chosen, prefixes)
        return shares

    def _choose(self, prefixes: list[int], loads: list[int]) -> int:
        def merit(replica: int) -> tuple[bool, int, int]:
            known = sum(prefix in self._seen[replica] for prefix in prefixes)
            # A mere beginning, such as a system prompt, is soon prefilled on every replica.
            most_lead = self._rows - 1 if known == len(prefixes) else self._rows // 4
            return loads[replica] - min(loads) <= most_lead, known, -loads[replica]

        return max(range(len(loads)), key=merit)

    def _note(self, replica: int, prefixes: list[int]) -> None:
        seen = self._seen[replica]
        for prefix in reversed(prefixes):  # so that a text is forgotten from its end
            seen[prefix] = None
            seen.move_to_end(prefix)
        while len(seen) > _MOST_BLOCKS:
            seen.popitem(last=False)


def _hashes_of_prefixes(request: EngineRequest) -> list[int]:
    """One for each whole block, and one for the whole prompt."""
    hashes, prompt = [request.salt_digest], request.prompt
    for end in range(_BLOCK, len(prompt) + 1, _BLOCK):
        hashes.append(hash((hashes[-1], prompt[end - _BLOCK : end].tobytes())))
    return [*hashes[1:], request.prompt_hash]
