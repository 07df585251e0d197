"""Trains a draft head for the 135M, and measures it beside the free drafters.

    python -m benchmarks.heads make PROMPTS HEAD [--writing MINUTES] [--training MINUTES]
    python -m benchmarks.heads speed PROMPTS HEAD... [--samples N] [--temperature T]
    python -m benchmarks.heads steps PROMPTS HEAD... [--nodes N...] [--temperature T...]

`make` runs what `jspec train` runs, and can be resumed. `benchmarks.prose_prompts` writes prompts.
"""

import argparse
import time
from pathlib import Path

import numpy as np

import jspec
from benchmarks import common
from jspec.cli.files.prompt_file import read_prompts
from jspec.cli.train.timed_training import PromptSplit, Recipe, TimedTraining
from jspec.cli.train.work_folder import WorkFolder
from jspec.cpu import library
from jspec.drafters import Combined, DraftHead
from jspec.heads.creating import KINDS
from jspec.llm.drafter_choice import free_drafters
from jspec.text.tokenizer import load_tokenizer

NEW_TOKENS, WRITING_ROWS = 128, 64
FREE = "free drafters"
NO_HISTORY = {"history_bytes": 0}  # or one temperature's answers would draft for the next one's


def make(args, target, tokenizer, prompts):
    (folder,), minutes = args.heads, args.writing + args.training
    split = PromptSplit.split([np.array(ids, np.int32) for ids in prompts])
    settings = NEW_TOKENS, target.eos_ids, WRITING_ROWS
    recipe = Recipe(args.kind, 60 * minutes, *settings, writing_share=args.writing / minutes)
    work = WorkFolder(folder, {}, time.monotonic())
    training = TimedTraining(target, split, recipe, work, lambda note: print(note, flush=True))
    training.write_answers()
    training.train(folder)
    work.remove()


def speed(args, target, tokenizer, prompts):
    """At default settings, one prompt at a time. The modes take turns."""
    modes = {"plain": {"drafter": None}, FREE: {}}
    modes |= {folder.name: {"draft_model_uri": folder} for folder in args.heads}
    shared = {"tokenizer": tokenizer, "batch_size": max(args.samples, 8), **NO_HISTORY}
    llms = {name: jspec.LLM(target, **shared, **own) for name, own in modes.items()}
    for llm in llms.values():
        llm.warmup(args.samples, temperature=max(args.temperature))
    for temperature in args.temperature:
        results, seconds = {name: [] for name in llms}, dict.fromkeys(llms, 0.0)
        for seed, prompt in enumerate(prompts):
            settings = {"temperature": temperature, "seed": seed, "n": args.samples}
            for name, llm in llms.items():
                group = llm.generate(prompt, NEW_TOKENS, **settings)
                results[name] += group
                seconds[name] += max(result.stats.decode_seconds for result in group)
        rates = {name: total(results[name], "tokens") / seconds[name] for name in llms}
        rows = [
            {
                "mode": name,
                "tokens/s": round(rates[name], 1),
                "against plain": round(rates[name] / rates["plain"], 2),
                "against free": round(rates[name] / rates[FREE], 2),
                **counts(own),
                "same tokens": sum(a == b for a, b in zip(own, results["plain"], strict=True)),
            }
            for name, own in results.items()
        ]
        report(args, rows, count=len(prompts), samples=args.samples, temperature=temperature)


def steps(args, target, tokenizer, prompts):
    """Tokens a step with a fixed number of nodes in each row, pooled with the free drafters."""
    own = {} if args.heads_only else {FREE: []}
    own |= {folder.name: [DraftHead(jspec.heads.load(folder, target))] for folder in args.heads}
    seeds = list(range(len(prompts)))
    for name, drafters in own.items():
        for nodes in args.nodes:
            drafter = Combined(*free_drafters(), *drafters, nodes=nodes)
            llm = jspec.LLM(target, tokenizer=tokenizer, drafter=drafter, tune=False, **NO_HISTORY)
            for temperature in args.temperature:
                results = llm.generate(prompts, NEW_TOKENS, temperature=temperature, seed=seeds)
                row = {"mode": name, **counts(results)}
                report(args, [row], count=len(prompts), temperature=temperature)


def total(results, field):
    return sum(getattr(result.stats, field) for result in results)


def counts(results):
    return {
        "tokens a step": round(total(results, "tokens") / total(results, "steps"), 2),
        "nodes": round(1 + total(results, "drafted") / total(results, "steps"), 1),
    }


def report(args, rows, **settings):
    settings = {"part": args.part, "prompts": Path(args.prompts).stem, **settings}
    print(", ".join(f"{name}: {value}" for name, value in settings.items()), end="\n\n")
    common.print_table(list(rows[0]), [list(row.values()) for row in rows])
    for row in rows:
        common.append_record(args.results, {**settings, **row, "machine": common.machine()})


PARTS = {"make": make, "speed": speed, "steps": steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("part", choices=PARTS)
    add("prompts", help="a prompt file")
    add("heads", nargs="+", type=Path, help="their folders")
    add("--field", help="the prompts' key or column")
    add("--first", type=int, help="use only this many of the prompts")
    add("--kind", choices=KINDS, default=KINDS[0])
    add("--writing", type=float, default=9, help="minutes for the answers")
    add("--training", type=float, default=11, help="minutes for the head")
    add("--samples", type=int, default=1, help="of each prompt, at once")
    add("--temperature", type=float, nargs="+", default=[0.0])
    add("--nodes", type=int, nargs="+", default=[2, 8])
    add("--heads-only", action="store_true", help="leave out the free drafters alone")
    add("--results", type=Path, default=common.RESULTS / f"heads/{library.instruction_set()}.jsonl")
    args = parser.parse_args()
    name = common.smol("135M")
    target, tokenizer = jspec.models.load(name), load_tokenizer(name)
    texts = read_prompts(args.prompts, args.field)[: args.first]
    print(common.machine(), end="\n\n")
    PARTS[args.part](args, target, tokenizer, [common.chat_ids(tokenizer, text) for text in texts])


if __name__ == "__main__":
    main()
