import jax
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jspec import Sampling
from jspec._internal import _device
from jspec.logits import Logits
from jspec.sampling import per_row
from tests import tiny


def log_probs(logits, sampling):
    rows, nodes = Logits(logits[None, None], per_row(sampling, 1), "jnp"), jax.numpy.zeros(1, int)
    return rows.log_prob(rows.softmax(nodes), nodes, jax.numpy.arange(len(logits))[None])[0]


@pytest.mark.parametrize("plan", [_device.CPU, _device.ACCELERATOR], ids=["bit by bit", "4 bits"])
def test_filters_match_a_sort_and_keep_ties(plan, use_plan):
    use_plan(plan)
    jitted = jax.jit(log_probs)

    @settings(max_examples=150)
    @given(
        seed=st.integers(0, 1000),
        offset=st.sampled_from([0, -100, 1e4]),
        temperature=st.sampled_from([0, 2e-38, 1e-8, 0.3, 1, 5]),
        top_k=st.sampled_from([0, 1, 3, 18, 36, 37, 1000]),
        top_p=st.sampled_from([1, 1e-40, 1e-6, 0.47, 0.93]),
        min_p=st.sampled_from([0, 0.07, 1]),
    )
    def check(seed, offset, **chosen):
        rng = np.random.default_rng(seed)
        logits = np.float32(offset + rng.integers(-8, 8, 37) / 2)
        logits[rng.random(37) < 0.1] = -np.inf
        logits[(logits == 0) & (rng.random(37) < 0.5)] = -0.0
        got, expected = jitted(logits, Sampling(**chosen)), tiny.filtered(logits, **chosen)
        np.testing.assert_allclose(np.exp(got), np.exp(expected), rtol=1e-4, atol=1e-30)

    check()


@pytest.mark.parametrize(
    "chosen",
    [
        {"temperature": -1},
        {"temperature": np.nan},
        {"temperature": np.inf},
        {"temperature": 1e300},
        {"top_k": -1},
        {"top_k": 1.5},
        {"top_p": 0},
        {"top_p": [0.5, 1.1]},
        {"min_p": 2},
        {"min_p": -0.1},
        {"frequency_penalty": np.inf},
        {"repetition_penalty": 0},
        {"presence_penalty": np.nan},
        {"min_new_tokens": -1},
        {"temperature": "warm"},
        {"temperature": [[1.0]]},
    ],
    ids=str,
)
@pytest.mark.filterwarnings("error")
def test_a_bad_setting_is_named_with_no_warning(chosen):
    with pytest.raises((ValueError, TypeError), match=next(iter(chosen))):
        Sampling(**{"temperature": 1.0} | chosen)


@pytest.mark.parametrize("name", ["top_k", "top_p", "min_p"])
def test_a_filter_needs_a_temperature_even_if_that_is_zero(name):
    value = 2 if name == "top_k" else 0.5
    with pytest.raises(ValueError, match=f"{name} has no effect.*give a temperature"):
        Sampling(**{name: value})
    off = getattr(Sampling(), name)
    with pytest.raises(ValueError, match="give a temperature"):
        Sampling(**{name: [off, value]})
    with pytest.raises(ValueError, match="give a temperature"):
        jax.eval_shape(lambda traced: Sampling(**{name: traced}), value)
    assert getattr(Sampling(0.0, **{name: value}), name) == value
