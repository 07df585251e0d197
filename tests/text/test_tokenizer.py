import numpy as np
import tokenizers
import transformers

from jspec.text.tokenizer import decoder_after, encode
from tests import tiny


def sentencepiece_like():
    vocabulary = {"<s>": 0, "▁is": 1, "▁Paris": 2}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel(vocabulary, "<s>"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    tokenizer.decoder = tokenizers.decoders.Metaspace()
    tokenizer.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A", special_tokens=[("<s>", 0)]
    )
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>")


def test_a_completion_keeps_its_leading_space():
    assert decoder_after(sentencepiece_like(), np.array([0, 1]))([2, 1]) == " Paris is"


def test_a_start_token_in_the_text_is_not_added_again():
    for text in ("is", "<s>is"):
        assert encode(sentencepiece_like(), text, tiny.decoder()).tolist() == [0, 1]
