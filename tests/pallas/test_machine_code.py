"""Compiles to machine code with no device. `make compile-gpu` sets up what this needs."""

import functools
import math
import re
import subprocess
from importlib import metadata

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

import jspec
from benchmarks import shapes
from jspec.cli.check.kernel_cases import QUANTIZED_FORMS, cases
from jspec.drafters import Combined, DraftModel, Ngram, Recycle
from jspec.logits import Logits
from jspec.models.attention import delta_packed, packed_attention
from jspec.models.attention.kv_copies import with_kv_copies
from jspec.models.attention.paged import Paged
from jspec.models.checkpoints.placing import shardings_of
from jspec.models.products import quantized_product
from jspec.pallas.backends import has_triton
from jspec.pallas.delta_steps import Changes
from jspec.pallas.examples import random_delta_pass, random_quantized
from jspec.sampling import per_row
from tests import gpus, hlo, tiny

pytestmark = pytest.mark.compile
every_gpu = pytest.mark.parametrize("gpu", ["H100"] + ["A100"] * has_triton())


@pytest.fixture
def build(gpu, tmp_path, monkeypatch, optimized):
    """Compiles, and checks that the kernels are in the program and on H100 spill no registers."""
    monkeypatch.setenv("MOSAIC_GPU_DUMP_TO", str(tmp_path))

    def run(function, *arguments, donate=()):
        program = gpus.compiled(gpu, function, *arguments, donate=donate)
        assert gpus.CALLS[gpu] in program.as_text()
        reports = "".join(path.read_text() for path in tmp_path.glob("*.ptxas"))
        assert set(re.findall(r"(\d+) bytes spill", reports)) <= {"0"}
        return program, reports

    return run


@pytest.fixture(scope="module")
def large_cases():
    """A fixture, since they take seconds to make, and every run of the tests imports this file."""
    return {case.name: case for case in cases(2, 33, 50_257)}


# Attention and the default rule in float32 have tests of their own below.
NAMES = [
    case.name
    for case in cases(2, 5, 2100)
    if "attention" not in case.name and case.name != "verify, Coupled"
]


@every_gpu
@pytest.mark.parametrize("name", NAMES)
def test_every_kernel_compiles(name, large_cases, gpu, build):
    case = large_cases[name]
    with gpus.pretend(gpu):
        if not case.runs_on("pallas"):
            pytest.skip("this kernel is Hopper's")
    with gpus.filter_sweeps(kept="filtered" in case.name):
        build(functools.partial(case.function, backend="pallas"), *case.arguments)


def sixteen_bits(size):
    """So that the kernels are compiled for both types."""
    return jnp.float16 if size == 64 else jnp.bfloat16


def attention_of(paged, rows, nodes, size):
    """A function and its arguments."""

    def floats(*shape):
        return jax.ShapeDtypeStruct((rows, *shape, size), sixteen_bits(size))

    new, cache = (floats(nodes, 32), floats(nodes, 8), floats(nodes, 8)), (floats(8, 4096),) * 2
    if paged:
        pool = jax.ShapeDtypeStruct((4096, 8, 64, size), sixteen_bits(size))
        cache = (Paged(pool, np.zeros((rows, 64), np.int32)),) * 2
    attend = functools.partial(jspec.models.tree_attention, window=1000, cap=30.0)
    return attend, *new, cache, np.zeros(rows, int), np.ones((rows, nodes, nodes), bool)


# Each shape at each size. Pages alternate, so that both layouts meet every shape and every size.
SHAPES_AND_SIZES = [
    ((row + column) % 2 == 1, *shape, size)
    for row, shape in enumerate([(1, 1), (64, 1), (1, 64), (64, 64)])
    for column, size in enumerate([64, 128, 256])
]


@pytest.mark.parametrize("gpu", ["H100"])
@pytest.mark.parametrize(("paged", "rows", "nodes", "size"), SHAPES_AND_SIZES)
def test_attention_spills_no_registers_at_any_size(paged, rows, nodes, size, build):
    _, reports = build(*attention_of(paged, rows, nodes, size))
    assert "jspec_tree_attention" in reports and "0 bytes spill stores" in reports
    assert "wgmma.mma_async instructions are serialized" not in reports


def packed_attention_of(heads, group, size, layers=1, window=None, cap=None):
    """A function and its arguments."""

    def attend(queries, pools, reach):
        settings = {"scale": 0.1, "window": window, "cap": cap, "backend": "auto"}
        for pool in pools:
            queries = packed_attention.attend(queries, pool, reach, **settings)
        return queries

    queries = jax.ShapeDtypeStruct((256, heads * group, size), sixteen_bits(size))
    pool = jax.ShapeDtypeStruct((40_000, heads, 64, size), sixteen_bits(size))
    places = (np.zeros(shape, np.int32) for shape in ((256, 2048), 256, 256, (256, 32)))
    return attend, queries, [(pool, pool)] * layers, packed_attention.Reach(*places)


