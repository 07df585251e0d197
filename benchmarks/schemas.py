"""JSON answers under a schema: default settings against constrained plain decoding.

    python -m benchmarks.schemas PROMPTS [--field NAME] [--size 360M] [--rows 1 8]

The model fills in a record about each text. The modes take turns after `warmup`, and the times
leave out reading the prompts unless they say so.
"""

import argparse
import json
import time

import jspec
from benchmarks import common
from jspec.cli.files.prompt_file import read_prompts
from jspec.text.tokenizer import load_tokenizer

NEW_TOKENS = 160


def record(**properties):
    required = {"required": list(properties), "additionalProperties": False}
    return {"type": "object", "properties": properties, **required}


def text(most):
    return {"type": "string", "maxLength": most}


SCHEMA = record(
    topic=text(30),
    quantities={
        "type": "array",
        "items": record(name=text(30), value={"type": "number"}),
        "minItems": 1,
        "maxItems": 3,
    },
    question=text(100),
    difficulty={"enum": ["easy", "medium", "hard"]},
)
TASK = "Describe this problem in JSON: its topic, its quantities, its question and its difficulty."


def compare(llms, prompts, rows):
    results, seconds = {name: [] for name in llms}, dict.fromkeys(llms, 0.0)
    decoding = dict.fromkeys(llms, 0.0)
    for llm in llms.values():
        llm.warmup(json_schema=SCHEMA)
    for first in range(0, len(prompts), rows):
        for name, llm in llms.items():
            began = time.perf_counter()
            done = llm.generate(prompts[first:][:rows], NEW_TOKENS, json_schema=SCHEMA)
            taken = time.perf_counter() - began
            seconds[name] += taken
            decoding[name] += taken - sum(one.stats.prefill_seconds for one in done)
            results[name] += done

    def row(name, done):
        tokens, steps = (sum(getattr(x.stats, key) for x in done) for key in ("tokens", "steps"))
        ratios = (f"{times['plain'] / times[name]:.2f}" for times in (decoding, seconds))
        forced = sum(one.sources.count("grammar") for one in done) / tokens
        same = sum(a == b for a, b in zip(done, results["plain"], strict=True))
        whole = [json.loads(one.text) for one in done if one.finish_reason == "eos"]
        rate = f"{tokens / decoding[name]:.1f}"
        return [name, rate, *ratios, f"{tokens / steps:.2f}", f"{forced:.0%}", same, len(whole)]

    header = ["tokens/s", "against plain", "with the prompts", "tokens a step", "from the grammar"]
    title = f"{len(prompts)} prompts, {rows} at a time"
    common.print_table([title, *header, "same", "whole"], [row(*item) for item in results.items()])
    print(results["default"][0].text, end="\n\n")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("prompts")
    add("--field", help="its key or column")
    add("--first", type=int, help="use only this many of the prompts")
    add("--size", default="360M", help="of SmolLM2")
    add("--rows", nargs="+", type=int, default=[1, 8], help="prompts at a time")
    args = parser.parse_args()
    name = common.smol(args.size)
    model, tokenizer = jspec.models.load(name), load_tokenizer(name)
    texts = read_prompts(args.prompts, args.field)[: args.first]
    prompts = [common.chat_ids(tokenizer, f"{TASK}\n\n{text}") for text in texts]
    print(common.machine(), end="\n\n")
    for rows in args.rows:
        modes = {"plain": None, "default": "auto"}
        llms = {name: jspec.LLM(model, tokenizer=tokenizer, drafter=x) for name, x in modes.items()}
        compare(llms, prompts, rows)


if __name__ == "__main__":
    main()
