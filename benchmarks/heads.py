"""Trains both kinds of draft head for the 135M, and measures them beside the free drafters.

    python -m benchmarks.heads make PROMPTS [--field NAME] [--writing MINUTES] [--training MINUTES]
    python -m benchmarks.heads speed PROMPTS [--field NAME] [--temperature T]
    python -m benchmarks.heads steps PROMPTS [--field NAME] [--temperature T]

`make` runs what `jspec train` runs, but the two kinds share one set of answers. It can be resumed.
"""

import argparse
import shutil
import time
from pathlib import Path

import numpy as np

import jspec
from benchmarks import common
from jspec.cli.prompt_file import read_prompts
from jspec.cli.train.timed_training import PromptSplit, Recipe, TimedTraining
from jspec.cli.train.work_folder import WorkFolder
from jspec.drafters import Combined, DraftHead
from jspec.heads.creating import KINDS
from jspec.llm.drafter_choice import free_drafters
from jspec.text.tokenizer import load_tokenizer

NEW_TOKENS, WRITING_ROWS = 128, 32


def make(args, target, tokenizer, prompts):
    minutes = args.writing + args.training
    split = PromptSplit.split([np.array(ids, np.int32) for ids in prompts])

    def run(kind, folder):
        settings = NEW_TOKENS, target.eos_ids, WRITING_ROWS
        recipe = Recipe(kind, 60 * minutes, *settings, writing_share=args.writing / minutes)
        work = WorkFolder(args.folder / folder, {}, time.monotonic())
        return TimedTraining(
            target, split, recipe, work, lambda note: print(folder, note, flush=True)
        ), work

    run(KINDS[0], "answers")[0].write_answers()
    for kind in args.kinds:
        if not (args.folder / kind).exists():
            shutil.copytree(args.folder / "answers", args.folder / kind)
        if (args.folder / kind / "unfinished").exists():
            training, work = run(kind, kind)
            training.train(args.folder / kind)
            work.remove()


def speed(args, target, tokenizer, prompts):
    """At default settings, one prompt at a time. The modes take turns."""
    modes = {"plain": {"drafter": None}, "free drafters": {}}
    modes |= {kind: {"draft_model_uri": args.folder / kind} for kind in args.kinds}
    llms = {name: jspec.LLM(target, tokenizer=tokenizer, **own) for name, own in modes.items()}
    results, warmed = {name: [] for name in llms}, set()
    for seed, prompt in enumerate(prompts):
        length = max(512, 1 << (len(prompt) + NEW_TOKENS - 1).bit_length())
        for name, llm in llms.items():
            if length not in warmed:
                llm.warmup()
            result = llm.generate(prompt, NEW_TOKENS, temperature=args.temperature, seed=seed)
            results[name].append(result)
        warmed.add(length)

    def total(name, field):
        return sum(getattr(result.stats, field) for result in results[name])

    rates = {name: total(name, "tokens") / total(name, "decode_seconds") for name in results}
    rows = [
        [
            name,
            f"{rate:.1f}",
            f"{rate / rates['plain']:.2f}",
            f"{rate / rates['free drafters']:.2f}",
            f"{total(name, 'tokens') / total(name, 'steps'):.2f}",
            f"{1 + total(name, 'drafted') / total(name, 'steps'):.1f}",
            sum(a == b for a, b in zip(results[name], results["plain"], strict=True)),
        ]
        for name, rate in rates.items()
    ]
    header = ["tokens/s", "against plain", "against free", "tokens a step", "nodes", "same tokens"]
    common.print_table([f"{len(prompts)} prompts", *header], rows)


def steps(args, target, tokenizer, prompts):
    """Tokens a step with a fixed number of nodes. A head is pooled with the free drafters."""
    own = {"free drafters": []}
    for kind in args.kinds:
        own[kind] = [DraftHead(jspec.heads.load(args.folder / kind, target))]
    rates = {}
    for name, drafters in own.items():
        drafter = Combined(*free_drafters(), *drafters, nodes=args.nodes)
        llm = jspec.LLM(target, tokenizer=tokenizer, drafter=drafter, tune=False)
        seeds = list(range(len(prompts)))
        results = llm.generate(prompts, NEW_TOKENS, temperature=args.temperature, seed=seeds)
        stats = [result.stats for result in results]
        rates[name] = sum(one.tokens for one in stats) / sum(one.steps for one in stats)
    rows = [[name, f"{x:.2f}", f"{x / rates['free drafters']:.2f}"] for name, x in rates.items()]
    common.print_table([f"{args.nodes} nodes", "tokens a step", "against free"], rows)


PARTS = {"make": make, "speed": speed, "steps": steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=PARTS)
    add("prompts", help="a prompt file")
    add("--field", help="its key or column")
    add("--first", type=int, help="use only this many of the prompts")
    add("--folder", type=Path, default=Path("build/heads"))
    add("--kinds", nargs="+", choices=KINDS, default=KINDS)
    add("--writing", type=float, default=55, help="minutes for the answers")
    add("--training", type=float, default=65, help="minutes for each head")
    add("--temperature", type=float, default=0.0)
    add("--nodes", type=int, default=8)
    args = parser.parse_args()
    name = common.smol("135M")
    target, tokenizer = jspec.models.load(name), load_tokenizer(name)
    texts = read_prompts(args.prompts, args.field)[: args.first]
    print(common.machine(), end="\n\n")
    PARTS[args.part](args, target, tokenizer, [common.chat_ids(tokenizer, text) for text in texts])


if __name__ == "__main__":
    main()
