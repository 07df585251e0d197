"""One process of `test_two_processes`. Prints the tokens of `generate` and of `LLM`."""

import json
import sys

import jax
from jax.experimental import multihost_utils

address, checkpoint, rank = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.config.update("jax_disable_most_optimizations", True)
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

import jspec  # noqa: E402
from tests import tiny  # noqa: E402
from tests.decode.test_sharding import LENGTHS, PROMPTS, generate, mesh_of  # noqa: E402

llm = jspec.LLM(checkpoint, mesh=mesh_of(2, 2), backend="jnp")
out = multihost_utils.process_allgather(generate(llm.model), tiled=True)
prompts = [prompt[:length] for prompt, length in zip(PROMPTS, LENGTHS, strict=True)]
print(json.dumps([tiny.rows(out), llm.complete(prompts, 14, temperature=0.8)]), flush=True)
