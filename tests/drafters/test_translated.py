"""Draft models with another tokenizer."""

import functools
import shutil

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import safetensors.numpy
import tokenizers
import transformers

import jspec
from jspec.context import Context
from jspec.drafters import Combined, Ngram, Request, TranslatedDraftModel, Translation
from jspec.drafters.translated.own_text import OwnText
from jspec.drafters.translated.spelling import Speller
from jspec.models import passes
from tests import tiny
from tests.text.tokenizers_for_tests import byte_fallback, byte_level

LETTERS = list("abcdefghijklmnop")
# Of two, three and five of the draft's tokens, and of one that has another id there.
WORDS = ["ba", "cd", "aab", "efg", "abcde", "ponml", "kk", "hi"]
CHATML = (
    "{% if messages[0].role != 'system' %}<|im_start|>system\nBe good.</s>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}"
    "{{ '<|im_start|>assistant\n' }}"
)
INST = (
    "<s>{% for m in messages %}{% if m.role == 'system' %}{{ raise_exception('no') }}{% endif %}"
    "{{ '[INST]' + m.content + '[/INST]' if m.role == 'user' else m.content + '</s>' }}{% endfor %}"
)


def of_pieces(pieces):
    tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram([(x, -1.0) for x in pieces]))
    tokenizer.decoder = tokenizers.decoders.Fuse()
    return tokenizer


OURS, THEIRS = LETTERS + WORDS, ["hi", "kk", "mm", "mno", *reversed(LETTERS)]
TRANSLATION = Translation(of_pieces(OURS), of_pieces(THEIRS))
TARGET = tiny.decoder()


def spelled(ids):
    return [piece for token in ids for piece in of_pieces(THEIRS).encode(OURS[token]).ids]


def with_template(tokenizer, template):
    own = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": template}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer.backend_tokenizer, **own)


@functools.partial(jax.jit, static_argnames="window")
def _own_text(translation, tokens, lengths, prompt_length, window):
    def step(text, length):
        context = Context(None, tokens[None], length[None], prompt_length[None], None, None)
        request = Request(context, jnp.ones(1, bool), 0, 1, True, False, "jnp")
        return text.following(request, translation), None

    return jax.lax.scan(step, OwnText.empty(1, window), lengths)[0]


