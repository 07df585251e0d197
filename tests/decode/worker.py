"""One process of `test_two_processes`. Prints the tokens of `generate`, `complete` and `submit`."""

import json
import sys

import jax
from jax.experimental import multihost_utils

address, checkpoint, rank = sys.argv[1:]
jax.config.update("jax_platforms", "cpu")
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)

import jspec  # noqa: E402
from tests import tiny  # noqa: E402
from tests.decode.test_sharding import LENGTHS, PROMPTS, generate, mesh_of  # noqa: E402

llm = jspec.LLM(checkpoint, mesh=mesh_of(2, 2), backend="jnp")
out = multihost_utils.process_allgather(generate(llm.model), tiled=True)
prompts = [prompt[:length] for prompt, length in zip(PROMPTS, LENGTHS, strict=True)]
submitted, dropped = (llm.submit(prompts[0], 14, temperature=0.8, seed=seed) for seed in (0, None))
next(iter(dropped))
dropped.cancel()
llm.set_params(llm.model)
completed = llm.complete(prompts, 14, temperature=0.8, seed=0)
print(json.dumps([tiny.rows(out), completed, submitted.result().token_ids]), flush=True)
