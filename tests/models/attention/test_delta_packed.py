"""Recurrent layers in a packed pass: against the recurrence in float64, and against themselves."""

import dataclasses
import functools
import re

import jax
import numpy as np
import pytest
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from jspec._internal import _device
from jspec.models.attention import delta_packed
from jspec.models.config import DeltaRuleConfig, Layer
from jspec.models.layers.delta_layer import DeltaLayer
from jspec.models.packed import PackedInputs, PackedView
from jspec.pallas import examples
from jspec.pallas.delta_steps import HEAD_SIZE
from tests import tiny

ROWS, RECENT, HIDDEN = 3, 3, 16  # with so few recent slots, a short chunk outgrows them
SIZES = DeltaRuleConfig(1, 2, HEAD_SIZE, HEAD_SIZE, 4)
TEXT = np.random.default_rng(0).standard_normal((7, HIDDEN))
PADDING = -2  # as a parent


@dataclasses.dataclass
class Segment:
    """`nodes` are the text from `start` on, and all others are wrong. Only `nodes` are kept."""

    row: int
    start: int
    parents: list[int]
    nodes: list[int]


def chunk(row, start, count):
    return Segment(row, start, list(range(-1, count - 1)), list(range(count)))


def tree(row, start):
    """As deep as there are recent slots."""
    return Segment(row, start, [-1, 0, 0, PADDING, 2, 2, 5, 1], [0, 2, 5, 6])


def wrong(row):
    return Segment(row, 5, [-1, 0], [])


def laid_out(segments, size=12):
    """A pass, its hidden states with NaN for all that is wrong, and the tokens to keep."""
    rows, owners, positions = np.zeros(size, int), np.zeros(size, int), np.full(size, -1)
    recent, x, first = np.zeros((size, RECENT), int), np.full((size, HIDDEN), np.nan), 0
    segment_rows, offsets = np.full(ROWS, -1), np.zeros(ROWS, int)
    for place, (row, start, parents, nodes) in enumerate(map(dataclasses.astuple, segments)):
        segment_rows[place], offsets[place], rows[first:], owners[first:] = row, first, row, place
        slots = {-1: list(range(start - 1, start - 1 - RECENT, -1))}
        for node, parent in enumerate(parents):
            if parent != PADDING:
                slots[node] = [start + node, *slots[parent]]
                positions[first + node] = start + len(slots[node]) - RECENT - 1
                recent[first + node] = np.maximum(slots[node][:RECENT], 0)
        x[first + np.array(nodes, int)] = TEXT[start : start + len(nodes)]
        first += len(parents)
    fields = 0 * rows, rows, positions, recent, owners, segment_rows, offsets, 0 * rows, 0
    return PackedInputs(*map(np.int32, fields)), x, np.isfinite(x[:, 0])


@functools.partial(jax.jit, static_argnames="backend")
def forward(layer, cache, inputs, x, backend):
    view = PackedView.of(inputs, Layer(recurrent=True), inputs.positions[None], backend)
    outputs, pending = layer(x[None], view, cache)
    return outputs[0], pending


keep = jax.jit(lambda pending, *arguments: pending.keep(*arguments))


@dataclasses.dataclass
class Reader:
    """One layer, whose `forward` and `keep` are two programs, as in the engine."""

    backend: str
    dtype: str = "float32"
    sizes: DeltaRuleConfig = SIZES

    def __post_init__(self):
        config = dataclasses.replace(tiny.decoder().config, delta=self.sizes)
        rng = np.random.default_rng(1)
        shapes = jax.eval_shape(lambda: DeltaLayer(config))
        self.layer = jax.tree.map(
            lambda leaf: (rng.standard_normal(leaf.shape) / 3).astype(self.dtype), shapes
        )

    def read(self, *passes):
        """The outputs of the kept tokens, and the cache after them."""
        cache, outputs = self.layer.init_cache(ROWS, 0, self.dtype, None), []
        for segments in passes:
            inputs, x, kept = laid_out(segments)
            given = self.layer, cache, inputs, x.astype(self.dtype), self.backend
            own, pending = forward(*given)
            cache = keep(pending, cache, inputs, kept)
            outputs += [np.float32(own)[kept]]
        for program in forward.trace(*given), keep.trace(pending, cache, inputs, kept):
            assert ("jspec_delta_rule" in str(program.jaxpr)) == (self.backend != "jnp")
        return np.concatenate(outputs), jax.tree.map(np.float32, cache)

    def one_by_one(self):
        """The outputs for the text, and the last state and inputs, in float64."""
        layer, sizes = jax.tree.map(np.float64, self.layer), self.sizes
        inputs = np.pad(TEXT @ layer.qkv.weight.get_value().T, ((sizes.conv_size - 1, 0), (0, 0)))
        state, outputs = np.zeros((sizes.value_heads, sizes.key_size, sizes.value_size)), []
        for position, x in enumerate(TEXT):
            window = inputs[position:][: sizes.conv_size]
            mixed = silu((layer.convolution.get_value()[:, 0].T * window).sum(0))
            query, key, values = np.split(mixed, [sizes.key_size, 2 * sizes.key_size])
            query, key = (vector / np.sqrt(vector @ vector + 1e-6) for vector in (query, key))
            gates = layer.gates.weight.get_value() @ x
            gates, (rates, decays) = gates[: len(values)], gates[len(values) :].reshape(2, -1)
            speeds = np.exp(layer.log_decay_speeds.get_value())
            decays = np.exp(-speeds * np.logaddexp(0, decays + layer.decay_biases.get_value()))
            state = decays[:, None, None] * state
            errors = values.reshape(sizes.value_heads, -1) - key @ state
            state += key[:, None] * (errors / (1 + np.exp(-rates[:, None])))[:, None]
            output = query @ state / sizes.key_size**0.5
            output *= layer.norm.weight.get_value() / np.sqrt(
                (output**2).mean(-1, keepdims=True) + 1e-6
            )
            outputs.append(layer.out.weight.get_value() @ (output.ravel() * silu(gates)))
        return np.stack(outputs), state, window[1:]