def own_text(translation, prompt, output=(), window=256):
    """What the draft model reads, once the output has arrived in two steps."""
    tokens = np.array([*prompt, *output])
    lengths = len(prompt) + np.array([0, len(output) // 3, len(output)])
    text = _own_text(
        translation, np.pad(tokens, (0, 300 - len(tokens))), lengths, lengths[0], window
    )
    return np.asarray(text.tokens)[0, : int(text.lengths[0])].tolist()


@pytest.mark.parametrize("kinds", [(byte_level, byte_fallback), (byte_fallback, byte_level)])
def test_every_token_keeps_its_bytes_between_byte_level_and_sentencepiece(kinds):
    (target, ours), (draft, theirs) = (kind() for kind in kinds)
    assert Speller("", target).texts[: len(ours)] == ours
    translation, ids = Translation(target, draft), list(range(len(ours)))
    opening = draft.encode("")
    read = own_text(translation, ids, window=512)
    assert read[: len(opening)] == opening
    assert b"".join(theirs[token] for token in read[len(opening) :]) == b"".join(ours)

    # Each of the draft's tokens is a guess of a token that begins it, and of itself if it can be.
    vocabulary = translation.vocabulary(len(target))
    logits = translation.logits(jnp.eye(len(theirs), len(draft)), len(target))
    for piece, token in zip(theirs, vocabulary.ids[np.argmax(logits, 1)], strict=True):
        assert piece.startswith(ours[token]) and (piece not in ours or piece == ours[token])


@pytest.mark.parametrize("templates", [(CHATML, INST), (INST, CHATML)])
def test_the_draft_reads_a_prompt_in_its_own_chat_template(templates):
    target, draft = map(with_template, (byte_level()[0], byte_fallback()[0]), templates)
    roles = zip(["user", "assistant", "user"], ["Hi, é?", "日本", "Again"], strict=True)
    chat = [{"role": role, "content": content} for role, content in roles]
    prompt, expected = (one.apply_chat_template(chat, tokenize=False) for one in (target, draft))
    answer = "It is [/INST]"  # which is no turn of the prompt
    ids = (target.encode(text, add_special_tokens=False) for text in (prompt, answer))
    assert draft.decode(own_text(Translation(target, draft), *ids)) == expected + answer


def test_a_long_text_keeps_its_beginning_and_its_end_however_it_arrived():
    ids = np.random.default_rng(0).integers(0, tiny.VOCAB, 200).tolist()
    for length in range(3, 200, 7):
        whole, read = spelled(ids[:length]), own_text(TRANSLATION, ids[:1], ids[1:length], 32)
        assert read == own_text(TRANSLATION, ids[:length], window=32)
        assert len(read) > min(20, len(whole) - 1)
        assert read == whole[:8] + whole[8:][len(whole) - len(read) :]


@pytest.mark.slow
@pytest.mark.parametrize("width", [pytest.param(1, marks=pytest.mark.slow), 3])
def test_its_cache_is_always_that_of_its_own_text(width):
    """Tokens alone can't show this. The text repeats, so that long paths of words are accepted."""
    model = tiny.decoder(1, vocab_size=len(THEIRS), max_length=64, layers=2)
    own = TranslatedDraftModel(model, TRANSLATION, 4, width=width, window=40)
    drafter, cycle = Combined(Ngram(6), own, nodes=12), np.random.default_rng(0).permutation(24)
    table = 4.0 * np.eye(24, dtype=np.float32)[np.roll(cycle, -1)][np.argsort(cycle)]
    target = jspec.models.from_function(lambda table, tokens: table[tokens], jnp.asarray(table))
    prompts, sampling = np.stack([cycle, np.roll(cycle, 5)]), jspec.Sampling(np.array([0, 0.8]))
    state = jspec.init(
        tiny.KEY, target, prompts, [24, 1], max_new_tokens=200, drafter=drafter, sampling=sampling
    )
    prefill, kept = jax.jit(passes.prefill, static_argnums=(3, 4)), 0
    for _ in range(25):
        before = state.context
        state, _ = jspec.step(target, state, drafter=drafter)
        mine, context = state.drafter_state[1], state.context
        texts = [
            own_text(TRANSLATION, np.asarray(before.tokens)[row, : before.lengths[row]], window=40)
            + spelled(np.asarray(context.tokens)[row, before.lengths[row] : context.lengths[row]])
            for row in range(2)
        ]
        fed, padded = np.asarray(mine.progress.fed), [np.pad(x, (0, 64))[:64] for x in texts]
        expected = prefill(model, np.stack(padded), fed, 64, "jnp")
        for row in range(2):
            for ours, theirs in zip(mine.progress.cache[-1], expected[-1], strict=True):
                pair = (np.asarray(leaf)[row, :, : fed[row]] for leaf in (ours, theirs))
                np.testing.assert_allclose(*pair, atol=1e-4)
        kept += (fed - np.asarray(mine.text.lengths)).clip(0).sum()
    assert kept > 20 and (np.asarray(mine.text.dropped) > 0).all()


@pytest.fixture(scope="module")
def twin(checkpoint, tmp_path_factory):
    """The same model, with its bytes in the opposite order."""
    folder = shutil.copytree(checkpoint, tmp_path_factory.mktemp("twin") / "model")
    tiny.save_tokenizer(folder, reverse=True)
    tensors = safetensors.numpy.load_file(folder / "model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        tensors[name] = tensors[name][[*range(255, -1, -1), *range(256, 260)]]
    safetensors.numpy.save_file(tensors, folder / "model.safetensors")
    return folder


@pytest.mark.slow
def test_an_llm_takes_any_tokenizer_and_keeps_its_acceptance_when_it_samples(checkpoint, twin):
    llm = jspec.LLM(checkpoint, draft_model_uri=twin, k=4, scheduler=0, batch_size=2)
    prompts = ["Hello there", "Hello you", "é" * 9]
    settings = {"temperature": 1.0, "seed": 3, "logit_bias": dict.fromkeys(range(256, 260), -100)}
    results = llm.generate(prompts, 60, **settings)
    plain = jspec.LLM(checkpoint, drafter=None, batch_size=2).generate(prompts, 60, **settings)
    assert [one.token_ids for one in results] == [one.token_ids for one in plain]
    assert [one.stats.steps for one in results] == [12] * 3

    # A rule that reads the draft's logits keeps every draft only if those are the target's.
    rule = jspec.rules.Rejection()
    assert llm.generate(prompts[0], 60, rule=rule, **settings).stats.steps == 12


def test_its_cache_counts_against_the_bound_and_rows_still_span_the_context(checkpoint, twin):
    from jspec.engine.layout import spans_context

    settings = {"draft_model_uri": jspec.models.load(twin), "draft_tokenizer": twin}
    llm = jspec.LLM(checkpoint, kv_cache_bytes=100_000, **settings)
    assert spans_context(llm._client.weights.current())
    with pytest.raises(ValueError, match="the draft model's cache alone"):
        llm.generate("Hi", 3)


def test_a_bad_translation_says_what_to_change(checkpoint):
    with pytest.raises(TypeError, match="draft_tokenizer must be a fast tokenizer"):
        Translation(of_pieces(OURS), tiny.Ids())
    with pytest.raises(TypeError, match="must be a Translation"):
        TranslatedDraftModel(TARGET, 4)
    with pytest.raises(
        ValueError, match="draft tokenizer has 20 tokens, but that model has only 9"
    ):
        TranslatedDraftModel(tiny.decoder(vocab_size=9), TRANSLATION)
    with pytest.raises(ValueError, match="takes no vocabulary"):
        TranslatedDraftModel(TARGET, TRANSLATION, vocabulary=[1])
    with pytest.raises(ValueError, match="give one as draft_model_uri"):
        jspec.LLM(checkpoint, draft_tokenizer=checkpoint)
