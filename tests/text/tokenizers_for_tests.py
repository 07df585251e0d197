"""Small tokenizers of the two kinds that split characters, with the bytes of each token."""

import functools

import tokenizers
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors

SPECIALS = ["<s>", "</s>", "<|im_start|>"]
WORDS = [" Hi", " user", "user", "ST", "OP", " ", "é"]
# Byte-level tokens may also start or end inside a character.
STRADDLING = [b"\n\xf0\x9f", b"\x98\x80 ", "日日".encode()[1:4], b"\x97\xa5a"]


def _wrapped(tokenizer):
    tokenizer.add_special_tokens(SPECIALS)
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>"
    )


@functools.cache
def byte_fallback():
    """As Llama 2's. Ids below 256 are bytes."""
    pieces = [f"<0x{byte:02X}>" for byte in range(256)] + [w.replace(" ", "▁") for w in WORDS]
    vocabulary = {piece: n for n, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", len(pieces))]
    )
    return _wrapped(tokenizer), [bytes([byte]) for byte in range(256)] + [w.encode() for w in WORDS]


@functools.cache
def byte_level():
    """As GPT-2's. Ids below 256 are bytes."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    stand_ins = iter(letter for letter in alphabet if ord(letter) > 255)
    letters = [chr(byte) if chr(byte) in alphabet else next(stand_ins) for byte in range(256)]
    longer = [word.encode() for word in WORDS if word != " "] + STRADDLING
    pieces = [bytes([byte]) for byte in range(256)] + longer
    vocabulary = {"".join(letters[byte] for byte in piece): n for n, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    return _wrapped(tokenizer), pieces


def merging():
    """It has a token for "ab", and none for what isn't a, b or c."""
    vocabulary = {"a": 0, "b": 1, "c": 2, "ab": 3}
    return _wrapped(tokenizers.Tokenizer(models.BPE(vocabulary, [("a", "b")])))
