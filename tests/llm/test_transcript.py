"""Ids, text, stream and finish reason, however the tokens are split into steps."""

import codecs
import functools
import re

import numpy as np
import pytest

from jspec import Finish
from jspec.engine.request import EngineRequest, StepRecord
from jspec.llm.transcript import Transcript
from jspec.text.detokenizer import Detokenizer
from jspec.text.output_text import OutputText
from jspec.text.tokenizer import detokenizer_after, special_tokens_in
from tests.text.tokenizers_for_tests import SPECIALS, byte_fallback, byte_level

both_kinds = pytest.mark.parametrize("kind", [byte_fallback, byte_level])
STOPS = ["\n", "STOP", "😀", "日a", " Hi user", "<|im_start|>user", "\n<s>", "é</s><s>"]


def transcribe(text, ids, steps, finish=Finish.LENGTH):
    """Feeds `ids` in steps of the given sizes. Returns the streamed pieces and the completion."""
    request = EngineRequest(prompt=np.zeros(0, int), budget=len(ids), key=None)
    transcript, pieces = Transcript(request, text), []
    while transcript.finish_reason is None:
        step = next(steps)
        tokens = [int(token) for token in ids[request.length :][:step]]
        if tokens:
            logprobs, guessers = [-token for token in tokens], ["guess"] * (len(tokens) - 1)
            request.append(StepRecord(tokens, logprobs, (), guessers, ["guess"] * step, depth=step))
        if request.length == len(ids):
            request.finish(finish.name.lower())
        transcript.catch_up()
        pieces.append(transcript.new_text())
    return pieces, transcript.result()


def every(size):
    return iter(lambda: size, None)


def output_text(tokenizer, stops=(), prompt=b"a"):
    new = functools.partial(detokenizer_after, tokenizer, np.array(list(prompt)))
    return OutputText(new, stops, special_tokens_in(tokenizer, stops))


def squeezed(text):
    """Tokenizers differ in how many U+FFFD stand for a run of bad bytes."""
    return re.sub("\ufffd+", "\ufffd", text)


def from_bytes(pieces, ids, stops):
    """The ids, text and finish reason, worked out from all the bytes after each token."""
    mentioned = [name for name in SPECIALS if any(name in stop for stop in stops)]
    visible = spelled = b""
    for count, token in enumerate(ids, 1):
        special = SPECIALS[token - len(pieces)] if token >= len(pieces) else None
        visible += b"" if special else pieces[token]
        spelled += special.encode() * (special in mentioned) if special else pieces[token]
        cuts = []
        for content in (visible, spelled):
            text = codecs.getincrementaldecoder("utf-8")("replace").decode(content)
            cuts += [text[: text.index(stop)] for stop in stops if stop in text]
        if cuts:
            shown = [re.sub("|".join(map(re.escape, SPECIALS)), "", cut) for cut in cuts]
            return ids[:count], min(shown, key=len), "stop"
    return ids, visible.decode(errors="replace"), "length"


def random_ids(rng, pieces):
    """Words, characters as bytes, stray bytes in short and long runs, and special tokens."""
    words = [[n] for n in range(256, len(pieces))]
    characters = [list(text.encode()) for text in ("\n", "a", "é", "日", "😀", "\ufffd")]
    stray = [[0x80], [0xF0, 0x9F], [0xE6], [0xE6] * 15, [0xE6, *[len(pieces) - 2] * 15]]
    # An "a" first, since a special token inside a character would be ambiguous to `from_bytes`.
    specials = [
        [97, len(pieces) + 2, pieces.index(b"user")],
        [10, len(pieces)],
        [97, len(pieces) + 1],
    ]
    choices = words + characters * 2 + stray + specials
    ids = [token for n in rng.integers(len(choices), size=14) for token in choices[n]]
    return ids[: rng.integers(1, len(ids) + 1)]  # a budget may end anywhere