def silu(x):
    return x / (1 + np.exp(-x))


def assert_same_bits(reader):
    """For the text as one chunk, and then cut up, moved about and among wrong tokens."""
    expected, whole = reader.read([chunk(0, 0, 7)])
    got, in_pieces = reader.read(
        [wrong(0), chunk(2, 0, 1)],
        [wrong(1), tree(2, 1), wrong(0)],
        [wrong(0)],
        [chunk(2, 5, 2), wrong(1)],
    )
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(got, expected)
    for ours, theirs in zip(*map(jax.tree.leaves, (in_pieces, whole)), strict=True):
        np.testing.assert_array_equal(ours[2], theirs[0])
        np.testing.assert_array_equal(ours[:2], 0)
    return expected, whole


def assert_recurrence_with_the_same_bits(reader):
    outputs, cache = assert_same_bits(reader)
    got = outputs, cache.state[0], cache.recent[0]
    for ours, expected in zip(got, reader.one_by_one(), strict=True):
        np.testing.assert_allclose(ours, expected, atol=2e-5)


def assert_keeping_rounds_each_product(backend):
    """Else its bits would depend on which of them a compiler fuses with the sum."""
    _, given = examples.random_delta_pass(heads=1, steps=1, text=6)
    (keys, updates, decays), paths = given["changes"], given["paths"]
    expected = given["states"].copy()
    for path, row in enumerate(paths.rows):
        for token in (int(paths.token(path, depth)) for depth in range(paths.lengths[path])):
            added = np.outer(keys[token, 0], updates[token, 0])
            expected[row] = decays[token, 0] * expected[row] + added
    keep = jax.jit(functools.partial(delta_packed.keep, backend=backend))
    np.testing.assert_array_equal(keep(**given), expected)


def read_and_keep(given, backend):
    outputs, updates = delta_packed.read(**given[0], backend=backend)
    changes = given[1]["changes"]._replace(updates=updates)
    return outputs, delta_packed.keep(**given[1] | {"changes": changes}, backend=backend)


def assert_each_device_takes_its_own_heads(backend):
    mesh = Mesh(np.reshape(jax.devices("cpu"), (2, 2)), ("data", "model"))
    given = examples.random_delta_pass(heads=4, steps=1, text=5)

    def placed(array):
        axes = (None, ("model", "data")) if array.dtype == np.float32 else ()
        return jax.device_put(array, NamedSharding(mesh, P(*axes)))

    run, on_mesh = jax.jit(read_and_keep, static_argnums=1), jax.tree.map(placed, given)
    compiled = run.lower(on_mesh, backend).compile()
    assert not re.search("all-gather|all-reduce|all-to-all|collective-permute", compiled.as_text())
    for got, expected in zip(compiled(on_mesh), run(given, "jnp"), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-5)


def test_a_text_is_the_recurrence_with_the_same_bits_in_any_pass():
    assert_recurrence_with_the_same_bits(Reader("jnp"))


@pytest.mark.usefixtures("optimized")
@pytest.mark.parametrize(
    ("plan", "dtype"),
    [(_device.ACCELERATOR, "bfloat16"), (_device.CPU, "float32")],
    ids=["accelerator", "cpu"],
)
@pytest.mark.slow
def test_the_bits_hold_in_optimised_programs(plan, dtype, use_plan):
    use_plan(plan)
    assert_same_bits(Reader("jnp", dtype))


@pytest.mark.usefixtures("optimized")
def test_keeping_rounds_each_product():
    assert_keeping_rounds_each_product("jnp")


def test_on_a_mesh_each_device_takes_its_own_heads():
    assert_each_device_takes_its_own_heads("jnp")


def test_rows_that_share_a_pass_keep_their_own_states():
    reader = Reader("jnp")
    expected, whole = reader.read([chunk(0, 0, 7)])
    got, together = reader.read([chunk(2, 0, 3), chunk(0, 0, 6)], [chunk(0, 6, 1), tree(2, 3)])
    np.testing.assert_array_equal(got, expected[[0, 1, 2, *range(7), 3, 4, 5, 6]])
    np.testing.assert_array_equal(together.state, whole.state[[0, 1, 0]])
    np.testing.assert_array_equal(together.recent, whole.recent[[0, 1, 0]])
