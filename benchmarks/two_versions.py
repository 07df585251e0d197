"""This checkout's speed against another's, in turns.

    python -m benchmarks.two_versions OTHER_CHECKOUT PROMPTS [steps] [rollouts]

`steps` fixes the tree's size and leaves out compiling. `rollouts` times whole calls, with it.
"""

import argparse

import numpy as np

from benchmarks import common
from benchmarks.common import smol
from benchmarks.worker import HERE, Worker, in_turns
from jspec.text.tokenizer import load_tokenizer

MODES = {
    "plain": {"drafter": None},
    "no draft model": {},
    "135M draft": {"draft_model_uri": smol("135M")},
}


def steps(other: str, prompts: list[list[int]]) -> None:
    rows = []
    for name, settings in MODES.items():
        settings = {"model": smol("360M"), "tune": False, **settings}
        with (
            Worker(checkout=HERE, **settings) as ours,
            Worker(checkout=other, **settings) as theirs,
        ):
            pairs = [in_turns([ours, theirs], n, [ids], 48) for n, ids in enumerate(prompts)]
        new, old = (
            sum(answer["stats"][0]["decode_seconds"] for answer in answers)
            for answers in zip(*pairs, strict=True)
        )
        rows.append([name, f"{new:.1f}", f"{old:.1f}", f"{old / new:.2f}", same_tokens(pairs)])
    common.print_table(["mode", "this, s", "other, s", "speed", "same tokens"], rows)


def rollouts(other: str, prompts: list[list[int]]) -> None:
    """Steps of RL: 8 samples each of 4 prompts, all at once. The model ends each answer."""
    settings, call = {"model": smol("135M"), "batch_size": 32}, {"n": 8, "temperature": 1.0}
    with Worker(**settings) as ours, Worker(checkout=other, **settings) as theirs:
        pairs = [
            in_turns([ours, theirs], step, (prompts * 4)[4 * step :][:4], 384, seed=step, **call)
            for step in range(4)
        ]
    rows = []
    for new, old in pairs:
        quartiles = np.percentile(list(map(len, new["ids"])), [0, 25, 50, 75, 100]).round()
        rows.append([", ".join(f"{n:.0f}" for n in quartiles), new["seconds"], old["seconds"]])
    rows.append([f"all; {same_tokens(pairs)} same", *(sum(row[n] for row in rows) for n in (1, 2))])
    common.print_table(
        ["quartiles of length", "this, s", "other, s", "speed"],
        [[name, f"{new:.1f}", f"{old:.1f}", f"{old / new:.2f}"] for name, new, old in rows],
    )


def same_tokens(pairs: list[list[dict]]) -> str:
    same = [a == b for new, old in pairs for a, b in zip(new["ids"], old["ids"], strict=True)]
    return f"{sum(same)} of {len(same)}"


def main() -> None:
    parts = {"steps": steps, "rollouts": rollouts}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other")
    parser.add_argument("prompts")
    parser.add_argument("parts", nargs="*", default=list(parts))
    args = parser.parse_args()
    prompts = common.short(common.prompt_ids(load_tokenizer(smol("135M")), args.prompts))
    print(common.machine(), end="\n\n")
    for part in args.parts:
        parts[part](args.other, prompts)


if __name__ == "__main__":
    main()
