import json
import re
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.sharding import AxisType

import jspec
from jspec.drafters import Combined, DraftModel, Ngram
from jspec.engine.compile import ProgramCache
from jspec.engine.passes import scorer
from tests import tiny

PROMPTS, LENGTHS = tiny.prompts([1, 5, 9, 3])


def mesh_of(data, model, kind=AxisType.Auto):
    return jax.make_mesh((data, model), ("data", "model"), (kind, kind), devices=jax.devices("cpu"))


def generate(model, backend="jnp"):
    drafter = Combined(Ngram(2), DraftModel(model, 2, width=2))
    arguments = {"drafter": drafter, "sampling": jspec.Sampling(0.8), "backend": backend}
    return jspec.generate(tiny.KEY, model, PROMPTS, LENGTHS, max_new_tokens=14, **arguments)


@pytest.fixture(scope="module")
def expected(checkpoint):
    return tiny.rows(generate(jspec.models.load(checkpoint)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("data", "model", "backend"), [(4, 1, "jnp"), (1, 4, "jnp"), (2, 2, "interpret")]
)
def test_the_same_tokens_with_no_gathering_of_weights_or_cache(
    data, model, backend, checkpoint, expected
):
    sharded = jspec.models.load(checkpoint, mesh=mesh_of(data, model))
    block = sharded.blocks[0]
    assert block.attention.qkv.weight[...].addressable_shards[0].data.shape == (48 // model, 16)
    assert block.mlp.down.weight[...].addressable_shards[0].data.shape == (16, 24 // model)

    lowered = jax.jit(generate, static_argnums=1).lower(sharded, backend)
    assert ("jspec_sweep_slice" in lowered.as_text(debug_info=True)) == (backend == "interpret")
    program = lowered.compile()
    assert tiny.rows(program(sharded)) == expected
    text = program.as_text()
    assert f"f32[{4 // data},{4 // model},28,4]" in text  # one device's part of the cache
    gathered = re.findall(r"= \(?f32\[([\d,]*)\][^=]* all-(?:gather|to-all)\(", text)
    assert not [shape for shape in gathered if re.search(r"\b(16|48|24|28|35)\b", shape)]


@pytest.mark.slow
def test_a_mesh_with_explicit_axes(checkpoint, expected):
    mesh = mesh_of(2, 2, AxisType.Explicit)
    sharded = jspec.models.load(checkpoint, mesh=mesh)
    assert tiny.rows(generate(sharded)) == expected
    with jax.set_mesh(mesh):
        assert tiny.rows(generate(sharded)) == expected
        assert np.isfinite(sharded(PROMPTS)).all()


@pytest.mark.parametrize(("data", "model", "heads"), [(2, 2, 2), (4, 1, 4)])
@pytest.mark.slow
def test_an_llm_keeps_its_cache_sharded_between_programs(
    data, model, heads, checkpoint, expected, monkeypatch
):
    shards, run = set(), ProgramCache.run

    def watched(self, function, *arguments, **static):
        results = run(self, function, *arguments, **static)
        if function is scorer.forward and self.rehearsed is None:
            shards.add(results[0].pages[0].addressable_shards[0].data.shape[1])
        return results

    monkeypatch.setattr(ProgramCache, "run", watched)
    llm = jspec.LLM(
        checkpoint, mesh=mesh_of(data, model, AxisType.Explicit), drafter=None, backend="jnp"
    )
    prompts = [prompt[:length] for prompt, length in zip(PROMPTS, LENGTHS, strict=True)]
    assert llm.complete(prompts, 14, temperature=0.8, seed=0) == expected
    assert shards == {heads}


@pytest.mark.slow
def test_two_processes(checkpoint, expected):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", "tests.decode.worker", address, str(checkpoint)]
    root = Path(__file__).parents[2]
    workers = [
        subprocess.Popen([*command, rank], stdout=subprocess.PIPE, cwd=root) for rank in "01"
    ]
    try:
        outputs = [worker.communicate(timeout=300)[0].splitlines()[-1] for worker in workers]
    finally:
        for worker in workers:
            worker.kill()
    assert [json.loads(output) for output in outputs] == [[expected, expected, expected[0]]] * 2


@pytest.mark.parametrize(
    ("names", "mesh_axes", "spec"),
    [
        (("fsdp", "tp"), None, "tp"),
        (("expert", "tensor"), None, ("tensor", "expert")),
        (("x", "y"), {"x": "model", "y": "data"}, "model"),
        (("tp", "y"), {"tp": "data", "y": "model"}, "model"),
    ],
)
def test_a_trainers_names_for_axes(names, mesh_axes, spec, checkpoint):
    mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (2, 2)), names)
    model = jspec.models.load(checkpoint, mesh=mesh, mesh_axes=mesh_axes)
    sharding = model.blocks[0].attention.qkv.weight[...].sharding
    assert sharding.spec == jax.P(spec) and (sharding.mesh.devices == mesh.devices).all()
    assert (sharding.mesh == mesh) == (mesh_axes is None)


@pytest.mark.parametrize(
    ("mesh_axes", "message"),
    [(None, "say what those mean"), ({"z": "data"}, "names 'z'"), ({"x": "rows"}, "got 'rows'")],
)
def test_axes_that_mean_nothing_are_refused(mesh_axes, message, checkpoint):
    with pytest.raises(ValueError, match=message):
        jspec.LLM(checkpoint, mesh=jax.sharding.Mesh(jax.devices(), "x"), mesh_axes=mesh_axes)
