"""Replicas of an LLM under Ray Data. Needs `pip install "ray[data]"`.

python examples/ray_data.py [MODEL] [REPLICAS] [ROWS_PER_BATCH]

It joins the cluster at RAY_ADDRESS, or starts one on this machine.
"""

import argparse

import numpy as np
import ray

import jspec


class Replica:
    """Ray makes one in each actor, so the model loads and compiles once there."""

    def __init__(self, model: str) -> None:
        self.llm = jspec.LLM(model)

    def __call__(self, batch: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        chats = [[{"role": "user", "content": str(question)}] for question in batch["question"]]
        # One seed would be folded with a row's place in its batch, which Ray decides.
        seeds = batch["seed"].tolist()
        # A bad prompt would otherwise raise, and Ray would end the whole job.
        results = self.llm.generate(chats, 32, temperature=0.7, seed=seeds, on_error="return")
        return batch | {
            "text": np.array([result.text for result in results]),
            "finish_reason": np.array([result.finish_reason for result in results]),
            "error": np.array([result.error or "" for result in results]),
        }


def main(model: str, replicas: int, rows: int) -> None:
    countries = ["France", "Italy", "Japan", "Peru", "Norway", "Egypt"]
    questions = [f"What is the capital of {country}?" for country in countries for _ in range(2)]
    dataset = ray.data.from_items(
        [{"id": i, "seed": i, "question": question} for i, question in enumerate(questions)]
    )
    answers = dataset.map_batches(
        Replica,
        fn_constructor_args=(model,),
        compute=ray.data.ActorPoolStrategy(size=replicas),
        batch_size=rows,  # in a real job, several times the LLM's own, to keep its rows full
        num_cpus=1,  # and num_gpus=1, to give each replica a GPU
    )
    # A real job would end in answers.write_parquet(folder).
    for row in sorted(answers.take_all(), key=lambda row: row["id"]):
        ending = row["error"] or row["finish_reason"]
        print(f"[{row['id']}] {row['question']} {row['text']!r} ({ending})")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("replicas", nargs="?", type=int, default=2)
    parser.add_argument("rows", nargs="?", type=int, default=4)
    main(**vars(parser.parse_args()))
