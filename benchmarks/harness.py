"""5-shot multiple choice through lm-evaluation-harness: jspec against its `hf` model.

    python -m benchmarks.harness QUESTIONS [--field NAME] [STYLE ...]

The choices are made up, since only times and the two models' agreement count.

- `letters`, as MMLU: the same five examples before each question, and a letter to score.
- `phrases`, as ARC: five examples drawn for each question, and four phrases to score.

Each time is a whole evaluation: loading the model and, for jspec, compiling.
"""

import argparse
import time

import datasets
import lm_eval
import numpy as np
from lm_eval.tasks import TaskManager

import jspec.integrations.lm_eval  # noqa: F401
from benchmarks import common
from jspec.cli.files.prompt_file import read_prompts

LETTERED = "".join(f"{letter}. {{{{choices[{n}]}}}}\n" for n, letter in enumerate("ABCD"))
STYLES = {
    "letters": {
        "doc_to_text": "{{question}}\n" + LETTERED + "Answer:",
        "doc_to_choice": list("ABCD"),
        "fewshot_config": {"sampler": "first_n"},
    },
    "phrases": {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices"},
}
EXAMPLES, PROBE = 200, 4  # questions to draw examples from, and to choose the peer's batch size on


def task(style, questions):
    rng = np.random.default_rng(0)
    records = [
        {
            "question": question,
            "choices": [f"It comes to {n}." for n in rng.choice(200, 4, replace=False)],
            "answer": int(rng.integers(4)),
        }
        for question in questions
    ]
    splits = {"train": records[:EXAMPLES], "test": records[EXAMPLES:]}
    data = {name: datasets.Dataset.from_list(rows) for name, rows in splits.items()}
    shared = {"task": style, "custom_dataset": lambda **_: data, "output_type": "multiple_choice"}
    names = {"test_split": "test", "fewshot_split": "train", "doc_to_target": "answer"}
    return shared | names | STYLES[style]


def evaluate(model, arguments, task, count, batch_size=None):
    """The seconds, and the [count, 4] scores."""
    began = time.perf_counter()
    results = lm_eval.simple_evaluate(
        model,
        arguments,
        tasks=[dict(task)],
        task_manager=TaskManager(include_defaults=False),
        num_fewshot=5,
        limit=count,
        batch_size=batch_size,
        device="cpu",
        bootstrap_iters=0,
    )
    scores = [sample["filtered_resps"] for sample in results["samples"][task["task"]]]
    return time.perf_counter() - began, np.float64(scores)[..., 0]


def compare(args, task, count):
    name = {"pretrained": common.smol(args.size)}
    seconds, ours = evaluate("jspec", name | {"compile_cache": False}, task, count)
    rows = [["jspec, float32", f"{seconds:.0f}", "", "", ""]]
    for dtype in args.dtypes:
        arguments = name | {"dtype": dtype}
        evaluate("hf", arguments, task, 1)  # its imports
        probes = {n: evaluate("hf", arguments, task, PROBE, n)[0] for n in args.batch_sizes}
        best = min(probes, key=probes.get)
        taken, theirs = evaluate("hf", arguments, task, count, best)
        same = f"{(ours.argmax(1) == theirs.argmax(1)).sum()} of {count}"
        figures = f"{taken:.0f}", f"{taken / seconds:.2f}", same, f"{abs(ours - theirs).max():.1g}"
        rows.append([f"hf, {dtype}, batches of {best}", *figures])
    header = ["seconds", "jspec's speed against it", "same choice", "largest gap"]
    common.print_table([f"{task['task']}, {count} questions", *header], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("questions", help="a prompt file with at least 300")
    add("styles", nargs="*", default=list(STYLES))
    add("--field", help="its key or column")
    add("--letters", type=int, default=100, help="how many questions of that style")
    add("--phrases", type=int, default=40, help="likewise")
    add("--size", default="135M", help="of SmolLM2")
    add("--dtypes", nargs="+", default=["float32", "bfloat16"], help="the peer's")
    add("--batch-sizes", nargs="+", type=int, default=[1, 4, 16], help="to try for the peer")
    args = parser.parse_intermixed_args()
    print(common.machine(), end="\n\n")
    for style in args.styles:
        count = getattr(args, style)
        questions = read_prompts(args.questions, args.field)[: EXAMPLES + count]
        compare(args, task(style, questions), count)


if __name__ == "__main__":
    main()
