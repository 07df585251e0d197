import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jspec import _device
from jspec.models.dispatch import dispatch
from jspec.models.layers import project

WEIGHTS = np.random.default_rng(0).standard_normal((6, 4, 4), "f")


def expert(weights, rows):
    return jnp.tanh(project(rows, weights[0]))


@pytest.mark.parametrize("plan", [_device.CPU, _device.ACCELERATOR], ids=["cpu", "accelerator"])
@pytest.mark.parametrize("count", [1, 20, 140])
def test_each_token_meets_its_experts_however_they_are_loaded(plan, count, monkeypatch):
    monkeypatch.setattr(_device, "plan", lambda: plan)
    rng = np.random.default_rng(count)
    rows, run = rng.standard_normal((count, 4), "f"), jax.jit(lambda *x: dispatch(expert, *x))
    spread = rng.random((count, 6)).argsort(1)[:, :2]
    for chosen in (spread, np.tile([5, 2], (count, 1))):
        expected = np.tanh(np.einsum("nkoi,ni->nko", WEIGHTS[chosen], rows))
        np.testing.assert_allclose(run((WEIGHTS,), rows, chosen), expected, atol=1e-5)


def test_only_the_chosen_experts_run():
    ran = []

    def watched(weights, rows):
        jax.debug.callback(lambda index: ran.append(int(index)), weights[0])
        return rows

    chosen = np.array([[40, 3], [3, 17], [17, 40]])
    jax.jit(lambda: dispatch(watched, (jnp.arange(64),), jnp.ones((3, 4)), jnp.array(chosen)))()
    jax.effects_barrier()
    assert sorted(ran) == [3, 17, 40]


@pytest.mark.usefixtures("optimized")
def test_narrow_experts_are_not_all_widened():
    weights, rows = (jax.ShapeDtypeStruct(x, jnp.bfloat16) for x in [(64, 128, 128), (1, 128)])
    program = jax.jit(lambda *x: dispatch(expert, *x)).lower((weights,), rows, np.array([[1, 2]]))
    assert program.compile().memory_analysis().temp_size_in_bytes < weights.size