@both_kinds
def test_nothing_depends_on_where_steps_and_budgets_end(kind):
    tokenizer, pieces = kind()
    rng, reasons = np.random.default_rng(0), set()
    for _ in range(250):
        ids, stops = random_ids(rng, pieces), rng.choice(STOPS, rng.integers(3)).tolist()
        expected_ids, expected_text, reason = from_bytes(pieces, ids, stops)
        texts = set()
        for steps in (every(1), iter(rng.integers(1, 9, len(ids)))):
            streamed, result = transcribe(output_text(tokenizer, stops), ids, steps)
            assert (result.token_ids, result.finish_reason) == (expected_ids, reason), (ids, stops)
            assert result.logprobs == [-token for token in expected_ids]
            texts |= {result.text, "".join(streamed)}
        (text,) = texts
        if kind is byte_level:
            assert text == expected_text, (ids, stops)
        assert squeezed(text) == squeezed(expected_text), (ids, stops)
        reasons.add(reason)
    assert reasons == {"stop", "length"}


def test_a_newline_and_an_emoji_as_bytes():
    tokenizer, pieces = byte_fallback()
    ids = [pieces.index(b" Hi"), *"\n😀".encode()]
    _, stopped = transcribe(output_text(tokenizer, ["\n"]), ids, every(3))
    assert (stopped.token_ids, stopped.text, stopped.finish_reason) == (ids[:2], " Hi", "stop")
    streamed, cut = transcribe(output_text(tokenizer), ids[:3], every(1))
    assert (streamed, cut.text) == ([" Hi", "\n", "\ufffd"], " Hi\n\ufffd")


def test_of_two_stops_that_end_together_the_longer_cuts():
    _, result = transcribe(output_text(byte_level()[0], ["c", "bc"]), [*b"abcd"], every(4))
    assert (result.text, result.token_ids) == ("a", [*b"abc"])


def test_only_the_start_of_a_text_loses_its_space():
    tokenizer, pieces = byte_fallback()
    start, hi, space = len(pieces), pieces.index(b" Hi"), pieces.index(b" ")
    for ids, text in [([hi, hi], "Hi Hi"), ([space, start, hi], " Hi"), ([0x80, hi], "\ufffd Hi")]:
        streamed, result = transcribe(output_text(tokenizer, prompt=[start]), ids, every(1))
        assert "".join(streamed) == result.text == text


def test_an_end_token_that_is_ordinary_text_is_not_shown():
    streamed, result = transcribe(output_text(byte_level()[0]), [*b"ab."], every(2), Finish.EOS)
    assert (streamed, result.text, result.token_ids) == (["ab", ""], "ab", [*b"ab."])


def test_a_tokenizer_may_take_back_text():
    def tidy(ids):
        return bytes(ids).decode().replace(" ,", ",").strip()

    ids = list(b"one" + b" " * 20 + b"two , three")
    text = OutputText(functools.partial(Detokenizer, tidy), ["two,"], {})
    _, result = transcribe(text, ids, every(5))
    assert (result.text, result.token_ids) == ("one" + " " * 20, ids[:28])


@both_kinds
@pytest.mark.parametrize("repeated", [b"a", "😀".encode(), b"\x80", [-1], [-5]], ids=str)
def test_the_work_is_linear_in_the_output(kind, repeated):
    """Token -1 is special, and -5 straddles characters or is a space."""
    tokenizer, _ = kind()
    sizes = []

    def decode(ids):
        sizes.append(len(ids))
        return tokenizer.backend_tokenizer.decode(ids)

    def work(length):
        sizes.clear()
        ids = [token % len(tokenizer) for token in repeated] * (length // len(repeated))
        transcribe(OutputText(functools.partial(Detokenizer, decode), ["STOP"], {}), ids, every(1))
        return sum(sizes)

    assert work(800) < 4.5 * work(200)


def test_acceptance_by_depth_and_by_drafter():
    _, result = transcribe(output_text(byte_level()[0]), [97] * 29, every(3))
    assert result.stats.acceptance_by_depth == (1.0, 0.9, 0.0)  # nine steps of three, one of two
    assert result.stats.acceptance_by_drafter == {"guess": 19 / 30}
