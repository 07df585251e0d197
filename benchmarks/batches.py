"""What drafts gain a batch: its speed at each size, and what a prompt's history adds."""

import argparse
import itertools
import time
from pathlib import Path

import numpy as np

import jspec
from benchmarks import common
from jspec.cli.files.prompt_file import read_prompts
from jspec.text.tokenizer import load_tokenizer

SAMPLES = 4  # of a prompt


def decode_seconds(llm, prompts, seed, args) -> tuple[float, list]:
    began = time.perf_counter()
    results = llm.generate(prompts, args.tokens, temperature=0.7, seed=seed, progress=False)
    seconds = time.perf_counter() - began
    return seconds - sum(one.stats.prefill_seconds for one in results), results


def sizes(args, model, prompts) -> list[dict]:
    """One `LLM` meets all the sizes, so what it learned at one could mislead it at the next."""
    settings = {"tokenizer": args.model, "batch_size": max(args.sizes), "prefix_bytes": 0}
    llms = {
        "plain": jspec.LLM(model, drafter=None, **settings),
        "default": jspec.LLM(model, draft_model_uri=args.draft, **settings),
    }
    for llm in llms.values():
        llm.warmup()
    records, unused = [], itertools.cycle(prompts)
    for size in args.sizes:
        seconds, drafted = dict.fromkeys(llms, 0.0), []
        for turn in range(max(args.samples // size, 2)):
            own = itertools.islice(unused, -(-size // SAMPLES))
            batch = [prompt for prompt in own for _ in range(SAMPLES)][:size]
            results = {}
            for name in sorted(llms, reverse=turn % 2):
                taken, results[name] = decode_seconds(llms[name], batch, turn, args)
                seconds[name] += taken
            assert results["plain"] == results["default"]
            drafted += results["default"]
        speeds = {
            "plain, tokens/s": sum(one.stats.tokens for one in drafted) / seconds["plain"],
            "against plain": seconds["plain"] / seconds["default"],
        }
        records.append({"requests": size} | speeds | counts(drafted))
        print(records[-1], flush=True)
    return records


def history(args, model, prompts) -> list[dict]:
    """Two epochs with other seeds, and a budget of 8 tokens for a step. Only the second counts."""
    records, prompts = [], prompts[: args.samples // SAMPLES]
    for history_bytes in 0, None:
        settings = {"batch_size": SAMPLES, "tune": False, "history_bytes": history_bytes}
        llm = jspec.LLM(model, tokenizer=args.model, draft_model_uri=args.draft, **settings)
        for epoch in range(2):
            llm.set_params(model)
            groups = llm.generate(prompts, args.tokens, n=SAMPLES, temperature=0.7, seed=epoch)
        records.append({"history": history_bytes is None} | counts(itertools.chain(*groups)))
    return records


def counts(results) -> dict:
    tokens, steps, drafted = np.sum(
        [(one.stats.tokens, one.stats.steps, one.stats.drafted) for one in results], 0
    )
    return {"tokens a step": tokens / steps, "nodes a step": 1 + drafted / steps}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts")
    add("part", choices=["sizes", "history"])
    add("--field", help="its key or column")
    add("--model", default=common.smol("135M"))
    add("--draft", help="a draft model or head")
    add("--sizes", nargs="+", type=int, default=[1, 2, 4, 8, 16, 32, 64])
    add("--samples", type=int, default=16, help="at each size, but at least two batches")
    add("--tokens", type=int, default=128)
    add("--output", help="a file to add the results to")
    args = parser.parse_args()
    model = jspec.models.load(args.model)
    tokenizer = load_tokenizer(args.model)
    texts = read_prompts(args.prompts, args.field)[:1000]
    prompts = [common.chat_ids(tokenizer, text) for text in texts]
    print(common.machine(), end="\n\n")
    records = {"sizes": sizes, "history": history}[args.part](args, model, prompts)
    shown = [[f"{value:.3g}" for value in record.values()] for record in records]
    common.print_table(list(records[0]), shown)
    for record in records if args.output else ():
        about = {"machine": common.machine(), "part": args.part, "has draft": bool(args.draft)}
        common.append_record(Path(args.output), about | record)


if __name__ == "__main__":
    main()
