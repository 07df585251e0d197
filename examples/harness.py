"""A task of your own through lm-evaluation-harness. Needs the extra "lm-eval".

python examples/harness.py [MODEL]
"""

import sys

import datasets
import lm_eval
from lm_eval.tasks import TaskManager

import jspec
from jspec.integrations.lm_eval import JspecLM

llm = jspec.LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
capitals = {"France": "Paris", "Italy": "Rome", "Peru": "Lima", "Norway": "Oslo"}
questions = datasets.Dataset.from_dict({"country": [*capitals], "answer": range(len(capitals))})
task = {
    "task": "capitals",
    "custom_dataset": lambda **_: {"test": questions},
    "test_split": "test",
    "output_type": "multiple_choice",
    "doc_to_text": "The capital of {{country}} is",
    "doc_to_choice": [*capitals.values()],
    "doc_to_target": "answer",
}

# In a training loop, call llm.set_params(...) and evaluate again. Nothing compiles twice.
only_mine = TaskManager(include_defaults=False)
results = lm_eval.simple_evaluate(JspecLM(llm), tasks=[task], task_manager=only_mine)
print("accuracy:", results["results"]["capitals"]["acc,none"])
