"""A kernel's first trial. The CPU stands in for an H100, where no kernel can compile."""

import functools
import warnings
from types import SimpleNamespace

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import PartitionSpec as P

import jspec
from jspec._internal import _device
from jspec.cli.check.kernel_cases import cases
from jspec.models.attention import packed_attention
from jspec.pallas import attention, examples, paged_attention, sweep, trial
from jspec.pallas.backends import ON_TRIAL, has_triton, paged_attention_compiler, runs_attention
from tests import gpus, tiny, traces

TREE = jspec.Tree([[0, 1, 2, 1]], [[-1, 0, 0, 2]])
LOGITS = np.float32(9 * np.eye(5)[None, [2, 0, 1, 3]])


def verify(logits=LOGITS, backend="auto"):
    return jspec.verify(tiny.KEY, TREE, logits, backend=backend)


@pytest.fixture(autouse=True)
def a_gpu_with_no_trials_yet(monkeypatch):
    monkeypatch.setattr(_device, "cuda_major", lambda: 9)
    for name, empty in (("_passed", set()), ("_failed", {}), ("_warned", set())):
        monkeypatch.setattr(trial, name, empty)
    traces.start_anew()
    yield
    traces.start_anew()


@pytest.fixture
def working_compiler(monkeypatch):
    """Trials run in an interpreter."""
    monkeypatch.setattr(trial, "ON_TRIAL", "interpret")


def test_a_kernel_that_fails_to_compile_warns_once_and_jnp_answers_inside_the_users_jit():
    mesh = jax.sharding.Mesh(jax.devices("cpu")[:2], ("x",))
    nested = jax.jit(jax.shard_map(jax.vmap(verify), mesh=mesh, in_specs=P("x"), out_specs=P("x")))
    with pytest.warns(UserWarning) as caught:
        verdicts = nested(np.stack([LOGITS] * 2))
        again = verify(LOGITS.astype(np.float16))
    assert verdicts.tokens.tolist() == [again.tokens.tolist()] * 2 == [[[2, 1, 3, -1]]] * 2
    messages = [str(one.message) for one in caught if "jspec" in str(one.message)]
    assert [message.split()[2:4] for message in messages] == [
        ["sweep_slice", "failed"],
        ["walk_picks", "failed"],
    ]
    with pytest.raises(jspec.KernelError, match="sweep_slice failed"):
        verify(backend="pallas")


def test_a_kernel_that_disagrees_is_left_out_alone(working_compiler, monkeypatch):
    launch = sweep.launch

    def skewed(*arguments, backend):
        results = launch(*arguments, backend=backend)
        return results if backend == "jnp" else jax.tree.map(lambda x: x + 1, results)

    monkeypatch.setattr(sweep, "launch", skewed)
    with pytest.raises(jspec.KernelError, match="sweep_slice disagrees with jnp"):
        verify(backend="pallas")
    with pytest.warns(UserWarning, match="sweep_slice disagrees with jnp.*Using jnp"):
        program = str(jax.make_jaxpr(verify)())
    assert "jspec_walk_picks" in program and "jspec_sweep_slice" not in program
    chex.assert_trees_all_close(verify(), verify(backend="jnp"))


@pytest.mark.slow
def test_every_kernel_has_a_trial_that_a_sound_one_passes_once(working_compiler, monkeypatch):
    tried, agree = [], trial.agree

    def watched(got, expected, tolerance):
        tried.append(jax.tree.leaves(expected))
        return agree(got, expected, tolerance)

    def trace(size):
        chosen = [
            case for case in cases(*size) if "verify," not in case.name or "filt" in case.name
        ]
        return "".join(
            str(jax.make_jaxpr(functools.partial(case.function, backend="auto"))(*case.arguments))
            for case in chosen
        )

    monkeypatch.setattr(trial, "agree", watched)
    with warnings.catch_warnings(action="error", category=UserWarning):
        programs, first = trace((2, 6, 300)), len(tried)
        trace((3, 4, 400))  # as many tokens, since a quantised product has a kernel for each tile
    kernels = {name for name in vars(examples) if f"jspec_{name}" in programs}
    with_twins = {"paged_attention", "packed_attention", "delta_rule", "delta_rule_keep"}
    with_twins.add("grouped_product")
    of_the_model = kernels & {"tree_attention", "quantized_product", *with_twins}
    assert len(kernels - of_the_model) == 7 and len(tried) == first >= len(kernels)
    assert with_twins <= kernels or runs_attention("auto")
    assert ({"tree_attention", "quantized_product"} <= kernels) == runs_attention("auto")
    # Results that were all alike would let a broken kernel through.
    assert all(any(len(np.unique(leaf)) > 1 for leaf in leaves) for leaves in tried)


