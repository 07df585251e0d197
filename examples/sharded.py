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
print("each device holds", llm.model.blocks[0].mlp.up.weight[...].sharding.spec, "of a layer")
for result in llm.generate(["Once upon a time", "The answer is", "One, two,", "Dear all,"], 16):
    print(repr(result.text))
