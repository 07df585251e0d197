"""Prints the tables of `benchmarks.end_to_end`, and draws the README's chart with matplotlib.

python -m benchmarks.report [RESULTS] [--chart docs/speed.svg]
"""

import argparse
import math
from pathlib import Path

from benchmarks import common


def summarize(path, longest=math.inf):
    """Sums over the prompts for each mode, and how many outputs equal the first mode's."""
    records = [one["runs"] for one in common.load_records(path) if one.get("length", 0) < longest]
    modes = {}
    for label, first in records[0].items():
        sums = {key: sum(runs[label][key] for runs in records) for key in first}
        same = sum(
            runs[label]["checksum"] == next(iter(runs.values()))["checksum"] for runs in records
        )
        speed = sums["decode_tokens"] / sums["decode_seconds"]
        modes[label] = sums | {"speed": speed, "same": f"{same} of {len(records)}"}
        if "agreement" in first:
            agreeing = sum(runs[label]["agreement"] * runs[label]["tokens"] for runs in records)
            modes[label]["same"] = f"{agreeing / sums['tokens']:.0%} of tokens"
    return modes


def print_case(path, longest):
    modes = summarize(path, longest)
    base = next(iter(modes.values()))["speed"]
    print(f"### {path.stem}\n")
    common.print_table(
        [
            "mode",
            "tokens/s",
            "ratio",
            "tokens a step",
            "to first token, s",
            "whole job, s",
            "compile, s",
            "same output",
        ],
        [
            [
                label,
                f"{mode['speed']:.2f}",
                f"{mode['speed'] / base:.2f}",
                f"{mode['tokens'] / mode['steps']:.2f}",
                *(f"{mode[f'{key}_seconds']:.0f}" for key in ("first_token", "total", "compile")),
                mode["same"],
            ]
            for label, mode in modes.items()
        ],
    )


def draw_chart(results, path):
    import matplotlib.pyplot as plt

    modes = sorted(
        summarize(results / "llama_cpp-avx512_bf16.jsonl").items(), key=lambda m: m[1]["speed"]
    )
    colors = ["#2a6fdb" if label.startswith("jspec") else "#9aa0a6" for label, _ in modes]
    plt.rcParams["svg.fonttype"] = "none"
    figure, axes = plt.subplots(figsize=(7.5, 2.6), layout="constrained")
    bars = axes.barh([label for label, _ in modes], [m["speed"] for _, m in modes], color=colors)
    axes.bar_label(bars, fmt="%.1f", padding=3)
    axes.set_title(
        "Tokens a second: SmolLM2-1.7B, the same greedy tokens, 2 Zen 5 cores", loc="left", size=10
    )
    axes.spines[["top", "right", "bottom"]].set_visible(False)
    axes.tick_params(left=False, bottom=False, labelbottom=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="?", type=Path, default=common.RESULTS)
    parser.add_argument("--chart", type=Path)
    parser.add_argument("--short", action="store_true", help="only the short prompts")
    args = parser.parse_args()
    for case in sorted(args.results.glob("*.jsonl")):
        print_case(case, common.SHORT_TOKENS if args.short else math.inf)
    if args.chart:
        draw_chart(args.results, args.chart)