# Key heads, the query heads of each, and their size.
HEADS = [(8, 4, 128), (4, 7, 128), (3, 3, 64), (32, 1, 64), (4, 2, 256), (2, 16, 128)]


@pytest.mark.parametrize("gpu", ["H100"])
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_packed_attention_spills_no_registers_at_any_size(heads, build):
    _, reports = build(*packed_attention_of(*heads, window=1000, cap=30.0))
    assert all(f"jspec_packed_attention_{part}" in reports for part in ("older", "recent", "merge"))
    assert "wgmma.mma_async instructions are serialized" not in reports


@every_gpu
def test_layers_of_packed_attention_share_their_list_of_work_and_copy_no_pool(gpu, build):
    programs = [build(*packed_attention_of(8, 4, 128, layers))[0] for layers in (2, 3)]
    two, three = (hlo.Program(program).launches() for program in programs)
    assert len(three) - len(two) <= 5  # the kernels, and two layouts of the queries
    assert programs[1].memory_analysis().temp_size_in_bytes < 320 * 2**20


def spills_on_ampere(tmp_path, name, *call):
    """For each kernel. XLA keeps no report for Triton's, so this assembles their PTX again."""
    gpus.compiled(
        "A100", *call, options={"xla_dump_to": str(tmp_path), "xla_dump_emitter_re": "ptx"}
    )
    ptxas = next(
        file.locate() for file in metadata.files("nvidia-cuda-nvcc") if file.stem == "ptxas"
    )
    reports = ""
    for ptx in (path for path in tmp_path.glob("*.ptx") if name in path.read_text()):
        command = [ptxas, "-v", "-arch=sm_80", ptx, "-o", tmp_path / "cubin"]
        reports += subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return re.findall(r"(\d+) bytes spill stores", reports)


@pytest.mark.skipif(not has_triton(), reason="this JAX has no Triton")
@pytest.mark.parametrize("heads", HEADS, ids=str)
def test_packed_attention_spills_no_registers_on_ampere(heads, tmp_path, optimized):
    call = packed_attention_of(*heads, window=1000, cap=30.0)
    assert spills_on_ampere(tmp_path, "jspec_packed", *call) == ["0"] * 3


@pytest.mark.skipif(not has_triton(), reason="this JAX has no Triton")
@pytest.mark.parametrize("shape", [(1, 33, 64), (64, 1, 128), (1, 1, 256)], ids=str)
def test_paged_attention_spills_no_registers_on_ampere(shape, tmp_path, optimized):
    assert spills_on_ampere(tmp_path, "jspec_paged", *attention_of(True, *shape)) == ["0"]


@every_gpu
def test_the_delta_rule_spills_no_registers_and_copies_no_state(gpu, build, tmp_path):
    def read_and_keep(states, steps, paths, real):
        outputs, updates = delta_packed.read(steps, states, paths, real, "auto")
        changes = Changes(steps.keys, updates, steps.decays)
        return outputs, delta_packed.keep(states, changes, paths, "auto")

    steps, _, paths, real = random_delta_pass(heads=32, steps=24, text=224)[0].values()
    states = jax.ShapeDtypeStruct((256, 32, 128, 128), jnp.float32)
    call = read_and_keep, states, steps, paths, real
    program, reports = build(*call, donate=0)
    assert program.memory_analysis().temp_size_in_bytes < 4 * steps.values.nbytes
    assert len(hlo.Program(program).launches()) <= 4  # two of which clear the padding
    if gpu == "H100":
        assert reports.count("0 bytes spill stores") == 2
    else:
        assert spills_on_ampere(tmp_path, "jspec_delta_rule", *call) == ["0"] * 2


@pytest.mark.parametrize("gpu", ["H100"])
@pytest.mark.parametrize("tokens", [1, 200])
@pytest.mark.parametrize("form", QUANTIZED_FORMS, ids=str)
def test_a_quantised_product_spills_nothing_and_leaves_its_matrix_narrow(form, tokens, gpu, build):
    (kind, group, scales, has_zeros), shape = form, (8192, 4096)
    matrix = random_quantized(shape, kind, group or shape[1], scales, has_zeros)
    operands = np.zeros((tokens, shape[1]), jnp.bfloat16), matrix.replace(backend="pallas")
    if kind == "int4" or group:
        program, reports = build(quantized_product.multiply, *operands)
        assert "jspec_quantized_product" in reports and "0 bytes spill stores" in reports
    else:
        program = gpus.compiled(gpu, quantized_product.multiply, *operands)
    sums = 2 * 4 * tokens * shape[0]
    assert program.memory_analysis().temp_size_in_bytes < sums + 0.1 * 2 * math.prod(shape)


