"""An evaluation: many prompts through a few rows, with several samples of each.

python examples/batch_eval.py [MODEL]
"""

import sys

import jspec

llm = jspec.LLM(sys.argv[1] if sys.argv[1:] else "HuggingFaceTB/SmolLM2-135M-Instruct")
sums = [(a, b) for a in (2, 3, 4) for b in (1, 5)]
prompts = [f"1 + 1 = 2\n3 + 4 = 7\n{a} + {b} =" for a, b in sums]

results = llm.generate(prompts, max_new_tokens=4, temperature=0.7, n=4, stop="\n")

solved = [
    any(sample.text.strip() == str(a + b) for sample in samples)
    for (a, b), samples in zip(sums, results, strict=True)
]
print(f"pass@4: {sum(solved)} of {len(solved)}")
