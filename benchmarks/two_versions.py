"""This checkout's speed against another's, in turns.

    python -m benchmarks.two_versions OTHER_CHECKOUT PROMPTS [MODE ...]

Each version runs in a process of its own, and waits while the other works. Tree sizes are fixed,
so both take the same steps.
"""

import argparse
import collections
import json
import subprocess
import sys
from pathlib import Path

NEW_TOKENS = 48
MODELS = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
MODES = ("plain", "no draft model", "135M draft", "plain, 8 rows")
FIELDS = ("decode_seconds", "prefill_seconds", "compile_seconds")


def serve(checkout: str) -> None:
    """Answers each line of [mode, prompt] with a line of results."""
    sys.path.insert(0, checkout)
    import jspec

    assert Path(jspec.__file__).is_relative_to(Path(checkout).resolve())
    plain = jspec.LLM(MODELS[0], drafter=None)
    shared = {"model": plain.model, "tokenizer": plain.tokenizer, "tune": False}
    drafting = jspec.LLM(**shared), jspec.LLM(**shared, draft_model_uri=MODELS[1])
    llms = dict(zip(MODES, (plain, *drafting, plain), strict=True))
    for mode, prompt in map(json.loads, sys.stdin):
        chat, rows = [{"role": "user", "content": prompt}], 8 if "rows" in mode else 1
        results = llms[mode].generate(chat, NEW_TOKENS, n=rows, temperature=0.7 * (rows > 1))
        record = {field: max(getattr(one.stats, field) for one in results) for field in FIELDS}
        print(json.dumps(record | {"ids": [one.token_ids for one in results]}), flush=True)


def main() -> None:
    from benchmarks import common

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other")
    parser.add_argument("prompts")
    parser.add_argument("modes", nargs="*", default=MODES)
    args = parser.parse_args()
    prompts = [text for text in common.read_prompts(args.prompts) if len(text) < 400]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    checkouts = (Path(__file__).parents[1], Path(args.other).resolve())
    workers = [
        subprocess.Popen([sys.executable, __file__, "--serve", c], **pipes) for c in checkouts
    ]

    def ask(worker: subprocess.Popen, *request: str) -> dict:
        print(json.dumps(request), file=worker.stdin, flush=True)
        return json.loads(worker.stdout.readline())

    rows = []
    for mode in args.modes:
        ours, theirs = totals = [collections.Counter() for _ in workers]
        same = 0
        for turn, prompt in enumerate(prompts):
            records = {i: ask(workers[i], mode, prompt) for i in (turn % 2, 1 - turn % 2)}
            same += records[0].pop("ids") == records[1].pop("ids")
            for index, record in records.items():
                totals[index].update(record)
        times = [f"{ours[field]:.1f} / {theirs[field]:.1f}" for field in FIELDS]
        speed = theirs["decode_seconds"] / ours["decode_seconds"]
        rows.append([mode, f"{speed:.2f}×", *times, f"{same} of {len(prompts)}"])  # noqa: RUF001
    for worker in workers:
        worker.communicate()
    print(f"{common.machine()}. Seconds are this checkout's / the other's.\n")
    common.print_table(["mode", "speed", "decoding", "prefill", "compiling", "same tokens"], rows)


if __name__ == "__main__":
    serve(sys.argv[2]) if sys.argv[1:2] == ["--serve"] else main()