@pytest.mark.skipif(not has_triton(), reason="this JAX has no Triton")
@pytest.mark.parametrize("major", [8, 9, 10])
def test_attention_is_tried_through_the_compiler_that_will_run_it(major, monkeypatch):
    monkeypatch.setattr(_device, "cuda_major", lambda: major)
    assert paged_attention_compiler(ON_TRIAL) == paged_attention_compiler("auto") is not None


@pytest.fixture
def attend_on_a_tpu(monkeypatch):
    monkeypatch.setattr(_device, "cuda_major", lambda: 0)
    monkeypatch.setattr(_device, "tpu_generation", lambda: 6)
    queries, keys, values, *places = examples.random_pass(100, 1, 2, 128, jnp.bfloat16)
    arguments = queries, (keys, values), packed_attention.Reach(*places)

    def trace(backend):
        settings = {"scale": 0.1, "window": None, "cap": None, "backend": backend}
        attend = functools.partial(packed_attention.attend, **settings)
        return str(jax.make_jaxpr(attend)(*arguments))

    return trace


def test_a_tpu_kernel_that_fails_its_trial_warns_once_and_leaves_jnp(attend_on_a_tpu):
    with pytest.warns(UserWarning, match="packed_attention failed.*Using jnp") as caught:
        assert "pallas_call" not in attend_on_a_tpu("auto")
        traces.start_anew()
        attend_on_a_tpu("auto")
    assert len(caught) == 1
    with pytest.raises(jspec.KernelError, match="packed_attention failed"):
        attend_on_a_tpu("pallas")


@pytest.mark.slow
def test_a_sound_tpu_kernel_passes_its_trial(attend_on_a_tpu, monkeypatch):
    monkeypatch.setattr(trial, "ON_TRIAL", "interpret-tpu")
    assert "jspec_packed_attention_tpu" in attend_on_a_tpu("auto") and trial._passed


def test_compiling_for_a_gpu_that_is_not_there_tries_nothing():
    assert "jspec_sweep_slice" in gpus.lowered("H100", verify, LOGITS)
    assert not trial._failed and not trial._passed


@pytest.mark.parametrize("size", [64, 128, 256])
def test_attention_is_tried_with_its_rows_split_and_whole(size):
    given = (
        SimpleNamespace(queries=np.zeros((1, size), np.float16)),
        attention.AttentionSettings(1.0, None, 2),
    )
    dense = (
        x(*given)["operands"] for x in (examples.tree_attention, examples.unsplit_tree_attention)
    )
    split, whole = (attention.splits_of_a_row(one, one.keys.shape[2] // 64) for one in dense)
    assert split > 1 == whole

    def path(example):
        """Whether rows share a tile, and whether a tile is split."""
        operands, table = example(*given).values()
        rows = paged_attention.rows_in_a_tile(*operands.visible.shape)
        return rows > 1, attention.splits_of_a_row(
            paged_attention._tiled(operands, rows), table.shape[1]
        ) > 1

    paged = (
        examples.paged_attention,
        examples.unsplit_paged_attention,
        examples.wide_paged_attention,
    )
    assert list(map(path, paged)) == [(True, True), (True, False), (False, False)]


def test_a_kernel_that_fails_only_its_second_example_is_not_used(working_compiler):
    def first(**_):
        return {"x": np.zeros(1)}

    @trial.tried_first(first, lambda **_: {"x": np.zeros(2)})
    def op(x, backend):
        return x + (backend != "jnp") * (len(x) == 2)

    with pytest.raises(jspec.KernelError, match="first disagrees"):
        op(np.zeros(1), "pallas")
