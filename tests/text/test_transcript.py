from types import SimpleNamespace

import numpy as np
import pytest

from jspec import Finish
from jspec.text.transcript import Transcript

TEXT = "añb日本🙂 STST STOP rest"


def streamed(stops, step):
    """Feeds TEXT, one token a byte and `step` tokens a step."""
    transcript = Transcript(lambda ids: bytes(ids).decode(errors="replace"), stops, ["guess"])
    ids, pieces = np.array(list(TEXT.encode())), []
    for start in range(0, len(ids), step):
        tokens = ids[start : start + step]
        info = SimpleNamespace(
            tokens=tokens,
            logprobs=-tokens,
            emitted=len(tokens),
            accepted=len(tokens) - 1,
            sources=[-1] + [0] * step,
            verdict=SimpleNamespace(indices=range(step)),
        )
        transcript.add(info, step)
        pieces.append(transcript.new_text())
    transcript.finish(Finish.LENGTH)
    return [*pieces, transcript.new_text()], transcript.completion()


@pytest.mark.parametrize("step", range(1, 9))
@pytest.mark.parametrize("stops", [[], ["STOP"], ["rest", "本🙂"], ["a"], ["restless"]])
def test_characters_and_stop_strings_may_span_steps(stops, step):
    pieces, completion = streamed(stops, step)
    stop = min((stop for stop in stops if stop in TEXT), key=TEXT.find, default="")
    text = TEXT.partition(stop)[0] if stop else TEXT
    assert "".join(pieces) == completion.text == text
    assert bytes(completion.token_ids) == (text + stop).encode()
    assert completion.logprobs == [-token for token in completion.token_ids]
    assert completion.finish_reason == ("stop" if stop else "length")


def test_acceptance_by_depth_and_by_drafter():
    stats = streamed([], 3)[1].stats  # 29 bytes: nine steps of three, and one of two
    assert stats.acceptance_by_depth == (1.0, 0.9, 0.0)
    assert stats.acceptance_by_drafter == {"guess": 19 / 30}
