"""A completion's logprobs name the parts of its text, with any tokenizer."""

import copy
import functools
import random
from types import SimpleNamespace

import numpy as np
import pytest
from tokenizers import normalizers

from jspec.grammar import Lexicon
from jspec.server.bodies import CompletionBody
from jspec.server.logprobs import CompletionLogprobs
from jspec.server.token_spans import encoded_spans
from jspec.text.results import Delta, Score
from jspec.text.tokenizer import detokenizer_after, encode_text
from tests.text.tokenizers_for_tests import byte_fallback, byte_level, merging


@functools.cache
def normalising():
    """As SentencePiece's, it adds a space and rewrites characters."""
    tokenizer = copy.deepcopy(byte_fallback()[0])
    steps = [normalizers.NFKC(), normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    tokenizer.backend_tokenizer.normalizer = normalizers.Sequence(steps)
    return tokenizer


@functools.cache
def bytes_of(tokenizer):
    if tokenizer.backend_tokenizer.decoder is None:
        return lambda token: tokenizer.decode([token]).encode()
    return Lexicon(tokenizer, len(tokenizer), [tokenizer.eos_token_id]).bytes_of


def new_logprobs(tokenizer, prompt, skips_special=True):
    detokenizer = detokenizer_after(tokenizer, np.array(prompt, int), skips_special)
    served = SimpleNamespace(bytes_of=bytes_of(tokenizer))
    return CompletionLogprobs(served, CompletionBody(prompt=""), detokenizer)


def delta(ids, finish_reason="length", tops=()):
    return Delta(0, "", ids, [-1.0] * len(ids), list(tops), [], finish_reason, None)


def spelling(name):
    if name.startswith("bytes:"):
        return bytes.fromhex(name.removeprefix("bytes:").replace("\\x", ""))
    return name.encode()


def assert_agreement(logprobs, text):
    """The names join to the text, and each offset is that of the character where one begins."""
    so_far = b""
    for name, offset in zip(logprobs["tokens"], logprobs["text_offset"], strict=True):
        assert offset == len(so_far.decode(errors="ignore")), (logprobs, text)
        so_far += spelling(name)
    assert so_far.decode() == text


TOKENIZERS = [byte_level()[0], byte_fallback()[0], normalising(), merging()]
PIECES = ["a", "ab", " ", "\n", "é", "e\u0301", "😀", "日日", "\ufb01", "<s>", "</s>", "\ufffd"]


@pytest.mark.parametrize("tokenizer", TOKENIZERS, ids=["bytes", "fallback", "rewrites", "drops"])
def test_an_echoed_text(tokenizer):
    draw = random.Random(0)
    for _ in range(150):
        text = "".join(draw.sample([*draw.choices(PIECES, k=4), "a"], 5))
        ids = encode_text(tokenizer, text, add_special_tokens=draw.random() < 0.7)
        logprobs = new_logprobs(tokenizer, ids)
        top = dict.fromkeys(["top_token_ids", "top_token_logprobs"], np.zeros((len(ids) - 1, 0)))
        score = Score(ids[1:], [-1.0] * (len(ids) - 1), False, ids[:1], 0, **top)
        logprobs.echo(text, encoded_spans(tokenizer, text, ids, bytes_of(tokenizer)), score, 0)
        assert_agreement(logprobs.add(delta([]), ""), text)


def test_what_a_tokenizer_adds_has_no_name_and_what_it_rewrites_has_the_texts():
    tokenizer, text = normalising(), "\uff41b</s>"
    ids = tokenizer.encode(text)
    spans = encoded_spans(tokenizer, text, ids, bytes_of(tokenizer))
    assert [text[one.start : one.end] for one in spans] == ["", "", "\uff41", "b", "</s>"]


@pytest.mark.parametrize("kind", [byte_level, byte_fallback])
@pytest.mark.parametrize("skips_special", [True, False])
def test_decoded_tokens(kind, skips_special):
    (tokenizer, pieces), draw = kind(), random.Random(0)
    words = [[index] for index in range(256, len(tokenizer))]
    words = [one for one in words if "\ufffd" not in tokenizer.decode(one)]
    words += [list(text.encode()) for text in ("a", "é", "😀", "\ufffd")]
    if b"\n\xf0\x9f" in pieces:
        words.append([pieces.index(b"\n\xf0\x9f"), pieces.index(b"\x98\x80 ")])
    for _ in range(150):
        prompt = draw.choice([[], [97], [tokenizer.bos_token_id]])
        ids = [token for word in draw.choices(words, k=6) for token in word]
        text = detokenizer_after(tokenizer, np.array(prompt, int), skips_special).text_of(ids)
        assert_agreement(new_logprobs(tokenizer, prompt, skips_special).add(delta(ids), text), text)

        # With bytes that make no character, the names that are text still stand at their offsets.
        ids = draw.choices([*ids, 0xFF, 0xE2, 0x82], k=8)
        text = detokenizer_after(tokenizer, np.array(prompt, int), skips_special).text_of(ids)
        found = new_logprobs(tokenizer, prompt, skips_special).add(delta(ids), text)
        assert found["text_offset"] == sorted(found["text_offset"])
        for name, offset in zip(found["tokens"], found["text_offset"], strict=True):
            assert name.startswith("bytes:") or text.startswith(name, offset)


def test_a_token_waits_for_its_text_and_is_cut_with_it():
    tokenizer, pieces = byte_level()
    logprobs = new_logprobs(tokenizer, [97])
    assert logprobs.add(delta([97, pieces.index(b" user")], None), "a u")["tokens"] == ["a"]
    last = logprobs.add(delta([98], "stop"), "")
    assert (last["tokens"], last["text_offset"]) == ([" u", ""], [1, 3])


def test_tokens_that_are_spelled_alike_all_stay_among_the_top():
    tokenizer, pieces = byte_fallback()
    space = pieces.index(b" ", 256)
    found = new_logprobs(tokenizer, [97]).add(delta([space], tops=[{32: -0.5}]), " ")
    assert found["top_logprobs"] == [{"token_id:32": -0.5, " ": -1.0}]
