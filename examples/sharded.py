"""The batch over a data axis, and heads and feed-forward layers over a model axis.

python examples/sharded.py [MODEL]
"""

import sys

import jax

import jspec

jax.config.update("jax_num_cpu_devices", 4)  # stands in for accelerators
devices = jax.device_count()
mesh = jax.make_mesh((devices // min(devices, 2), min(devices, 2)), ("data", "model"))
name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"

llm = jspec.LLM(name, mesh=mesh)
weights = jax.tree.leaves(llm.model)
share = sum(w.addressable_shards[0].data.size for w in weights) / sum(w.size for w in weights)
print(f"each device holds {share:.0%} of the weights")
for result in llm.generate(["Once upon a time", "The answer is", "One, two,", "Dear all,"], 16):
    print(repr(result.text))
