"""Counts what crosses between 8 devices in an `LLM`'s own programs, and what each one holds.

    python -m benchmarks.counted_mesh

The models are tiny, with the heads of Qwen3-30B-A3B: 32 for queries and 4 for keys. The devices are
a CPU's, under an accelerator's `DevicePlan`, so these are counts and no times.
"""

import collections
import dataclasses
import math
import re
from unittest import mock

import jax
import numpy as np
from jax.sharding import Mesh

import jspec
from benchmarks import common, shapes
from benchmarks.gpu_checks import Ids
from jspec._internal import _device, _memory
from jspec.engine.placement import placed
from jspec.models.config import Routing

SIZES = {"vocab_size": 4096, "hidden_size": 128, "mlp_size": 384, "heads": 32, "kv_heads": 4}
LAYERS, HEAD_SIZE, PASS_TOKENS = 4, 16, 32
_COLLECTIVE = re.compile(r"= (.*?) (all-[a-z-]+|reduce-scatter|collective-[a-z-]+)\((.*)")


def collectives(text: str) -> list[tuple[int, bool]]:
    """The numbers in each one's result, and whether it is inside a layer."""

    def numbers(result: str) -> int:
        arrays = re.findall(r"\w\[([\d,]+)\]", result)
        return sum(math.prod(map(int, shape.split(","))) for shape in arrays)

    return [(numbers(x), "jit(__call__)" in rest) for x, _, rest in _COLLECTIVE.findall(text)]


def count(routing: Routing | None, data: int, model: int) -> list:
    mesh = Mesh(np.reshape(jax.devices(), (data, model)), ("data", "model"))
    sizes = SIZES | {"head_size": HEAD_SIZE} | ({"routing": routing} if routing else {})
    abstract = shapes.abstract_llama(LAYERS, sizes)
    abstract.config = dataclasses.replace(abstract.config, max_length=256)
    weights = shapes.layout_of(abstract).sharded(shapes.filled(abstract), mesh)
    settings = {"tokenizer": Ids(), "pass_tokens": PASS_TOKENS, "compile_cache": False}
    with jspec.LLM(weights, drafter=None, batch_size=2 * data, **settings) as llm:
        llm.generate([1, 2, 3] * 30, 3, n=2, temperature=1.0, seed=0)
        worker = llm._client.engine.worker
        running = placed(llm._client.models(), worker.mesh).target

    found, caches = collections.defaultdict(list), [worker._programs]
    for cache in caches:
        caches += cache.narrower.values()
        for (function, _), program in cache.programs.items():
            found[function.__name__] += collectives(program.future.result().as_text())
    forward, verify = found.pop("forward"), found.pop("verify")
    in_layers = [size for size, is_in_a_layer in forward if is_in_a_layer]
    return [
        "mixture" if routing else "dense",
        f"{data}, {model}",
        f"{len(in_layers) / LAYERS:g}",
        len(forward) - len(in_layers),
        max(size for size, _ in forward) // PASS_TOKENS,
        max(size for size, _ in verify) // PASS_TOKENS,
        sum(map(len, found.values())),
        f"{_memory.size_on_a_device(running) / _memory.size_of(weights):.3f}",
    ]


def main() -> None:
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 8)
    mixture = Routing(experts=16, chosen=4, expert_size=48)
    with mock.patch.object(_device, "plan", lambda: _device.ACCELERATOR):
        rows = [count(None, 1, 8), count(mixture, 1, 8), count(mixture, 2, 4)]
    columns = ["model", "data, model", "collectives in a layer", "in the rest of a pass"]
    columns += ["numbers a token in the largest", "in the largest of sampling"]
    common.print_table([*columns, "in other programs", "a device's share of the weights"], rows)


if __name__ == "__main__":
    main()
