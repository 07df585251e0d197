"""Counts how often a draft model guesses the tokens of a target with another tokenizer.

    python -m benchmarks.draft_tokens PROMPTS GSM8K_TRAIN GSM8K_TEST

OLMo answers the short prompts once, and the draft models then read those answers. It also counts
what smaller vocabularies would leave out. Nothing is timed.
"""

import argparse
import copy

import jax
import jax.numpy as jnp
import numpy as np

import jspec
from benchmarks import common
from jspec.cli.files.prompt_file import read_prompts
from jspec.drafters import Context, Request, Translation
from jspec.drafters.translated.own_text import OwnText
from jspec.text.tokenizer import load_tokenizer

NEW_TOKENS, WINDOW = 96, 384
GPT2 = "openai-community/gpt2"


@jax.jit
def ranks_of(draft, translation, tokens, prompt_length):
    """Each token's rank among the guesses after the text before it, and the draft's own id."""
    lengths = prompt_length + np.arange(NEW_TOKENS)
    rows = jnp.broadcast_to(tokens, (NEW_TOKENS, len(tokens)))
    context = Context(None, rows, lengths, lengths * 0 + prompt_length, None, None)
    request = Request(context, lengths > 0, 0, 1, True, False, "jnp")
    texts = OwnText.empty(NEW_TOKENS, WINDOW).following(request, translation)
    logits = draft(texts.tokens[-1:])[0, texts.lengths - 1]
    logits = translation.logits(logits, translation.first_phrase)
    columns, is_guessed = translation.vocabulary(translation.first_phrase).columns(tokens[lengths])
    own = logits[np.arange(NEW_TOKENS), columns]
    ranks = jnp.where(is_guessed, (logits > own[:, None]).sum(1), logits.shape[1])
    return ranks, translation.pieces[translation.starts[tokens[lengths]]]


def replay(draft, translation, answers):
    found = []
    for answer in answers:
        prompt, new = answer.prompt_token_ids, answer.token_ids
        tokens = np.pad(prompt + new, (0, WINDOW - len(prompt + new)))
        found.append(np.array(ranks_of(draft, translation, tokens, len(prompt)))[:, : len(new)])
    return np.concatenate(found, axis=1)


def bytes_saved(model, size):
    """Of the weights that a pass reads, if its output layer has only `size` rows."""
    blocks = sum(np.prod(leaf.shape) for leaf in jax.tree.leaves(model.blank(model.config).blocks))
    rows, width = model.vocab_size, model.config.hidden_size
    return f"{(rows - size) * width / (rows * width + blocks):.1%}"


def left_out(answers, vocabulary):
    """The share of tokens that it lacks, and of those that the text before them lacks too."""
    known, counts = set(vocabulary.tolist()), []
    for answer in answers:
        text = answer.prompt_token_ids + answer.token_ids
        for place in range(len(answer.prompt_token_ids), len(text) - 1):
            is_out = text[place] not in known
            counts.append((is_out, is_out and text[place] not in text[:place]))
    return [f"{share:.1%}" for share in np.mean(counts, axis=0)]


def count_guesses(tokenizer, answers):
    rows, small = [], load_tokenizer(common.smol("135M"))
    bare = copy.deepcopy(small)
    bare.chat_template = None
    draft = jspec.models.load(common.smol("135M"))
    for label, model, own in (
        ("GPT-2", jspec.models.load(GPT2), load_tokenizer(GPT2)),
        ("the 135M, in OLMo's chat template", draft, bare),
        ("the 135M", draft, small),
    ):
        ranks, ids = replay(model, Translation(tokenizer, own), answers)
        rows.append([label, *(f"{np.mean(ranks < n):.1%}" for n in (1, 4))])
    common.print_table([f"draft, on {len(ranks)} tokens", "first guess", "among four"], rows)

    rows = [
        [size, bytes_saved(draft, size), f"{np.mean(ids[ranks == 0] >= size):.1%}"]
        for size in (8192, 16384, 32768)
    ]
    common.print_table(["the 135M's first ids", "bytes saved", "right guesses lost"], rows)


def count_vocabularies(llm, answers, texts, title):
    target, rows = llm._target, []
    for size in (8192, 16384, 32768, 65536):
        vocabulary = jspec.heads.common_tokens(texts, target, size)
        rows.append([size, bytes_saved(target, size), *left_out(answers, vocabulary)])
    common.print_table([title, "bytes saved", "tokens left out", "that are new to the text"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompts", help="a prompt file, such as Spec-Bench's questions")
    parser.add_argument("domain", nargs=2, help="GSM8K's training questions, and test questions")
    args = parser.parse_args()
    llm = jspec.LLM(common.OLMO, drafter=None, batch_size=32)
    prompts = common.short(common.prompt_ids(llm.tokenizer, args.prompts))
    known, new = (list(read_prompts(path, "question")) for path in args.domain)
    others = [common.chat_ids(llm.tokenizer, text) for text in new[:12]]
    answers = llm.generate(prompts + others, NEW_TOKENS)
    count_vocabularies(llm, answers[: len(prompts)], [], "OLMo's first ids")
    texts = llm.tokenizer(known).input_ids
    count_vocabularies(llm, answers[len(prompts) :], texts, "GSM8K's commonest")
    count_guesses(llm.tokenizer, answers[: len(prompts)])


if __name__ == "__main__":
    main()