def test_attention_compiles_for_a_mesh_of_four_cards_with_no_traffic_between_them(optimized):
    mesh = Mesh(np.reshape(gpus.devices("H100", 4), (2, 2)), ("data", "model"))

    def array(shape, *axes, dtype=jnp.bfloat16):
        return jax.ShapeDtypeStruct(shape, dtype, sharding=NamedSharding(mesh, P("data", *axes)))

    new = [array((4, 8, heads, 128), None, "model") for heads in (32, 8, 8)]
    cache = (array((4, 8, 1024, 128), "model"),) * 2
    rows = array((4,), dtype=jnp.int32), array((4, 8, 8), dtype=bool)
    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        text = jax.jit(jspec.models.tree_attention).lower(*new, cache, *rows).compile().as_text()
    assert "mosaic_gpu" in text and "bf16[2,4,1024,128]" in text
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", text)


def test_a_pass_and_its_sampling_compile_for_more_cards_than_key_heads(optimized):
    mesh = Mesh(gpus.devices("H100", 8), "tp")
    model = shapes.abstract_llama(2, shapes.QWEN3_30B_A3B)
    pairs = zip(jax.tree.leaves(model), shapes.layout_of(model).weights, strict=True)
    placed = [leaf.update(sharding=shardings_of(leaf, weight, mesh)) for leaf, weight in pairs]
    reach = shapes.Rows(np.full(64, 500)).reach(64, 16)
    _, _, table, inputs = shapes.pass_arguments(model, reach, pages=0)
    by_head = NamedSharding(mesh, P(None, "tp"))
    pool = jax.ShapeDtypeStruct((999, 8, 64, 128), jnp.bfloat16, sharding=by_head)

    def step(model, pools, temperature):
        pools, logits = shapes.score_pass(model, pools, table, inputs)
        sampling = per_row(jspec.Sampling(), 64).replace(temperature=temperature)
        roots, keys = jnp.zeros(64, jnp.int32), jax.random.split(tiny.KEY, 64)
        return pools, Logits(logits[:, None], sampling, "auto").pick(roots, keys, roots)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        copying = jax.jit(with_kv_copies).lower(jax.tree.structure(model).unflatten(placed))
        shardings = copying.compile().output_shardings
        model = jax.tree.map(lambda x, own: x.update(sharding=own), copying.out_info, shardings)
        given = model, [(pool, pool)] * 2, np.ones(64, np.float32)
        compiled = jax.jit(step, donate_argnums=1).lower(*given).compile()
    assert "jspec_sweep_slice" in compiled.as_text()
    crossing = hlo.Program(compiled).collectives()
    assert max(one.largest_result for one in crossing) == 64 * 2048  # the pass's activations


@every_gpu
def test_a_whole_generate_loop_compiles(gpu, build):
    def generate(target, prompts, sampling):
        drafter = Combined(Ngram(), Recycle(), DraftModel(target, width=4, nodes=16))
        arguments = {"max_new_tokens": 32, "drafter": drafter, "sampling": sampling}
        return jspec.generate(tiny.KEY, target, prompts, **arguments)

    target = jax.tree.map(lambda w: w.astype(jnp.bfloat16), tiny.decoder(vocab_size=4096))
    with gpus.filter_sweeps(kept=False):
        build(generate, target, np.ones((2, 9), np.int32), jspec.Sampling(1.0))


@every_gpu
@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_the_default_rule_needs_little_memory_and_loads_widely(gpu, dtype, build, tmp_path):
    def verify(key, tree, logits, sampling):
        return jspec.verify(key, tree, logits, sampling=sampling)

    logits = np.zeros((8, 32, 128_256), dtype)
    tree = jspec.Tree.chain(np.zeros((8, 32), int))
    with gpus.filter_sweeps(kept=dtype == jnp.bfloat16):  # one of `cases` has them in float32
        program, reports = build(verify, tiny.KEY, tree, logits, jspec.Sampling(1.0))
    assert program.memory_analysis().temp_size_in_bytes < 0.05 * logits.nbytes
    if gpu == "H100":
        assert "0 bytes spill stores" in reports
        sweeps = [path.read_text() for path in tmp_path.glob("jspec_sweep_slice*.ptx")]
        assert sweeps and all("ld.global.v4.b32" in ptx for ptx in sweeps)
