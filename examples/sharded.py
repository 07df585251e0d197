"""Rollouts on a trainer's mesh: a replica at each place along "fsdp", each split over "tp".

python examples/sharded.py [MODEL]
"""

import sys

import jax

import jspec

jax.config.update("jax_num_cpu_devices", 4)  # stands in for accelerators
devices = jax.device_count()
mesh = jax.make_mesh((devices // min(devices, 2), min(devices, 2)), ("fsdp", "tp"))
name = sys.argv[1] if sys.argv[1:] else "distilbert/distilgpt2"

llm = jspec.LLM(name, mesh=mesh)
weights = jax.tree.leaves(llm.model)
share = sum(w.addressable_shards[0].data.size for w in weights) / sum(w.size for w in weights)
print(f"each device holds {share:.0%} of the weights")


def as_a_trainer_holds(weight):
    spec = jax.P("fsdp" if len(weight) % mesh.shape["fsdp"] == 0 else None)
    return jax.device_put(weight, jax.NamedSharding(mesh, spec))


llm.set_params(jax.tree.map(as_a_trainer_holds, llm.model))  # any layout will do
for samples in llm.generate(["Once upon a time", "Dear all,"], 16, n=2, temperature=0.7, seed=0):
    print([sample.text for sample in samples])
